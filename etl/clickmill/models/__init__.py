"""Click models: their files, their rows, and training. Only some modules here load torch."""

"""`doctor` reports what this machine offers, and whether its GPUs agree with its CPU."""

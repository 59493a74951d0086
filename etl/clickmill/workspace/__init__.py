"""A workspace: its paths, what it remembers, and how results enter it."""

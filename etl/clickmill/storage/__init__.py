"""Reads and writes files: atomic writes, checksums, clickmill's own file formats, and URLs."""

"""Implements `clickmill decompress`, which extracts the compressed files in crit_orig/.

- job.py finds the files, checks the disk, and deletes each original once it has been extracted.
- extraction.py extracts one file or archive member.
"""

"""Prepared rows in the files that other trainers read."""

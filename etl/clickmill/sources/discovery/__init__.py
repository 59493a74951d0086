"""Finds the input files that a user names, and groups them into days. Start from `finder`."""

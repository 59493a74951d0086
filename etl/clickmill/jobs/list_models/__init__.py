"""Implements `clickmill models`, which lists the versions in models/, and can delete old ones.

job.py has the steps of the command, and pruning.py deletes versions.
"""

"""Implements `clickmill rollback`, which makes servers use an earlier version of a model.

job.py has the steps of the command. `clickmill.models.versions` records what is rolled back.
"""

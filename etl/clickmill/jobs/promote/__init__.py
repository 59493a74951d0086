"""Implements `clickmill promote`, which makes a version of a model the live one.

job.py has the steps of the command. `clickmill.models.states` records which version is live.
"""

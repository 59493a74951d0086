"""Implements `clickmill serve`, which scores rows over HTTP with the workspace's models.

job.py checks the options and turns them into settings. The server is in `clickmill.serving`.
"""

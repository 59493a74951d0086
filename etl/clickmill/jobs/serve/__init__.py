"""Implements `clickmill serve`, which scores rows with the workspace's models over HTTP or gRPC.

job.py checks the options and turns them into settings. The server is in `clickmill.serving`.
"""

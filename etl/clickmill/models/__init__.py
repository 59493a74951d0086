"""This package defines click models: their settings, stored versions, networks and scoring.

Only `networks` imports torch when it loads. The training loop is in `clickmill.training`.
"""

"""Implements `clickmill publish`, which loads models' embeddings into Redis or removes them.

job.py has the steps of the command. The Redis client is `clickmill.serving.store`.
"""

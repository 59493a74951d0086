"""Implements `clickmill.dataset`, which offers the prepared rows to a user's own PyTorch loop.

job.py selects the rows, with the same code as `train`. The dataset is `clickmill.training.dataset`.
"""

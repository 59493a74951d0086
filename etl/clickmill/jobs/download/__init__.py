"""Implements `clickmill download`, which fetches raw days from the Hugging Face Hub or a mirror."""

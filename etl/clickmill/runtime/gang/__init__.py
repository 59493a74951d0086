"""Processes that work in step, as the ranks of a training run do. If one is lost, all end."""

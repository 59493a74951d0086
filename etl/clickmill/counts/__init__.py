"""Exact counts: for each day and column, how many rows and clicks have each value."""

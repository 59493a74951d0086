"""This package holds saved clusterings, which give raw rows their clusters.

- space.py turns raw cells into the rows that are clustered, with a normalization of its own.
- model.py adds the centers or the core points, and labels rows.
- stored.py reads that model from clusters/NAME.json.
- clusters.py wraps it as the public `Clusters`.
"""

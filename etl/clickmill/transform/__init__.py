"""This package fits a recipe to the counts, stores the result as plain files, and applies it.

- recipe.py parses a recipe into the rules of each column (rules.py), which include the steps of
  the dense columns (steps.py).
- fitting.py fits one column. keys.py derives the keys that get ids, vocabulary.py and
  first_seen.py number them, and look_up.py stores them.
- metadata.py reads transform.json, which describes the fitted transform.
- encoder.py applies the transform, and fitted.py wraps that as the public `Transform`.
- decoding.py reverses it, for a new fit when the raw files are gone.
"""

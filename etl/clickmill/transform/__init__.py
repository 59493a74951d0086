"""This package fits a recipe to the counts, stores the result as plain files, and applies it.

- recipe.py parses a recipe into the rules of each column (rules.py), which include the steps of
  the dense columns (steps.py).
- fitting.py fits one column. keys.py derives the keys that get ids, vocabulary.py and
  first_seen.py number them, and look_up.py stores them.
- growing.py adds new values to the vocabulary of a fitted column.
- metadata.py reads transform.json, which describes the fitted transform.
- encoder.py applies the transform, with numbers.py for the dense columns. fitted.py wraps that as
  the public `Transform`.
- residuals.py keeps what the dense steps lose, so that cluster profiles can be in raw units.
- segments/ holds saved clusterings, which give raw rows their clusters.
- decoding.py reverses it, for a new fit when the raw files are gone.
"""

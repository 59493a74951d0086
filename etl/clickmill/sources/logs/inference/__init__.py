"""This package infers a schema from the first rows of a log.

- schema_text.py directs the work, and writes the schema as TOML with the evidence in comments.
- labels.py works out how a label is written, and leaks.py finds columns that give it away.
- columns.py guesses the role of every other column, with time_formats.py and measurements.py.
"""

"""This module defines the schema of Criteo's click logs. No other module knows their columns.

Code takes a `Schema` as an argument. This one is imported only where a default is chosen, or where
the data is Criteo's by definition. An import-linter contract lists those modules.
"""

from clickmill.schema import Schema

_DENSE_NUMBERS = range(1, 14)
_CATEGORICAL_NUMBERS = range(1, 27)

CRITEO = Schema(
    label="label",
    dense=tuple(f"I{number}" for number in _DENSE_NUMBERS),
    categorical=tuple(f"C{number}" for number in _CATEGORICAL_NUMBERS),
    published_names=(
        *(f"integer_feature_{number}" for number in _DENSE_NUMBERS),
        *(f"categorical_feature_{number}" for number in _CATEGORICAL_NUMBERS),
    ),
)
"""Criteo's schema. Its published names are those in the Parquet files on the Hugging Face Hub."""

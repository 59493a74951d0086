"""This module provides the synthetic or real days that the options of `make bench` ask for."""

import argparse
from pathlib import Path

from benchmarks.measure import CLICKMILL, emptied, run, synthetic_days
from benchmarks.real_rows import real_days

DAYS = 2
"""The rows of --rows are split into this many days."""


def chosen_days(options: argparse.Namespace, form: str, days: int, rows: int) -> Path:
    """Returns a folder of days with `rows` rows each, which are real if --real-rows was given."""
    if options.real_rows:
        return real_days(options.real_rows, options.data, form, days, rows)
    return synthetic_days(options.data, form, days, rows)


def all_rows(options: argparse.Namespace, form: str) -> Path:
    """Returns a folder of days that hold as many rows as --rows asks for."""
    return chosen_days(options, form, DAYS, options.rows // DAYS)


def prepared_workspace(options: argparse.Namespace, raw: Path) -> Path:
    """Prepares the days in a new workspace, and returns its path."""
    base = emptied(options.data / "out-clickmill")
    run([*CLICKMILL, "prepare", raw, "--base-dir", base, "--quiet"])
    return base

"""This module chooses the random seeds of the fuzz tests."""

import os

import pytest

_FIRST = int(os.environ.get("FUZZ_SEED", "1"))
SEEDS = [0, *(pytest.param(_FIRST + n, marks=pytest.mark.fuzz) for n in range(12))]
"""Seed 0 always runs. `make fuzz` runs twelve others, which start at FUZZ_SEED."""

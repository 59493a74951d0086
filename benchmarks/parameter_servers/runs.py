"""These helpers prepare the rows for the benchmarks, and train on them as a user would."""

import json
import shutil
from pathlib import Path

from benchmarks.measure import CLICKMILL, run


def prepared(data: Path, rows: int, min_count: int = 15) -> Path:
    """Returns a workspace with two training days and one for validation, of `rows` rows each."""
    base = data / f"servers-{rows}-{min_count}"
    if not (base / "transform").exists():
        common = ["--base-dir", base, "--quiet"]
        run([*CLICKMILL, "synth", "--days=0-2", "--rows", rows, *common])
        run([*CLICKMILL, "prepare", "--fit-days=0-1", "--min-count", min_count, *common])
    for folder in "models", ".clickmill/training":
        shutil.rmtree(base / folder, ignore_errors=True)
    return base


def train_command(base: Path, flags: str) -> list:
    """Returns the command for one epoch of DeepFM, unless `flags` say otherwise."""
    fixed = "--model=deepfm --valid-days=2 --epochs=1 --force-live --json --quiet"
    return [*CLICKMILL, "train", "--base-dir", str(base), *fixed.split(), *flags.split()]


def train(base: Path, flags: str, prefix: tuple = ()) -> dict:
    """Trains a model, and returns the command's result."""
    return json.loads(run([*prefix, *train_command(base, flags)]).output)

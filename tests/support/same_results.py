"""These helpers compare the GPU backend's workspace with the CPU backend's."""

import json

import pytest

from tests.support.commands import contents

EXACT = "crit_parquet", "crit_parquet_unlabelled", "transform", "stats.json"


def assert_same_results(found, expected):
    """Checks that the results in EXACT have the same bytes, and that KMeans's inertia is close."""
    assert contents(found, EXACT) == contents(expected, EXACT) != {}
    if (expected / "clusters/kmeans.json").exists():
        ours, theirs = (
            json.loads((base / "clusters/kmeans.json").read_text()) for base in (found, expected)
        )
        assert ours["inertia"] == pytest.approx(theirs["inertia"], rel=0.01)
        assert sum(ours["sizes"]) == sum(theirs["sizes"])


def on_both(on, job, *arguments, gpu_options=(), **options):
    """Runs the job on each backend, compares the workspaces, and returns the GPU's result."""
    cpu, gpu = on("cpu"), on("gpu")
    expected = getattr(cpu, job)(*arguments, **options)
    found = getattr(gpu, job)(*arguments, **options | dict(gpu_options))
    ours, theirs = (getattr(each, "prepare", each) for each in (found, expected))
    assert (ours.backend, theirs.backend) == ("gpu", "cpu")
    assert (ours.rows, ours.padded_rows) == (theirs.rows, theirs.padded_rows)
    assert [path.read_text() for path in ours.rejected_files] == [
        path.read_text() for path in theirs.rejected_files
    ]
    assert_same_results(gpu.base, cpu.base)
    return found

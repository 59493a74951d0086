"""One declaration of an option gives its flag, its keyword, its default and its validation."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import clickmill
from clickmill.cli.main import commands
from clickmill.jobs.run.options import RunOptions
from tests.support.rows import make_rows, write_text
from tools import sync_api


def test_signatures_and_docstrings_match_the_declarations():
    """If this fails, run `python -m tools.sync_api`."""
    source = sync_api.API_PATH.read_text()
    assert sync_api.synchronized(source) == source
    line = "    keep: bool | None = None,\n"
    assert line in source
    assert sync_api.synchronized(source.replace(line, "")) == source


def test_every_command_has_help_with_the_stored_defaults():
    helps = {}
    for name in [*commands.commands, "slurm script", "slurm submit"]:
        result = CliRunner().invoke(commands, [*name.split(), "--help"], catch_exceptions=False)
        helps[name] = " ".join(result.stdout.split())
    assert "passes over all rows. [default: 300]" in helps["cluster"]
    assert "set aside and skipped. [default: stop]" in helps["prepare"]
    assert "layers of these widths. [default: 256,128]" in helps["train"]


def test_all_problems_are_reported_together(base):
    with pytest.raises(clickmill.UsageError) as caught:
        clickmill.run(base_dir=base, min_cout=3, k=0, transform="fit", max_vocab=9, tol=None)
    lines = str(caught.value).splitlines()
    starts = "-k must be", "There is no option min_cout", "--transform applies an earlier fit"
    assert len(lines) == len(starts)
    assert all(line.startswith(start) for line, start in zip(lines, starts, strict=True))
    assert not base.exists()


def test_run_record_holds_only_given_options_and_the_real_column_names(mill, base):
    mill.run(write_text(base / "crit_orig/day_0", make_rows(50)), k="2", columns="i2, I1", tol=None)
    [record] = base.glob("runs/*-run/run.json")
    options = json.loads(record.read_text())["options"]
    assert (options["k"], options["columns"]) == (2, ["I2", "I1"])
    assert not options.keys() & {"tol", "solver", "replace", "base_dir", "inputs"}
    with pytest.raises(
        clickmill.UsageError, match="different columns from I1 to I13 and C1 to C26, not 'I14'"
    ):
        mill.cluster(columns="I14")


def test_numpy_arrays_are_lists_or_usage_errors():
    assert RunOptions.parse({"gpus": np.array([0, 2])}).gpus == ("0", "2")
    with pytest.raises(clickmill.UsageError, match="--labels must be true or false"):
        RunOptions.parse({"labels": np.array([0, 2])})

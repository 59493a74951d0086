"""Wherever a stop signal lands, the command ends with its status and without a traceback."""

import sys

import pytest

from tests.support import awkward_stops, oracle
from tests.support.commands import clickmill_command
from tests.support.rows import make_rows, write_text


def stopped(moment, *arguments, status):
    program = [sys.executable, awkward_stops.__file__, moment]
    return clickmill_command(*arguments, program=program, status=status)


@pytest.mark.parametrize(
    "moment",
    [
        "in_a_finalizer",
        "caught",
        "caught_and_kept",
        "turned_into_another_error",
        "within_a_constructor",
        "while_a_child_runs",
        "with_another_at_once",
        "before_cleaning_up_that_hangs",
    ],
)
def test_a_stop_gets_through(moment):
    command = stopped(moment, "download", status=75)
    assert command.stderr == "Stopped. Finished work is kept, and the same command continues.\n"
    assert not command.stdout


@pytest.mark.parametrize("moment", ["again_while_cleaning_up", "before_long_cleaning_up"])
@pytest.mark.slow
def test_cleaning_up_is_left_to_finish(moment):
    assert stopped(moment, "download", status=75).stdout == "cleaned up\n"


def test_a_failure_to_keep_the_work_is_not_hidden_by_the_stop():
    assert (
        stopped("before_cleaning_up_that_fails", "download", status=1).stderr
        == "Error: Not saved.\n"
    )


@pytest.mark.parametrize("moment", ["as_the_normal_end", "after_the_work"])
def test_a_command_that_is_done_keeps_its_status(moment):
    assert not stopped(moment, "download", status=0).stderr


@pytest.mark.parametrize("moment", ["in_a_finalizer", "turned_into_another_error"])
def test_a_server_that_is_still_starting_stops(moment):
    command = stopped(moment, "serve", status=0)
    assert (command.stdout, command.stderr) == ("", "")


@pytest.mark.slow
def test_a_stop_that_dask_drops_ends_the_job_and_the_rerun_finishes(base):
    rows = make_rows(3000)
    write_text(base / "crit_orig/day_0", rows)
    arguments = "prepare", "--base-dir", base, "--part-rows", 100, "--workers", 2
    assert not stopped("in_dask", *arguments, status=75).processes()
    clickmill_command(*arguments)
    oracle.assert_workspace(base, rows)

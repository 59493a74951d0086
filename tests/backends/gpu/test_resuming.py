"""A stopped job can be finished by the same backend or by the other one."""

import itertools
import re
import shutil
import signal

import pytest

from clickmill import ResourceError
from clickmill.backends.gpu.backend import GpuBackend
from clickmill.transform.encoder import Encoder
from clickmill.workspace.journal import Journal
from tests.support.commands import Command, kill, last_log
from tests.support.same_results import assert_same_results, on_both

PART_ROWS = 500


def stop_after(monkeypatch, is_counted, steps):
    """Makes the task journal fail as on a full disk, after `steps` results that count.

    A result counts if `is_counted` is true for one of its files.
    """
    right, count = Journal.record, itertools.count()

    def record(journal, key, task_result):
        if any(map(is_counted, task_result.files)) and next(count) >= steps:
            raise OSError(28, "No space left on device")
        right(journal, key, task_result)

    monkeypatch.setattr(Journal, "record", record)


def is_staged(path):
    return "scratch" in path.parts and path.suffix in (".part", ".counts")


def is_draft(path):
    return path.suffix == ".draft"


@pytest.mark.parametrize(
    ("first", "second"),
    [("cpu", "gpu"), ("gpu", "cpu"), pytest.param("gpu", "gpu", marks=pytest.mark.extended)],
)
@pytest.mark.parametrize(
    ("form", "is_counted", "is_fixed"),
    [
        pytest.param("text", is_staged, False, marks=pytest.mark.slow),
        pytest.param("text", is_draft, False, marks=[pytest.mark.slow, pytest.mark.gpu_check]),
        pytest.param("text", is_draft, True, marks=pytest.mark.slow),
        pytest.param("gzip", is_staged, False, marks=pytest.mark.slow),
        pytest.param("gzip", is_draft, False, marks=pytest.mark.slow),
        pytest.param("gzip", is_draft, True, marks=pytest.mark.slow),
    ],
)
def test_either_backend_resumes_the_other(on, synthetic, first, second, form, is_counted, is_fixed):
    days, options = synthetic(3000, form), {"part_rows": PART_ROWS}
    if is_fixed:
        options["transform"] = on("cpu", "fitted").prepare(days[0]).transform
    on("cpu").run(days, k=2, **options)
    with pytest.MonkeyPatch.context() as patch:
        # The client records one step for a whole gzip day, and sees none of a worker's own.
        is_by_day = form == "gzip" and (first == "cpu" or (is_fixed and is_counted is is_draft))
        stop_after(patch, is_counted, 1 if is_by_day else 3)
        with pytest.raises(ResourceError, match="No space"):
            on(first, "both").prepare(days, **options)
    assert on(second, "both").run(k=2).prepare.backend == second
    log = last_log(on(first, "both").base)
    first_pass = re.search(r" read(?: and write)?: ([\d,]+) rows", log)
    assert "steps were done before" in log or int(first_pass[1].replace(",", "")) < 6000
    assert_same_results(on(first, "both").base, on("cpu").base)
    assert on(first, "both").run().cluster.reused


@pytest.mark.slow
@pytest.mark.gpu_check
def test_rows_that_vanish_from_the_gpu_are_parsed_again(on, synthetic, monkeypatch):
    right, turn = GpuBackend.take_codes, itertools.count()
    monkeypatch.setattr(
        GpuBackend, "take_codes", lambda *given: right(*given) if next(turn) % 2 else None
    )
    result = on_both(on, "prepare", synthetic(3000, "gzip"), part_rows=PART_ROWS)
    assert "parsed a second time" in result.fallbacks[-1]


@pytest.mark.slow
@pytest.mark.gpu_check
def test_moved_workspace_keeps_what_was_written_of_a_gzip_day(on, synthetic, monkeypatch):
    day, options = synthetic(3000, "gzip")[0], {"part_rows": PART_ROWS}
    fitted = on("cpu").prepare(day, **options).transform
    with pytest.MonkeyPatch.context() as patch:
        stop_after(patch, is_staged, 4)
        with pytest.raises(ResourceError, match="No space"):
            on("gpu", "first").prepare(day, transform=fitted, **options)
    on("gpu", "first").base.rename(on("gpu").base)
    written, right = [], Encoder.write_part
    monkeypatch.setattr(Encoder, "write_part", lambda *given: written.append(1) or right(*given))
    on("gpu").prepare()
    assert len(written) == 3000 // PART_ROWS - 4
    assert_same_results(on("gpu").base, on("cpu").base)


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_copy_of_a_stopped_workspace_does_without_the_originals_scratch(
    on, synthetic, tmp_path, backend
):
    days, original, copy = synthetic(3000), on(backend, "original"), on(backend, "copy")
    with pytest.MonkeyPatch.context() as patch:
        stop_after(patch, lambda path: tmp_path / "scratch" in path.parents, 3)
        with pytest.raises(ResourceError, match="No space"):
            original.prepare(days, part_rows=PART_ROWS, scratch_dir=tmp_path / "scratch")
    shutil.copytree(original.base, copy.base)
    copy.prepare()
    original.prepare()
    assert_same_results(copy.base, original.base)


def drafts(base):
    return list(base.glob(".clickmill/drafts/prepare/*.draft"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 75, marks=pytest.mark.extended)],
)
def test_job_goes_on_after_a_signal(on, synthetic, number, status):
    days, base = synthetic(20_000), on("gpu").base
    command = Command("prepare", *days, "--base-dir", base, "--gpus", 1, "--part-rows", PART_ROWS)
    command.await_state(lambda: len(drafts(base)) > 15)
    command.process.send_signal(number)
    command.finish(status)
    on("gpu").prepare()
    log = last_log(base)
    assert "steps were done before" in log
    assert " count: " not in log
    on("cpu").prepare(days, part_rows=PART_ROWS)
    assert_same_results(base, on("cpu").base)


@pytest.mark.extended
@pytest.mark.parametrize("loses_a_worker", [False, True])
def test_two_gpus_each_write_the_rows_that_they_hold(on, synthetic, is_real, loses_a_worker):
    if is_real:
        pytest.skip("pretends to have two GPUs, which only the host build can")
    days, base, options = synthetic(20_000), on("gpu").base, ("--part-rows", PART_ROWS, "-k", 2)
    two = {"CUDA_VISIBLE_DEVICES": "0,1"}
    command = Command("run", *days, "--base-dir", base, "--backend", "gpu", *options, env=two)
    command.await_state(lambda: len(drafts(base)) > 10)
    workers = command.workers()
    assert len(workers) == 2
    if loses_a_worker:
        kill(workers[:1])
    command.finish()
    assert ("read and write" in command.stderr) == loses_a_worker
    on("cpu").run(days, part_rows=PART_ROWS, k=2)
    assert_same_results(base, on("cpu").base)
    assert not command.processes()

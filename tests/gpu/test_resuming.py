"""Jobs that are stopped, and then finished by the same backend or by the other."""

import itertools
import signal

import pytest

from clickmill import ResourceError
from clickmill.counts import held
from clickmill.workspace.ledger import Ledger
from tests.support.commands import Command, kill, last_log
from tests.support.same_results import assert_same_results

PART_ROWS = 500


def stop_after(monkeypatch, is_counted, steps):
    """After so many steps of this kind, recording the next one fails as on a full disk."""
    right, count = Ledger.record, itertools.count()

    def record(ledger, key, receipt):
        if any(map(is_counted, receipt.files)) and next(count) >= steps:
            raise OSError(28, "No space left on device")
        right(ledger, key, receipt)

    monkeypatch.setattr(Ledger, "record", record)


def is_staged(path):
    return "scratch" in path.parts and path.suffix in (".part", ".counts")


def is_draft(path):
    return path.suffix == ".draft"


@pytest.mark.parametrize(("first", "second"), [("cpu", "gpu"), ("gpu", "cpu"), ("gpu", "gpu")])
@pytest.mark.parametrize(
    ("form", "is_counted", "is_fixed"),
    [
        ("text", is_staged, False),
        ("text", is_draft, False),
        ("text", is_draft, True),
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
        # The client records one step for a whole gzip day that the CPU's workers read.
        stop_after(patch, is_counted, 1 if (first, form) == ("cpu", "gzip") else 3)
        with pytest.raises(ResourceError, match="No space"):
            on(first, "both").prepare(days, **options)
    assert on(second, "both").run(k=2).prepare.backend == second
    assert form == "gzip" or "steps were done before" in last_log(on(first, "both").base)
    assert_same_results(on(first, "both").base, on("cpu").base)
    assert on(first, "both").run().cluster.reused


def test_rows_that_vanish_from_the_gpu_are_parsed_again(on, synthetic, monkeypatch):
    right, turn = held.take, itertools.count()
    monkeypatch.setattr(held, "take", lambda *given: right(*given) if next(turn) % 2 else None)
    for backend in "cpu", "gpu":
        on(backend).prepare(synthetic(3000, "gzip"), part_rows=PART_ROWS)
    assert " read and write: " in last_log(on("gpu").base)
    assert_same_results(on("gpu").base, on("cpu").base)


def drafts(base):
    return list(base.glob(".clickmill/drafts/prepare/*.draft"))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 75)])
def test_job_goes_on_after_a_signal(on, synthetic, number, status):
    days, base = synthetic(50_000), on("gpu").base
    command = Command("prepare", *days, "--base-dir", base, "--gpus", 1, "--part-rows", PART_ROWS)
    command.await_state(lambda: len(drafts(base)) > 50)
    command.process.send_signal(number)
    command.finish(status)
    on("gpu").prepare()
    log = last_log(base)
    assert "steps were done before" in log
    assert " count: " not in log
    on("cpu").prepare(days, part_rows=PART_ROWS)
    assert_same_results(base, on("cpu").base)


@pytest.mark.slow
@pytest.mark.parametrize("loses_a_worker", [False, True])
def test_two_gpus_each_write_the_rows_that_they_hold(on, synthetic, is_real, loses_a_worker):
    if is_real:
        pytest.skip("pretends to have two GPUs, which only the host build can")
    days, base, options = synthetic(50_000), on("gpu").base, ("--part-rows", PART_ROWS, "-k", 2)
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

"""Whole jobs on the GPU backend. The CPU's result is the oracle."""

import gzip
import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, ResourceError
from clickmill.jobs import cluster, tasks
from tests.support import oracle
from tests.support.commands import clickmill_command, contents, last_log
from tests.support.rows import as_text, make_rows, with_cell, write, write_hub, write_text

ROWS = make_rows(90)


def assert_same_results(found, expected):
    assert contents(found, ["transform", "stats.json"]) == contents(
        expected, ["transform", "stats.json"]
    )
    for folder in "crit_parquet", "crit_parquet_unlabelled":
        assert contents(found, [folder]).keys() == contents(expected, [folder]).keys()
        for name in contents(expected, [folder]):
            assert pq.read_table(found / name).equals(pq.read_table(expected / name)), name
    if (expected / "clusters/kmeans.json").exists():
        ours, theirs = (
            json.loads((base / "clusters/kmeans.json").read_text()) for base in (found, expected)
        )
        assert ours["inertia"] == pytest.approx(theirs["inertia"], rel=0.01)
        assert sum(ours["sizes"]) == sum(theirs["sizes"])


def rejected(result):
    return [path.read_text() for path in result.rejected_files]


def test_real_rows_give_the_cpus_results(on, real_data, tmp_path):
    terabyte = gzip.decompress((real_data / "tb_day0_head1000.gz").read_bytes()).splitlines(True)
    days = [write(tmp_path / "day_0.gz", gzip.compress(b"".join(terabyte[:120])))]
    for name, rows in ("kaggle_train_tiny_id_crlf.csv", 50), ("kaggle_deepctr200_floats.csv", 50):
        head = (real_data / name).read_bytes().splitlines(True)[:rows]
        days.append(write(tmp_path / name, b"".join(head)))
    cpu, gpu = on("cpu"), on("gpu")
    results = [each.run(days, min_count=2, part_rows=70, k=4, labels=True) for each in (cpu, gpu)]
    assert [result.prepare.backend for result in results] == ["cpu", "gpu"]
    assert_same_results(gpu.base, cpu.base)


def test_bad_rows_give_the_cpus_errors_and_rejections(on, tmp_path):
    lines = with_cell(ROWS, 7, "C7", b"2.87E+05").splitlines()
    lines[20:20] = b"", b"\t \r", lines[0][:40], lines[1] + b"\t1", b"x" + lines[2], b"1\t2"
    day = write(tmp_path / "day_3", b"\n".join(lines)[:-3])
    cpu, gpu, errors = on("cpu"), on("gpu"), []
    for each in cpu, gpu:
        with pytest.raises(DataError, match="line 7, column C7") as caught:
            each.prepare(day)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    options = {"bad_rows": "skip", "pad_short_rows": True, "min_count": 2, "part_rows": 50}
    expected, found = (each.run(day, **options).prepare for each in (cpu, gpu))
    assert rejected(found) == rejected(expected)
    assert (found.rejected_rows, found.padded_rows) == (
        expected.rejected_rows,
        expected.padded_rows,
    )
    assert min(found.rejected_rows, found.padded_rows) > 0
    assert_same_results(gpu.base, cpu.base)


@pytest.mark.slow
def test_every_real_file_gives_the_cpus_results(on, many_rows, real_data):
    names = "kaggle_train_head10k.tsv", "kaggle_w261_a.csv", "kaggle_test_head10k_nolabel.tsv"
    names += "kaggle_dlrover_spreadsheet_damaged.csv", "tb_day0_head1000.gz"
    cpu, gpu, days = on("cpu"), on("gpu"), [real_data / name for name in names]
    expected, found = (each.run(days, bad_rows="skip").prepare for each in (cpu, gpu))
    assert rejected(found) == rejected(expected) != []
    assert_same_results(gpu.base, cpu.base)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.slow
def test_parquet_days_and_kmeans_cover_every_row(on, many_rows, tmp_path, monkeypatch, is_streamed):
    from clickmill.backends.gpu import kmeans

    if is_streamed:
        monkeypatch.setattr(kmeans, "HELD_SHARE", 0)
        monkeypatch.setattr(cluster, "WORKING_BYTES", 1 << 60)
        monkeypatch.setattr(cluster.sizing, "SMALL_BYTES", 0)
    rows, gpu = make_rows(4003), on("gpu")
    day = write_hub(tmp_path / "day_0", rows, cuts=(3, 1000), row_group_size=700)
    result = gpu.run(day, part_rows=1500, labels=True, solver="native" if is_streamed else None)
    assert ("to scratch files" in last_log(gpu.base)) == is_streamed
    oracle.assert_workspace(gpu.base, rows)
    oracle.assert_stats(gpu.base, {"day_0": rows})
    dense = pq.read_table(gpu.base / "crit_parquet", columns=oracle.DENSE).to_pandas()
    labels, inertia = oracle.nearest(dense, json.loads(result.cluster.path.read_text())["centers"])
    assert result.cluster.inertia == pytest.approx(inertia, rel=1e-5)
    assert result.cluster.sizes == tuple(np.bincount(labels))
    assert pq.read_table(result.cluster.labels)["cluster"].to_pylist() == labels.tolist()


def failing_after(monkeypatch, name, calls):
    """The task runs so many times, and then fails as on a full disk."""
    right, made = getattr(tasks, name), iter(range(calls))

    def task(*arguments):
        if next(made, None) is None:
            raise OSError(28, "No space left on device")
        return right(*arguments)

    task.__module__, task.__qualname__ = tasks.__name__, name
    monkeypatch.setattr(tasks, name, task)


@pytest.mark.parametrize(("first", "second"), [("cpu", "gpu"), ("gpu", "cpu")])
@pytest.mark.parametrize("task", ["stage", "write_part"])
@pytest.mark.slow
def test_either_backend_resumes_the_other(on, many_rows, tmp_path, first, second, task):
    rows, base = make_rows(600), on(first, "both").base
    day = write_text(tmp_path / "day_0", rows)
    with pytest.MonkeyPatch.context() as patch:
        failing_after(patch, task, 3)
        with pytest.raises(ResourceError, match="No space"):
            on(first, "both").prepare(day, part_rows=100, min_count=2)
    assert on(second, "both").run().prepare.backend == second
    assert "steps were done before" in last_log(base)
    oracle.assert_workspace(base, rows, min_count=2)
    oracle.assert_stats(base, {"day_0": rows})
    assert on(first, "both").run().cluster.reused


def test_run_stops_before_any_row_if_the_backends_differ(on, many_rows, tmp_path, monkeypatch):
    from clickmill.backends.gpu import backend

    right = backend.look_up
    monkeypatch.setattr(backend, "look_up", lambda *given: right(*given) + 1)
    with pytest.raises(ResourceError, match='does not agree with the CPU in "look up"'):
        on("gpu").prepare(write_text(tmp_path / "day_0", ROWS))
    assert not list(on("gpu").base.rglob("*.part"))


def test_full_gpu_is_a_plain_error(on, many_rows, tmp_path, monkeypatch):
    from clickmill.backends.gpu import backend

    def allocate(rows, *, labelled):
        if rows == 77:
            raise MemoryError("out_of_memory: CUDA error")
        return right(rows, labelled=labelled)

    right = backend.scratch_block
    monkeypatch.setattr(backend, "scratch_block", allocate)
    with pytest.raises(ResourceError, match=r"(?s)Memory ran out on a GPU.*--part-rows"):
        on("gpu").prepare(write_text(tmp_path / "day_0", ROWS), part_rows=77)


@pytest.mark.slow
def test_command_starts_gpu_workers_and_says_what_runs_where(tmp_path, is_real):
    day = write(tmp_path / "day_0", as_text(ROWS))
    ran = clickmill_command("run", day, "--base-dir", tmp_path / "work", "--gpus", 1, "--json")
    assert "Backend: gpu." in ran.stderr
    assert ("simulator" in ran.stderr) == (not is_real)
    assert is_real or "Without cuDF, Parquet is read and written on the CPU" in ran.stderr
    assert json.loads(ran.stdout)["cluster"]["backend"] == "gpu"
    oracle.assert_workspace(tmp_path / "work", ROWS)
    assert not ran.processes()


def test_doctor_compares_every_step():
    report = json.loads(clickmill_command("doctor", "--gpus", 1, "--json").stdout)
    [gpu] = report["gpus"]
    assert {"parse text", "count", "merge counts", "look up", "KMeans"} <= gpu["differences"].keys()
    assert report["healthy"]
    assert report["versions"]["numba-cuda"]


@pytest.mark.hardware
@pytest.mark.parametrize("algorithm", ["kmeans", "dbscan"])
def test_cuml_on_all_gpus_gives_the_cpus_clusters(tmp_path, algorithm):
    pytest.importorskip("cuml.dask", reason="needs the extra gpu-cu12 or gpu-cu13")
    found = []
    for name, options in ("cpu", {"backend": "cpu"}), ("gpu", {"solver": "cuml"}):
        clickmill.synth(base_dir=tmp_path / name, rows=50_000)
        options |= {"algorithm": algorithm, "part_rows": 5000}
        options |= {"eps": 1.0} if algorithm == "dbscan" else {}
        found.append(clickmill.run(base_dir=tmp_path / name, **options).cluster)
    assert re.search("Solver: cuml|^.{20}cuML finds", last_log(tmp_path / "gpu"), re.MULTILINE)
    assert found[0].sizes == found[1].sizes or algorithm == "kmeans"
    assert_same_results(tmp_path / "gpu", tmp_path / "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvtabular", "dlrm", "torchrec", "bars-x4", "hash", "raw"])
def test_each_recipe_gives_the_cpus_rows(on, tmp_path, recipe):
    day, cpu, gpu = write_text(tmp_path / "day_0", ROWS[:60]), on("cpu"), on("gpu")
    results = [each.prepare(day, recipe=recipe, part_rows=35) for each in (cpu, gpu)]
    assert [result.backend for result in results] == ["cpu", "gpu"]
    assert_same_results(gpu.base, cpu.base)

"""Whole jobs give the same results on the GPU backend as on the CPU."""

import bz2
import gc
import gzip
import json
import shutil
import sys
import zipfile
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import clickmill
from clickmill import DataError, ResourceError
from clickmill.backends import BackendSettings, parity
from clickmill.backends.gpu import counting, devices, kmeans
from clickmill.backends.gpu.backend import GpuBackend
from clickmill.criteo import CRITEO
from clickmill.jobs.cluster import needs
from clickmill.jobs.cluster.sample import SAMPLE_ROWS
from clickmill.runtime.backend_choice import ON_HOST_NOTE
from tests.support import strict_device
from tests.support.commands import Command, clickmill_command, contents, last_log, write_times
from tests.support.rows import write_text
from tests.support.same_results import assert_same_results, on_both
from tests.support.segments import planted_rows

SPILLED = "Rows that did not fit the GPU's memory waited in scratch files."
STREAMED = "Rows that did not fit the GPU's memory were sent to it in each pass."
SMALL_LIMIT = 80_000_000
"""This leaves room for one task with 16,000 rows, and for fewer than a million waiting rows."""
MILLION = 1_000_000


def fallbacks(result):
    return [sentence for sentence in result.fallbacks if sentence != ON_HOST_NOTE]


def traffic_of(job):
    """Returns the job's result, and the bytes that went to the device and came back."""
    traffic = devices.open_device(0).traffic
    before = traffic.uploaded, traffic.downloaded
    return job(), traffic.uploaded - before[0], traffic.downloaded - before[1]


def refuse_to_hold(monkeypatch):
    """Fails the test if any rows are cached on the GPU, except the parity check's sample."""

    def hold_codes(backend, name, codes):
        assert name.name == "sample", "Rows were held."
        return False

    monkeypatch.setattr(GpuBackend, "cache_codes", hold_codes)


def distinct_values(day):
    names = list(CRITEO.fields(labelled=True))
    table = csv.read_csv(
        day,
        csv.ReadOptions(column_names=names),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
    )
    return sum(len(table[name].unique()) for name in CRITEO.features)


def test_real_rows_give_the_cpus_results(on, real_data):
    result = on_both(on, "run", real_data / "kaggle_train_head10k.tsv", labels=True)
    assert fallbacks(result.prepare) == fallbacks(result.cluster) == []


@pytest.mark.slow
@pytest.mark.gpu_check
def test_real_files_of_every_format_give_the_cpus_results(on, real_data):
    names = "kaggle_w261_a.csv", "kaggle_test_head10k_nolabel.tsv", "tb_day0_head1000.gz"
    names += "kaggle_train_tiny_id_crlf.csv", "kaggle_deepctr200_floats.csv"
    days = [real_data / name for name in (*names, "kaggle_dlrover_spreadsheet_damaged.csv")]
    assert on_both(on, "run", days, bad_rows="skip", part_rows=3000).prepare.rejected_rows


@pytest.mark.slow
@pytest.mark.gpu_check
def test_text_as_people_save_it_gives_the_cpus_results(on, synthetic, tmp_path):
    lines = synthetic(3000)[0].read_bytes().splitlines(True)
    header = "\t".join(CRITEO.fields(labelled=True)).encode() + b"\n"
    pieces = [b"".join(lines[first::5]) for first in range(5)]
    forms = {
        "a.csv": b"A title\n" + (header + pieces[0]).replace(b"\t", b";").replace(b"\n", b"\r\n\n"),
        "b.txt": (header + pieces[1]).decode().encode("utf-16"),
        "c.bz2": bz2.compress(pieces[2].upper()),
        "d.gz": gzip.compress(pieces[3].rstrip(b"\n")),
    }
    (folder := tmp_path / "days").mkdir()
    for name, content in forms.items():
        (folder / name).write_bytes(content)
    with zipfile.ZipFile(folder / "e.zip", "w") as archive:
        archive.writestr("e", pieces[4])
    assert on_both(on, "run", folder, part_rows=250, min_count=2).rows == len(lines)


def test_bad_rows_give_the_cpus_errors_and_rejections(on, synthetic, tmp_path):
    lines = synthetic(3000)[0].read_bytes().splitlines()[:90]
    cells = lines[6].split(b"\t")
    lines[6] = b"\t".join([*cells[:20], b"2.87E+05", *cells[21:]])
    lines[20:20] = b"", b"\t \r", b"\t" * 39, lines[1] + b"\t1", b"x" + lines[2], b"1\t2"
    (day := tmp_path / "day_3").write_bytes(b"\n".join(lines)[:-3])
    errors = []
    for backend in "cpu", "gpu":
        with pytest.raises(DataError, match="line 7, column C7") as caught:
            on(backend).prepare(day)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    options = {"bad_rows": "skip", "pad_short_rows": True, "min_count": 2, "part_rows": 50}
    result = on_both(on, "run", day, **options).prepare
    assert (result.rejected_rows, result.padded_rows) == (4, 1)


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize("recipe", ["nvtabular", "dlrm", "torchrec", "bars-x4", "hash", "raw"])
def test_each_recipe_gives_the_cpus_files(on, synthetic, recipe):
    assert not fallbacks(on_both(on, "prepare", synthetic(3000), recipe=recipe, part_rows=1700))


def test_own_recipe_with_flags_and_nulls_gives_the_cpus_files(on, synthetic, tmp_path):
    (recipe := tmp_path / "own.toml").write_text(
        '[dense]\nmissing_flag = true\n[categorical]\nmissing = "null"\nrare_buckets = 3\n'
        '[columns.I2]\nsteps = [{ op = "log" }]\nkeep_nulls = true\n'
    )
    result = on_both(on, "prepare", synthetic(3000), recipe=recipe)
    table = pq.read_table(result.parquet)
    assert table["I2"].null_count == sum(table["I2_missing"].to_pylist()) > 0


def test_stats_alone_keeps_no_rows(on, synthetic, monkeypatch):
    refuse_to_hold(monkeypatch)
    assert on_both(on, "stats", synthetic(3000), part_rows=1700).rows == 6000


@pytest.mark.extended
@pytest.mark.gpu_check
def test_a_million_rows_stay_on_the_device(on, synthetic):
    """Besides the text, only counts, dictionaries and pages are copied to or from the GPU.

    The rows for KMeans are uploaded once.
    """
    days, cpu, gpu = synthetic(MILLION // 2), on("cpu"), on("gpu")
    text_bytes = sum(day.stat().st_size for day in days)
    expected = cpu.run(days, part_rows=800_000, labels=True).cluster
    comparing = partial(parity.compare, BackendSettings("gpu"))
    _, checked_up, checked_down = traffic_of(lambda: comparing(parity.CUPY_STEPS))

    result, up, down = traffic_of(lambda: gpu.prepare(days, part_rows=800_000))
    assert not fallbacks(result)
    distinct = sum(map(distinct_values, days))  # Each day is one part.
    paths = [*result.parquet.iterdir(), *(gpu.base / ".clickmill/residuals").iterdir()]
    page_bytes = sum(pq.read_metadata(path).row_group(0).total_byte_size for path in paths)
    assert text_bytes < up < checked_up + text_bytes + 8 * distinct
    assert 11 * distinct < down < checked_down + 12 * distinct + page_bytes
    assert (up - text_bytes) / MILLION < 20
    assert down / MILLION < 100

    found, up, down = traffic_of(lambda: gpu.run(labels=True).cluster)
    assert_same_results(gpu.base, cpu.base)
    assert found.sizes == pytest.approx(expected.sizes, abs=MILLION / 100)
    # Each row has 52 bytes. The rest is mostly the sample, which each of 12 starts uploads.
    assert 52 < up / MILLION < 110
    # The profiles' sample comes back once, however many rows there are.
    assert (down - 52 * SAMPLE_ROWS) / MILLION < 15


@pytest.mark.extended
@pytest.mark.parametrize("host_streams", [pytest.param(False, marks=pytest.mark.gpu_check), True])
def test_a_million_rows_spill_within_a_small_budget(
    on, synthetic, monkeypatch, is_real, host_streams
):
    monkeypatch.setattr(counting, "ENTRIES_PER_ROW", 2)  # Then the table overflows in every part.
    if host_streams:
        monkeypatch.setattr(needs, "WORKING_BYTES", 1 << 60)
        monkeypatch.setattr(needs.sizing, "SMALL_BYTES", 0)
    gc.collect()
    strict_device.memory.peak = 0
    limit = {"device_memory_limit": SMALL_LIMIT}
    options = {"part_rows": 16_000, "labels": True, "k": 3, "n_init": 2}
    result = on_both(on, "run", synthetic(MILLION // 2), gpu_options=limit, **options)
    assert (fallbacks(result.prepare), fallbacks(result.cluster)) == ([SPILLED], [STREAMED])
    assert ("to scratch files" in last_log(on("gpu").base)) == host_streams
    gc.collect()
    if not is_real:
        assert SMALL_LIMIT // 2 < strict_device.memory.peak < SMALL_LIMIT
        assert sum(strict_device.memory.sizes.values()) == 0

    found = json.loads(result.cluster.path.read_text())
    table = pq.read_table(result.prepare.parquet, columns=["label", *CRITEO.dense])
    rows = np.column_stack([table[name].to_numpy() for name in CRITEO.dense])
    squares = np.stack([((rows - center) ** 2).sum(axis=1) for center in found["centers"]])
    labels = pq.read_table(result.cluster.labels)["cluster"].to_numpy()
    np.testing.assert_allclose(np.choose(labels, squares), squares.min(axis=0), rtol=1e-5)
    assert found["inertia"] == pytest.approx(squares.min(axis=0).sum(), rel=1e-6)
    assert found["sizes"] == np.bincount(labels).tolist()
    clicks = np.bincount(labels, table["label"].to_numpy())
    assert [profile["clicks"] for profile in found["profiles"]] == clicks.tolist()


@pytest.mark.slow
@pytest.mark.gpu_check
def test_limit_chooses_the_size_of_parts_or_is_refused(on, synthetic):
    gpu, day = on("gpu"), synthetic(MILLION // 2)[0]
    assert gpu.plan(day, device_memory_limit="100MB").parts >= 20
    with pytest.raises(ResourceError, match=r"(?s)needs 80.0 MB.*Raise --device-memory-limit, or"):
        gpu.prepare(day, device_memory_limit="10MB")
    with pytest.raises(ResourceError, match=r"(?s)90,000 rows.*lower --part-rows"):
        gpu.prepare(day, device_memory_limit=SMALL_LIMIT, part_rows=90_000)
    gpu.prepare(synthetic(3000))
    assert gpu.cluster(device_memory_limit=SMALL_LIMIT, k=2).backend == "gpu"


def test_rows_go_to_scratch_if_other_programs_fill_the_gpu_and_the_host_is_small(
    on, synthetic, monkeypatch
):
    on("gpu").prepare(synthetic(3000))
    monkeypatch.setattr(needs, "WORKING_BYTES", 1 << 60)
    monkeypatch.setattr(needs.sizing, "SMALL_BYTES", 0)
    on("gpu").cluster(k=2)
    assert "to scratch files" not in last_log(on("gpu").base)
    monkeypatch.setattr(devices.open_device(0), "free_bytes", lambda: 100_000)
    result = on("gpu").cluster(k=3, device_memory_limit="1.23GB")
    assert "to scratch files" in last_log(on("gpu").base)
    assert fallbacks(result) == [STREAMED]


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize("form", ["text", "gzip", "parquet"])
def test_fixed_transform_reads_and_writes_in_one_task(on, synthetic, monkeypatch, form):
    days = synthetic(3000, form)
    fitted = on("cpu", "fitted").prepare(days[0], min_count=2).transform
    refuse_to_hold(monkeypatch)
    result = on_both(on, "run", days, transform=fitted, part_rows=1100)
    stages = [
        line.split(" ", 2)[2].partition(":")[0] for line in last_log(on("gpu").base).splitlines()
    ]
    assert stages.count("read and write") == 1
    assert not {"read", "write"} & set(stages)
    assert result.rows == 6000


def test_new_day_and_new_fit_need_no_staging(on, synthetic):
    first, second = synthetic(3000)
    on_both(on, "prepare", first, fit_days="0", part_rows=1100)
    for inputs, options in (second, {}), ((), {"min_count": 3}):
        on_both(on, "prepare", inputs, **options)
        assert " read and write: " in last_log(on("gpu").base)
        assert " read: " not in last_log(on("gpu").base)


def test_lost_counts_cost_no_parquet(on, synthetic):
    gpu, days = on("gpu"), synthetic(3000)
    gpu.prepare(days, transform=on("cpu").prepare(days).transform)
    before = write_times(gpu.base / "crit_parquet")
    shutil.rmtree(gpu.base / ".clickmill/counts")
    _, _, down = traffic_of(gpu.prepare)
    _, _, with_pages = traffic_of(lambda: on("gpu", "other").prepare(days))
    assert down < with_pages - 20 * 6000
    assert write_times(gpu.base / "crit_parquet") == before


@pytest.mark.slow
def test_sweep_and_saved_centers_give_the_cpus_metrics(on, synthetic):
    result = on_both(on, "run", synthetic(3000), k="2-4", part_rows=1100)
    ours, theirs = (
        json.loads((on(b).base / "clusters/kmeans.json").read_text()) for b in ("gpu", "cpu")
    )
    for found, expected in zip(ours["sweep"]["fits"], theirs["sweep"]["fits"], strict=True):
        for figure in "inertia", "davies_bouldin", "silhouette":
            assert found[figure] == pytest.approx(expected[figure], rel=0.01)
    other = on("gpu", "other")
    other.prepare(synthetic(3000), transform=result.prepare.transform)
    assert other.cluster(centers=result.cluster.path).sizes == result.cluster.sizes


def test_categories_and_flags_give_the_cpus_clusters(on, tmp_path):
    day = write_text(tmp_path / "day_0", planted_rows(2000)[0])
    options = {"k": 4, "columns": "I1,I2,C1,C2,C3,C7", "missing": "flag", "labels": True}
    on_both(on, "run", day, part_rows=900, **options)
    labels = "clusters/kmeans-labels"
    assert contents(on("gpu").base, [labels]) == contents(on("cpu").base, [labels]) != {}


def test_native_dbscan_says_that_the_cpu_did_it(on, synthetic):
    options = {"algorithm": "dbscan", "eps": 1.0}
    result = on_both(on, "run", synthetic(3000), gpu_options={"solver": "native"}, **options)
    assert contents(on("gpu").base, ["clusters"]) == contents(on("cpu").base, ["clusters"])
    assert result.cluster.fallbacks[-1] == "The CPU ran DBSCAN, as --solver native was given."
    assert result.cluster.fallbacks[-1] in last_log(on("gpu").base)


def test_run_stops_before_any_row_if_the_backends_differ(on, synthetic, monkeypatch):
    right = counting._label_counts
    monkeypatch.setattr(counting, "_label_counts", lambda rows, clicks: right(rows, clicks + 1))
    with pytest.raises(ResourceError, match='does not agree with the CPU in "parse text"'):
        on("gpu").prepare(synthetic(3000))
    assert not list(on("gpu").base.rglob("*.counts"))
    on("cpu", "gpu").prepare(synthetic(3000))
    monkeypatch.setattr(kmeans.DeviceMatrix, "take", lambda *_: np.zeros((1, 13), np.float32))
    with pytest.raises(ResourceError, match='does not agree with the CPU in "KMeans"'):
        on("gpu").cluster()


def test_full_gpu_is_a_plain_error(on, synthetic, monkeypatch):
    def count(device, rows, *others, **options):
        if len(rows) == 3000:
            raise MemoryError("out_of_memory: CUDA error")
        return right(device, rows, *others, **options)

    right = counting.count_part
    monkeypatch.setattr(counting, "count_part", count)
    with pytest.raises(ResourceError, match=r"(?s)Memory ran out on a GPU.*--device-memory-limit"):
        on("gpu").prepare(synthetic(3000))


def test_one_gpu_loads_neither_dask_nor_cudf_for_text(synthetic, tmp_path, is_real):
    program = [sys.executable, "-X", "importtime", "-m", "clickmill"]
    run = "run", *synthetic(3000), "--base-dir", tmp_path, "--gpus", 1
    ran = Command(*run, program=program).finish()
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "pyarrow" in loaded
    assert not {"dask", "distributed", "pylibcudf", "numba.cuda"} & loaded
    assert "Backend: gpu." in ran.stderr
    assert (ON_HOST_NOTE in ran.stdout) == (not is_real)
    assert not ran.processes()


def test_doctor_compares_every_step(is_real):
    report = json.loads(clickmill_command("doctor", "--gpus", 1, "--json").stdout)
    [gpu] = report["gpus"]
    assert {"parse text", "count", "write Parquet", "KMeans"} <= gpu["differences"].keys()
    assert (report["healthy"], report["simulated"]) == (True, not is_real)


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
    assert found[0].sizes == found[1].sizes or algorithm == "kmeans"
    assert_same_results(tmp_path / "gpu", tmp_path / "cpu")

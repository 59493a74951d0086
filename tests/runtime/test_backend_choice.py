"""The right backend is chosen and explained, on a machine that has no real GPU."""

import json
import os
import subprocess
import sys

import pytest

import clickmill
from clickmill.backends.gpu.budget import Budget
from clickmill.backends.gpu.probe import Gpu, ProbeResult
from clickmill.jobs.cluster.solver import cuml_obstacle
from clickmill.runtime import backend_choice, sizing
from clickmill.runtime.settings import RuntimeSettings
from tests.support.commands import clickmill_command, last_log
from tests.support.rows import make_rows, write, write_text

NO_DRIVER = "cudaErrorInsufficientDriver: CUDA driver version is insufficient"
GB = 10**9

CHOOSE_WITH_DRIVER = """
import json, pathlib, sys
from clickmill.runtime import backend_choice
from clickmill.runtime.settings import RuntimeSettings
backend_choice.DRIVER_FILE = pathlib.Path.cwd()
sys.path.insert(0, str(pathlib.Path.cwd()))
chosen = backend_choice.choose_locally(RuntimeSettings(backend="auto"))
print(json.dumps([chosen.backend, chosen.is_warning, chosen.reason]))
"""


@pytest.fixture
def day(tmp_path):
    return write_text(tmp_path / "day_0", make_rows(20))


@pytest.fixture
def cards(monkeypatch):
    """Makes the GPU probe report eight GPUs, or those that are set as visible."""

    def look(visible, *_):
        ids = visible.split(",") if visible else map(str, range(8))
        gpus = tuple(Gpu(each, "A100", 80 * GB) for each in ids)
        return ProbeResult(gpus=gpus, libraries=("cuDF", "Dask-CUDA", "RMM"))

    monkeypatch.setattr(backend_choice.environment, "obstacle", lambda: None)
    monkeypatch.setattr(backend_choice, "_probe", look)
    monkeypatch.setattr(
        backend_choice.probe, "examine", lambda **_: look(os.environ.get("CUDA_VISIBLE_DEVICES"))
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_gpu_that_is_asked_for_and_missing_fails_before_anything_is_written(base, day):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    ran = clickmill_command(
        "run", day, "--base-dir", base, "--backend", "gpu", status=1, env=hidden
    )
    assert "is not installed" in ran.stderr or "CUDA_VISIBLE_DEVICES is empty" in ran.stderr
    assert not base.exists()
    clickmill_command("doctor", "--backend", "gpu", status=1, env=hidden)
    report = json.loads(clickmill_command("doctor", "--json", env=hidden).stdout)
    assert (report["gpus"], report["healthy"]) == ([], True)
    assert 0 < report["cores"] <= os.cpu_count()


@pytest.mark.usefixtures("client")
def test_workers_without_a_gpu_are_named(mill, base, day):
    with pytest.raises(clickmill.ResourceError, match=r"on worker tcp://127\.0\.0\.1"):
        mill.prepare(day, backend="gpu")
    assert mill.prepare(day).backend == "cpu"
    assert "Backend: cpu. No GPU can be used: on worker" in last_log(base)


@pytest.mark.parametrize(
    ("on_use", "words"),
    [
        (f"raise RuntimeError({NO_DRIVER!r})", "there is no NVIDIA driver"),
        ("import os; os.abort()", "a trial on the GPU crashed"),
    ],
)
def test_library_that_imports_but_does_not_work_is_no_gpu(tmp_path, on_use, words):
    write(tmp_path / "cupy.py", f"def __getattr__(name):\n    {on_use}\n".encode())
    # A process probes the GPUs only once, so each case needs a new one.
    output = subprocess.check_output([sys.executable, "-c", CHOOSE_WITH_DRIVER], cwd=tmp_path)
    backend, is_warning, reason = json.loads(output)
    assert (backend, is_warning) == ("cpu", True)
    assert words in reason


def test_host_build_is_never_taken_for_a_gpu(monkeypatch):
    monkeypatch.setenv("CLICKMILL_CUDA_ON_HOST", "1")
    assert backend_choice.choose_locally(RuntimeSettings(backend="auto")).backend == "cpu"


@pytest.mark.parametrize(
    ("granted", "options", "ids"),
    [
        (None, {}, "01234567"),
        ("2,3", {}, "23"),
        ("2,3,5", {"gpus": 2}, "23"),
        ("2,3,5", {"gpus": ("5", "2")}, "52"),
        (None, {"gpus": ("6",)}, "6"),
        (None, {"workers": 3}, "012"),
    ],
)
def test_each_allocated_gpu_gets_one_worker(cards, monkeypatch, granted, options, ids):
    if granted:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", granted)
    chosen = backend_choice.choose_locally(RuntimeSettings(backend="auto", **options))
    assert [gpu.id for gpu in chosen.gpus] == list(ids)
    assert str(chosen) == f"Backend: gpu. It runs on {len(ids)} x A100 (80.0 GB)."


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gpus": "0,2"}, clickmill.UsageError, "grants only 2,3"),
        ({"gpus": 3}, clickmill.ResourceError, "asks for 3, and CUDA shows 2 GPUs"),
        ({"gpus": 0}, clickmill.UsageError, "a number of GPUs, or a list"),
        ({"gpus": "2,2"}, clickmill.UsageError, "a number of GPUs, or a list"),
        ({"gpus": 1, "backend": "cpu"}, clickmill.UsageError, "--gpus needs a GPU"),
        ({"solver": "cuml", "backend": "cpu"}, clickmill.UsageError, "--solver cuml needs a GPU"),
        ({"device_memory_limit": "9GB", "backend": "cpu"}, clickmill.UsageError, "needs a GPU"),
        ({"ucx": "nvlink", "trusted_network": "all"}, clickmill.ResourceError, "distributed-ucxx"),
        ({"ucx": "tcp"}, clickmill.UsageError, "nvlink, infiniband"),
        ({"gpus": 1, "scheduler": "tcp://127.0.0.1:1"}, clickmill.UsageError, "Leave one"),
    ],
)
def test_gpu_options_that_cannot_be_met_are_refused(
    cards, monkeypatch, base, options, error, words
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with pytest.raises(error, match=words):
        clickmill.run(base_dir=base, **options)


@pytest.mark.parametrize(
    ("granted", "options", "index"),
    [
        ("5", {}, 0),
        ("2,3,5", {"gpus": ("5",)}, 2),
        ("2,3,5", {"workers": 1}, 0),
        (None, {"gpus": ("6",)}, 6),
        (None, {"gpus": ("GPU-1f",)}, None),
        ("2,3", {}, None),
        ("5", {"solver": "cuml"}, None),
        ("5", {"rmm_pool_size": GB}, None),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "gpu"])
def test_one_gpu_needs_no_cluster(cards, monkeypatch, granted, options, index, backend):
    if granted:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", granted)
    settings = RuntimeSettings(backend=backend, **options)
    assert backend_choice.choose_locally(settings, allow_in_process=True).in_process_gpu == index
    assert backend_choice.choose_locally(settings).in_process_gpu is None


def test_job_in_this_process_is_refused_a_gpu_that_it_cannot_see(cards, monkeypatch):
    assert backend_choice.choose_locally(
        RuntimeSettings(backend="gpu", gpus=1), allow_in_process=True
    ).gpus
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(clickmill.UsageError, match="grants only 2"):
        backend_choice.choose_locally(
            RuntimeSettings(backend="gpu", gpus=("3",)), allow_in_process=True
        )


def test_threads_follow_the_cores_and_the_memory():
    def threads(limit, cores):
        return sizing.gpu_capacity(limit, cores, 8, Budget(64 * GB), None).slots // 8

    assert [threads(500 * GB, cores) for cores in (1, 32, 128, 512)] == [2, 4, 16, 32]
    assert threads(16 * GB, 256) == 2
    with pytest.raises(clickmill.ResourceError, match="lower --gpus"):
        threads(8 * GB, 256)


def test_cuml_is_refused_unless_the_rows_fit():
    node = backend_choice.BackendChoice("gpu", "", (Gpu("0", "A100", 80 * GB),) * 8, ("cuML",))
    assert cuml_obstacle(node, 195_000_000, 13) is None
    assert "have room for" in cuml_obstacle(node, 4_373_472_329, 13)
    assert "not installed" in cuml_obstacle(
        backend_choice.BackendChoice("gpu", "", node.gpus), 10, 13
    )

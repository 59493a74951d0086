"""Dask-CUDA's real cluster and workers start correctly, with only NVML's answers simulated."""

import contextlib
import inspect
import os
import socket
import sys

import psutil
import pytest

from clickmill.backends.gpu.probe import Gpu
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.cuda_workers import CudaWorkerConfig, CudaWorkers, _transport_options
from clickmill.runtime.dask_config import CLUSTER_OPTIONS
from clickmill.runtime.executors.slurm import SlurmExecutor
from clickmill.runtime.monitor import Monitor
from clickmill.runtime.nccl import confine_on_cluster
from clickmill.runtime.progress import Progress
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm import node_workers
from clickmill.runtime.slurm.network import tls_options
from clickmill.runtime.slurm.rank_info import RankInfo
from clickmill.runtime.slurm.rendezvous import Rendezvous
from clickmill.runtime.tls import Credentials
from tests.support.commands import wait_until
from tests.support.listeners import assert_closed_to_strangers, listeners

CONFIGS = [
    CudaWorkerConfig(("2", "3"), 4, 0.25, ()),
    CudaWorkerConfig(("0",), 2, 8_000_000_000, ("nvlink", "infiniband")),
    CudaWorkerConfig(("0",), 2, None, ("auto",)),
]

# Each simulated GPU has affinity to every core but the allocated one, as in dask-cuda's issues 1358
# and 1381.
CARDS = """
import os
from dask_cuda import cuda_worker, local_cuda_cluster, utils, worker_common
for module in cuda_worker, local_cuda_cluster, utils, worker_common:
    module.has_device_memory_resource = lambda *_, **__: True
    module.get_device_total_memory = lambda *_, **__: 80 * 10**9
    module.get_n_gpus = lambda: 2
    module.get_cpu_affinity = lambda _: eval(os.environ["NEAR_CORES"])
"""


@pytest.mark.parametrize("config", CONFIGS)
def test_cluster_options_are_named_parameters(config):
    from dask_cuda import LocalCUDACluster
    from dask_cuda.initialize import initialize
    from distributed import LocalCluster, Nanny

    takers = LocalCUDACluster, LocalCluster, Nanny
    named = {name for each in takers for name in inspect.signature(each).parameters}
    assert config.cluster_options("folder", Credentials.generate()).keys() <= named
    inspect.signature(initialize).bind(**_transport_options(config.ucx))


@pytest.mark.parametrize("config", CONFIGS)
def test_worker_command_is_understood(config):
    from dask_cuda.cli import worker

    command = config.worker_command("a folder")
    assert command[:6] == [sys.executable, "-P", "-m", "dask", "cuda", "worker"]
    found = worker.make_context("worker", command[6:]).params
    # An unknown flag would land in one of these.
    assert (found["scheduler"], found["preload_argv"]) == (None, ())
    assert (found["nthreads"], found["local_directory"]) == (config.threads, "a folder")
    assert found["rmm_pool_size"] == (config.pool_size and str(config.pool_size))
    assert bool(found["rmm_allocator_external_lib_list"]) == bool(config.pool_size)
    assert bool(found["enable_nvlink"]) == ("nvlink" in config.ucx)


@pytest.fixture
def one_core():
    granted = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(granted)])
    yield min(granted), sorted(granted)[1:]
    os.sched_setaffinity(0, granted)


@pytest.mark.parametrize("near_cores_exist", [True, False])
def test_each_gpu_gets_a_worker_on_the_allocated_cores(
    tmp_path, monkeypatch, one_core, near_cores_exist
):
    core, others = one_core
    (tmp_path / "sitecustomize.py").write_text(CARDS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NEAR_CORES", str(others if near_cores_exist else [1000]))

    def facts(dask_worker):
        first = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
        return first, dask_worker.state.nthreads, type(dask_worker.data).__name__

    log = tmp_path / "workers.log"
    with contextlib.closing(CudaWorkers(CudaWorkerConfig(("2", "3"), 3, None, ()), log)) as workers:
        client = workers.connect(300)
        client.wait_for_workers(2, timeout=60)
        expected = [("2", 3, "DeviceHostFile"), ("3", 3, "DeviceHostFile")]
        assert sorted(client.run(facts).values()) == expected
        for address in client.nthreads():
            task = client.submit(os.sched_getaffinity, 0, workers=[address], pure=False)
            assert task.result() == {core}
        started = psutil.Process().children(recursive=True)
        assert {host for host, _ in listeners(started)} == {"127.0.0.1"}
        # The listeners are the scheduler, two workers and their nannies.
        assert_closed_to_strangers(started, 5)
    assert ("affinity for GPU failed" in log.read_text()) == (not near_cores_exist)
    wait_until(lambda: all(_has_ended(process) for process in started))


def test_slurm_ranks_workers_join_over_tls(tmp_path, monkeypatch):
    """The real `dask cuda worker` runs the whole command line of a rank with two GPUs."""
    from distributed import Client, LocalCluster, Security

    (tmp_path / "sitecustomize.py").write_text(CARDS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NEAR_CORES", "[0]")
    cards = tuple(Gpu(each, "A100", 80 * 10**9) for each in "23")
    monkeypatch.setattr(
        node_workers, "choose_locally", lambda _: BackendChoice("gpu", "", cards, ("Dask-CUDA",))
    )
    meeting = Rendezvous(tmp_path / "a launch")
    meeting.create()
    workers = node_workers.NodeWorkers(
        RankInfo("launch", 0, 1, (), "node"), RuntimeSettings(backend="gpu")
    )
    options = CLUSTER_OPTIONS | {"protocol": "tls://", "security": Security(**tls_options(meeting))}
    with (
        LocalCluster(n_workers=0, **options) as cluster,
        Client(cluster) as client,
        contextlib.closing(workers),
    ):
        workers.ensure_running(meeting, cluster.scheduler_address, "127.0.0.2")
        client.wait_for_workers(2, timeout=120)
        assert all(address.startswith("tls://127.0.0.2:") for address in client.nthreads())
        first = client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"][0])
        assert sorted(first.values()) == ["2", "3"]
        executor = SlurmExecutor(RuntimeSettings(client), Monitor(), Progress(quiet=True))
        assert executor.capacity(None).part_rows == 800_000
        started = psutil.Process().children(recursive=True)
        assert {host for host, _ in listeners(started)} == {"127.0.0.2"}
        assert_closed_to_strangers(started, 4)  # The listeners are two workers and their nannies.
    wait_until(lambda: all(_has_ended(process) for process in started))


def test_nccl_listens_on_loopback_and_drops_a_client_without_its_magic(tmp_path, monkeypatch):
    """The real NCCL opens its first listener in the scheduler, and needs no GPU for that."""
    (tmp_path / "sitecustomize.py").write_text(CARDS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NEAR_CORES", "[0]")

    def open_listener():
        from raft_dask.common.nccl import nccl

        nccl.get_unique_id()

    config = CudaWorkerConfig(("0",), 1, None, ())
    with contextlib.closing(CudaWorkers(config, tmp_path / "workers.log")) as workers:
        client = workers.connect(300)
        started = psutil.Process().children(recursive=True)
        before = set(listeners(started))
        confine_on_cluster(client, None)
        client.run_on_scheduler(open_listener)
        [address] = set(listeners(started)) - before
        assert address[0] == "127.0.0.1"
        with socket.create_connection(address, 60) as connection:
            connection.sendall(bytes(64))
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        assert address in listeners(started)


def _has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_cluster_that_cannot_start_is_a_plain_error(tmp_path):
    from clickmill import ResourceError

    config, log = CudaWorkerConfig(("no such GPU",), 2, None, ()), tmp_path / "workers.log"
    workers = CudaWorkers(config, log)
    with contextlib.closing(workers), pytest.raises(ResourceError, match="did not start"):
        workers.connect(300)
    assert "Traceback" in log.read_text()

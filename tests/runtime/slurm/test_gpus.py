"""The tasks of one node divide its GPUs correctly, with each Slurm version's variables."""

import os

import pytest

from clickmill import ResourceError
from clickmill.backends.gpu.probe import Gpu
from clickmill.runtime import backend_choice
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm import node_workers
from clickmill.runtime.slurm.rank_info import RankInfo

TASKS = 4


@pytest.fixture
def workers(monkeypatch):
    """Returns a function that gives each task's number of workers, on simulated GPUs."""

    def count(visible, **variables):
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        gpus = tuple(Gpu(each, "A100", 80 * 10**9) for each in visible.split(","))
        monkeypatch.setattr(
            node_workers, "choose_locally", lambda _: BackendChoice("gpu", "", gpus)
        )
        monkeypatch.setattr(RankInfo, "memory", lambda _: 64 * 10**9)
        places = [RankInfo("launch", n, TASKS, (), "node", n, TASKS) for n in range(TASKS)]
        return [
            node_workers.NodeWorkers(place, RuntimeSettings()).report.worker_count
            for place in places
        ]

    return count


@pytest.mark.parametrize(
    "variables",
    [
        {"GPUS_PER_TASK": "1"},
        {"GPUS_PER_TASK": "a100:1"},
        {"GPU_BIND": "verbose,single:1"},
        {"TRES_PER_TASK": "gres:gpu:1"},
        {"TRES_PER_TASK": "cpu=8,gres/gpu:a100=1"},
        {"TRES_PER_TASK": "gres/gpu=1", "TRES_BIND": "gres/gpu:per_task:1"},
        {"TRES_BIND": "gres/nic:closest+gres/gpu:map:0,1,2,3"},
        {"GPU_BIND": "mask_gpu:0x1,2,4,8"},
        {"NTASKS_PER_GPU": "1"},
    ],
)
def test_task_that_is_bound_to_a_gpu_uses_it(workers, variables):
    assert workers("0", GPUS_ON_NODE="4", **variables) == [1] * TASKS


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"TRES_PER_TASK": "cpu=8"},
        {"TRES_PER_TASK": "gres/gpu=1", "TRES_BIND": "gres/gpu:none"},
        {"GPUS_PER_TASK": "1", "GPU_BIND": "none"},
        {"TRES_BIND": "gres/gpu:closest"},
    ],
)
def test_tasks_that_see_the_same_gpus_divide_them(workers, variables):
    assert workers("0,1,2,3", GPUS_ON_NODE="4", **variables) == [1] * TASKS


@pytest.mark.parametrize(
    ("binding", "visible"),
    [
        ("closest", "0,1"),
        ("closest", "0"),
        ("map_gpu:0,0,1,1", "0"),
        ("map_gpu:0*2,1,2", "0"),
        ("map_gpu:0,1", "0"),
        ("mask_gpu:0x1,0x2,0x4,0x4", "0"),
    ],
)
def test_binding_that_may_give_some_tasks_the_same_gpu_is_refused(workers, binding, visible):
    with pytest.raises(ResourceError, match="may give some of the 4 tasks on node the same GPU"):
        workers(visible, GPUS_ON_NODE="4", TRES_BIND=f"gres/gpu:{binding}")


def test_gpus_of_bound_tasks_are_told_apart_though_each_is_number_0(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def names():
        for task in range(TASKS):
            monkeypatch.setenv("SLURM_PROCID", str(task))
            yield backend_choice._quick_gpu_check()[1]

    assert len(set(names())) == 1
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "gres/gpu=1")
    assert len(set(names())) == TASKS

"""This module is the program that each server and each trainer runs.

It imports torch only inside a function, so that the member sends heartbeats while torch loads.
"""

from pathlib import Path

from clickmill.errors import ResourceError
from clickmill.runtime.members.member import JobLink, run_member
from clickmill.training.parameter_servers.messages import BecomeServer, ToMember


def work(link: JobLink) -> None:
    """Takes the role that the coordinator's first order gives."""
    import pyarrow as pa
    import torch

    from clickmill.training.any_plan import read_any_plan
    from clickmill.training.graphs.plan import GraphPlan
    from clickmill.training.graphs.workload import GraphWorkload
    from clickmill.training.parameter_servers.click_workload import ClickWorkload
    from clickmill.training.parameter_servers.server import Server
    from clickmill.training.parameter_servers.trainer import RemoteTrainer
    from clickmill.training.parameter_servers.workload import Workload

    order = link.receive()
    folder = Path(order.folder)
    plan = read_any_plan(folder)
    workload: Workload = (
        GraphWorkload(plan, folder) if isinstance(plan, GraphPlan) else ClickWorkload(plan, folder)
    )
    torch.set_flush_denormal(True)  # Tiny gradients would make a CPU many times slower.
    if isinstance(order, BecomeServer):
        torch.set_num_threads(1)
        Server(link, order, workload).run()
        return
    torch.set_num_threads(order.threads)
    pa.set_cpu_count(1)
    if order.gpu is not None:
        torch.cuda.set_device(order.gpu)
    try:
        RemoteTrainer(link, order, workload).run()
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory.\nLower --cache-size or --batch-size."
        ) from None


if __name__ == "__main__":
    run_member(work, ToMember)

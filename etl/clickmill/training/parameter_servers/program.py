"""This module is the program that each server and each trainer runs.

It imports torch only inside a function, so that the member sends heartbeats while torch loads.
"""

from clickmill.errors import ResourceError
from clickmill.runtime.members.member import JobLink, run_member
from clickmill.training.parameter_servers.messages import BecomeServer, ToMember


def work(link: JobLink) -> None:
    """Takes the role that the coordinator's first order gives."""
    import pyarrow as pa
    import torch

    from clickmill.training.parameter_servers.server import Server
    from clickmill.training.parameter_servers.trainer import RemoteTrainer

    order = link.receive()
    torch.set_flush_denormal(True)  # Tiny gradients would make a CPU many times slower.
    if isinstance(order, BecomeServer):
        torch.set_num_threads(1)
        Server(link, order).run()
        return
    torch.set_num_threads(order.threads)
    pa.set_cpu_count(1)
    if order.gpu is not None:
        torch.cuda.set_device(order.gpu)
    try:
        RemoteTrainer(link, order).run()
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory.\nLower --cache-size or --batch-size."
        ) from None


if __name__ == "__main__":
    run_member(work, ToMember)

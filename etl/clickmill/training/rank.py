"""One rank of a training run: `python -m clickmill.training.rank SEAT`."""

import warnings
from pathlib import Path

import msgspec

from clickmill.errors import ResourceError
from clickmill.runtime.ranks.rank import Link, Seat, take_part

MAX_DECODE_THREADS = 8
"""Arrow's allocator keeps memory for each thread, so the job's memory check needs a bound."""


def train(seat: Seat, link: Link) -> bool:
    import pyarrow as pa
    import torch

    from clickmill.training.loader import Share
    from clickmill.training.loop import Training
    from clickmill.training.plan import COURSE, Course
    from clickmill.training.process_group import join_process_group

    folder = Path(seat.folder)
    course = msgspec.json.decode((folder / COURSE).read_bytes(), type=Course)
    device = torch.device("cpu" if seat.gpu is None else f"cuda:{seat.gpu}")
    torch.set_num_threads(seat.threads)
    pa.set_cpu_count(min(seat.threads, MAX_DECODE_THREADS))
    torch.set_flush_denormal(True)  # Tiny gradients would make a CPU many times slower.
    if seat.gpu is not None:
        torch.cuda.set_device(device)
    try:
        if seat.size > 1:
            _import_torchrec()
            join_process_group(seat)
        share = Share(seat.rank, seat.size)
        return Training(course, folder, device, seat.backend, share, link).run()
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU's memory ran out.\nUse more GPUs, or lower --batch-size, --embedding-dim or "
            "--max-table-rows."
        ) from None


def _import_torchrec() -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            import clickmill.training.sharded_tables  # noqa: F401
    except (ImportError, OSError, AttributeError) as error:
        raise ResourceError(
            f"Several ranks need TorchRec, and it does not load ({error}).\n"
            "Install it as docs/training.md says, or use --workers 1 on one node."
        ) from None


if __name__ == "__main__":
    take_part(train)

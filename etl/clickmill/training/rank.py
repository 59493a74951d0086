"""This module is the program that each rank runs: `python -m clickmill.training.rank CONFIG`.

It imports torch only inside functions, so that the rank sends heartbeats while torch loads.
"""

import warnings

from clickmill.errors import ResourceError
from clickmill.runtime.ranks.rank import Channel, RankConfig, run_rank

MAX_DECODE_THREADS = 8
"""Arrow's allocator keeps memory for each thread, so the job's memory check needs a bound."""


def train(config: RankConfig, channel: Channel) -> bool:
    """Sets up this process and runs the training loop. Returns False if it was asked to stop."""
    import pyarrow as pa
    import torch

    from clickmill.training.loop import TrainingLoop
    from clickmill.training.process_group import join_process_group

    torch.set_num_threads(config.threads)
    pa.set_cpu_count(min(config.threads, MAX_DECODE_THREADS))
    torch.set_flush_denormal(True)  # Tiny gradients would make a CPU many times slower.
    if config.gpu is not None:
        torch.cuda.set_device(config.gpu)
    try:
        if config.world_size > 1:
            _require_torchrec()
            join_process_group(config)
        return TrainingLoop(config, channel).run()
    except torch.OutOfMemoryError:
        raise ResourceError(
            "The GPU ran out of memory.\nUse more GPUs, or lower --batch-size, --embedding-dim or "
            "--max-table-rows."
        ) from None


def _require_torchrec() -> None:
    """Imports TorchRec without its warnings, and explains how to install it if that fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import clickmill.training.sharded_tables  # noqa: F401
    except (ImportError, OSError, AttributeError) as error:
        raise ResourceError(
            f"Training with several ranks needs TorchRec, which failed to load ({error}).\n"
            "Install it as docs/training.md describes, or use --workers 1 on one node."
        ) from None


if __name__ == "__main__":
    run_rank(train)

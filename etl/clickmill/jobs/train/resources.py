"""Checks, before any rank starts, that a model fits in memory and its checkpoints fit on disk."""

from pathlib import Path

from clickmill.arrays import KEY_SPACE
from clickmill.backends import GPU
from clickmill.errors import ResourceError
from clickmill.jobs.requirements import bytes_in, check_disk
from clickmill.models.shape import ModelShape
from clickmill.runtime.ranks.coordinator import ProcessGroup
from clickmill.runtime.ranks.resources import NodeResources
from clickmill.storage.tensors import FLOAT32_BYTES
from clickmill.units import format_bytes

RANK_BYTES = 500_000_000
"""The memory that a rank needs for torch and for the loader's windows."""
GPU_LOADER_BYTES = 600_000_000
"""The additional host memory of the GPU's loader: two pinned windows, and its decoding threads."""
_SHRINK_ADVICE = "lower --embedding-dim or --max-table-rows, or prepare with a higher --min-count"


def check_memory(shape: ModelShape, group: ProcessGroup, memory_limit: int | None) -> None:
    """Raises a ResourceError if any node lacks the host memory for its ranks and their tables."""
    rows_by_rank = [0] * group.world_size
    table_ranks = shape.table_ranks(group.world_size)
    for rank, row_count in zip(table_ranks, shape.table_rows.tolist(), strict=True):
        rows_by_rank[rank] += row_count
    exceeds_32_bit_index = shape.matrix_shape[0] >= KEY_SPACE
    first_rank = 0
    for node in group.node_resources:
        embedding_rows = sum(rows_by_rank[first_rank : first_rank + node.rank_count])
        needed = _host_bytes(node, shape, embedding_rows)
        limit = min(node.memory, memory_limit or node.memory)
        if needed > limit or exceeds_32_bit_index:
            raise ResourceError(
                f"With {embedding_rows:,} embedding rows, {node.node} would need "
                f"{format_bytes(needed)} of memory, and the limit is {format_bytes(limit)}.\n"
                f"Use more nodes or memory, {_SHRINK_ADVICE}."
            )
        first_rank += node.rank_count


def check_checkpoint_space(shape: ModelShape, run_folder: Path) -> None:
    """Raises if the disk cannot hold all the checkpoints that exist at one time."""
    checkpoint_count = 2  # These are the latest one, and the one that is being written.
    if shape.settings.holdout_rows:
        checkpoint_count += 1  # Early stopping also keeps the best weights.
    needed = checkpoint_count * shape.matrix_shape[0] * _bytes_per_embedding_row(shape)
    remedy = f"Make room for checkpoints, or {_SHRINK_ADVICE}."
    check_disk("train", run_folder, needed - bytes_in(run_folder), remedy)


def _host_bytes(node: NodeResources, shape: ModelShape, embedding_rows: int) -> int:
    needed = node.rank_count * RANK_BYTES
    if node.backend == GPU:
        needed += node.rank_count * GPU_LOADER_BYTES
    if not node.gpus:  # With GPUs, the tables are in device memory.
        needed += embedding_rows * _bytes_per_embedding_row(shape)
    return needed


def _bytes_per_embedding_row(shape: ModelShape) -> int:
    weight_bytes = FLOAT32_BYTES * shape.width
    if shape.settings.embedding_optimizer == "adagrad":
        return 2 * weight_bytes  # Adagrad keeps a sum of squared gradients for each weight.
    return weight_bytes

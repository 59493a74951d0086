"""Checks, before any rank starts, that a model fits in memory and its checkpoints fit on disk."""

import bisect
import math
from collections.abc import Sequence
from pathlib import Path

from clickmill.arrays import KEY_SPACE
from clickmill.backends import GPU
from clickmill.errors import ResourceError
from clickmill.jobs.requirements import bytes_in, check_disk
from clickmill.jobs.trainers.options import DEFAULT_CACHE_BYTES, MAX_SERVERS
from clickmill.models.shape import ModelShape
from clickmill.runtime.members.sites import Site
from clickmill.runtime.ranks.coordinator import ProcessGroup
from clickmill.runtime.ranks.resources import NodeResources
from clickmill.storage.tensors import FLOAT32_BYTES
from clickmill.training.any_plan import AnyShape
from clickmill.training.parameter_servers import placement
from clickmill.training.parameter_servers.layout import RowLayout
from clickmill.training.parameter_servers.settings import (
    BOOKKEEPING_BYTES,
    ServerSettings,
    bytes_per_cached_row,
)
from clickmill.units import format_bytes

RANK_BYTES = 500_000_000
"""The memory that a rank needs for torch and for the loader's windows."""
SERVER_BYTES = 350_000_000
"""The memory that a server needs for torch and for its messages."""
CLOCK_BYTES = 4
SLOT_BYTES = 4
"""A cache has this much for each row of the model, to find the row's copy."""
GPU_LOADER_BYTES = 600_000_000
"""The additional host memory of the GPU's loader: two pinned windows, and its decoding threads."""
SAMPLE_COPIES = 4
"""A step on a graph holds about this many vectors for each node of its sample."""


def check_memory(shape: ModelShape, group: ProcessGroup, memory_limit: int | None) -> None:
    """Raises a ResourceError if any node lacks the host memory for its ranks and their tables."""
    rows_by_rank = [0] * group.world_size
    table_ranks = shape.table_ranks(group.world_size)
    for rank, row_count in zip(table_ranks, shape.table_rows.tolist(), strict=True):
        rows_by_rank[rank] += row_count
    first_rank = 0
    for node in group.node_resources:
        embedding_rows = sum(rows_by_rank[first_rank : first_rank + node.rank_count])
        needed = _host_bytes(node, shape, embedding_rows)
        _check_node(shape, node, embedding_rows, needed, memory_limit)
        first_rank += node.rank_count


def _check_node(
    shape: AnyShape, node: NodeResources, embedding_rows: int, needed: int, memory_limit: int | None
) -> None:
    """Raises a ResourceError if a node cannot hold its tables without servers."""
    limit = min(node.memory, memory_limit or node.memory)
    if needed > limit or shape.matrix_shape[0] >= KEY_SPACE:
        room = node.memory - node.rank_count * _default_trainer_bytes(shape)
        raise ResourceError(
            f"With {embedding_rows:,} embedding rows, {node.node} would need "
            f"{format_bytes(needed)} of memory, and the limit is {format_bytes(limit)}.\n"
            f"{_server_advice(shape, min(limit, room), room)} Or {_shrink_advice(shape)}."
        )


def check_server_memory(
    shape: AnyShape, sites: Sequence[Site], settings: ServerSettings, memory_limit: int | None
) -> None:
    """Raises a ResourceError unless each process is within the limit, and fits on its node."""
    if shape.matrix_shape[0] >= KEY_SPACE:
        raise ResourceError(
            f"A model can have {KEY_SPACE - 1:,} embedding rows.\n"
            f"To stay below that, {_shrink_advice(shape)}."
        )
    if not settings.server_count:
        node = placement.trainer_sites(sites)[0].resources
        needed = _step_bytes(shape) + _server_bytes(shape, 1) - SERVER_BYTES
        _check_node(shape, node, shape.matrix_shape[0], needed, memory_limit)
        return
    hosts = placement.server_sites(sites, settings.server_count)
    server_bytes = _server_bytes(shape, settings.server_count)
    for site in sites:
        node = site.resources
        trainer_count = 0 if site.is_for_servers else node.rank_count
        trainer_bytes = _trainer_bytes(shape, settings, node)
        limit = min(node.memory, memory_limit or node.memory)
        if trainer_count and trainer_bytes > limit:
            raise ResourceError(
                f"A trainer on {node.node} would need {format_bytes(trainer_bytes)} of memory, and "
                f"the limit is {format_bytes(limit)}.\nLower --cache-size, or allow more memory."
            )
        needed = hosts.count(site) * server_bytes + trainer_count * trainer_bytes
        if site in hosts and server_bytes > limit:
            problem = (
                f"each server would need {format_bytes(server_bytes)} of memory, and the limit "
                f"is {format_bytes(limit)}"
            )
        elif needed > node.memory:
            problem = (
                f"{node.node} would need {format_bytes(needed)} of memory, and has "
                f"{format_bytes(node.memory)}"
            )
        else:
            continue
        room = node.memory - trainer_count * trainer_bytes
        advice = _server_advice(shape, min(limit, room), room, len(placement.server_hosts(sites)))
        raise ResourceError(
            f"With {shape.matrix_shape[0]:,} embedding rows, {problem}.\n"
            f"{advice} Or {_shrink_advice(shape)}."
        )


def _server_advice(
    shape: AnyShape, process_limit: int, node_bytes: int, node_count: int = 1
) -> str:
    """Returns a sentence that names the fewest servers that would hold the tables."""
    counts = range(1, MAX_SERVERS + 1)
    index = bisect.bisect_left(
        counts, True, key=lambda count: _server_bytes(shape, count) <= process_limit
    )
    if index == len(counts):
        return (
            f"Allow more memory, since a server needs {format_bytes(SERVER_BYTES)} beside its rows."
        )
    count = counts[index]
    needed_nodes = math.ceil(count / max(1, node_bytes // _server_bytes(shape, count)))
    advice = f"The tables would fit with --strategy hybrid --servers {count}, or the same with ps"
    if needed_nodes > node_count:
        return f"{advice}, on {needed_nodes} nodes like this one."
    return f"{advice}."


def _server_bytes(shape: AnyShape, server_count: int) -> int:
    rows = RowLayout(shape.matrix_shape[0], server_count).shard_rows
    return SERVER_BYTES + rows * (_bytes_per_embedding_row(shape) + CLOCK_BYTES)


def _shrink_advice(shape: AnyShape) -> str:
    if isinstance(shape, ModelShape):
        return "lower --embedding-dim or --max-table-rows, or prepare with a higher --min-count"
    return "lower --embedding-dim, --batch-size or --fan-out"


def _step_bytes(shape: AnyShape) -> int:
    """Returns the memory of a trainer without any tables or cache."""
    if isinstance(shape, ModelShape):
        return RANK_BYTES
    sample_bytes = shape.max_nodes(shape.scored_rows) * shape.width * FLOAT32_BYTES
    return RANK_BYTES + SAMPLE_COPIES * sample_bytes + shape.node_count * SLOT_BYTES


def _default_trainer_bytes(shape: AnyShape) -> int:
    return _step_bytes(shape) + DEFAULT_CACHE_BYTES + shape.matrix_shape[0] * SLOT_BYTES


def _trainer_bytes(shape: AnyShape, settings: ServerSettings, node: NodeResources) -> int:
    if not settings.has_cache:
        return _step_bytes(shape)
    row_bytes = BOOKKEEPING_BYTES if node.gpus else bytes_per_cached_row(shape)
    cached_rows = settings.cache_rows(shape, shape.settings.batch_size or 1)
    return _step_bytes(shape) + cached_rows * row_bytes + shape.matrix_shape[0] * SLOT_BYTES


def check_checkpoint_space(shape: AnyShape, run_folder: Path, *, stops_early: bool) -> None:
    """Raises if the disk cannot hold all the checkpoints that exist at one time."""
    checkpoint_count = 2  # These are the latest one, and the one that is being written.
    if stops_early:
        checkpoint_count += 1  # Early stopping also keeps the best weights.
    needed = checkpoint_count * shape.matrix_shape[0] * _bytes_per_embedding_row(shape)
    remedy = f"Make room for checkpoints, or {_shrink_advice(shape)}."
    check_disk("train", run_folder, needed - bytes_in(run_folder), remedy)


def _host_bytes(node: NodeResources, shape: AnyShape, embedding_rows: int) -> int:
    needed = node.rank_count * RANK_BYTES
    if node.backend == GPU:
        needed += node.rank_count * GPU_LOADER_BYTES
    if not node.gpus:  # With GPUs, the tables are in device memory.
        needed += embedding_rows * _bytes_per_embedding_row(shape)
    return needed


def _bytes_per_embedding_row(shape: AnyShape) -> int:
    weight_bytes = FLOAT32_BYTES * shape.width
    if shape.settings.embedding_optimizer == "adagrad":
        return 2 * weight_bytes  # Adagrad keeps a sum of squared gradients for each weight.
    return weight_bytes

"""This module gives the embedding rows that a run starts from, a chunk of a table at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clickmill.arrays import Array
from clickmill.models.shape import ModelShape
from clickmill.models.stored import EMBEDDINGS_FILE, EMBEDDINGS_TENSOR, Model
from clickmill.storage import tensors
from clickmill.training.given_rows import given_rows
from clickmill.training.plan import TrainingPlan

TABLE_SEED_STRIDE = 1 << 20
"""The seeds of neighbouring tables are this far apart, so that nearby run seeds share none."""
CHUNK_VALUES = 1 << 22

Chunks = Iterator[tuple[int, Array]]
"""The chunks of a table, each with the index of its first row."""


def table_generator(shape: ModelShape, table: int, device: torch.device) -> torch.Generator:
    """Returns a table's own generator, so that it starts the same wherever it is held."""
    seed = shape.settings.seed + (table + 1) * TABLE_SEED_STRIDE
    return torch.Generator(device).manual_seed(seed)


def draw_rows(rows: Tensor, shape: ModelShape, table: int, generator: torch.Generator) -> None:
    """Gives a table's next rows uniform vectors, and sets any linear weights to 0."""
    if shape.settings.embedding_std:
        # A uniform distribution from -b to b has the standard deviation b / sqrt(3).
        bound = shape.settings.embedding_std * 3**0.5
    else:
        bound = int(shape.table_rows[table]) ** -0.5  # An embedding_std of 0 selects DLRM's rule.
    rows[:, : shape.dim].uniform_(-bound, bound, generator=generator)
    rows[:, shape.dim :] = 0


def random_rows(shape: ModelShape, table: int) -> Chunks:
    """Yields the rows that `draw_rows` gives the whole table on a CPU."""
    generator = table_generator(shape, table, torch.device("cpu"))
    for start, stop in chunk_ranges(0, int(shape.table_rows[table]), shape.width):
        rows = torch.empty((stop - start, shape.width))
        draw_rows(rows, shape, table, generator)
        yield start, rows.numpy()


def parent_rows(parent: Model, shape: ModelShape, table: int) -> Chunks:
    """Yields the rows of a published model's table, and then those for any ids that it lacks.

    A new id starts from the embedding of rare values, which is what its value had until now.
    """
    matrix = tensors.map_tensors(parent.folder / EMBEDDINGS_FILE)[EMBEDDINGS_TENSOR]
    stored = matrix[parent.shape.table_slice(table)]
    for start, stop in chunk_ranges(0, len(stored), shape.width):
        yield start, stored[start:stop]
    for start, stop in chunk_ranges(len(stored), int(shape.table_rows[table]), shape.width):
        rare_row = stored[_rare_ids(parent, table) % len(stored)].mean(axis=0)
        yield start, np.broadcast_to(rare_row, (stop - start, shape.width))


def first_rows(plan: TrainingPlan, run_folder: Path) -> Chunks:
    """Yields the whole matrix that a run starts from. Its rows are numbered through all tables."""
    shape, parent = plan.shape, plan.open_parent()
    for table, offset in enumerate(shape.offsets.tolist()):
        chunks = parent_rows(parent, shape, table) if parent else random_rows(shape, table)
        for start, values in chunks:
            for rows, vectors in given_rows(run_folder, table, start, start + len(values)):
                values[rows, : vectors.shape[1]] = vectors
            yield offset + start, values


def chunk_ranges(start: int, stop: int, width: int) -> Iterator[tuple[int, int]]:
    """Cuts a range of rows of this width into chunks."""
    size = max(1, CHUNK_VALUES // width)
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def _rare_ids(model: Model, table: int) -> Array:
    """Returns the ids that rare and unseen values get in one of a model's tables."""
    name = model.shape.inputs.sparse[table].name
    rules = model.transform_metadata.rules.categorical[name]
    first_id = rules.rare_id(model.transform_metadata.categorical[name].values)
    return np.arange(first_id, first_id + rules.rare_buckets)

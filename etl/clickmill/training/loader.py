"""This module shuffles prepared rows and streams them as batches, in constant memory.

An epoch puts the files in a seeded order, and cuts their rows into equal partitions, one for each
rank or DataLoader worker. Within a partition, a few files are read at a time. Each contributes to a
*window* of rows, which is shuffled in memory and then cut into batches.

A row is a sequence of 32-bit words: the label, the dense values and any weight as float32, and then
the ids.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from clickmill.arrays import Array
from clickmill.models.shape import ModelInputs
from clickmill.sources.text.read_ahead import prefetch_one
from clickmill.training.row_decoding import count_floats, decode_rows
from clickmill.training.row_selection import FileSelection, RowSelection

MIXED_FILES = 4
"""A shuffled window mixes at least this many files, as long as the partition has that many left."""
MAX_OPEN_FILES = 64
"""A window mixes at most this many files, however small they are."""
WINDOW_ROWS = 1 << 18
"""The number of rows that are shuffled together."""
CHUNK_ROWS = WINDOW_ROWS // MIXED_FILES
"""The number of rows that are decoded from a file at a time."""
MAX_FULL_WINDOW_WORDS = 128
"""With wider rows than this, windows and chunks have fewer rows, which keeps their size."""

Matrix = TypeVar("Matrix", bound=Any)
"""A two-dimensional NumPy array or tensor of words."""


class ArrayBatch(NamedTuple):
    """A batch of NumPy arrays: dense values (float32), sparse ids (int32) and labels (float32)."""

    dense: Array
    sparse: Array
    labels: Array
    weights: Array | None = None
    """Each row's weight in the loss, if the schema has weights."""


@dataclass(frozen=True)
class EpochPartition:
    """One of `count` equal partitions of an epoch's rows. The default is all of the rows."""

    index: int = 0
    count: int = 1


def host_batches(
    rows: RowSelection,
    inputs: ModelInputs,
    batch_rows: int,
    partition: EpochPartition,
    seed: Sequence[int] | None = None,
    first_step: int = 0,
) -> Generator[ArrayBatch, None, None]:
    """Yields one epoch's batches of a partition of `rows`, while a thread reads one window ahead.

    Without a `seed`, the rows are not shuffled. The batches before `first_step` are skipped.
    """
    epoch = Epoch(rows, batch_rows, partition, seed, first_step, window_divisor(inputs))
    first_id_column = count_floats(inputs)
    with closing(prefetch_one(_shuffled_windows(epoch, inputs))) as windows:
        shuffled_rows = RowStream(windows, _empty_matrix(inputs))
        for batch_size in epoch.batch_sizes():
            chunks = list(shuffled_rows.take(batch_size))  # A batch may span several windows.
            words = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
            floats = words[:, :first_id_column].view(np.float32)
            yield ArrayBatch(
                dense=floats[:, 1 : 1 + len(inputs.dense)].copy(),
                sparse=words[:, first_id_column:].copy(),
                labels=floats[:, 0].copy(),
                weights=floats[:, -1].copy() if inputs.schema.weight else None,
            )


def words_per_row(inputs: ModelInputs) -> int:
    """Returns the number of words in a row."""
    return count_floats(inputs) + len(inputs.slot_columns)


def window_divisor(inputs: ModelInputs) -> int:
    """Returns the factor by which windows and chunks have fewer rows, because the rows are wide."""
    return math.ceil(words_per_row(inputs) / MAX_FULL_WINDOW_WORDS)


class RowStream(Generic[Matrix]):
    """A stream of rows, which arrive in matrices of any height and can be taken in any number."""

    def __init__(self, matrices: Iterator[Matrix], empty: Matrix) -> None:
        """Creates the stream. `empty` is a matrix of the same kind and width, with no rows."""
        self._matrices = matrices
        self._unread = empty

    def take(self, count: int) -> Iterator[Matrix]:
        """Yields the next `count` rows as one or more views, without copying them."""
        while count > len(self._unread):
            if len(self._unread):
                yield self._unread
            count -= len(self._unread)
            self._unread = next(self._matrices)
        last_rows = self._unread[:count]
        self._unread = self._unread[count:]
        yield last_rows


@dataclass(frozen=True)
class ShuffleWindow:
    """A set of rows that are shuffled together, and that have not been decoded yet.

    Consecutive windows share their streams, so each must be read before the next is requested.
    """

    streams: list[RowStream[Array]]
    """The rows of each of the files that the window mixes."""
    row_counts: list[int]
    """The number of rows that the window takes from each stream."""
    seed: list[int] | None
    """The seed of the shuffle, or None to keep the rows in order."""
    skip: int
    """The number of rows, in shuffled order, that a resumed run has already trained on."""

    def __len__(self) -> int:
        return sum(self.row_counts)

    def read_into(self, target: Array, map_files: Callable[..., Iterable[None]] = map) -> None:
        """Decodes the rows into `target`, unshuffled.

        Pass a thread pool's `map` as `map_files` to read the files in parallel.
        """
        targets = np.split(target, np.cumsum(self.row_counts)[:-1])
        list(map_files(_copy_rows, self.streams, targets))

    def order(self) -> Array:
        """Returns the indices of the rows to use, in shuffled order."""
        if self.seed is None:
            return np.arange(self.skip, len(self))
        return np.random.default_rng(self.seed).permutation(len(self))[self.skip :]


class Epoch:
    """One pass over a partition of the rows. It decides which rows come in each step.

    The loaders of both backends use it. Every partition has the same number of batches, so no rank
    ever waits for one that has finished. Without a seed, the rows keep their order.
    """

    def __init__(
        self,
        rows: RowSelection,
        batch_rows: int,
        partition: EpochPartition,
        seed: Sequence[int] | None,
        first_step: int,
        divisor: int = 1,
    ) -> None:
        self._window_rows = max(1, WINDOW_ROWS // divisor)
        self._chunk_rows = max(1, CHUNK_ROWS // divisor)
        self._batch_rows = batch_rows
        self._first_step = first_step
        self._step_count = rows.step_count(batch_rows, partition.count)
        self._seed: list[int] | None = None
        if seed is not None:
            # All partitions must agree on the order of the files, but each shuffles its own way.
            file_order = np.random.default_rng(seed).permutation(len(rows.spans))
            rows = replace(rows, spans=[rows.spans[index] for index in file_order])
            self._seed = [*seed, partition.index + 1]
        total_rows = rows.row_count
        start = total_rows * partition.index // partition.count
        stop = total_rows * (partition.index + 1) // partition.count
        self._rows = rows.between(start, stop)
        self._row_count = stop - start

    @property
    def max_window_rows(self) -> int:
        """Returns an upper bound on a window's rows. Rounding can add one row for each file."""
        return min(self._row_count, self._window_rows + MAX_OPEN_FILES)

    def batch_sizes(self) -> Iterator[int]:
        """Yields the number of rows in each batch, from `first_step` on."""
        for step in range(self._first_step, self._step_count):
            yield self._rows_before(step + 1) - self._rows_before(step)

    def windows(
        self, inputs: ModelInputs, *, use_threads: bool
    ) -> Generator[ShuffleWindow, None, None]:
        """Yields the windows that hold the rows from `first_step` on.

        With `use_threads`, Arrow's thread pool decodes the columns of a file in parallel.
        """
        rows_to_skip = self._rows_before(self._first_step)
        file_groups = _group_files(self._rows.spans, shuffle=self._seed is not None)
        for group_index, files in enumerate(file_groups):
            group_rows = sum(file.rows for file in files)
            if rows_to_skip >= group_rows:
                rows_to_skip -= group_rows
                continue
            with ExitStack() as stack:
                streams = []
                for file in files:
                    rows = decode_rows(
                        file, self._rows, inputs, self._chunk_rows, use_threads=use_threads
                    )
                    stack.callback(rows.close)
                    streams.append(RowStream(rows, _empty_matrix(inputs)))
                for window_index, row_counts in enumerate(
                    _rows_per_window(files, self._window_rows)
                ):
                    seed = self._window_seed(group_index, window_index)
                    window = ShuffleWindow(streams, row_counts, seed, rows_to_skip)
                    if rows_to_skip < len(window):
                        yield window
                    else:  # Parquet cannot seek to a row, so these rows are read and dropped.
                        window.read_into(np.empty((len(window), words_per_row(inputs)), np.int32))
                    rows_to_skip = max(0, rows_to_skip - len(window))

    def _window_seed(self, group_index: int, window_index: int) -> list[int] | None:
        if self._seed is None:
            return None
        return [*self._seed, group_index + 1, window_index + 1]

    def _rows_before(self, step: int) -> int:
        """Returns the number of rows in the batches before `step`.

        One row is reserved for each remaining step. A partition that is a row shorter than the
        others therefore ends with two smaller batches, and not with an empty one.
        """
        steps_left = self._step_count - step
        return max(0, min(step * self._batch_rows, self._row_count - steps_left))


def _shuffled_windows(epoch: Epoch, inputs: ModelInputs) -> Iterator[Array]:
    """Yields each window of the epoch as a matrix of shuffled rows."""
    with closing(epoch.windows(inputs, use_threads=False)) as windows:
        for window in windows:
            words = np.empty((len(window), words_per_row(inputs)), np.int32)
            window.read_into(words)
            if window.seed is None:
                words = words[window.skip :]
            else:
                words = words.take(window.order(), axis=0)
            yield words


def _group_files(files: Sequence[FileSelection], *, shuffle: bool) -> Iterator[list[FileSelection]]:
    """Yields the groups of consecutive files that are read together.

    A group takes more than `MIXED_FILES` files if that many are too small to fill a window. Without
    shuffling, each file is a group of its own.
    """
    group: list[FileSelection] = []
    for file in files:
        if group and (not shuffle or _is_group_full(group)):
            yield group
            group = []
        group.append(file)
    yield group


def _is_group_full(group: Sequence[FileSelection]) -> bool:
    if len(group) < MIXED_FILES:
        return False
    return len(group) == MAX_OPEN_FILES or sum(file.rows for file in group) >= WINDOW_ROWS


def _rows_per_window(files: Sequence[FileSelection], window_rows: int) -> Iterator[list[int]]:
    """Yields, for each window of a group, the number of rows that it takes from each file.

    Each file contributes in proportion to its size, so that all of them run out together.
    """
    group_rows = sum(file.rows for file in files)
    window_count = math.ceil(group_rows / window_rows)
    for index in range(window_count):
        yield [
            file.rows * (index + 1) // window_count - file.rows * index // window_count
            for file in files
        ]


def _empty_matrix(inputs: ModelInputs) -> Array:
    return np.empty((0, words_per_row(inputs)), np.int32)


def _copy_rows(stream: RowStream[Array], target: Array) -> None:
    """Fills `target` with the stream's next rows."""
    for chunk in stream.take(len(target)):
        target[: len(chunk)] = chunk
        target = target[len(chunk) :]

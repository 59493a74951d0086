"""Streams prepared rows as batches, in flat memory.

An epoch lays the files end to end in a seeded order, and cuts them into equal shares, one for each
reader. A reader takes turns among a few of its files, and shuffles each window of rows from them.
A row travels as 32-bit words: the label and the dense columns as float32, then the ids.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import DataError
from clickmill.models.shape import ModelInputs
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.splits import RandomSplit
from clickmill.sources.readers.parquet import open_parquet
from clickmill.sources.text.read_ahead import one_ahead
from clickmill.storage.arrow import arrow_values

MIXED_FILES, MAX_OPEN_FILES = 4, 64
WINDOW_ROWS = 1 << 18
CHUNK_ROWS = WINDOW_ROWS // MIXED_FILES

Matrix = TypeVar("Matrix", bound=Any)
"""A NumPy array or a tensor, with a row of words for each sample."""


class Batch(NamedTuple):
    dense: Array
    sparse: Array
    labels: Array


@dataclass(frozen=True)
class Sample:
    """A uniform sample of `size` rows, from the `population` rows that a file gives to a split."""

    population: int
    size: int
    seed: tuple[int, ...]
    is_left_out: bool = False
    """Whether the span has the other rows, rather than the sample."""

    def positions(self) -> Array:
        """Returns the sampled rows in rising order. A smaller size gives some of the same rows."""
        return np.sort(Permutation(self.population, self.seed).positions(0, self.size))


@dataclass(frozen=True)
class Span:
    """The `rows` rows after the first `skip`, of those that the draw and sample leave of a file."""

    path: str
    first_row: int
    skip: int
    rows: int
    identity: tuple[int, int] | None = None
    """The file's size and modification time, as they were when its Transform was checked."""
    sample: Sample | None = None


@dataclass(frozen=True)
class Share:
    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Rows:
    spans: list[Span]
    draw: RandomSplit | None = None
    split: int = 0

    @property
    def total(self) -> int:
        return sum(span.rows for span in self.spans)

    def between(self, start: int, stop: int) -> "Rows":
        spans = []
        for span in self.spans:
            first, last = max(0, start), min(span.rows, stop)
            if first < last:
                spans.append(replace(span, skip=span.skip + first, rows=last - first))
            start, stop = start - span.rows, stop - span.rows
        return replace(self, spans=spans)

    def steps(self, batch_rows: int, readers: int) -> int:
        return -(-self.total // (readers * batch_rows))


def identity_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def words_per_row(inputs: ModelInputs) -> int:
    return 1 + len(inputs.dense) + len(inputs.sparse)


class Cutter(Generic[Matrix]):
    """Hands out the rows of a stream of matrices, any number at a time."""

    def __init__(self, matrices: Iterator[Matrix], empty: Matrix) -> None:
        self._matrices, self._rest = matrices, empty

    def take(self, count: int) -> Iterator[Matrix]:
        """Yields the next `count` rows as one or more views."""
        while count > len(self._rest):
            if len(self._rest):
                yield self._rest
            count, self._rest = count - len(self._rest), next(self._matrices)
        last, self._rest = self._rest[:count], self._rest[count:]
        yield last


@dataclass(frozen=True)
class Window:
    """Rows that are shuffled together. Each window must be read before the next is asked for."""

    files: list[Cutter[Array]]
    sizes: list[int]
    """The number of rows that each file gives."""
    seed: list[int] | None
    skip: int
    """The number of rows, after shuffling, that a resumed run has learned from already."""

    def __len__(self) -> int:
        return sum(self.sizes)

    def read_into(self, target: Array, map_files: Callable[..., Iterable[None]] = map) -> None:
        """Decodes the rows in file order. A thread pool's `map` reads the files side by side."""
        parts = np.split(target, np.cumsum(self.sizes)[:-1])
        list(map_files(_copy_rows, self.files, parts))

    def order(self) -> Array:
        """Returns the positions of the rows to use, in the order of their use."""
        if self.seed is None:
            return np.arange(self.skip, len(self))
        return np.random.default_rng(self.seed).permutation(len(self))[self.skip :]


class Epoch:
    """Decides which rows one reader gets in each step, for the loaders of both backends.

    Every share has the same number of batches, so no reader waits for one that has finished. With
    no seed, rows keep their order.
    """

    def __init__(
        self,
        rows: Rows,
        batch_rows: int,
        share: Share,
        seed: Sequence[int] | None,
        first_step: int,
    ) -> None:
        total, self._steps = rows.total, rows.steps(batch_rows, share.count)
        if seed is not None:
            order = np.random.default_rng(seed).permutation(len(rows.spans))
            rows = replace(rows, spans=[rows.spans[index] for index in order])
            seed = *seed, share.index + 1
        start, stop = (total * at // share.count for at in (share.index, share.index + 1))
        self._rows, self._count = rows.between(start, stop), stop - start
        self._batch_rows, self._seed, self._first_step = batch_rows, seed, first_step

    @property
    def max_window_rows(self) -> int:
        """Each file's part of a window may be rounded up by a row."""
        return min(self._count, WINDOW_ROWS + MAX_OPEN_FILES)

    def batch_sizes(self) -> Iterator[int]:
        for step in range(self._first_step, self._steps):
            yield self._rows_before(step + 1) - self._rows_before(step)

    def windows(self, inputs: ModelInputs, *, use_threads: bool) -> Generator[Window, None, None]:
        """With `use_threads`, Arrow's thread pool decodes the columns of a file side by side."""
        skip, empty = self._rows_before(self._first_step), _no_rows(inputs)
        groups = _groups(self._rows.spans, 1 if self._seed is None else MIXED_FILES)
        for number, spans in enumerate(groups):
            if skip >= (total := sum(span.rows for span in spans)):
                skip -= total
                continue
            count = -(-total // WINDOW_ROWS)
            with ExitStack() as stack:
                readers = [_read(span, self._rows, inputs, use_threads) for span in spans]
                files = [Cutter(stack.enter_context(closing(each)), empty) for each in readers]
                for index in range(count):
                    # Each file gives in proportion to its size, so all run out together.
                    sizes = [s.rows * (index + 1) // count - s.rows * index // count for s in spans]
                    seed = None if self._seed is None else [*self._seed, number + 1, index + 1]
                    window = Window(files, sizes, seed, skip)
                    if skip < len(window):
                        yield window
                    else:  # Parquet cannot be entered at any row, so these are read and dropped.
                        window.read_into(np.empty((len(window), empty.shape[1]), np.int32))
                    skip = max(0, skip - len(window))

    def _rows_before(self, step: int) -> int:
        """A share that is a row short ends with two smaller batches rather than an empty one."""
        return max(0, min(step * self._batch_rows, self._count - (self._steps - step)))


def batches(
    rows: Rows,
    inputs: ModelInputs,
    batch_rows: int,
    share: Share,
    seed: Sequence[int] | None = None,
    first_step: int = 0,
) -> Generator[Batch, None, None]:
    """Yields the batches of an `Epoch` in the host's memory. One thread reads a window ahead."""
    epoch, first_id = Epoch(rows, batch_rows, share, seed, first_step), 1 + len(inputs.dense)
    with closing(one_ahead(_shuffled_windows(epoch, inputs))) as windows:
        cutter = Cutter(windows, _no_rows(inputs))
        for size in epoch.batch_sizes():
            pieces = list(cutter.take(size))
            words = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            floats = words[:, :first_id].view(np.float32)
            yield Batch(floats[:, 1:].copy(), words[:, first_id:].copy(), floats[:, 0].copy())


def _shuffled_windows(epoch: Epoch, inputs: ModelInputs) -> Iterator[Array]:
    with closing(epoch.windows(inputs, use_threads=False)) as windows:
        for window in windows:
            words = np.empty((len(window), words_per_row(inputs)), np.int32)
            window.read_into(words)
            if window.seed is None:
                words = words[window.skip :]
            else:
                words = words.take(window.order(), axis=0)
            yield words


def _no_rows(inputs: ModelInputs) -> Array:
    return np.empty((0, words_per_row(inputs)), np.int32)


def _copy_rows(file: Cutter[Array], target: Array) -> None:
    for piece in file.take(len(target)):
        target[: len(piece)] = piece
        target = target[len(piece) :]


def _groups(spans: Sequence[Span], least: int) -> Iterator[list[Span]]:
    """Small files go together until they fill a window."""
    group: list[Span] = []
    for span in spans:
        is_full = (
            least == 1 or len(group) == MAX_OPEN_FILES or sum(s.rows for s in group) >= WINDOW_ROWS
        )
        if len(group) >= least and is_full:
            yield group
            group = []
        group.append(span)
    yield group


def _read(
    span: Span, rows: Rows, inputs: ModelInputs, use_threads: bool
) -> Generator[Array, None, None]:
    """Yields rows of words, which lie in memory column by column, as Parquet has them."""
    skip, left, floats = span.skip, span.rows, 1 + len(inputs.dense)
    types = {inputs.schema.label: "int32"} | {
        c.name: c.dtype for c in (*inputs.dense, *inputs.sparse)
    }
    sampled = span.sample.positions() if span.sample else np.empty(0, np.int64)
    with open_parquet(Path(span.path)) as file:
        if span.identity not in (None, identity_of(Path(span.path))):
            raise DataError(f"{span.path} was prepared anew while it was in use.\nStart again.")
        chunks = file.iter_batches(CHUNK_ROWS, columns=list(types), use_threads=use_threads)
        for chunk, first in zip(chunks, itertools.count(span.first_row, CHUNK_ROWS), strict=False):
            words = np.empty((len(types), len(chunk)), np.int32)
            for index, (name, dtype) in enumerate(types.items()):
                target = words[index].view(np.float32) if index < floats else words[index]
                target[:] = arrow_values(chunk[name], dtype)
            if problem := inputs.find_invalid_id(words[floats:].T):
                raise DataError(f"{span.path}, {problem[1]}.\n`clickmill prepare` rebuilds it.")
            if rows.draw:
                words = words.compress(rows.draw.assign(first, len(chunk)) == rows.split, axis=1)
            if span.sample:
                here, sampled = np.split(sampled, [sampled.searchsorted(words.shape[1])])
                sampled = sampled - words.shape[1]
                words = _without(words, here) if span.sample.is_left_out else words.take(here, 1)
            wanted, skip = words[:, skip : skip + left], max(0, skip - words.shape[1])
            left -= wanted.shape[1]
            yield wanted.T


def _without(words: Array, positions: Array) -> Array:
    """Drops the rows at these rising positions from a matrix that has a column for each row.

    The last rows fill the gaps, so the cost is that of the dropped rows, not of all rows.
    """
    remaining = words.shape[1] - len(positions)
    gaps, dropped_last = np.split(positions, [positions.searchsorted(remaining)])
    is_kept = np.ones(len(positions), np.bool_)
    is_kept[dropped_last - remaining] = False
    fillers = remaining + np.flatnonzero(is_kept)
    for column in words:
        column[gaps] = column[fillers]
    return words[:, :remaining]

"""Streams prepared rows as batches, in flat memory.

An epoch lays the files end to end in a seeded order, and cuts them into equal shares, one for each
reader. A reader takes turns among a few of its files, and shuffles each window of rows from them.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickmill.errors import DataError
from clickmill.exporting.splits import Draw
from clickmill.models.shape import Inputs
from clickmill.schema import CRITEO, Array
from clickmill.sources.parquet import open_parquet
from clickmill.sources.read_ahead import one_ahead
from clickmill.storage.arrow import values_of

MIXED_FILES, MOST_OPEN_FILES = 4, 64
WINDOW_ROWS = 1 << 18
CHUNK_ROWS = WINDOW_ROWS // MIXED_FILES


class Batch(NamedTuple):
    dense: Array
    sparse: Array
    labels: Array


@dataclass(frozen=True)
class Span:
    """Of a file's rows, or of those that the draw leaves, `rows` after the first `skip`."""

    path: str
    first_row: int
    skip: int
    rows: int
    identity: tuple[int, int] | None = None
    """The file's size and modification time, as they were when its Transform was checked."""


@dataclass(frozen=True)
class Share:
    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Rows:
    spans: list[Span]
    draw: Draw | None = None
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


def batches(
    rows: Rows,
    inputs: Inputs,
    batch_rows: int,
    share: Share,
    seed: Sequence[int] | None = None,
    first_step: int = 0,
) -> Generator[Batch, None, None]:
    """Every share has the same number, so no reader waits for one that has finished.

    With no seed, rows keep their order.
    """
    total, steps = rows.total, rows.steps(batch_rows, share.count)
    if seed is not None:
        order = np.random.default_rng(seed).permutation(len(rows.spans))
        rows = replace(rows, spans=[rows.spans[index] for index in order])
        seed = *seed, share.index + 1
    mine = rows.between(*(total * at // share.count for at in (share.index, share.index + 1)))
    count = mine.total

    def edge(step: int) -> int:
        """A share that is a row short ends with two smaller batches rather than an empty one."""
        return max(0, min(step * batch_rows, count - (steps - step)))

    with closing(one_ahead(_windows(mine, inputs, seed, edge(first_step)))) as windows:
        taker, dense = (
            _Taker(windows, 1 + len(inputs.dense) + len(inputs.sparse)),
            len(inputs.dense),
        )
        for step in range(first_step, steps):
            words = taker.take(edge(step + 1) - edge(step))
            floats = words[:, : 1 + dense].view(np.float32)
            yield Batch(floats[:, 1:].copy(), words[:, 1 + dense :].copy(), floats[:, 0].copy())


class _Taker:
    def __init__(self, pieces: Iterator[Array], width: int) -> None:
        self._pieces, self._rest = pieces, np.empty((0, width), np.int32)

    def take(self, count: int) -> Array:
        found = []
        while count > len(self._rest):
            found.append(self._rest)
            count, self._rest = count - len(self._rest), next(self._pieces)
        found.append(self._rest[:count])
        self._rest = self._rest[count:]
        return np.concatenate(found) if len(found) > 1 else found[0]


def _windows(rows: Rows, inputs: Inputs, seed: Sequence[int] | None, skip: int) -> Iterator[Array]:
    for number, spans in enumerate(_groups(rows.spans, 1 if seed is None else MIXED_FILES)):
        if skip >= (total := sum(span.rows for span in spans)):
            skip -= total
            continue
        count, width = -(-total // WINDOW_ROWS), 1 + len(inputs.dense) + len(inputs.sparse)
        with ExitStack() as stack:
            readers = (stack.enter_context(closing(_read(span, rows, inputs))) for span in spans)
            takers = [_Taker(reader, width) for reader in readers]
            for index in range(count):
                # Each file gives in proportion to its size, so all run out together.
                sizes = (s.rows * (index + 1) // count - s.rows * index // count for s in spans)
                window = np.concatenate(list(map(_Taker.take, takers, sizes)))
                if seed is not None and skip < len(window):
                    random = np.random.default_rng([*seed, number + 1, index + 1])
                    window = window.take(random.permutation(len(window)), axis=0)
                if skip < len(window):
                    yield window[skip:]
                skip = max(0, skip - len(window))


def _groups(spans: Sequence[Span], least: int) -> Iterator[list[Span]]:
    """Small files go together until they fill a window."""
    group: list[Span] = []
    for span in spans:
        is_full = (
            least == 1 or len(group) == MOST_OPEN_FILES or sum(s.rows for s in group) >= WINDOW_ROWS
        )
        if len(group) >= least and is_full:
            yield group
            group = []
        group.append(span)
    yield group


def _read(span: Span, rows: Rows, inputs: Inputs) -> Generator[Array, None, None]:
    """Words: the label and the dense columns as float32, then the ids."""
    skip, left, floats = span.skip, span.rows, 1 + len(inputs.dense)
    types = {CRITEO.label: "int32"} | {c.name: c.dtype for c in (*inputs.dense, *inputs.sparse)}
    with open_parquet(Path(span.path)) as file:
        if span.identity not in (None, identity_of(Path(span.path))):
            raise DataError(f"{span.path} was prepared anew while it was in use.\nStart again.")
        chunks = file.iter_batches(CHUNK_ROWS, columns=list(types), use_threads=False)
        for chunk, first in zip(chunks, itertools.count(span.first_row, CHUNK_ROWS), strict=False):
            words = np.empty((len(types), len(chunk)), np.int32)
            for index, (name, dtype) in enumerate(types.items()):
                target = words[index].view(np.float32) if index < floats else words[index]
                target[:] = values_of(chunk[name], dtype)
            if problem := inputs.id_problem(words[floats:].T):
                raise DataError(f"{span.path}, {problem[1]}.\n`clickmill prepare` rebuilds it.")
            if rows.draw:
                words = words[:, rows.draw.of(first, len(chunk)) == rows.split]
            wanted, skip = words[:, skip : skip + left], max(0, skip - words.shape[1])
            left -= wanted.shape[1]
            yield np.ascontiguousarray(wanted.T)

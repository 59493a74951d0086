"""Cuts a day into stretches: the pieces of its files that can be read independently.

A stretch is a byte range of plain text, some Parquet row groups, or all of a text that can only be
read from its start. Reading it gives one block for each of its parts.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from clickmill.errors import DataError
from clickmill.sources import forms, parquet
from clickmill.sources.days import Day
from clickmill.sources.forms import RawFile, TextForm
from clickmill.storage.files import times_of

SHORT_ROW_BYTES = 230
"""Real rows average 243 to 254 bytes, so a range of this many bytes a row fits one part."""
REQUEST_THREADS = 16


@dataclass(frozen=True)
class Stretch:
    file: RawFile
    text: TextForm | None
    """None for Parquet."""
    labelled: bool
    start: int
    stop: int
    """Bytes of the file, or for Parquet row groups."""
    expected_rows: int
    part_rows: int
    file_size: int
    file_times: tuple[int, int]
    fractional: bool = False
    """Whether the dense columns are normalized already."""

    @property
    def is_sequential(self) -> bool:
        return self.text is not None and _is_sequential(self.file, self.text)

    @property
    def description(self) -> str:
        if self.text is None:
            return f"Parquet, {'with' if self.labelled else 'without'} labels"
        layers = *(self.file.member.layers if self.file.member else ()), *self.text.codecs
        return ", ".join([*layers, self.text.dialect.description if self.text.dialect else "empty"])


def cut_day(day: Day, part_rows: int) -> list[Stretch]:
    cut = partial(_cut_file, part_rows=part_rows, may_be_prepared=day.is_foreign)
    if isinstance(day.location, Path):
        by_file = list(map(cut, day.contents))
    else:
        with ThreadPoolExecutor(REQUEST_THREADS) as threads:
            by_file = list(threads.map(cut, day.contents))
    stretches = [stretch for of_file in by_file for stretch in of_file]
    with_rows = [stretch for stretch in stretches if stretch.expected_rows]
    if not with_rows:
        raise no_rows(day)
    for stretch in with_rows:
        if stretch.labelled != with_rows[0].labelled:
            raise DataError(
                f"Of {with_rows[0].file} and {stretch.file}, only one has labels.\n"
                "Move the parts without labels to a folder of their own."
            )
    if day.is_foreign and parquet.is_normalized(with_rows[0].file.path):
        return [replace(stretch, fractional=True) for stretch in stretches]
    return stretches


def no_rows(day: Day) -> DataError:
    return DataError(f"{day} is empty: it holds no rows.\nRemove it, or get it again.")


def _is_sequential(file: RawFile, text: TextForm) -> bool:
    # A server that ignores Range would send all that comes before each range, again and again.
    seeks = isinstance(file.path, Path) or file.path.serves_ranges
    return bool(
        file.member or text.codecs or not text.dialect or text.dialect.encoding or not seeks
    )


def _cut_file(file: RawFile, part_rows: int, may_be_prepared: bool) -> list[Stretch]:
    status = file.path.stat()
    size, text = status.st_size, None if forms.is_parquet(file) else forms.text_form(file)
    if text is None:
        labelled, group_rows = parquet.describe_parquet(file.path, may_be_prepared=may_be_prepared)
        spans = _join_groups(group_rows, part_rows)
    elif text.dialect is None or _is_sequential(file, text):
        labelled = bool(text.dialect and text.dialect.rules.labelled)
        spans = [(0, size, text.expected_rows)]
    else:
        labelled, head = text.dialect.rules.labelled, text.dialect.head_bytes
        count = max(1, -(-(size - head) // (part_rows * SHORT_ROW_BYTES)))
        cuts = [0, *(head + (size - head) * index // count for index in range(1, count + 1))]
        spans = [(start, stop, -(-text.expected_rows // count)) for start, stop in pairwise(cuts)]
    return [
        Stretch(file, text, labelled, *span, part_rows, size, times_of(status)) for span in spans
    ]


def _join_groups(group_rows: list[int], part_rows: int) -> list[tuple[int, int, int]]:
    spans = [(0, 0, 0)]
    for group, rows in enumerate(group_rows):
        start, _, so_far = spans[-1]
        if so_far and so_far + rows > part_rows:
            spans.append((group, group + 1, rows))
        else:
            spans[-1] = (start, group + 1, so_far + rows)
    return spans

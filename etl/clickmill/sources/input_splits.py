"""Cuts a day into stretches: the pieces of its files that can be read independently.

A stretch is a byte range of plain text, some Parquet row groups, or all of a text that can only be
read from its start. Reading it gives one block for each of its parts.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from clickmill.errors import DataError
from clickmill.schema import LABEL_ROLE, Schema
from clickmill.sources import file_format
from clickmill.sources.discovery.day import Day
from clickmill.sources.file_format import RawFile, TextForm
from clickmill.sources.parquet.columns import Names
from clickmill.sources.parquet.partition_columns import (
    Constants,
    constants_of,
    refuse_unknown_label,
)
from clickmill.sources.readers import parquet
from clickmill.sources.text.dialects import Dialect
from clickmill.sources.text.row_numbers import refuse_guessed_labels
from clickmill.storage.files import stat_times

SHORT_CELL_BYTES = 5.75
"""Real cells average 6.1 to 6.4 bytes, so a range with this many for each cell fits one part."""
REQUEST_THREADS = 16


@dataclass(frozen=True)
class InputSplit:
    schema: Schema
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
    names: Names = field(default_factory=dict)
    """For Parquet, the stored name of the column that has each role."""
    constants: Constants = ()
    """The columns that the file lacks, and that its partitions supply."""

    @property
    def is_sequential(self) -> bool:
        return self.text is not None and _is_sequential(self.file, self.text)

    @property
    def description(self) -> str:
        if self.text is None:
            labels = f"{'with' if self.labelled else 'without'} labels"
            facts = ["Parquet", labels if self.expected_rows else "empty"]
        else:
            facts = [*(self.file.member.layers if self.file.member else ()), *self.text.codecs]
            facts.append(self.text.dialect.description if self.text.dialect else "empty")
        if self.constants:
            names = " and ".join(self.schema.role_name(each.role) for each in self.constants)
            facts.append(f"{names} from the folders' names")
        return ", ".join(facts)


def cut_day(day: Day, part_rows: int, schema: Schema) -> list[InputSplit]:
    cut = partial(_cut_file, day, part_rows, schema=schema)
    if isinstance(day.location, Path) or day.members:
        by_file = list(map(cut, day.raw_files))
    else:
        with ThreadPoolExecutor(REQUEST_THREADS) as threads:
            by_file = list(threads.map(cut, day.raw_files))
    splits = [split for of_file in by_file for split in of_file]
    with_rows = [split for split in splits if split.expected_rows]
    if not with_rows:
        raise no_rows(day)
    for split in with_rows:
        if split.labelled != with_rows[0].labelled:
            refuse_guessed_labels(
                dialects_of(with_rows), schema
            )  # That would be the likelier cause.
            raise DataError(
                f"Of {with_rows[0].file} and {split.file}, only one has labels.\n"
                "Move the parts without labels to a folder of their own."
            )
    _refuse_lost_header(with_rows)
    if not with_rows[0].labelled:
        refuse_unknown_label([file.partitions for file in day.raw_files], str(day), schema)
    files = {split.file.path: split.names for split in with_rows} if day.is_external else {}
    if any(parquet.is_normalized(path, names, schema) for path, names in files.items()):
        return [replace(split, fractional=True) for split in splits]
    return splits


def has_rows(file: RawFile, schema: Schema) -> bool:
    """Raises a DataError for a file that is no click log, or is damaged."""
    if file_format.is_parquet(file):
        return any(parquet.describe_parquet(file.path, schema, file.partitions).group_rows)
    return file_format.text_form(file, schema).dialect is not None


def dialects_of(splits: Iterable[InputSplit]) -> dict[str, Dialect]:
    """Returns the dialect of each text file that has rows, under the file's name."""
    return {str(s.file): s.text.dialect for s in splits if s.text and s.text.dialect}


def no_rows(day: Day) -> DataError:
    return DataError(f"{day} is empty: it holds no rows.\nRemove it, or get it again.")


def _refuse_lost_header(splits: list[InputSplit]) -> None:
    """A writer may put the header in the first part alone, and the others then follow it."""
    dialects = dialects_of(splits)
    bare = next((file for file, dialect in dialects.items() if not dialect.head_lines), None)
    for file, dialect in dialects.items() if bare else ():
        roles = [role for role in dialect.rules.roles if role >= LABEL_ROLE]
        if roles != sorted(roles):
            raise DataError(
                f"{bare} has no header, and {file} has its columns in another order than the "
                "usual one.\nWrite the header into every part."
            )


def _is_sequential(file: RawFile, text: TextForm) -> bool:
    # A server that ignores Range would send all that comes before each range, again and again.
    seeks = isinstance(file.path, Path) or file.path.serves_ranges
    return bool(
        file.member or text.codecs or not text.dialect or text.dialect.encoding or not seeks
    )


def _cut_file(day: Day, part_rows: int, file: RawFile, schema: Schema) -> list[InputSplit]:
    status, text = file.path.stat(), None
    names: Names = {}
    if file_format.is_parquet(file):
        names, group_rows, constants = parquet.describe_parquet(
            file.path, schema, file.partitions, may_be_prepared=day.is_external
        )
        roles, spans = list(names), _join_groups(group_rows, part_rows)
    else:
        text = (
            day.member_formats.form_of(file, schema)
            if day.member_formats
            else file_format.text_form(file, schema)
        )
        roles = list(text.dialect.rules.roles) if text.dialect else []
        constants = _text_constants(file, text, schema)
        spans = _text_spans(file, text, status.st_size, part_rows, schema)
    labelled = LABEL_ROLE in roles or any(each.role == LABEL_ROLE for each in constants)
    version = status.st_size, stat_times(status)
    return [
        InputSplit(
            schema, file, text, labelled, *span, part_rows, *version, False, names, constants
        )
        for span in spans
    ]


def _text_constants(file: RawFile, text: TextForm, schema: Schema) -> Constants:
    if text.dialect is None:
        return ()
    short_hashes = text.dialect.rules.short_hashes
    return constants_of(text.dialect.partition_values, str(file), schema, short_hashes=short_hashes)


def _text_spans(
    file: RawFile, text: TextForm, size: int, part_rows: int, schema: Schema
) -> list[tuple[int, int, int]]:
    if text.dialect is None or _is_sequential(file, text):
        return [(0, size, text.expected_rows)]
    head = text.dialect.head_bytes
    count = max(1, -(-(size - head) // (part_rows * schema.row_bytes(SHORT_CELL_BYTES))))
    cuts = [0, *(head + (size - head) * index // count for index in range(1, count + 1))]
    return [(start, stop, -(-text.expected_rows // count)) for start, stop in pairwise(cuts)]


def _join_groups(group_rows: list[int], part_rows: int) -> list[tuple[int, int, int]]:
    spans = [(0, 0, 0)]
    for group, rows in enumerate(group_rows):
        start, _, so_far = spans[-1]
        if so_far and so_far + rows > part_rows:
            spans.append((group, group + 1, rows))
        else:
            spans[-1] = (start, group + 1, so_far + rows)
    return spans

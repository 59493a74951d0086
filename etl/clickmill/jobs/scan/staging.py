"""Reads one input split on a worker, and stages its parts in scratch files.

If the transform is known already, the task can write each part as Parquet instead.

A compressed day is a single split with hundreds of parts, so its task keeps a journal of its own.
After an interruption, it decompresses the stream up to the first missing part, and parses from
there.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array, LogRows
from clickmill.backends.steps import Backend, CodedColumn, CodesHandle, CountedPart, Position, Rows
from clickmill.counts.log_rows import count_log_rows
from clickmill.counts.parts import PartSummary, StagedPart, read_part, stage_part, with_codes
from clickmill.runtime.tasks import report_progress
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.base import InputSplit
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files, write_file
from clickmill.transform import residuals
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import Layout

STAGED_PARQUET_SUFFIX = ".draft"
"""The suffix of a Parquet file that is not committed yet. Interrupted jobs resume from it."""

_NO_CONTENT = FileFingerprint(0, 0)

_Files = dict[Path, FileFingerprint]


@dataclass
class StagedSplit:
    """What a task found in its input split. The task journal stores it under these field names."""

    parts: list[PartSummary] = field(default_factory=list)
    """A summary of each part that was staged, in order."""
    position: Position = field(default_factory=Position)
    """The reader's final position, which has the numbers of lines, and of bad and padded rows."""
    stored: FileFingerprint = _NO_CONTENT
    """The fingerprint of the split's bytes as the file stores them."""
    content: FileFingerprint = _NO_CONTENT
    """The fingerprint of the split's bytes after decompression."""


@dataclass(frozen=True)
class _Checkpoint:
    """One finished part of a split. The split's journal stores it under these field names."""

    part: PartSummary | None
    """The part's summary, or None if the task was told to skip the part."""
    after: Position
    """The position at which the next part starts."""
    drafts: dict[str, FileFingerprint] = field(default_factory=dict)
    """The part's Parquet and residuals, if any, by bare name, since the workspace may move."""


@dataclass(frozen=True)
class ParquetTarget:
    """Everything that a task needs in order to write parts as Parquet."""

    run_id: str
    """The id of this run of the command. A worker loads the transform once for each run."""
    transform: TransformMetadata
    transform_folder: Path
    """The folder that holds the transform's vocabularies."""
    file_metadata: Mapping[str, str]
    """The key-value metadata for the footer of each file."""
    staging_dir: Path
    """The folder in which the files wait for the commit."""
    key: str
    """A digest of everything that the files depend on, apart from their rows."""

    def path(self, prefix: Path, part_index: int) -> Path:
        """Returns the staged path of a part that is written by the task that reads it.

        The name cannot depend on the day's counts, which may not be known yet.
        """
        name = documents.digest(self.key, prefix.parent.name, prefix.name, part_index)
        return self.staging_dir / f"{name}{STAGED_PARQUET_SUFFIX}"

    def write(
        self,
        backend: Backend,
        encoder: Encoder,
        part: StagedPart,
        path: Path,
        fold_start: int | None = None,
    ) -> _Files:
        """Writes a part as Parquet to `path`, and its residuals beside that."""
        residuals_path = path.with_suffix(residuals.SUFFIX)
        return {
            path: encoder.write_part(backend, part, path, self.file_metadata, fold_start),
            residuals_path: residuals.write_residuals(
                backend, self.transform, part, residuals_path
            ),
        }


@dataclass(frozen=True)
class StagingTask:
    """The task that reads one input split, counts its parts, and stages them."""

    split: InputSplit
    reading: ReadSettings
    prefix: Path
    """The start of the path of each of the split's scratch files."""
    only_parts: Collection[int] | None
    """The parts of a counted day whose rows are needed again, or None to count all parts."""
    keep_first_rows: bool
    """Whether the counts record the first row in which each value occurs."""
    spare_core: bool
    """Whether a core is idle, so that a second thread may read ahead."""
    keep_rows: bool
    """Whether the rows will be written later. Otherwise only their counts are kept."""
    staging_dirs: Sequence[Path]
    """The folders in which an earlier task may have left a part's Parquet file."""
    may_keep_on_gpu: bool = False
    """Whether the rows stay in GPU memory, as far as they fit, instead of going to a file."""
    target: ParquetTarget | None = None
    """If this is set, the rows go straight to Parquet."""

    def run(self, backend: Backend, encoder: Encoder | None) -> TaskResult:
        """Stages the parts that no earlier attempt finished, and returns the files of all parts.

        `encoder` applies the target's transform, and is None if there is no target.
        """
        journal = Journal(Path(f"{self.prefix}.jsonl"), Layout(self.prefix.parent))
        checkpoints, all_files = self._resume(journal)
        start = replace(checkpoints[-1].after) if checkpoints else None
        reader = SplitReader(
            self.split,
            self.reading,
            backend=backend,
            start=start,
            spare_core=self.spare_core,
            only_for_counting=True,
        )
        scratch_files: _Files = {}  # These were written since the last checkpoint.
        row_count = 0
        with closing(reader.read()) as items:
            for item_type, group in itertools.groupby(items, type):
                if item_type is Rejection:
                    path = _rejections_path(self.prefix, len(checkpoints))
                    lines = (documents.encode(rejection) + b"\n" for rejection in group)
                    scratch_files[path] = write_file(path, lines)
                    continue
                for block in group:
                    assert not isinstance(block, Rejection)
                    part_index = len(checkpoints)
                    summary, staged_files, parquet_files = self._process_part(
                        backend, encoder, block, part_index
                    )
                    scratch_files |= staged_files
                    parquet_by_name = {path.name: parquet_files[path] for path in parquet_files}
                    checkpoint = _Checkpoint(summary, replace(reader.position), parquet_by_name)
                    if self.split.is_sequential:
                        journal.record(str(part_index), TaskResult(scratch_files, checkpoint))
                    checkpoints.append(checkpoint)
                    all_files |= scratch_files | parquet_files
                    scratch_files = {}
                    row_count += len(block)
                    report_progress(row_count, reader.fraction_done)
        summaries = [checkpoint.part for checkpoint in checkpoints if checkpoint.part]
        staged = StagedSplit(summaries, reader.position, reader.stored, reader.content)
        return TaskResult(all_files | scratch_files, msgspec.to_builtins(staged))

    def _process_part(
        self, backend: Backend, encoder: Encoder | None, block: Rows, part_index: int
    ) -> tuple[PartSummary | None, _Files, _Files]:
        """Counts and stages one part. Returns its summary, scratch file and Parquet file."""
        if not self._is_needed(part_index):
            return None, {}, {}
        schema = self.split.schema
        if isinstance(block, LogRows):
            counted = count_log_rows(backend, block, schema)
        else:
            counted = backend.count(block, schema, first_rows=self.keep_first_rows)
        if encoder:
            return self._write_part(backend, encoder, counted, len(block), part_index)
        staged_files, summary = self._stage_part(backend, counted, len(block), part_index)
        return summary, staged_files, {}

    def _write_part(
        self, backend: Backend, encoder: Encoder, counted: CountedPart, rows: int, part_index: int
    ) -> tuple[PartSummary, _Files, _Files]:
        """Stages a part's counts, and writes its rows as Parquet.

        Only the codes wait in memory meanwhile, since the counts can be several times as large.
        """
        assert self.target
        codes = []

        def keep_codes(column_codes: CodesHandle) -> Array:
            codes.append(column_codes)
            return _omit_codes(column_codes)

        schema = self.split.schema
        staged_path = counts_path(self.prefix, part_index)
        staged, summary = stage_part(counted, rows, staged_path, keep_codes, schema)
        part = with_codes(read_part(staged_path, schema), codes, schema)
        path = self.target.path(self.prefix, part_index)
        return summary, {staged_path: staged}, self.target.write(backend, encoder, part, path)

    def _stage_part(
        self, backend: Backend, counted: CountedPart, row_count: int, part_index: int
    ) -> tuple[_Files, PartSummary]:
        """Writes a part's counts. Rows that are still needed stay on the GPU or go in that file."""

        def pack_on_host(codes: CodesHandle) -> Array:
            return backend.codes_to_host(codes).packed

        path = counts_path(self.prefix, part_index)
        pack_codes: Callable[[CodesHandle], Array] | None = None
        if self.keep_rows:
            is_on_gpu = False
            if self.may_keep_on_gpu:
                counted, columns = _with_column_list(counted)
                is_on_gpu = backend.cache_codes(path, [column.codes for column in columns])
            if is_on_gpu:
                pack_codes = _omit_codes
            else:
                path = part_path(self.prefix, part_index)
                pack_codes = pack_on_host
        fingerprint, summary = stage_part(counted, row_count, path, pack_codes, self.split.schema)
        return {path: fingerprint}, summary

    def _is_needed(self, part_index: int) -> bool:
        return self.only_parts is None or part_index in self.only_parts

    def _resume(self, journal: Journal) -> tuple[list[_Checkpoint], _Files]:
        """Returns the checkpoints before the first needed part that is missing, and their files."""
        checkpoints: list[_Checkpoint] = []
        all_files: _Files = {}
        for part_index in itertools.count():
            task_result = journal.recorded_result(str(part_index))
            if task_result is None:
                break
            checkpoint = msgspec.convert(task_result.details, _Checkpoint)
            if self._is_needed(part_index):
                files = {**task_result.files, **self._find_parquet_files(checkpoint)}
                if not checkpoint.part or not self._has_rows_if_needed(part_index, files):
                    break
                if not journal.finished_results([str(part_index)]):  # A scratch file is damaged.
                    break
                all_files |= files
            checkpoints.append(checkpoint)
        return checkpoints, all_files

    def _find_parquet_files(self, checkpoint: _Checkpoint) -> _Files:
        """Returns the part's Parquet file if an earlier task wrote it and it is still intact."""
        candidates = {
            folder / name: fingerprint
            for name, fingerprint in checkpoint.drafts.items()
            for folder in self.staging_dirs
        }
        return {path: candidates[path] for path in find_intact_files(candidates)}

    def _has_rows_if_needed(self, part_index: int, files: Collection[Path]) -> bool:
        """Returns whether an earlier task's files will do. It may have kept only the counts."""
        if self.only_parts is None:  # The counts are enough for a task that counts.
            return True
        if self.target:
            return self.target.path(self.prefix, part_index) in files
        return part_path(self.prefix, part_index) in files


def part_path(prefix: Path, part_index: int) -> Path:
    """Returns the path of the scratch file that has a part's counts and its codes."""
    return Path(f"{prefix}-{part_index}.part")


def counts_path(prefix: Path, part_index: int) -> Path:
    """Returns the path of the scratch file that has only a part's counts."""
    return Path(f"{prefix}-{part_index}.counts")


def read_rejections(prefix: Path, staged: StagedSplit) -> Iterator[Rejection]:
    """Yields the rejected rows of a split, with line numbers that count from the split's start."""
    if not staged.position.rejected:
        return
    for part_index in range(len(staged.parts) + 1):  # Bad rows may also follow the last part.
        path = _rejections_path(prefix, part_index)
        if path.exists():
            with path.open("rb") as lines:
                yield from (msgspec.json.decode(line, type=Rejection) for line in lines)


def _rejections_path(prefix: Path, part_index: int) -> Path:
    """Returns the file for the rows that were rejected while this part was being filled."""
    return Path(f"{prefix}-{part_index}.rejected")


def _with_column_list(counted: CountedPart) -> tuple[CountedPart, list[CodedColumn]]:
    """Returns an unread copy of the part and a list of its columns, which it yields only once."""
    columns = list(counted.columns)
    return replace(counted, columns=iter(columns)), columns


def _omit_codes(_: CodesHandle) -> Array:
    return np.empty(0, np.uint8)

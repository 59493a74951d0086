"""Stages the parts of one stretch, on a worker. With a fixed Transform, it can write them at once.

A compressed day is one stretch of hundreds of parts. So its task keeps a ledger of its own, and
after a stop it only inflates up to the first part that is missing.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.backends.steps import Backend, CodesHandle, CountedPart, Position
from clickmill.counts.parts import PartSummary, as_staged, stage_part
from clickmill.runtime.tasks import report_progress
from clickmill.sources.input_splits import InputSplit
from clickmill.sources.problems import Rejection
from clickmill.sources.reading import ReadSettings, SplitReader
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files, write_file
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.layout import Layout


@dataclass
class Staged:
    parts: list[PartSummary] = field(default_factory=list)
    position: Position = field(default_factory=Position)
    stored: FileFingerprint = FileFingerprint(0, 0)  # noqa: RUF009  (it is frozen)
    content: FileFingerprint = FileFingerprint(0, 0)  # noqa: RUF009


@dataclass(frozen=True)
class _Checkpoint:
    part: PartSummary | None
    """None for a part that was not wanted."""
    after: Position
    drafts: dict[str, FileFingerprint] = field(default_factory=dict)
    """The part's Parquet, if it was written. It goes by its name, since the workspace may move."""


@dataclass(frozen=True)
class ParquetTarget:
    """All that a task needs to write parts as Parquet."""

    run: str
    """A worker loads the Transform once for each of these."""
    description: TransformMetadata
    transform: Path
    metadata: Mapping[str, str]
    folder: Path
    key: str
    """Stands for all that the files depend on, besides their rows."""

    def path(self, prefix: Path, part: int) -> Path:
        """Returns the draft's path for a part that is written before its day's counts are known."""
        name = documents.digest(self.key, prefix.parent.name, prefix.name, part)
        return self.folder / f"{name}.draft"


@dataclass(frozen=True)
class Staging:
    """The task that reads a stretch. Without `keep_rows`, it keeps only the counts."""

    split: InputSplit
    reading: ReadSettings
    prefix: Path
    only: Collection[int] | None
    """The parts that are wanted, if the day is counted already and only their rows are lacking."""
    keep_firsts: bool
    spare_core: bool
    keep_rows: bool
    draft_folders: Sequence[Path]
    """The folders in which an earlier task may have left a part's Parquet."""
    may_hold: bool = False
    """Whether the rows are to wait on the GPU, as far as there is room."""
    target: ParquetTarget | None = None
    """If this is set, the rows go straight to Parquet."""

    def run(self, backend: Backend, encoder: Encoder | None) -> TaskResult:
        """`encoder` is that of the target."""
        journal = Journal(Path(f"{self.prefix}.jsonl"), Layout(self.prefix.parent))
        files: dict[Path, FileFingerprint] = {}
        done = list(self._checkpoints(journal, files))
        start = replace(done[-1].after) if done else None
        reader = SplitReader(
            self.split, self.reading, backend=backend, start=start, spare_core=self.spare_core
        )
        fresh: dict[Path, FileFingerprint] = {}
        rows = 0
        with closing(reader.read()) as items:
            for kind, group in itertools.groupby(items, type):
                if kind is Rejection:
                    path = _rejections_path(self.prefix, len(done))
                    fresh[path] = write_file(path, (documents.encode(r) + b"\n" for r in group))
                    continue
                for part in group:
                    assert not isinstance(part, Rejection)
                    number, summary, drafts = len(done), None, dict[Path, FileFingerprint]()
                    if self._wants(number):
                        counted = backend.count(
                            part, self.split.schema, first_rows=self.keep_firsts
                        )
                        if encoder:
                            counted, drafts = self._write(
                                backend, encoder, counted, len(part), number
                            )
                        staged_file, summary = self._stage(backend, counted, len(part), number)
                        fresh |= staged_file
                    by_name = {
                        draft.name: file_fingerprint for draft, file_fingerprint in drafts.items()
                    }
                    checkpoint = _Checkpoint(summary, replace(reader.position), by_name)
                    if self.split.is_sequential:
                        journal.record(str(number), TaskResult(fresh, checkpoint))
                    done.append(checkpoint)
                    files, fresh, rows = files | fresh | drafts, {}, rows + len(part)
                    report_progress(rows, reader.done)
        parts = [each.part for each in done if each.part]
        staged = Staged(parts, reader.position, reader.stored, reader.content)
        return TaskResult(files | fresh, msgspec.to_builtins(staged))

    def _write(
        self, backend: Backend, encoder: Encoder, counted: CountedPart, rows: int, number: int
    ) -> tuple[CountedPart, dict[Path, FileFingerprint]]:
        """Writes a part's Parquet, and returns the part with its columns unused, and the file."""
        assert self.target
        columns, path = list(counted.columns), self.target.path(self.prefix, number)
        file_fingerprint = encoder.write_part(
            backend, as_staged(columns, rows, self.split.schema), path, self.target.metadata
        )
        return replace(counted, columns=iter(columns)), {path: file_fingerprint}

    def _stage(
        self, backend: Backend, counted: CountedPart, rows: int, number: int
    ) -> tuple[dict[Path, FileFingerprint], PartSummary]:
        """Writes a part's counts, and keeps its rows on the GPU or in the same file if need be."""

        def packed(codes: CodesHandle) -> Array:
            return backend.codes_to_host(codes).packed

        path, pack = counts_path(self.prefix, number), None
        if self.keep_rows and not self.target:
            is_held = False
            if self.may_hold:
                columns = list(counted.columns)
                counted = replace(counted, columns=iter(columns))
                is_held = backend.hold_codes(path, [column.codes for column in columns])
            if not is_held:
                path = part_path(self.prefix, number)
            pack = _no_bytes if is_held else packed
        file_fingerprint, summary = stage_part(counted, rows, path, pack, self.split.schema)
        return {path: file_fingerprint}, summary

    def _wants(self, part: int) -> bool:
        return self.only is None or part in self.only

    def _checkpoints(
        self, journal: Journal, files: dict[Path, FileFingerprint]
    ) -> Iterator[_Checkpoint]:
        """Those before the first wanted part that is not whole. Their files join `files`."""
        for part in itertools.count():
            task_result = journal.recorded_result(str(part))
            if task_result is None:
                return
            checkpoint = msgspec.convert(task_result.details, _Checkpoint)
            if self._wants(part):
                drafts = checkpoint.drafts.items()
                maybe = {
                    folder / n: file_fingerprint
                    for n, file_fingerprint in drafts
                    for folder in self.draft_folders
                }
                found = {
                    **task_result.files,
                    **{path: maybe[path] for path in find_intact_files(maybe)},
                }
                is_enough = checkpoint.part and self._has_rows_if_needed(part, found)
                if not is_enough or not journal.finished_results([str(part)]):
                    return
                files.update(found)
            yield checkpoint

    def _has_rows_if_needed(self, part: int, files: Collection[Path]) -> bool:
        """An earlier task may have kept only a part's counts. For counting, those are enough."""
        name = self.target.path if self.target else part_path
        return self.only is None or name(self.prefix, part) in files


def _no_bytes(_: CodesHandle) -> Array:
    return np.empty(0, np.uint8)


def part_path(prefix: Path, part: int) -> Path:
    """Returns the path of the file that has a part's counts and its codes."""
    return Path(f"{prefix}-{part}.part")


def counts_path(prefix: Path, part: int) -> Path:
    """Returns the path of the file that has only a part's counts."""
    return Path(f"{prefix}-{part}.counts")


def rejections_in(prefix: Path, staged: Staged) -> Iterator[Rejection]:
    for part in range(len(staged.parts) + 1 if staged.position.rejected else 0):
        if (path := _rejections_path(prefix, part)).exists():
            with path.open("rb") as lines:
                yield from (msgspec.json.decode(line, type=Rejection) for line in lines)


def _rejections_path(prefix: Path, part: int) -> Path:
    """For the rows that were rejected while this part was filled."""
    return Path(f"{prefix}-{part}.rejected")

"""Writes the data files of an export in segments, so that all workers can share even one file.

A segment's byte offset depends on the sizes of the segments before it. If rows have a fixed size,
those are known, and the stage "write" is enough. Otherwise the stage "encode" first writes each
segment to a spill file, and "write" copies it to its offset.

The task journal records each segment's fingerprint. A later run checks the segment inside the
staged file, and keeps it if it matches. The journal's keys and the file names are a stored format.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from clickmill.errors import WorkspaceError
from clickmill.jobs.export.formats import DataFile
from clickmill.jobs.export.tasks import (
    EncodedSegment,
    RowSource,
    Segment,
    SegmentGroup,
    SegmentTarget,
    is_written,
)
from clickmill.jobs.session import Session
from clickmill.runtime.tasks import Task
from clickmill.storage.files import FileFingerprint, concat_fingerprints, write_at
from clickmill.workspace.journal import Journal, TaskResult
from clickmill.workspace.work_directory import JOURNAL_FILE

StagedFiles = dict[str, tuple[Path, FileFingerprint]]
"""The path and the fingerprint of each staged file, by its name in the output folder."""
SegmentResult = TypeVar("SegmentResult", EncodedSegment, FileFingerprint)

ENCODE_STAGE = "encode"
WRITE_STAGE = "write"


class SegmentId(NamedTuple):
    """The index of a segment's group, and the segment's index within that group."""

    group: int
    segment: int


class DataFileWriter:
    """Writes the rows of `sources` to staged data files, with one task for each source."""

    def __init__(
        self,
        session: Session,
        files: Sequence[DataFile],
        sources: Sequence[RowSource],
        staging_dir: Path,
    ) -> None:
        self._session = session
        self._files = files
        self._staging_dir = staging_dir
        self._journal = Journal(staging_dir / JOURNAL_FILE, session.layout)
        self._file_stops = [file.stop for file in files]
        self._groups = [SegmentGroup(source, self._cut_segments(source)) for source in sources]

        self._segments_by_file: list[list[SegmentId]] = [[] for _ in files]
        for index in range(len(self._groups)):
            for segment_id in self._segment_ids(index):
                self._segments_by_file[self._segment(segment_id).file_index].append(segment_id)
        for segment_ids in self._segments_by_file:
            segment_ids.sort(key=lambda segment_id: self._segment(segment_id).start)

    def run(self) -> StagedFiles:
        """Writes whatever no earlier run has left intact, and returns the finished files."""
        encoded: dict[SegmentId, EncodedSegment] = {}
        if self._files[0].encoding.row_bytes is None:
            encoded = self._encode_segments()
        targets = self._lay_out_files(encoded)
        fingerprints = self._write_segments(targets)
        staged = {
            file.name: self._finish_file(index, encoded, fingerprints)
            for index, file in enumerate(self._files)
        }
        if self._session.runtime.spans_nodes:
            self._read_back(targets, fingerprints)
        return staged

    def _cut_segments(self, source: RowSource) -> list[Segment]:
        """Returns one segment for each overlap between a span of the source and a file."""
        segments = []
        for span in source.spans:
            first_file = bisect_right(self._file_stops, span.start)
            for index in range(first_file, len(self._files)):
                file = self._files[index]
                if file.start >= span.stop:
                    break
                start = max(file.start, span.start)
                stop = min(file.stop, span.stop)
                segments.append(Segment(index, file.encoding, span, start, stop))
        return segments

    def _encode_segments(self) -> dict[SegmentId, EncodedSegment]:
        """Encodes each segment into a spill file, unless an earlier run recorded its size."""
        calls = {}
        for index, group in enumerate(self._groups):
            if not self._recorded_result(ENCODE_STAGE, index):
                paths = [self._spill_path(segment_id) for segment_id in self._segment_ids(index)]
                calls[index] = partial(group.encode, paths)
        self._run_stage(ENCODE_STAGE, calls)
        return self._segment_results(ENCODE_STAGE, EncodedSegment)

    def _lay_out_files(
        self, encoded: Mapping[SegmentId, EncodedSegment]
    ) -> dict[SegmentId, SegmentTarget]:
        """Creates the staged files, and returns the byte offset of each segment in its file."""
        expected = self._segment_results(WRITE_STAGE, FileFingerprint)
        expected |= {segment_id: result.fingerprint for segment_id, result in encoded.items()}
        targets = {}
        for index, file in enumerate(self._files):
            path = self._staged_path(index)
            path.touch()
            offset = len(file.encoding.header(file.rows))
            for segment_id in self._segments_by_file[index]:
                targets[segment_id] = SegmentTarget(
                    path,
                    offset,
                    expected.get(segment_id),
                    self._spill_path(segment_id),
                    self._session.runtime.spans_nodes,
                )
                if file.encoding.row_bytes is None:
                    offset += expected[segment_id].size
                else:
                    offset += self._segment(segment_id).rows * file.encoding.row_bytes
        return targets

    def _write_segments(
        self, targets: Mapping[SegmentId, SegmentTarget]
    ) -> dict[SegmentId, FileFingerprint]:
        """Runs every group's task, even a recorded one, since only the task checks the bytes."""
        calls = {}
        for index, group in enumerate(self._groups):
            group_targets = [targets[segment_id] for segment_id in self._segment_ids(index)]
            calls[index] = partial(group.write, group_targets)
        self._run_stage(WRITE_STAGE, calls)
        return self._segment_results(WRITE_STAGE, FileFingerprint)

    def _finish_file(
        self,
        index: int,
        encoded: Mapping[SegmentId, EncodedSegment],
        fingerprints: Mapping[SegmentId, FileFingerprint],
    ) -> tuple[Path, FileFingerprint]:
        """Writes a file's header and footer, and returns its path and its whole fingerprint."""
        file = self._files[index]
        path = self._staged_path(index)
        durable = self._session.runtime.spans_nodes  # The bytes must be there to be read back.
        fingerprint = write_at(path, 0, [file.encoding.header(file.rows)], durable=durable)
        row_groups = []
        for segment_id in self._segments_by_file[index]:
            fingerprint = concat_fingerprints(fingerprint, fingerprints[segment_id])
            if segment_id in encoded:
                row_groups.append(encoded[segment_id].column_chunks)
        if footer := file.encoding.footer(row_groups):
            footer_fingerprint = write_at(path, fingerprint.size, [footer], durable=durable)
            fingerprint = concat_fingerprints(fingerprint, footer_fingerprint)
        self._session.workspace.start_flushing([path])  # An earlier flush lacks these bytes.
        return path, fingerprint

    def _read_back(
        self,
        targets: Mapping[SegmentId, SegmentTarget],
        fingerprints: Mapping[SegmentId, FileFingerprint],
    ) -> None:
        """Verifies every segment.

        A network filesystem may lose bytes where two nodes write to the same page of a file.
        """
        checks = [
            replace(target, expected=fingerprints[segment_id])
            for segment_id, target in targets.items()
        ]
        tasks = [Task(partial(is_written, target)) for target in checks]
        with closing(self._session.runtime.run("read back", tasks)) as outcomes:
            for index, is_intact in outcomes:
                if not is_intact:
                    raise WorkspaceError(
                        f"{checks[index].path} does not read back as several nodes wrote it.\n"
                        "Run the same command on one node. It rewrites only the damaged bytes."
                    )

    def _run_stage(self, stage: str, calls: Mapping[int, Callable[[], object]]) -> None:
        """Runs the calls, which are keyed by group index, and records each result."""
        session = self._session
        total = len(self._groups)
        done = sum(1 for index in range(total) if self._recorded_result(stage, index))
        if done:
            session.progress.info(f"{stage}: {done:,} of {total:,} steps were done before")

        indices = list(calls)
        tasks = []
        for index in indices:
            rows = self._groups[index].rows
            tasks.append(Task(calls[index], rows, rows))
        with closing(session.runtime.run(stage, tasks)) as outcomes:
            for task_index, outcome in outcomes:
                session.workspace.check_lease()
                task_result = TaskResult(details=msgspec.to_builtins(outcome))
                self._journal.record(f"{stage} {indices[task_index]}", task_result)
                if stage == WRITE_STAGE:  # This lets the disk work while other tasks compute.
                    segments = self._groups[indices[task_index]].segments
                    paths = {self._staged_path(segment.file_index) for segment in segments}
                    session.workspace.start_flushing(paths)

    def _recorded_result(self, stage: str, group_index: int) -> TaskResult | None:
        return self._journal.recorded_result(f"{stage} {group_index}")

    def _segment_results(
        self, stage: str, result_type: type[SegmentResult]
    ) -> dict[SegmentId, SegmentResult]:
        """Returns what the journal holds for each segment whose task has finished this stage."""
        results = {}
        for index in range(len(self._groups)):
            if task_result := self._recorded_result(stage, index):
                for number, details in enumerate(task_result.details):
                    results[SegmentId(index, number)] = msgspec.convert(details, result_type)
        return results

    def _segment_ids(self, group_index: int) -> list[SegmentId]:
        count = len(self._groups[group_index].segments)
        return [SegmentId(group_index, number) for number in range(count)]

    def _segment(self, segment_id: SegmentId) -> Segment:
        return self._groups[segment_id.group].segments[segment_id.segment]

    def _staged_path(self, file_index: int) -> Path:
        return self._staging_dir / f"{file_index}.draft"

    def _spill_path(self, segment_id: SegmentId) -> Path:
        return self._staging_dir / f"{segment_id.group}-{segment_id.segment}.piece"

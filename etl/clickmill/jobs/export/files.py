"""Fills the files of an export piece by piece, so that all workers share even a single file.

A piece is noted with its checksum. A later run checks it where it lies, and keeps it if it matches.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import msgspec

from clickmill.errors import WorkspaceError
from clickmill.jobs.export.formats import OutputFile
from clickmill.jobs.export.tasks import (
    Batch,
    Encoded,
    FileRows,
    Piece,
    ShuffledRows,
    Target,
    is_in_place,
)
from clickmill.jobs.session import Session
from clickmill.runtime.tasks import Task
from clickmill.storage.files import FileFingerprint, concat_fingerprints, write_at
from clickmill.workspace.journal import Journal, TaskResult

Location = tuple[int, int]
"""A batch, and one of its pieces."""


class Filling:
    def __init__(
        self,
        session: Session,
        files: Sequence[OutputFile],
        origins: Sequence[FileRows | ShuffledRows],
        drafts: Path,
    ) -> None:
        self._session, self._files, self._drafts = session, files, drafts
        self._journal = Journal(drafts / "ledger.jsonl", session.layout)
        self._stops = [file.stop for file in files]
        self._batches = [Batch(origin, self._pieces_of(origin)) for origin in origins]
        self._places: list[list[Location]] = [[] for _ in files]
        for index, batch in enumerate(self._batches):
            for number, piece in enumerate(batch.pieces):
                self._places[piece.file].append((index, number))
        for places in self._places:
            places.sort(key=lambda place: self._piece(place).start)

    def run(self) -> dict[str, tuple[Path, FileFingerprint]]:
        """Each file's draft, by its name."""
        encoded = {} if self._files[0].encoding.row_bytes else self._encode()
        known = self._noted("write", FileFingerprint) | {
            at: each.stamp for at, each in encoded.items()
        }
        targets: dict[Location, Target] = {}
        heads = []
        for index, file in enumerate(self._files):
            draft = self._drafts / f"{index}.draft"
            draft.touch()
            heads.append(file.encoding.head(file.rows))
            offset = len(heads[-1])
            for place in self._places[index]:
                targets[place] = Target(draft, offset, known.get(place), self._blob(place))
                rows = self._piece(place).stop - self._piece(place).start
                offset += rows * (file.encoding.row_bytes or 0) or known[place].size

        def placing(index: int) -> Callable[[], Any]:
            batch = self._batches[index]
            return partial(batch.place, [targets[index, at] for at in range(len(batch.pieces))])

        self._perform("write", {index: placing(index) for index in range(len(self._batches))})
        file_fingerprints, found = self._noted("write", FileFingerprint), {}
        for file, places, head in zip(self._files, self._places, heads, strict=True):
            draft = targets[places[0]].draft
            file_fingerprint = reduce(
                concat_fingerprints,
                (file_fingerprints[place] for place in places),
                write_at(draft, 0, [head]),
            )
            if tail := file.encoding.tail([encoded[at].facts for at in places if encoded]):
                file_fingerprint = concat_fingerprints(
                    file_fingerprint, write_at(draft, file_fingerprint.size, [tail])
                )
            found[file.name] = draft, file_fingerprint
        if self._session.runtime.spans_nodes:
            self._read_back(
                [replace(each, expected=file_fingerprints[at]) for at, each in targets.items()]
            )
        return found

    def _read_back(self, targets: Sequence[Target]) -> None:
        """A network filesystem may lose bytes where two nodes write to the same page of a file."""
        tasks = [Task(partial(is_in_place, target)) for target in targets]
        with closing(self._session.runtime.run("read back", tasks)) as outcomes:
            for draft in (targets[at].draft for at, is_whole in outcomes if not is_whole):
                raise WorkspaceError(
                    f"What several nodes wrote to {draft} does not read back.\nRun the same "
                    "command on one node, which writes only the damaged pieces again."
                )

    def _pieces_of(self, origin: FileRows | ShuffledRows) -> list[Piece]:
        pieces = []
        for span in origin.spans:
            stop = span.start + span.rows
            for index in range(bisect_right(self._stops, span.start), len(self._files)):
                file = self._files[index]
                if file.start >= stop:
                    break
                ends = max(file.start, span.start), min(file.stop, stop)
                pieces.append(Piece(index, file.encoding, span, *ends))
        return pieces

    def _piece(self, place: Location) -> Piece:
        return self._batches[place[0]].pieces[place[1]]

    def _blob(self, place: Location) -> Path:
        return self._drafts / f"{place[0]}-{place[1]}.piece"

    def _encode(self) -> dict[Location, Encoded]:
        calls = {
            index: partial(batch.encode, [self._blob((index, n)) for n in range(len(batch.pieces))])
            for index, batch in enumerate(self._batches)
            if not self._journal.recorded_result(f"encode {index}")
        }
        self._perform("encode", calls)
        return self._noted("encode", Encoded)

    def _noted(self, stage: str, kind: Any) -> dict[Location, Any]:
        task_results = (
            self._journal.recorded_result(f"{stage} {at}") for at in range(len(self._batches))
        )
        return {
            (index, number): each
            for index, task_result in enumerate(task_results)
            if task_result
            for number, each in enumerate(msgspec.convert(task_result.details, list[kind]))
        }

    def _perform(self, stage: str, calls: Mapping[int, Callable[[], Any]]) -> None:
        session, indices, total = self._session, list(calls), len(self._batches)
        if done := sum(bool(self._journal.recorded_result(f"{stage} {at}")) for at in range(total)):
            session.progress.info(f"{stage}: {done:,} of {total:,} steps were done before")
        tasks = [Task(calls[at], self._batches[at].rows, self._batches[at].rows) for at in indices]
        with closing(session.runtime.run(stage, tasks)) as outcomes:
            for at, outcome in outcomes:
                session.workspace.check_lease()
                task_result = TaskResult(details=msgspec.to_builtins(outcome))
                self._journal.record(f"{stage} {indices[at]}", task_result)

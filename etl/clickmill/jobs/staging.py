"""Stages the parts of one stretch, on a worker. With a fixed Transform, it can write them at once.

A compressed day is one stretch of hundreds of parts. So its task keeps a ledger of its own, and
after a stop it only inflates up to the first part that is missing.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from clickmill.backends.steps import Backend, Position, Rows
from clickmill.counts import held
from clickmill.counts.parts import PartSummary, as_staged, stage_part
from clickmill.runtime.tasks import report
from clickmill.schema import CRITEO
from clickmill.sources.problems import Rejection
from clickmill.sources.reading import ReadSettings, StretchReader
from clickmill.sources.stretches import Stretch
from clickmill.storage import documents
from clickmill.storage.files import Stamp, write_file
from clickmill.transform.description import Description
from clickmill.transform.encoder import Encoder
from clickmill.workspace.layout import Layout
from clickmill.workspace.ledger import Ledger, Receipt


@dataclass
class Staged:
    parts: list[PartSummary] = field(default_factory=list)
    position: Position = field(default_factory=Position)
    stored: Stamp = Stamp(0, 0)  # noqa: RUF009  (it is frozen)
    content: Stamp = Stamp(0, 0)  # noqa: RUF009


@dataclass(frozen=True)
class _Checkpoint:
    part: PartSummary | None
    """None for a part that was not wanted."""
    after: Position


@dataclass(frozen=True)
class ParquetTarget:
    """All that a task needs to write parts as Parquet."""

    run: str
    """A worker loads the Transform once for each of these."""
    description: Description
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
    """The task that reads a stretch. What becomes of the rows depends on the last three fields."""

    stretch: Stretch
    reading: ReadSettings
    prefix: Path
    only: Collection[int] | None
    """The parts that are wanted, if the day is counted already and only their rows are lacking."""
    keep_firsts: bool
    spare_core: bool
    keep_rows: bool
    holding_run: str | None = None
    """If this is set, the rows wait on the GPU under it, as far as there is room."""
    target: ParquetTarget | None = None
    """If this is set, the rows go straight to Parquet."""

    def run(self, backend: Backend, encoder: Encoder | None) -> Receipt:
        """`encoder` is that of the target."""
        ledger = Ledger(Path(f"{self.prefix}.jsonl"), Layout(self.prefix.parent))
        files: dict[Path, Stamp] = {}
        done = list(self._checkpoints(ledger, files))
        start = replace(done[-1].after) if done else None
        reader = StretchReader(
            self.stretch, self.reading, backend=backend, start=start, spare_core=self.spare_core
        )
        fresh: dict[Path, Stamp] = {}
        rows = 0
        with closing(reader.read()) as items:
            for kind, group in itertools.groupby(items, type):
                if kind is Rejection:
                    path = _rejections_path(self.prefix, len(done))
                    fresh[path] = write_file(path, (documents.encode(r) + b"\n" for r in group))
                    continue
                for part in group:
                    assert not isinstance(part, Rejection)
                    summary = None
                    if self._wants(len(done)):
                        summary = self._stage(backend, encoder, part, len(done), fresh)
                    checkpoint = _Checkpoint(summary, replace(reader.position))
                    if self.stretch.is_sequential:
                        ledger.record(str(len(done)), Receipt(fresh, checkpoint))
                    done.append(checkpoint)
                    files, fresh, rows = files | fresh, {}, rows + len(part)
                    report(rows, reader.done)
        parts = [each.part for each in done if each.part]
        staged = Staged(parts, reader.position, reader.stored, reader.content)
        return Receipt(files | fresh, msgspec.to_builtins(staged))

    def _stage(
        self,
        backend: Backend,
        encoder: Encoder | None,
        rows: Rows,
        number: int,
        files: dict[Path, Stamp],
    ) -> PartSummary:
        """Counts one part and puts its rows where they belong. Its files join `files`."""
        counted = backend.count(rows, CRITEO, first_rows=self.keep_firsts)
        with_codes, path = self.keep_rows, counts_path(self.prefix, number)
        if self.target or self.holding_run:
            columns = list(counted.columns)
            counted, part = replace(counted, columns=iter(columns)), as_staged(columns, len(rows))
            if self.target and encoder:
                draft, with_codes = self.target.path(self.prefix, number), False
                files[draft] = encoder.write_part(backend, part, draft, self.target.metadata)
            elif self.holding_run and (codes := backend.hold_codes([c.codes for c in columns])):
                pairs, with_codes = zip(part.items(), codes, strict=True), False
                on_gpu = {name: replace(column, codes=own) for (name, column), own in pairs}
                held.hold(self.holding_run, path, on_gpu)
        if with_codes:
            path = part_path(self.prefix, number)
        files[path], summary = stage_part(backend, counted, len(rows), path, with_codes=with_codes)
        return summary

    def _wants(self, part: int) -> bool:
        return self.only is None or part in self.only

    def _has_what_is_wanted(self, part: int, receipt: Receipt) -> bool:
        """An earlier task may have kept only a part's counts. For counting, those are enough."""
        if self.only is None:
            return True
        wanted = (
            self.target.path(self.prefix, part) if self.target else part_path(self.prefix, part)
        )
        return wanted in receipt.files

    def _checkpoints(self, ledger: Ledger, files: dict[Path, Stamp]) -> Iterator[_Checkpoint]:
        """Those before the first wanted part that is not whole. Their files join `files`."""
        for part in itertools.count():
            receipt = ledger.recorded(str(part))
            if receipt is None:
                return
            checkpoint = msgspec.convert(receipt.details, _Checkpoint)
            if self._wants(part):
                is_enough = checkpoint.part and self._has_what_is_wanted(part, receipt)
                if not is_enough or not ledger.finished([str(part)]):
                    return
                files.update(receipt.files)
            yield checkpoint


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

"""Stages the parts of one stretch, on a worker.

A compressed day is one stretch of hundreds of parts. So its task keeps a ledger of its own, and
after a stop it only inflates up to the first part that is missing.
"""

import itertools
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from clickmill.counts.parts import PartSummary, stage_part
from clickmill.runtime.tasks import report
from clickmill.schema import Block
from clickmill.sources.problems import Rejection
from clickmill.sources.reading import ReadSettings, StretchReader
from clickmill.sources.stretches import Stretch
from clickmill.sources.text import Position
from clickmill.storage import documents
from clickmill.storage.files import Stamp, write_file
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
class Staging:
    stretch: Stretch
    reading: ReadSettings
    prefix: Path
    only: Collection[int] | None
    """The parts that are wanted, if not all."""
    keep_rows: bool
    keep_firsts: bool
    spare_core: bool

    def run(self) -> Receipt:
        ledger = Ledger(Path(f"{self.prefix}.jsonl"), Layout(self.prefix.parent))
        files: dict[Path, Stamp] = {}
        done = list(self._checkpoints(ledger, files))
        start = replace(done[-1].after) if done else None
        reader = StretchReader(self.stretch, self.reading, start=start, spare_core=self.spare_core)
        fresh: dict[Path, Stamp] = {}
        rows = 0
        with closing(reader.read()) as items:
            for kind, group in itertools.groupby(items, type):
                if kind is Rejection:
                    path = _rejections_path(self.prefix, len(done))
                    fresh[path] = write_file(path, (documents.encode(r) + b"\n" for r in group))
                    continue
                for block in group:
                    assert isinstance(block, Block)
                    path, summary = part_path(self.prefix, len(done)), None
                    if self._wants(len(done)):
                        fresh[path], summary = stage_part(
                            block, path, keep_rows=self.keep_rows, keep_firsts=self.keep_firsts
                        )
                    checkpoint = _Checkpoint(summary, replace(reader.position))
                    if self.stretch.is_sequential:
                        ledger.record(str(len(done)), Receipt(fresh, checkpoint))
                    done.append(checkpoint)
                    files, fresh, rows = files | fresh, {}, rows + len(block)
                    report(rows, reader.done)
        parts = [each.part for each in done if each.part]
        staged = Staged(parts, reader.position, reader.stored, reader.content)
        return Receipt(files | fresh, msgspec.to_builtins(staged))

    def _wants(self, part: int) -> bool:
        return self.only is None or part in self.only

    def _checkpoints(self, ledger: Ledger, files: dict[Path, Stamp]) -> Iterator[_Checkpoint]:
        """Those before the first wanted part that is not whole. Their files join `files`."""
        for part in itertools.count():
            receipt = ledger.recorded(str(part))
            if receipt is None:
                return
            checkpoint = msgspec.convert(receipt.details, _Checkpoint)
            if self._wants(part):
                if not checkpoint.part or not ledger.finished([str(part)]):
                    return
                files.update(receipt.files)
            yield checkpoint


def part_path(prefix: Path, part: int) -> Path:
    return Path(f"{prefix}-{part}.part")


def rejections_in(prefix: Path, staged: Staged) -> Iterator[Rejection]:
    for part in range(len(staged.parts) + 1 if staged.position.rejected else 0):
        if (path := _rejections_path(prefix, part)).exists():
            with path.open("rb") as lines:
                yield from (msgspec.json.decode(line, type=Rejection) for line in lines)


def _rejections_path(prefix: Path, part: int) -> Path:
    """For the rows that were rejected while this part was filled."""
    return Path(f"{prefix}-{part}.rejected")

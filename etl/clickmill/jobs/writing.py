"""Writes the Parquet files that `prepare` lacks, from wherever their rows are.

The CPU's rows are always in staged files. A GPU's wait on the device, or in staged files if they
did not fit. Rows that are in neither place are read again, and on a GPU written by the same task.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.backends import GPU
from clickmill.backends.steps import WRITE
from clickmill.jobs import tasks
from clickmill.jobs.counting import Part, Stager
from clickmill.jobs.session import Session, Step
from clickmill.jobs.staging import ParquetTarget, counts_path, part_path
from clickmill.jobs.survey import Source
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.workspace.ledger import Ledger, Receipt


@dataclass(frozen=True)
class Wanted:
    """A Parquet file that has to be written."""

    source: Source
    part: Part
    rows: int
    draft: Path


Pending = Mapping[str, Wanted]
"""Files by the keys of their steps."""


@dataclass(frozen=True)
class PartWriter:
    """Has the workers write parts with the native engine."""

    session: Session
    ledger: Ledger
    stager: Stager
    target_of: Callable[[Source], ParquetTarget]

    def write(self, pending: Pending) -> dict[str, Receipt]:
        """Returns a receipt for each file, under its key."""
        receipts = self._written_while_reading(pending)

        def rest() -> Pending:
            return {key: each for key, each in pending.items() if key not in receipts}

        if rest() and self.session.runtime.choice.backend == GPU:
            self.session.runtime.compare_with_cpu(WRITE)
            receipts |= self._from_gpus_and_files(rest())
            parts = [(each.source, each.part) for each in rest().values()]
            self.stager.read_again(parts, self.target_of)
            if any(source.day.name in self.stager.counted_days for source, _ in parts):
                self.session.fall_back("Rows that a GPU no longer held were parsed a second time.")
            return receipts | self._written_while_reading(rest())
        staged = self.stager.staged([(each.source, each.part) for each in rest().values()])
        return receipts | self._write(rest(), dict(zip(rest(), staged, strict=True)), {})

    def _written_while_reading(self, pending: Pending) -> dict[str, Receipt]:
        paths = {
            key: self._path(self.target_of(each.source).path, each) for key, each in pending.items()
        }
        stamps = self.ledger.whole(paths.values())
        receipts = {k: Receipt({path: stamps[path]}) for k, path in paths.items() if path in stamps}
        for key, receipt in receipts.items():
            self.ledger.record(key, receipt)
        return receipts

    def _from_gpus_and_files(self, pending: Pending) -> dict[str, Receipt]:
        held = self.session.runtime.ask_gpus(tasks.held_parts)
        holders = {path: worker for worker, paths in held.items() for path in paths}
        in_files = self.ledger.whole(self._path(part_path, each) for each in pending.values())
        staged, workers = {}, {}
        for key, each in pending.items():
            if (path := self._path(counts_path, each)) in holders:
                staged[key], workers[key] = path, holders[path]
            elif (path := self._path(part_path, each)) in in_files:
                staged[key] = path
        # One GPU may hold all of a day. Taking the workers in turn keeps each of them busy.
        by_worker = defaultdict(list)
        for key in staged:
            by_worker[workers.get(key)].append(key)
        order = filter(None, itertools.chain(*itertools.zip_longest(*by_worker.values())))
        return self._write({key: pending[key] for key in order}, staged, workers)

    def _write(
        self, pending: Pending, staged: Mapping[str, Path], workers: Mapping[str, str]
    ) -> dict[str, Receipt]:
        """`workers` has the holder of each part that waits on a GPU, which may be lost by now."""
        keys, steps = list(pending), []
        for key, each in pending.items():
            write = tasks.write_held_part if key in workers else tasks.write_part
            call = partial(write, self.target_of(each.source), staged[key], each.draft)
            # A step that finds its rows gone writes nothing, so it must not count in a later run.
            step_key = digest(key, self.stager.run) if key in workers else key
            steps.append(Step(step_key, Task(call, each.rows, each.rows, workers.get(key))))

        def written(index: int, receipt: Receipt) -> None:
            if receipt.files and keys[index] in workers:
                self.ledger.record(keys[index], receipt)
            self.session.workspace.start_flushing(receipt.files)
            staged[keys[index]].unlink(missing_ok=True)

        receipts = self.session.perform(self.ledger, "write", steps, written)
        return {key: receipt for key, receipt in zip(keys, receipts, strict=True) if receipt.files}

    def _path(self, name: Callable[[Path, int], Path], wanted: Wanted) -> Path:
        stretch, part = wanted.part
        return name(self.stager.prefix(wanted.source, stretch), part)

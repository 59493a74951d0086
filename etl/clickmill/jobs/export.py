"""`export`: the prepared rows, in the files that another trainer reads."""

import shutil
from dataclasses import dataclass, fields
from pathlib import Path

from clickmill.errors import DataError, UsageError
from clickmill.exporting import splits
from clickmill.exporting.formats import FORMATS, Contents, Files
from clickmill.exporting.rows import width_of
from clickmill.exporting.shuffling import FAN_IN, STRETCH_ROWS
from clickmill.jobs.destination import Destination
from clickmill.jobs.export_files import Filling
from clickmill.jobs.export_rows import Shuffle, placed_rows
from clickmill.jobs.planning import bytes_in, check_disks
from clickmill.jobs.results import ExportResult
from clickmill.jobs.session import Session
from clickmill.jobs.table import find_prepared
from clickmill.schema import CRITEO, LABEL_COLUMN
from clickmill.sources.names import select_days
from clickmill.storage.documents import digest
from clickmill.storage.files import Stamp, write_file
from clickmill.transform.recipe import built_in_recipe
from clickmill.units import format_count
from clickmill.workspace.layout import UNLABELLED_PARQUET
from clickmill.workspace.worksite import Worksite

FORMAT = 1
PLACE_BYTES = 8
THREAD_ROWS = 2_000_000
SHUFFLE_ROWS = 3 * STRETCH_ROWS // 2
"""A part of this size takes as much memory as a merge does."""


@dataclass(frozen=True)
class ExportSettings:
    format: str
    split: str | None = None
    valid_days: str | None = None
    shuffle: bool = False
    seed: int = 0
    shards: int | None = None


class Export:
    def __init__(self, session: Session) -> None:
        self._session, options = session, session.options
        names = {field.name for field in fields(ExportSettings)} & options.keys()
        self._settings = ExportSettings(**{name: options[name] for name in names})
        self._format = FORMATS[self._settings.format]
        self._destination = Destination(session.workspace, options["out"], "export")
        self._prepared = find_prepared(session)
        self._table, self._days = self._prepared.table, self._prepared.table.rows_by_day
        self._check_rows()
        default = splits.BY_DAY if self._settings.valid_days else self._format.split
        self._split_name = self._settings.split or default
        self._split, self._sizes = self._divide()

    def run(self) -> ExportResult:
        session, destination, settings = self._session, self._destination, self._settings
        files = self._format.files(self._contents())
        cut = [file.rows for file in self._table.files]
        key = digest(FORMAT, self._prepared.day_keys, cut, settings, destination.folder)
        reused = session.workspace.current(destination.result, key) is not None
        names = [*(file.name for file in files.of_rows), *files.small]
        destination.check_free(names)
        with session.job("export") as site:
            if not reused:
                destination.publish(key, self._write(site, key, files))
            destination.clear()
        if (session.layout.root / UNLABELLED_PARQUET).exists():
            session.progress.warn(f"The days in {UNLABELLED_PARQUET}/ are not exported.")
        return ExportResult(
            rows=self._table.rows,
            days=tuple(self._days),
            format=settings.format,
            recipe=self._prepared.fit.recipe,
            folder=destination.folder,
            files=tuple(destination.folder / n for n in names),
            split=self._split_name,
            split_rows={name: rows for name, rows in self._sizes.items() if name},
            shuffle=settings.shuffle,
            seed=settings.seed,
            synthetic=self._table.synthetic,
            reused=reused,
            seconds=session.seconds["export"],
        )

    def _check_rows(self) -> None:
        wanted, fit, name = self._format, self._prepared.fit, self._settings.format
        if wanted.needs_its_steps and self._settings.shards:
            raise UsageError(f"The files of the format {name} are fixed. Leave out --shards.")
        is_fit = not wanted.recipe or not any(
            column.is_optional or column.dtype == "uint32" for column in fit.columns
        )
        if wanted.recipe and wanted.needs_its_steps:
            is_fit &= fit.rules.dense == built_in_recipe(wanted.recipe).rules.dense
        if not is_fit:
            others = "has its [dense]" if wanted.needs_its_steps else "gives ids and no nulls"
            raise DataError(
                f"The format {name} needs the recipe {wanted.recipe}, or another that {others}, "
                f"and the rows were prepared with {fit.recipe}.\n"
                f"Run `clickmill prepare --recipe {wanted.recipe}` first."
            )
        if wanted.needs_labels and LABEL_COLUMN not in self._prepared.columns:
            raise DataError(
                f"The format {name} needs the column {CRITEO.label}, and these days have none.\n"
                "Prepare days with labels, or export parquet or csv."
            )

    def _divide(self) -> tuple[splits.Split, dict[str, int]]:
        """The first split is the one that --shuffle is for."""
        name, days, settings = self._split_name, self._days, self._settings
        last = list(days)[-1:]
        if settings.valid_days and name != splits.BY_DAY:
            raise UsageError(f"--valid-days is for --split day, not {name}. Leave one of them out.")
        if name == splits.NONE:
            # TorchRec's last day is for evaluation, though its files do not show that.
            kept = last if settings.format == "torchrec" and len(days) > 1 else []
            return splits.by_day(days, kept), {"": self._table.rows}
        split: splits.Split
        if shares := splits.parse_fractions(name):
            split = splits.Draw.by(shares, self._table.rows, settings.seed)
        elif name == splits.HALVES:
            split = splits.by_halves(days)
        else:
            named = settings.valid_days
            split = splits.by_day(days, select_days(named, list(days)) if named else last)
        sizes = dict(zip(splits.NAMES, split.sizes, strict=False))
        for empty in (each for each, rows in sizes.items() if rows <= 0):
            remedy = "Prepare more rows." if shares else "Prepare more days, or use --split 8:1:1."
            raise UsageError(
                f"With {format_count(self._table.rows, 'row')} in {format_count(len(days), 'day')},"
                f" --split {name} leaves none for {empty}.\n{remedy}"
            )
        return split, sizes

    def _contents(self) -> Contents:
        metadata = {
            "clickmill.export": str(FORMAT),
            "clickmill.synthetic": str(self._table.synthetic).lower(),
        }
        if not self._prepared.fit.keeps_values:
            metadata["clickmill.transform"] = self._prepared.fit.fingerprint
        return Contents(
            columns=self._prepared.columns,
            days=self._days,
            sizes=self._sizes,
            split=self._split_name,
            shards=self._settings.shards,
            folder=self._destination.folder,
            metadata=metadata,
        )

    def _write(self, site: Worksite, key: str, files: Files) -> dict[str, tuple[Path, Stamp]]:
        session, table, columns = self._session, self._table, self._prepared.columns
        drafts, scratch = self._destination.drafts(key), site.scratch / key
        for other in {*site.scratch.glob("*")} - {scratch}:
            shutil.rmtree(other, ignore_errors=True)
        self._check_room(drafts, scratch)
        shuffled = min(table.rows, SHUFFLE_ROWS) * self._settings.shuffle
        session.runtime.capacity(max(shuffled, *(file.rows for file in table.files)))
        if table.rows <= THREAD_ROWS:
            session.runtime.spare_dask()
        session.runtime.shared_folders.append(drafts)
        placed = placed_rows(session, table, columns, self._split)
        shuffle = Shuffle(placed, self._settings.seed, scratch) if self._settings.shuffle else None
        if shuffle:
            shuffle.carry_out(session, site)
        new = Filling(session, files.of_rows, shuffle.origins if shuffle else placed, drafts).run()
        for number, (name, content) in enumerate(files.small.items()):
            path = drafts / f"{number}.small"
            new[name] = path, write_file(path, [content])
        return new

    def _check_room(self, drafts: Path, scratch: Path) -> None:
        row_bytes = 4 * width_of(self._prepared.columns) + PLACE_BYTES
        shuffled = self._settings.shuffle * self._split.sizes[0] * row_bytes
        shuffled *= 1 + (len(self._table.files) > FAN_IN)  # Two levels stand side by side.
        demands = {
            drafts: self._table.rows * self._format.row_bytes(self._prepared.columns),
            scratch: shuffled,
        }
        remedy = "Make room, or name another disk with --out or --scratch-dir."
        check_disks("export", {at: size - bytes_in(at) for at, size in demands.items()}, remedy)

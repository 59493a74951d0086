"""`export`: the prepared rows, in the files that another trainer reads."""

import os
import shutil
from pathlib import Path

from clickmill.errors import DataError, UsageError
from clickmill.jobs.command import Invocation
from clickmill.jobs.destination import Destination
from clickmill.jobs.export.files import Filling
from clickmill.jobs.export.formats import FORMATS, Contents
from clickmill.jobs.export.options import TRITON, ExportOptions
from clickmill.jobs.export.placement import SHUFFLE_ROWS, Shuffle, placed_rows, shuffle_bytes
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.holdout.overlap import refuse_overlap
from clickmill.jobs.holdout.refit import Refit
from clickmill.jobs.holdout.split import Division, PreparedDays, days_for_testing, table_of_days
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.prepared_rows import find_prepared
from clickmill.jobs.requirements import bytes_in, check_disks
from clickmill.jobs.session import Session
from clickmill.prepared import splits
from clickmill.sources.discovery.names import select_days
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint, copy_file, write_file
from clickmill.transform.metadata import FILE_NAME
from clickmill.transform.recipe import built_in_recipe
from clickmill.units import format_count
from clickmill.workspace.layout import UNLABELLED_PARQUET
from clickmill.workspace.work_directory import WorkDirectory

FORMAT = 1
DRAW_VERSION = 2
"""Of which drawn rows validate and which test."""
THREAD_ROWS = 2_000_000
OWN_TRANSFORM = "_transform"
"""The folder of a Transform that was fitted for the export. Parquet readers pass over this name."""


def execute(invocation: Invocation[ExportOptions]) -> ExportResult:
    """Writes the prepared rows, or a model for Triton, to the output folder."""
    with open_session(invocation) as session:
        if session.options.format == TRITON:
            from clickmill.jobs.export.triton import run_triton_export

            return run_triton_export(session)
        return Export(session).run()


class Export:
    def __init__(self, session: Session[ExportOptions]) -> None:
        self._session, options = session, session.options
        self._settings = options.export_settings()
        self._format = FORMATS[self._settings.format]
        self._destination = Destination(session.workspace, options.out, "export")
        self._prepared = find_prepared(session)
        self._check_rows()
        default = splits.BY_DAY if self._settings.valid_days else self._format.split
        self._split_name = self._settings.split or default
        self._split, self._sizes, self._division = self._divide()
        self._table = table_of_days(self._prepared.table, self._division.days)
        self._days = self._table.rows_by_day
        self._known = PreparedDays(session.workspace, self._prepared)
        self._known.refuse_copies(self._division)
        self._refit = Refit(session, self._prepared, self._known, self._division)

    def run(self) -> ExportResult:
        session, destination, settings = self._session, self._destination, self._settings
        # The files' names do not depend on the fit, so they are known before any new one.
        files, key = self._format.files(self._contents()), self._key()
        reused = session.workspace.current_result(destination.result, key) is not None
        names = [*(file.name for file in files.of_rows), *files.small, *files.aliases]
        names += self._own_transform_files()
        if not reused:
            _check_holds_no_input(session, destination.folder)
        destination.check_free(names)
        if self._table.rows <= THREAD_ROWS:
            session.runtime.prefer_threads()
        with session.job("export") as work_dir:
            if not reused:
                destination.publish(key, self._write(work_dir, key))
            destination.clear()
            self._refit.clear("export")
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
            is_fit &= fit.rules.dense == built_in_recipe(wanted.recipe, fit.schema).rules.dense
        if not is_fit:
            others = "has its [dense]" if wanted.needs_its_steps else "gives ids and no nulls"
            raise DataError(
                f"The format {name} needs the recipe {wanted.recipe}, or another that {others}, "
                f"and the rows were prepared with {fit.recipe}.\n"
                f"Run `clickmill prepare --recipe {wanted.recipe}` first."
            )
        if wanted.needs_labels and not self._prepared.has_labels:
            raise DataError(
                f"The format {name} needs the column {fit.schema.label}, and these days have "
                "none.\nPrepare days with labels, or export parquet or csv."
            )

    def _key(self) -> str:
        """Returns a digest of all that the files depend on. Extras count only where they apply."""
        extras: list[object] = [self._refit.key] if self._refit.is_needed else []
        if isinstance(self._split, splits.RandomSplit) and len(self._split.sizes) == len(
            splits.SPLIT_NAMES
        ):
            extras.append(DRAW_VERSION)
        if tests := days_for_testing(list(self._days)):
            extras.append(tests)
        if aliases := self._format.files(self._contents()).aliases:
            extras.append(aliases)
        cut, folder = [file.rows for file in self._table.files], self._destination.folder
        return digest(FORMAT, self._prepared.day_keys, cut, self._settings, folder, *extras)

    def _own_transform_files(self) -> list[str]:
        names = [FILE_NAME, *self._prepared.fit.files] if self._refit.is_needed else []
        return [f"{OWN_TRANSFORM}/{name}" for name in names]

    def _divide(self) -> tuple[splits.Split, dict[str, int], Division]:
        """Returns the split, each part's rows, and the days. --shuffle is for the first part."""
        name, settings, rows = self._split_name, self._settings, self._prepared.table.rows_by_day
        if settings.valid_days and name != splits.BY_DAY:
            raise UsageError(f"--valid-days is for --split day, not {name}. Leave one of them out.")
        named = select_days(settings.valid_days, list(rows)) if settings.valid_days else []
        tests = [day for day in days_for_testing(list(rows)) if day not in named]
        if name == splits.NONE and settings.format != "torchrec":
            return (
                splits.split_by_day(rows, []),
                {"": sum(rows.values())},
                Division([*rows], [*rows], []),
            )
        days = {day: count for day, count in rows.items() if day not in tests}
        order, valid, draw = [*days, *tests], named or list(days)[-1:], None
        if name == splits.NONE:
            # TorchRec's last day is for evaluation, though its files do not show that.
            kept = [*valid, *tests] if len(days) > 1 else tests
            division = Division(order, [day for day in days if day not in kept], kept)
            by_day = splits.split_by_day({day: rows[day] for day in order}, kept)
            return by_day, {"": sum(rows.values())}, division
        split: splits.Split
        if shares := splits.parse_fractions(name):
            split = draw = splits.RandomSplit.from_fractions(
                shares, sum(days.values()), settings.seed
            )
            valid = list(days)
        else:
            split = (
                splits.split_last_day(days)
                if name == splits.HALVES
                else splits.split_by_day(days, valid)
            )
        if tests:
            split = splits.WithTestDays(split, sum(rows[day] for day in tests))
        sizes = dict(zip(splits.SPLIT_NAMES, split.sizes, strict=False))
        for empty in (each for each, count in sizes.items() if count <= 0):
            remedy = "Prepare more rows." if shares else "Prepare more days, or use --split 8:1:1."
            if tests and not shares:
                remedy += f" {tests[0]} goes to the test split, unless --valid-days names it."
            there = f"{format_count(sum(days.values()), 'row')} in {format_count(len(days), 'day')}"
            raise UsageError(f"With {there}, --split {name} leaves none for {empty}.\n{remedy}")
        train_days = [day for day in days if draw or day not in valid]
        return split, sizes, Division(order, train_days, [*valid, *tests], draw)

    def _contents(self) -> Contents:
        metadata = {
            "clickmill.export": str(FORMAT),
            "clickmill.synthetic": str(self._table.synthetic).lower(),
        }
        if not self._prepared.fit.keeps_values:
            metadata["clickmill.transform"] = self._prepared.fit.fingerprint
        return Contents(
            schema=self._prepared.fit.schema,
            columns=self._prepared.columns,
            days=self._days,
            sizes=self._sizes,
            split=self._split_name,
            shards=self._settings.shards,
            folder=self._destination.folder,
            metadata=metadata,
        )

    def _write(self, work_dir: WorkDirectory, key: str) -> dict[str, tuple[Path, FileFingerprint]]:
        session = self._session
        drafts, scratch = self._destination.drafts(key), work_dir.scratch / key
        for other in {*work_dir.scratch.glob("*")} - {scratch}:
            shutil.rmtree(other, ignore_errors=True)
        self._check_room(drafts, scratch)
        shuffled = min(self._table.rows, SHUFFLE_ROWS) * self._settings.shuffle
        largest = max(shuffled, *(file.rows for file in self._table.files))
        session.runtime.capacity(largest)
        session.runtime.shared_folders.append(drafts)
        held_out = self._division.held_out_days
        refuse_overlap(session, self._prepared, self._known, self._division.train_days, held_out)
        fitted = self._refit.provide("export")
        self._prepared, table = fitted.prepared, fitted.prepared.table
        if self._refit.is_needed:  # Its files are cut as the raw files are now, if those are there.
            cut = digest([file.rows for file in table.files], self._prepared.fit.fingerprint)
            drafts, scratch = drafts / cut, scratch / cut
            drafts.mkdir(exist_ok=True)
        files = self._format.files(self._contents())
        placed = placed_rows(session, table, self._prepared.columns, self._split)
        shuffle = Shuffle(placed, self._settings.seed, scratch) if self._settings.shuffle else None
        if shuffle:
            shuffle.carry_out(session, work_dir)
        new = Filling(session, files.of_rows, shuffle.origins if shuffle else placed, drafts).run()
        for number, (name, content) in enumerate(files.small.items()):
            path = drafts / f"{number}.small"
            new[name] = path, write_file(path, [content])
        for number, (alias, name) in enumerate(files.aliases.items()):
            new[alias] = _second_name(new[name][0], drafts / f"{number}.alias"), new[name][1]
        for name in self._own_transform_files():
            source = fitted.transform / Path(name).relative_to(OWN_TRANSFORM)
            new[name] = drafts / name, copy_file(source, drafts / name)
        return new

    def _check_room(self, drafts: Path, scratch: Path) -> None:
        shuffled = shuffle_bytes(self._table, self._prepared.columns, self._split)
        demands = {
            drafts: self._table.rows * self._format.row_bytes(self._prepared.columns),
            scratch: shuffled if self._settings.shuffle else 0,
        }
        remedy = "Make room, or name another disk with --out or --scratch-dir."
        check_disks("export", {at: size - bytes_in(at) for at, size in demands.items()}, remedy)


def _check_holds_no_input(session: Session, out: Path) -> None:
    """An earlier export may since have been named as INPUT, or its Transform with --transform."""
    request, real = session.workspace.manifest.request, Path(os.path.realpath(out))
    named = [file for day in request.days.values() for file in day.files if "://" not in file]
    named += filter(None, [request.options.get("prepare", {}).get("transform")])
    for path in (session.layout.root / name for name in named):
        if Path(os.path.realpath(path)).is_relative_to(real) and path.exists():
            raise UsageError(
                f"Will not export to {out}: it holds {path}, which is an input of this workspace.\n"
                "Name another folder with --out."
            )


def _second_name(file: Path, path: Path) -> Path:
    """Gives the file another name, or copies it where the filesystem has no hard links."""
    path.unlink(missing_ok=True)
    try:
        path.hardlink_to(file)
    except OSError:
        copy_file(file, path)
    return path

"""Finds the rows that --days, --part or --input name, and those that each model has learned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from clickmill.errors import ClickmillError, UsageError
from clickmill.jobs.comparison.batches import PreparedFile
from clickmill.jobs.comparison.copies import CopySearch, can_search, learned_shares
from clickmill.jobs.comparison.day_rows import ALL_ROWS, DayRows, WorkspaceDays
from clickmill.jobs.comparison.scoring import ComparedDay, Scores
from clickmill.jobs.comparison.sources import DayPiece, SourceChooser
from clickmill.jobs.comparison.tasks import RowChoice
from clickmill.jobs.evaluate.options import EvaluateOptions
from clickmill.jobs.holdout.learned_days import changed_days
from clickmill.jobs.row_output import chunks
from clickmill.jobs.scan.inputs import counted_by_name, find_counted
from clickmill.jobs.session import Session
from clickmill.jobs.train.rows import require_labels
from clickmill.models.stored import Model
from clickmill.models.versions import version_name
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import select_days
from clickmill.sources.reading import ReadSettings
from clickmill.storage.documents import digest
from clickmill.workspace.layout import TRANSFORM


@dataclass(frozen=True)
class _FoundDay:
    compared: ComparedDay
    is_prepared: bool
    """Whether it is one of the workspace's days, so that its content key identifies it."""


class EvaluatedDays:
    """The days of one evaluation."""

    def __init__(self, session: Session[EvaluateOptions], models: Sequence[Model]) -> None:
        self._session = session
        self._models = models
        self.workspace = _open_workspace(session, models[0])
        """The prepared days. With --input, this is None unless they have the models' schema."""
        self.schema: Schema = models[0].transform_metadata.schema
        """The schema that gives the labels."""
        self._learned: list[dict[str, DayRows]] = [{} for _ in models]
        if self.workspace:
            self.schema = self.workspace.prepared.fit.schema
            self._learned = [self.workspace.learned_rows(model) for model in models]
        self._days: list[_FoundDay] = []

    def find(self, chooser: SourceChooser) -> list[ComparedDay]:
        """Returns the days to score, in order."""
        options = self._session.options
        if options.input:
            reading = chunks.read_settings(options.bad_rows, options.pad_short_rows)
            days = chunks.find_days(self._session, options.input, self.schema)
            self._days = [self._input_day(chooser, day, reading) for day in days]
        else:
            rows = self._selected_rows()
            self._days = [self._prepared_day(chooser, name, rows[name]) for name in rows]
        return [day.compared for day in self._days]

    def count_learned(self, scores: Scores) -> list[int | None]:
        """Returns how many of the scored rows each model has learned from, where that is known."""
        counts: list[int | None] = []
        copied_by_rows: dict[str, int | None] = {}  # The models of an experiment share one search.
        for index, learned in enumerate(self._learned):
            if digest(learned) not in copied_by_rows:
                copied_by_rows[digest(learned)] = self._count_copied(scores, learned)
            copied = copied_by_rows[digest(learned)]
            known = sum(details.learned[index] for details in scores.details)
            count = known + (copied or 0)
            is_sure = copied is not None and self._can_rule_out(self._models[index])
            counts.append(count if count or is_sure else None)
        return counts

    def changed_days(self, model: Model) -> list[str]:
        """Returns the evaluated days that only have the name of one that a model trained on."""
        trained = self.workspace.trained_days(model) if self.workspace else set()
        return changed_days(model, [day.compared.name for day in self._days], trained)

    def _can_rule_out(self, model: Model) -> bool:
        """Returns whether finding no learned row means that there is none."""
        if not self.workspace or self.changed_days(model):
            return False
        are_prepared = all(day.is_prepared for day in self._days)
        return are_prepared or self.workspace.has_all_trained_days(model)

    def fitted_days(self, model: Model) -> list[str]:
        """Returns the whole evaluated days on which a model's transform has seen the labels."""
        fit_keys = model.transform_metadata.fit_keys or ()
        return [
            day.compared.name
            for day in self._days
            if self.workspace and day.is_prepared and not day.compared.choice.selected.split
            if self.workspace.days[day.compared.name].key in fit_keys
        ]

    def _selected_rows(self) -> dict[str, DayRows]:
        options = self._session.options
        assert self.workspace
        if options.days is not None:
            return dict.fromkeys(select_days(options.days, list(self.workspace.days)), ALL_ROWS)
        assert options.part
        first, *others = self._models
        rows = self.workspace.part_rows(first, options.part)
        for model in others:
            if self.workspace.part_rows(model, options.part) != rows:
                raise UsageError(
                    f"--part {options.part} is other rows for {version_name(model)} than for "
                    f"{version_name(first)}.\nCompare versions that have the same days, split and "
                    "--split-seed, or name the rows with --days or --input."
                )
        return rows

    def _prepared_day(self, chooser: SourceChooser, name: str, rows: DayRows) -> _FoundDay:
        assert self.workspace
        choice = RowChoice(selected=rows, learned=[each.get(name) for each in self._learned])
        day = ComparedDay(name, chooser.of_workspace_day(self.workspace, name), choice)
        # `train` has looked for copies in a part already.
        if not self._session.options.part and None in choice.learned:
            day = replace(day, copy_search=self._copy_search(day.pieces))
        return _FoundDay(day, is_prepared=True)

    def _input_day(self, chooser: SourceChooser, day: Day, reading: ReadSettings) -> _FoundDay:
        if self.workspace and (counted := self.workspace.counts.counted.get(day.name)):
            store = self._session.workspace
            is_same = find_counted(day, counted_by_name(store), store) is counted
            if is_same and counted.is_valid_for(reading):
                return self._prepared_day(chooser, day.name, ALL_ROWS)
        pieces = chooser.of_input_day(day, reading)
        choice = RowChoice(selected=ALL_ROWS, learned=[None] * len(self._models))
        compared = ComparedDay(day.name, pieces, choice, self._copy_search(pieces))
        return _FoundDay(compared, is_prepared=False)

    def _copy_search(self, pieces: Sequence[DayPiece]) -> CopySearch | None:
        """Returns the search for a day's rows, unless they cannot be encoded as the workspace's."""
        if not self.workspace:
            return None
        is_prepared = any(isinstance(piece.source, PreparedFile) for piece in pieces)
        if (
            is_prepared
            and self._models[0].metadata.transform != self.workspace.prepared.fit.fingerprint
        ):
            return None
        row_count = sum(piece.rows for piece in pieces)
        if not any(can_search(self.workspace, each, row_count) for each in self._learned):
            return None
        return CopySearch.for_day(self.workspace, self._session.layout.root / TRANSFORM, row_count)

    def _count_copied(self, scores: Scores, learned: Mapping[str, DayRows]) -> int | None:
        """Estimates the learned rows in the other days. It returns None if it cannot tell."""
        samples, row_counts = [], []
        is_known = True
        for day, details in zip(self._days, scores.details_by_day, strict=True):
            if day.is_prepared and day.compared.name in learned:
                continue
            row_count = sum(each.rows for each in details)
            search = day.compared.copy_search
            if search and self.workspace and can_search(self.workspace, learned, row_count):
                samples.append([row for each in details for row in each.sample])
                row_counts.append(row_count)
            elif not day.is_prepared:
                is_known = False
        copied = 0
        if self.workspace and samples:
            shares = learned_shares(self._session, self.workspace, learned, samples)
            copied = round(
                sum(share * rows for share, rows in zip(shares, row_counts, strict=True))
            )
        return copied if copied or is_known else None


def _open_workspace(session: Session[EvaluateOptions], model: Model) -> WorkspaceDays | None:
    if not session.options.input:
        workspace = WorkspaceDays.open(session)
        require_labels(workspace.prepared)
        return workspace
    try:
        workspace = WorkspaceDays.open(session)
    except ClickmillError:
        return None
    has_schema = workspace.prepared.fit.schema == model.transform_metadata.schema
    return workspace if has_schema and workspace.prepared.has_labels else None

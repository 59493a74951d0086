"""Compares a version with the live one, on rows that neither has learned from if there are any."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from clickmill.evaluation.estimates import Figure
from clickmill.evaluation.row_metrics import RowMetrics, overall_metrics
from clickmill.jobs.comparison.day_rows import DayRows, WorkspaceDays
from clickmill.jobs.comparison.scoring import ComparedDay, Scores, score_days, scratch_folder
from clickmill.jobs.comparison.sources import SourceChooser
from clickmill.jobs.comparison.tasks import RowChoice
from clickmill.jobs.session import Session
from clickmill.models.stored import GateRecord, Model, read_metrics
from clickmill.models.versions import version_name
from clickmill.units import format_count

LOG_LOSS_TOLERANCE = 0.002
"""A version is clearly worse if its log loss is surely higher by more than this share."""
AUC_TOLERANCE = 0.002
"""It is also clearly worse if its AUC is surely lower by more than this.

Without the two tolerances, enough rows would make the difference between two seeds look clear.
"""
MIN_NEW_ROWS = 200
"""With fewer rows than this that are new to both versions, the other rows are used too."""
_CHALLENGER, _LIVE = range(2)


@dataclass(frozen=True)
class Contest:
    """The metrics of a version and of the live one, on the same rows."""

    live: Model
    metrics: RowMetrics
    challenger_learned: int
    """The number of those rows that the version has learned from."""
    live_learned: int
    left_out: int
    """The number of rows that were not compared, because a version has learned from them."""

    @property
    def is_clearly_worse(self) -> bool:
        """Returns whether the whole interval of a difference lies beyond its tolerance."""
        log_loss = self.metrics.log_loss.difference(_CHALLENGER, _LIVE).interval
        auc = self.metrics.auc.difference(_CHALLENGER, _LIVE).interval
        if log_loss and log_loss[0] > LOG_LOSS_TOLERANCE * self.metrics.log_loss.values[_LIVE]:
            return True
        return auc is not None and auc[1] < -AUC_TOLERANCE

    @property
    def is_below_recorded_figures(self) -> bool:
        """Returns whether the version is clearly worse than the live one was on its own validation.

        That comparison is not paired, but it is fair where the live version has learned these rows.
        """
        recorded = read_metrics(self.live.folder)
        widening = math.sqrt(1 + self.metrics.rows / recorded.rows)

        def exceeds(figure: Figure, recorded_value: float | None, sign: int) -> bool:
            if figure.value is None or figure.interval is None or recorded_value is None:
                return False
            low, high = figure.interval
            return sign * (figure.value - recorded_value) > widening * (high - low) / 2

        return exceeds(
            self.metrics.log_loss.of_model(_CHALLENGER), recorded.log_loss, 1
        ) or exceeds(self.metrics.auc.of_model(_CHALLENGER), recorded.auc, -1)

    @property
    def is_better(self) -> bool:
        """Returns whether the log loss is lower, and the AUC not clearly so."""
        losses = self.metrics.log_loss.values
        return bool(losses[_CHALLENGER] < losses[_LIVE]) and not self.is_clearly_worse

    def record(self, verdict: str, *, passed: bool) -> GateRecord:
        """Returns the outcome. `verdict` completes the sentence "It is ... the live version"."""
        metrics = self.metrics
        loss, live_loss = (metrics.log_loss.of_model(each).value for each in (_CHALLENGER, _LIVE))
        auc, live_auc = (metrics.auc.of_model(each).value for each in (_CHALLENGER, _LIVE))
        summary = (
            f"It is {verdict} {version_name(self.live)} on {format_count(metrics.rows, 'row')}: "
            f"log loss {loss:.4f} against {live_loss:.4f}"
        )
        summary += "." if auc is None else f", and AUC {auc:.4f} against {live_auc:.4f}."
        if self.live_learned:
            summary += (
                f" {version_name(self.live)} has learned from {self.live_learned:,} of those "
                "rows, which flatters it."
            )
        if self.left_out > metrics.rows:
            summary += (
                f" {self.left_out:,} more rows were left out, because one of the two has learned "
                "from them. With the same validation rows for both, the check would be sharper."
            )
        return GateRecord(
            live_version=int(self.live.folder.name),
            passed=passed,
            summary=summary,
            rows=metrics.rows,
            log_loss=loss,
            live_log_loss=live_loss,
            auc=auc,
            live_auc=live_auc,
        )


def compare_with_live(
    session: Session,
    workspace: WorkspaceDays,
    challenger: Model,
    live: Model,
    rows_by_day: Mapping[str, DayRows],
    share: float = 1,
) -> Contest:
    """Scores both versions on these rows, or on a random `share` of them."""
    models = [challenger, live]
    learned = [workspace.learned_rows(model) for model in models]

    def score(folder: Path, *, only_new: bool) -> Scores:
        chooser = SourceChooser(session, models, [], folder)
        days = []
        for name, rows in rows_by_day.items():
            of_day = [each.get(name) for each in learned]
            choice = RowChoice(selected=rows, learned=of_day, only_new=only_new, share=share)
            days.append(ComparedDay(name, chooser.of_workspace_day(workspace, name), choice))
        return score_days(session, folder, models, workspace.prepared.fit.schema, days, {})

    with scratch_folder(session, models) as folder:
        scores = score(folder, only_new=True)
        if scores.row_count < MIN_NEW_ROWS:
            scores = score(folder, only_new=False)
        challenger_learned, live_learned = (
            sum(each.learned[index] for each in scores.details) for index in (_CHALLENGER, _LIVE)
        )
        left_out = sum(each.left_out for each in scores.details)
        metrics = overall_metrics(scores.rows)
        return Contest(live, metrics, challenger_learned, live_learned, left_out)

"""This module says how the coordinator evaluates and calibrates a click model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.training.loader import EpochPartition, host_batches
from clickmill.training.metrics import COARSE_BINS, FINE_BINS, MetricHistogram
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.coordinator import Coordinator
from clickmill.training.plan import Checkpoint, TrainingPlan
from clickmill.training.repeated_rows import holdout_masks
from clickmill.training.row_selection import RowSelection

MAX_SCORED_ROWS = 4_000_000
"""A lease on scoring has at most this many rows."""
_NO_MASK = np.empty(0, np.bool_)


class ClickCoordinator(Coordinator[TrainingPlan]):
    """The coordinator of a click model."""

    def _load(self, checkpoint: Checkpoint | None, *, with_optimizer: bool) -> None:
        super()._load(checkpoint, with_optimizer=with_optimizer)
        if not checkpoint and (parent := self._plan.open_parent()):
            parent.check()  # It may have been overwritten since the planning.

    def _score_holdout(self) -> dict[str, Any]:
        rate = self._plan.holdout_negative_rate
        return self._score([self._plan.holdout], COARSE_BINS, rate, self._holdout_mask).metrics()

    def _finish(self) -> dict[str, Any]:
        state, plan = self._state, self._plan
        assert state.best
        calibration = plan.calibration
        if not calibration and self._settings.has_cache and plan.stops_early:
            # Trainers with caches make the same corrections to frequent rows, which adds a bias.
            calibration = [plan.holdout]
        if calibration and not state.best.is_calibrated:
            histogram = self._score(calibration, FINE_BINS, weighted=True)
            shift = messages.ShiftBias(histogram.calibrating_shift(plan.click_rate))
            self._team.ask([*self._team.servers, *self._team.dense_holders], shift)
            calibrated = Checkpoint(state.samples, {}, is_calibrated=True)
            state.best = self._save(calibrated, with_optimizer=False)
            self._schedule.commit()
        return self._score([plan.validation], FINE_BINS, weighted=False).final_metrics()

    @cached_property
    def _holdout_mask(self) -> Array:
        plan = self._plan
        rows = plan.holdout.row_count
        holdout = host_batches(plan.holdout, plan.shape.inputs, rows, EpochPartition())
        masks = holdout_masks(plan, holdout)
        return np.concatenate(masks) if masks else _NO_MASK

    def _score(
        self,
        selections: Sequence[RowSelection],
        bin_count: int,
        negative_rate: float = 1,
        mask: Array = _NO_MASK,
        *,
        weighted: bool = True,
    ) -> MetricHistogram:
        """Divides the rows among the trainers, and returns the histogram of all."""
        leases = (
            messages.Score(
                rows.between(start, stop), bin_count, weighted, negative_rate, mask[start:stop]
            )
            for rows in selections
            for start, stop in self._divide(rows.row_count, MAX_SCORED_ROWS)
        )
        histogram = MetricHistogram(bin_count)
        self._share_scoring(leases, histogram.sums)
        return histogram

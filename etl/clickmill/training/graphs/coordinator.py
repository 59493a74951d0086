"""This module says how the coordinator evaluates a graph model, and gets the nodes' vectors."""

from typing import Any

from clickmill.graphs.settings import CLASSIFY
from clickmill.training.graphs.plan import HOLDOUT, VALIDATION, GraphPlan
from clickmill.training.metrics import COARSE_BINS, FINE_BINS, ClassCounts, MetricHistogram
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.coordinator import Coordinator

MAX_SCORED_BATCHES = 100
"""A lease on scoring has at most this many batches."""


class GraphCoordinator(Coordinator[GraphPlan]):
    """The coordinator of a graph model."""

    def _score_holdout(self) -> dict[str, Any]:
        return self._score(HOLDOUT, COARSE_BINS)

    def _finish(self) -> dict[str, Any]:
        metrics = self._score(VALIDATION, FINE_BINS)
        self._stage.note = "computing the vectors"
        self._share_scoring(messages.WriteVectors(*each) for each in self._plan.vector_ranges)
        return metrics

    def _score(self, file: str, bin_count: int) -> dict[str, Any]:
        """Divides whole batches among the trainers, so that their number changes no result."""
        shape, count = self._plan.shape, self._plan.example_counts[file]
        size = shape.scored_rows
        leases = (
            messages.ScoreExamples(file, start * size, min(stop * size, count), bin_count)
            for start, stop in self._divide(-(-count // size), MAX_SCORED_BATCHES)
        )
        counts = ClassCounts() if shape.settings.task == CLASSIFY else MetricHistogram(bin_count)
        self._share_scoring(leases, counts.sums)
        metrics = counts.metrics()
        return {name: metrics[name] for name in ("accuracy", "auc", "log_loss") if name in metrics}

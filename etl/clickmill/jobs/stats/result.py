"""The result that `stats` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clickmill.jobs.scan.result import DaysRead


@dataclass(frozen=True, kw_only=True)
class StatsResult(DaysRead):
    """The outcome of `stats`."""

    clicks: int | None
    """The number of rows with a click, or None if the rows have no labels."""
    findings: tuple[str, ...]
    """One sentence for each thing that stands out in the statistics."""
    crossed: tuple[str, ...]
    """The findings about limits that the newest day crossed. --check fails if there are any."""
    embedding_budget: int | None
    """The memory for embeddings in bytes, or None if no budget is set."""
    fitting_min_count: int | None
    """The lowest --min-count whose embeddings fit that budget, or None if none does."""
    segment_drift: dict[str, Any]
    """By clustering, the ids of its `clusters`, and their `shares` and `psi` in its `days`."""
    path: Path
    """The path of stats.json."""
    backend: str | None
    """This is "cpu" or "gpu", depending on which did the work, or None if there was nothing to do.
    """
    fallbacks: tuple[str, ...]
    """On the GPU backend, one sentence for each way in which the work did not run wholly on a GPU.
    """
    reused: bool
    """Whether everything was already up to date, so that no work was done."""
    seconds: float
    """The wall time of the job."""

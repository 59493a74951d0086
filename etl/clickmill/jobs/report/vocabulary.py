"""Sizes the embedding tables for the page, for the embedding sizes that `train` would use."""

from collections.abc import Iterable, Sequence
from typing import Any

from clickmill.jobs.stats.options import StatsSettings
from clickmill.jobs.stats.vocabulary_sizes import plan_vocabulary
from clickmill.models.settings import ModelSettings

TRAIN_DIM = ModelSettings("deepfm").embedding_dim
"""The number of floats in an embedding, unless `train` is given another."""
COMMON_DIMS = 8, 16, 32, 64, 128
"""The page always offers these sizes."""


def describe_vocabulary(
    stored: dict[str, Any],
    frequencies: Sequence[Iterable[tuple[int, int]]] | None,
    settings: StatsSettings,
    model_dims: Iterable[int],
) -> dict[str, Any] | None:
    """Returns the planner's result for each embedding size, or None if there are no categories.

    The page starts with the size that `train` uses, unless the user chose one for `stats`. Without
    `frequencies`, it has only the result that stats.json has `stored`.
    """
    if not stored["plans"][0]["ids"]:
        return None
    by_dim = [stored]
    first_dim = settings.embedding_dim
    if frequencies is not None:
        dims = sorted({TRAIN_DIM, settings.embedding_dim, *COMMON_DIMS, *model_dims})
        by_dim = [plan_vocabulary(frequencies, dim, settings.embedding_budget) for dim in dims]
        if settings.embedding_dim == StatsSettings.embedding_dim:
            first_dim = TRAIN_DIM
    return {
        "train_dim": TRAIN_DIM,
        "stats_dim": settings.embedding_dim,
        "first_dim": first_dim,
        "by_dim": by_dim,
    }

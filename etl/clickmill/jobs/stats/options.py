"""The options of `stats`, and the settings in which a workspace remembers them."""

from dataclasses import dataclass
from typing import Any

from clickmill.jobs.command import Command
from clickmill.jobs.declaration import ValueType, option
from clickmill.jobs.options import ReadOptions
from clickmill.jobs.validation import NON_NEGATIVE, SIZE, whole_number

MAX_EMBEDDING_DIM = 1 << 20


@dataclass(frozen=True)
class StatsSettings:
    """The current values of `StatsOptions`. The fields are a stored format."""

    embedding_dim: int = 128
    embedding_budget: int = 0
    """The memory for embeddings in bytes, or 0 for no budget."""
    min_day_share: float = 0.5
    max_click_change: float = 0.25
    max_null_change: float = 0.1
    max_psi: float = 0.25
    max_unseen: float = 0.9


def _parse_budget(value: Any) -> int:
    return 0 if str(value) == "0" else int(SIZE.parse(value))


@dataclass(frozen=True, kw_only=True)
class StatsOptions(ReadOptions):
    """The options that size the embeddings, and set the limits that each day is checked against."""

    embedding_budget: int | None = option(
        ValueType(_parse_budget, "int | str", "SIZE"),
        "Report the lowest --min-count whose embeddings fit in this size, such as 8GB.",
    )
    embedding_dim: int | None = option(
        whole_number(1, MAX_EMBEDDING_DIM),
        "Assume this many floats in each embedding.",
        shown_default=StatsSettings.embedding_dim,
    )
    min_day_share: float | None = option(
        NON_NEGATIVE,
        "Report a day whose rows are fewer than this share of the other days' median.",
        shown_default=StatsSettings.min_day_share,
    )
    max_click_change: float | None = option(
        NON_NEGATIVE,
        "Report a day whose click rate differs from the earlier days' by over this share of it.",
        shown_default=StatsSettings.max_click_change,
    )
    max_null_change: float | None = option(
        NON_NEGATIVE,
        "Report a column whose share of missing values changes by more than this.",
        shown_default=StatsSettings.max_null_change,
    )
    max_psi: float | None = option(
        NON_NEGATIVE,
        "Report a column or clustering whose population stability index is above this.",
        shown_default=StatsSettings.max_psi,
    )
    max_unseen: float | None = option(
        NON_NEGATIVE,
        "Report a column in which over this share of the filled cells has a value that is new.",
        shown_default=StatsSettings.max_unseen,
    )


COMMAND = Command(
    "stats",
    StatsOptions,
    task_modules=("clickmill.jobs.scan.tasks", "clickmill.jobs.stats.tasks"),
    starts_workers_early=True,
)

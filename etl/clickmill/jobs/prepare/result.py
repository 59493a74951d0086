"""The result that `prepare` returns."""

from dataclasses import dataclass
from pathlib import Path

from clickmill.jobs.scan.result import DaysRead


@dataclass(frozen=True, kw_only=True)
class PrepareResult(DaysRead):
    """The outcome of `prepare`."""

    parquet: Path
    """The folder of the prepared Parquet files."""
    unlabelled_parquet: Path | None
    """The folder of the days without labels, if the workspace has days of both kinds."""
    transform: Path
    """The folder of the Transform."""
    recipe: str
    """The name of the recipe."""
    has_vocabulary: bool
    """Whether any column has a vocabulary. If none has, `min_count` has no effect."""
    min_count: int
    """How often a categorical value had to occur to get its own id."""
    max_vocab: int | None
    """The limit on a column's number of ids, or None if there is none."""
    fit_days: tuple[str, ...]
    """The days that the Transform was fitted on, and then those that it has grown on."""
    grow: bool
    """Whether the vocabularies grow on new days."""
    new_values: int
    """The number of values that this command added to the vocabularies by growing them."""
    keep_last: int | None
    """The number of days that the workspace keeps, or None if it keeps all."""
    retired_days: tuple[str, ...]
    """The days whose prepared rows or counts this command has deleted to retire them."""
    transform_source: Path | None
    """The folder that the Transform came from, or None if it was fitted here."""
    engine: str
    """This is "native" or "nvtabular"."""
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

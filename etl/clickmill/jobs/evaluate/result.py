"""The result that `evaluate` returns."""

from dataclasses import dataclass
from pathlib import Path

METRIC_NAMES = "auc", "log_loss", "normalized_entropy", "calibration"
GROUP_METRIC_NAMES = "group_auc", "unweighted_group_auc"


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Metrics with their 95% intervals. Each is None where the rows do not define it."""

    auc: float | None
    """The area under the ROC curve."""
    auc_interval: tuple[float, float] | None
    """The interval of `auc`."""
    log_loss: float | None
    """The mean binary cross-entropy."""
    log_loss_interval: tuple[float, float] | None
    """The interval of `log_loss`."""
    normalized_entropy: float | None
    """The log loss, divided by that of predicting these rows' click rate for each of them."""
    normalized_entropy_interval: tuple[float, float] | None
    """The interval of `normalized_entropy`."""
    calibration: float | None
    """The predicted clicks divided by the actual clicks."""
    calibration_interval: tuple[float, float] | None
    """The interval of `calibration`."""
    group_auc: float | None = None
    """With `group_by`, the mean of the groups' AUCs, in which each group counts by its rows."""
    group_auc_interval: tuple[float, float] | None = None
    """The interval of `group_auc`."""
    unweighted_group_auc: float | None = None
    """With `group_by`, the mean in which all groups count alike."""
    unweighted_group_auc_interval: tuple[float, float] | None = None
    """The interval of `unweighted_group_auc`."""


@dataclass(frozen=True, kw_only=True)
class ModelMetrics(Metrics):
    """The metrics of one version."""

    rows: int
    """The number of rows, which is the same for all versions."""
    learned_rows: int | None
    """How many of them the version has learned from, or None if that could not be checked.

    In a copy of training rows, it is estimated from a sample.
    """
    path: Path
    """The version's folder."""


@dataclass(frozen=True, kw_only=True)
class Difference(Metrics):
    """The metrics of `model` minus those of `baseline`, with paired intervals."""

    model: str
    """The version or experiment whose metrics are added."""
    baseline: str
    """The one whose metrics are subtracted."""


@dataclass(frozen=True, kw_only=True)
class SliceMetrics:
    """The metrics of the rows that share one value of the column of `slice`."""

    value: str | None
    """The value as text. It is None for the missing cells, and for the rest."""
    is_rest: bool
    """Whether these are the rows of all values that are too rare for a slice of their own."""
    rows: int
    """The number of rows."""
    clicks: int
    """The number of clicks."""
    models: dict[str, Metrics]
    """The metrics of each version."""
    differences: tuple[Difference, ...]
    """Each later version minus the first."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The versions of one model that differ only in their seed."""

    name: str
    """The model's name, and what tells this experiment from others of that name."""
    models: tuple[str, ...]
    """The versions, as NAME/VERSION."""
    seeds: tuple[int, ...]
    """The seed of each version."""
    mean: dict[str, float | None]
    """The mean of each metric over the seeds."""
    std: dict[str, float | None]
    """The standard deviation of each metric, with ddof 1. It is None for a single seed."""
    difference: Difference | None
    """The means minus the first experiment's. The intervals cover both the rows and the seeds."""


@dataclass(frozen=True, kw_only=True)
class EvaluateResult:
    """The outcome of `evaluate`."""

    rows: int
    """The number of rows that each version scored."""
    clicks: int
    """The number of clicks among them."""
    days: tuple[str, ...]
    """The names of the days that the rows come from."""
    part: str | None
    """This is "valid" or "test" if the rows are that part of the models' split."""
    rejected_rows: int
    """The number of malformed rows of `input` that were left out."""
    models: dict[str, ModelMetrics]
    """The metrics of each version, by NAME/VERSION."""
    differences: tuple[Difference, ...]
    """For each pair of versions, the later one minus the earlier one."""
    experiments: tuple[Experiment, ...]
    """The versions, grouped so that those in a group differ only in their seed."""
    group_by: str | None
    """The column whose values form the groups."""
    groups: int | None
    """The number of groups that have an AUC, because they have both labels."""
    slice: str | None
    """The column or the clustering that `slices` are of."""
    slices: tuple[SliceMetrics, ...]
    """The metrics for each of its values, from the most rows to the fewest."""
    path: Path | None
    """The file with the table of experiments, if `out` was given."""
    synthetic: bool
    """Whether the rows are prepared days that came from `synth`."""
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""

"""Reads the latest versions of each model, and adds the figures that put their scores in scale."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from clickmill.errors import ClickmillError
from clickmill.jobs.report.settings import list_settings
from clickmill.jobs.stats.findings import join_names
from clickmill.jobs.stats.measures import Z_95
from clickmill.jobs.train.options import TrainOptions
from clickmill.models import states, stored, versions
from clickmill.models.settings import ModelSettings
from clickmill.models.stored import Model, TrainingMetrics
from clickmill.units import format_count

MAX_VERSIONS = 5
"""The page shows this many of each model's latest versions."""

_WITH_MLP = "wdl", "deepfm", "dcn", "dcnv2", "dlrm"
_ARCHITECTURES_BY_SETTING = {
    "embedding_dim": ("fm", *_WITH_MLP),
    "hidden": _WITH_MLP,
    "dropout": _WITH_MLP,
    "bottom": ("dcn", "dcnv2", "dlrm"),
    "cross_layers": ("dcn", "dcnv2"),
    "stacked": ("dcn", "dcnv2"),
    "cross_rank": ("dcnv2",),
}
"""These settings have an effect only in these architectures."""


def describe_models(models_folder: Path, warn: Callable[[str], None]) -> list[dict[str, Any]]:
    """Returns the metrics and settings of each model's latest versions, as the page takes them."""
    entries = []
    for name in versions.list_models(models_folder):
        model_folder = models_folder / name
        all_versions = states.list_versions(model_folder)
        for version in all_versions[-MAX_VERSIONS:]:
            try:
                entry = _describe_version(model_folder / str(version))
                state = states.read_states(model_folder).state_of(version)
            except (OSError, ClickmillError):
                warn(f"The model {name}/{version} cannot be read, so the report leaves it out.")
                continue
            identity = {
                "name": f"{name}/{version}",
                "withdrawn": state == states.ROLLED_BACK,
                "candidate": state == states.CANDIDATE,
                "has_older_versions": len(all_versions) > MAX_VERSIONS,
            }
            entries.append(entry | identity)
    return entries


def _describe_version(folder: Path) -> dict[str, Any]:
    metrics = stored.read_metrics(folder)
    model = Model(folder)
    settings = model.metadata.settings
    values = _settings_in_effect(settings)
    # The model keeps a copy of the clustering, but not its name.
    if segments := model.transform_metadata.segments:
        clusters = format_count(segments.cluster_count, "cluster")
        values["segments"] = f"{clusters} by {join_names(segments.space.columns)}"
    if model.metadata.excluded:
        values["exclude"] = model.metadata.excluded
    if metrics.negative_rate < 1:
        values["negative_rate"] = metrics.negative_rate
    return asdict(replace(metrics, split=None, gate=None)) | {
        "validation": _validation_rows(metrics, settings),
        "auc_interval": _auc_interval(metrics),
        "baseline_log_loss": _baseline_log_loss(metrics),
        "calibration_error": _calibration_error(metrics),
        "embedding_dim": settings.embedding_dim,
        "holdout_rows": settings.holdout_rows,
        "settings": list_settings(TrainOptions, values),
    }


def _validation_rows(metrics: TrainingMetrics, settings: ModelSettings) -> str:
    """Describes the validation rows. Two models are compared only if their descriptions match."""
    days = join_names(metrics.valid_days)
    rows = f"{format_count(metrics.rows, 'row')} ({format_count(metrics.clicks, 'click')})"
    if metrics.valid_fraction:
        seed = metrics.split.seed if metrics.split else settings.seed
        return f"{rows} drawn from {days} with seed {seed}"
    return f"{rows} of {days}"


def _auc_interval(metrics: TrainingMetrics) -> tuple[float, float] | None:
    """Returns an approximate 95% interval, from Hanley and McNeil's standard error."""
    auc = metrics.auc
    clicks, others = metrics.clicks, metrics.rows - metrics.clicks
    # At 0 and 1 the formula gives no width at all, however few the rows are.
    if auc is None or not 0 < auc < 1 or not clicks or not others:
        return None
    variance = (
        auc * (1 - auc)
        + (clicks - 1) * (auc / (2 - auc) - auc**2)
        + (others - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    ) / (clicks * others)
    margin = Z_95 * math.sqrt(variance)
    return max(0, auc - margin), min(1, auc + margin)


def _baseline_log_loss(metrics: TrainingMetrics) -> float:
    """Returns the log loss of predicting the validation rows' own click rate for each of them."""
    counts = metrics.clicks, metrics.rows - metrics.clicks
    return sum(count / metrics.rows * math.log(metrics.rows / count) for count in counts if count)


def _calibration_error(metrics: TrainingMetrics) -> float | None:
    """Returns the mean gap between the predicted and the observed click rate of a row's decile."""
    groups = metrics.reliability
    rows = sum(group["rows"] for group in groups)
    gaps = sum(group["rows"] * abs(group["predicted"] - group["observed"]) for group in groups)
    return gaps / rows if rows else None


def _settings_in_effect(settings: ModelSettings) -> dict[str, Any]:
    values = msgspec.structs.asdict(settings)
    for name, architectures in _ARCHITECTURES_BY_SETTING.items():
        if settings.model not in architectures:
            del values[name]
    if settings.embedding_optimizer != "adagrad":
        del values["embedding_epsilon"]
    if not settings.holdout_rows:
        del values["patience"]
    return values

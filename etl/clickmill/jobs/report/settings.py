"""Lists settings for the page, each with its flag, its value in words and its help text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clickmill.jobs.declaration import Options
from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.jobs.session import PREPARE_SETTINGS, READ_SETTINGS, SCHEMA_SETTINGS
from clickmill.jobs.stats.options import StatsOptions
from clickmill.transform.metadata import read_metadata
from clickmill.units import format_bytes
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import DAILY_SETTINGS
from clickmill.workspace.store import Workspace

WORDS_FOR_ZERO = {
    "keep_last": "all days",
    "cross_rank": "full matrices",
    "embedding_budget": "no budget",
    "embedding_std": "DLRM's rule",
    "eps": "chosen from the rows",
    "holdout_rows": "none",
    "max_table_rows": "no limit",
    "max_vocab": "no limit",
    "n_init": "chosen automatically",
}
"""For these options, 0 is not a quantity."""


@dataclass(frozen=True)
class Setting:
    """One row of a table of settings."""

    flag: str
    value: str
    meaning: str


def list_settings(options_type: type[Options], values: Mapping[str, Any]) -> list[Setting]:
    """Returns a row for each of the values that is set, and that is one of these options."""
    declared = options_type.declared()
    return [
        Setting(declared[name].flag, _in_words(name, value), declared[name].help.replace("`", ""))
        for name, value in values.items()
        if name in declared and value not in (None, "")
    ]


def workspace_settings(workspace: Workspace) -> dict[str, list[Setting]]:
    """Returns the settings behind the statistics and any prepared rows, by command."""
    remembered = workspace.manifest.request.options
    reading = {"schema": remembered.get(SCHEMA_SETTINGS, {}).get("source")}
    reading |= remembered.get(READ_SETTINGS, {})
    settings = {"stats": list_settings(StatsOptions, reading | remembered.get("stats", {}))}
    if workspace.is_intact(TRANSFORM):
        # With --transform, the remembered options of the fit are not the ones that applied.
        fit = read_metadata(workspace.root / TRANSFORM)
        applied = {
            "recipe": fit.recipe,
            "min_count": fit.min_count,
            "max_vocab": fit.max_vocab or 0,
        }
        values = remembered.get(PREPARE_SETTINGS, {}) | remembered.get(DAILY_SETTINGS, {}) | applied
        if values.get("transform"):
            values["fit_days"] = fit.fit_days
        settings["prepare"] = list_settings(PrepareOptions, values)
    return settings


def _in_words(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    if value == 0 and name in WORDS_FOR_ZERO:
        return WORDS_FOR_ZERO[name]
    if name == "embedding_budget":
        return format_bytes(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)

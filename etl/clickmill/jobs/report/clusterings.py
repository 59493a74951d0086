"""Brings a clustering's document, of either format, into the one form that the page shows."""

from collections.abc import Sequence
from typing import Any

from clickmill.jobs.cluster.options import DBSCAN, KMEANS, ClusterOptions
from clickmill.jobs.report.settings import list_settings

NOISE = -1
"""DBSCAN gives this label to the rows that are in no cluster."""

_SHOWN_FIELDS = (
    "rows", "columns", "missing_note", "overall", "profile_sample_rows", "map", "inertia",
    "iterations", "converged", "eps", "min_samples", "approximate", "sample_rows", "k_distances",
)  # fmt: skip
_SHOWN_PROFILE_FIELDS = (
    "cluster", "name", "description", "size", "clicks", "lift", "is_missing_pattern", "columns",
    "categories",
)  # fmt: skip
"""A profile's center is left out. It counts a missing cell as a value, which misleads."""


def describe_clustering(
    name: str, document: dict[str, Any], day_order: Sequence[str]
) -> dict[str, Any]:
    """Returns what the page shows of a clustering. `day_order` is that of the statistics."""
    algorithm = document.get("algorithm", DBSCAN if "eps" in document else KMEANS)
    profiles = document.get("profiles", [])
    fit_days = profiles[0]["days"] if profiles else {}
    # Any days that only the clustering knows come last.
    days = list(dict.fromkeys([*(day for day in day_order if day in fit_days), *fit_days]))
    clicks = _total_clicks(document)
    noise = document.get("noise_profile") or _noise_profile(document, clicks)
    settings = document.get("settings") or _recorded_settings(document, algorithm)
    return {field: document.get(field) for field in _SHOWN_FIELDS} | {
        "name": name,
        "algorithm": algorithm,
        "sizes": document["sizes"],
        "clicks": clicks,
        "days": days,
        "profiles": [_shown_profile(profile, days) for profile in profiles],
        "noise": _shown_profile(noise, days) if noise else None,
        "sweep": _without_centers(document.get("sweep")),
        "settings": list_settings(ClusterOptions, {"algorithm": algorithm} | settings),
    }


def _shown_profile(profile: dict[str, Any], days: list[str]) -> dict[str, Any]:
    shares = profile.get("days", {})
    shown = {field: profile.get(field) for field in _SHOWN_PROFILE_FIELDS}
    return shown | {"days": [shares.get(day) for day in days]}


def _total_clicks(document: dict[str, Any]) -> int | None:
    """Returns the clicks of all clustered rows. Format 1 has them only through the lifts."""
    if overall := document.get("overall"):
        clicks: int | None = overall["clicks"]
        return clicks
    for profile in document.get("profiles", ()):
        if profile["lift"]:
            overall_rate: float = profile["click_rate"] / profile["lift"]
            return round(overall_rate * int(document["rows"]))
    return None


def _noise_profile(document: dict[str, Any], total_clicks: int | None) -> dict[str, Any] | None:
    """Returns what format 1 tells about the noise. Its clicks need a profile of every cluster."""
    if not document.get("noise"):
        return None
    size = document["noise"]
    profiles = document.get("profiles", [])
    clicks = lift = None
    if total_clicks and len(profiles) == len(document["sizes"]):
        clicks = total_clicks - sum(profile["clicks"] for profile in profiles)
        lift = clicks / size / (total_clicks / document["rows"])
    return {"cluster": NOISE, "size": size, "clicks": clicks, "lift": lift}


def _recorded_settings(document: dict[str, Any], algorithm: str) -> dict[str, Any]:
    """Returns the settings that format 1 records. The workspace may remember other ones by now."""
    settings = {"columns": document["columns"]}
    if algorithm == DBSCAN:
        settings["eps"] = 0 if document["k_distances"] else document["eps"]
        settings["min_samples"] = document["min_samples"]
    elif sweep := document.get("sweep"):
        settings["k"] = [fit["k"] for fit in sweep["fits"]]
    else:
        settings["k"] = len(document["sizes"])
    if algorithm == DBSCAN or document["iterations"]:  # Saved centers owe nothing to the seed.
        settings["seed"] = document["seed"]
    return settings


def _without_centers(sweep: dict[str, Any] | None) -> dict[str, Any] | None:
    if not sweep:
        return None
    fits = [{key: fit[key] for key in fit if key != "centers"} for fit in sweep["fits"]]
    return sweep | {"fits": fits}

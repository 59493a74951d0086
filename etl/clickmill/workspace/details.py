"""Defines the facts that one job records with a result, for later jobs to read.

They are stored in the manifest, so the field names are part of its format.
"""

from typing import Any, Protocol, Self

import msgspec


class _HasDetails(Protocol):
    @property
    def details(self) -> dict[str, Any]: ...


class Details(msgspec.Struct, frozen=True, kw_only=True):
    """The base class, which converts to and from the JSON object in the manifest."""

    @classmethod
    def from_result(cls, result: _HasDetails) -> Self:
        """Returns the details of a committed result or of a staged output."""
        return msgspec.convert(result.details, cls)

    def to_dict(self) -> dict[str, Any]:
        """Returns the details as `StagedOutput` takes them."""
        return msgspec.structs.asdict(self)


class DayDetails(Details, frozen=True, kw_only=True):
    """What `prepare` records with the Parquet files of one day."""

    folder: str
    """The folder that holds the files: crit_parquet or crit_parquet_unlabelled."""
    rows: dict[str, int]
    """The number of rows in each file, by its path relative to the workspace."""
    synthetic: bool
    """Whether `synth` made the day."""
    scales: str
    """A digest of the way in which the transform normalizes the dense columns."""
    dense_rows: str
    """A digest of the day's prepared dense values, which a new vocabulary does not change."""
    schema: str = ""
    """A digest of the schema with which the rows were read, which is empty for Criteo's."""
    transform: str = ""
    """The fingerprint of the transform that prepared the rows. Older records lack it."""


class TransformDetails(Details, frozen=True, kw_only=True):
    """What `prepare` records with transform/."""

    fingerprint: str
    """The transform's fingerprint, which changes whenever its output would."""
    is_users: bool
    """Whether the user supplied the transform, so that a new fit must not replace it."""
    recipe: str = "default"
    """The name of the recipe that the transform follows."""
    selection: str | None = None
    """The --fit-days of the fit. It is empty for a given transform, and None in older records."""
    day_keys: dict[str, str] = {}
    """The content key of each day of the fit, by name. Older records lack them."""
    has_grown: bool = False
    """Whether the transform has grown here. The result keeps the cache key of its fit."""


class ClusterDetails(Details, frozen=True, kw_only=True):
    """What `cluster` records with its results, to tell later whether they still fit the rows."""

    scales: str | None = None
    """The days' `scales` at the time of the fit, or None if another tool wrote the rows."""
    dense_rows: str | None = None
    """A digest of the dense values of all the rows that were clustered."""


class StatsDetails(Details, frozen=True, kw_only=True):
    """What `stats` records with stats.json."""

    days: str | None = None
    """A digest of the days that the statistics describe."""
    has_segments: bool = False
    """Whether the shares of any clustering were checked."""

"""Defines the cache keys of `prepare`, each a digest of everything that one result depends on.

A result is reused while its key stays the same and its files are intact. The keys are stored in the
manifest and the task journal, so changing what goes into one makes existing workspaces redo work.
The key of a day's files is in prepared/days.py, since other jobs check it too.
"""

from collections.abc import Sequence

from clickmill.jobs.prepare.fit_days import DayKeys
from clickmill.jobs.prepare.recipes import recipe_name
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.storage.documents import digest
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.recipe import DEFAULT
from clickmill.transform.rules import Rules
from clickmill.workspace.manifest import CountedDay

FIT_VERSION = 1
"""The version of what a fit computes. A new file format alone does not call for a new fit."""


def transform_key(
    settings: PrepareSettings,
    rules: Rules,
    days: DayKeys,
    engine_tags: Sequence[str],
) -> str:
    """Returns the key of transform/.

    The key of a fitted transform depends on the counts of the fit's `days`, so it is not final
    until all of those have been counted.
    """
    if settings.transform:
        return digest(FIT_VERSION, settings.transform)
    recipe = [] if settings.recipe == DEFAULT else [recipe_name(settings), rules]
    return digest(FIT_VERSION, settings.min_count, settings.max_vocab, days, *engine_tags, *recipe)


def file_key(key_of_day: str, file_name: str) -> str:
    """Returns the key of one Parquet file, which also names its staged copy."""
    return digest(key_of_day, file_name)


def scales_key(transform: TransformMetadata) -> str:
    """Returns a key for how the dense columns are normalized. Cluster centers depend on it."""
    return digest(*transform.dense_digest_inputs)


def day_dense_rows_key(day: CountedDay, transform: TransformMetadata) -> str:
    """Returns a key for a day's prepared dense values. Cluster labels depend on it."""
    return digest(day.name, day.key, day.parts, *transform.dense_digest_inputs)

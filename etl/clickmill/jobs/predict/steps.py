"""Divides the inputs of `predict` into steps, each of which writes one chunk of the scores.

An input can be raw rows, rows that the model's own transform has prepared, or rows that another
transform has prepared. Rows of the last kind have to be traced back to their raw values first.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from clickmill.errors import UsageError
from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.predict import tasks
from clickmill.jobs.predict.origins import find_origins
from clickmill.jobs.predict.tasks import VerifiedModel
from clickmill.jobs.row_output import chunks
from clickmill.jobs.row_output.prepared_inputs import transform_fingerprints
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.models.stored import Model
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day, check_decompressed_copies
from clickmill.sources.input_splits import cut_day
from clickmill.sources.reading import ReadSettings
from clickmill.storage.documents import digest
from clickmill.storage.files import stat_times
from clickmill.storage.remote.urls import Location
from clickmill.units import format_names

CHUNK_FORMAT = 2
"""This is part of each step's key. Chunks of format 1 lack the null score of a bad row."""


def plan_steps(
    session: Session,
    model: Model,
    days: Sequence[Day],
    read_settings: ReadSettings,
    keep: tuple[str, ...],
    chunk_folder: Path,
) -> list[Step]:
    """Returns the steps that score these days, in the order of their rows."""
    steps: list[Step] = []
    for fingerprints, similar_days in itertools.groupby(days, transform_fingerprints):
        if not fingerprints:
            for day in similar_days:
                steps += _raw_steps(model, day, read_settings, keep, chunk_folder)
            continue
        files = [file for day in similar_days for file in day.files]
        if fingerprints == {model.metadata.transform.encode()}:
            steps += [_prepared_step(model, file, keep, chunk_folder) for file in files]
            continue
        for origin in find_origins(session, model, files, chunk_folder):
            if isinstance(origin, DayState):
                steps += _raw_steps(model, origin.day, origin.reading, keep, chunk_folder)
            else:
                steps.append(_prepared_step(model, origin, keep, chunk_folder))
    return steps


def refuse_lost_columns(days: Sequence[Day], schema: Schema, keep: Sequence[str]) -> None:
    """Raises a UsageError if --keep names a column whose raw values a prepared input lacks."""
    lost = [name for name in keep if name in schema.features or name not in schema.output_order]
    for day in days if lost else ():
        if transform_fingerprints(day):
            raise UsageError(
                f"{day} is prepared already, so it lacks the raw values of {format_names(lost)}.\n"
                "Give the raw logs, or leave that out of --keep."
            )


def _raw_steps(
    model: Model, day: Day, read_settings: ReadSettings, keep: tuple[str, ...], chunk_folder: Path
) -> Iterator[Step]:
    """Yields one step for each input split of a raw day."""
    check_decompressed_copies(day)
    key = digest(CHUNK_FORMAT, model.identity, read_settings, *keep)
    write = partial(tasks.score_raw, VerifiedModel.from_model(model), read_settings, keep)
    for split in cut_day(day, chunks.PART_ROWS, model.transform_metadata.schema):
        yield chunks.split_step(split, key, write, chunk_folder)


def _prepared_step(
    model: Model, source: Location | DecodedPart, keep: tuple[str, ...], chunk_folder: Path
) -> Step:
    """Returns the step for one prepared file, which is scored as it is or after decoding."""
    verified = VerifiedModel.from_model(model)
    path = source.path if isinstance(source, DecodedPart) else source
    status = path.stat()
    key = digest(CHUNK_FORMAT, model.identity, str(path), status.st_size, stat_times(status), *keep)
    chunk_path = chunk_folder / f"{key}.parquet"
    if isinstance(source, DecodedPart):
        call = partial(tasks.score_decoded, verified, source, keep, chunk_path)
    else:
        call = partial(tasks.score_prepared, verified, source, keep, chunk_path)
    return Step(key, Task(call, weight=status.st_size))

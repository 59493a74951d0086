"""Divides the inputs of `predict` into steps, each of which writes one chunk of the scores.

An input can be raw rows, rows that the model's own transform has prepared, or rows that another
transform has prepared. Rows of the last kind have to be traced back to their raw values first.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from clickmill.jobs.holdout.refit_tasks import DecodedPart
from clickmill.jobs.predict import tasks
from clickmill.jobs.predict.origins import find_origins
from clickmill.jobs.predict.tasks import VerifiedModel
from clickmill.jobs.row_output import chunks
from clickmill.jobs.row_output.files import parquet_metadata
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.models.stored import Model
from clickmill.runtime.tasks import Task
from clickmill.sources.discovery.day import Day, check_decompressed_copies
from clickmill.sources.input_splits import cut_day
from clickmill.sources.reading import ReadSettings
from clickmill.storage.documents import digest
from clickmill.storage.files import stat_times
from clickmill.storage.remote.urls import Location

CHUNK_FORMAT = 2
"""This is part of each step's key. Chunks of format 1 lack the null score of a bad row."""
TRANSFORM_KEY = b"clickmill.transform"
"""The key in a prepared file's Parquet metadata whose value is the transform's fingerprint."""


def plan_steps(
    session: Session,
    model: Model,
    days: Sequence[Day],
    read_settings: ReadSettings,
    chunk_folder: Path,
) -> list[Step]:
    """Returns the steps that score these days, in the order of their rows."""
    steps: list[Step] = []
    for fingerprints, similar_days in itertools.groupby(days, _transform_fingerprints):
        if not fingerprints:
            for day in similar_days:
                steps += _raw_steps(model, day, read_settings, chunk_folder)
            continue
        files = [file for day in similar_days for file in day.files]
        if fingerprints == {model.metadata.transform.encode()}:
            steps += [_prepared_step(model, file, chunk_folder) for file in files]
            continue
        for origin in find_origins(session, model, files, chunk_folder):
            if isinstance(origin, DayState):
                steps += _raw_steps(model, origin.day, origin.reading, chunk_folder)
            else:
                steps.append(_prepared_step(model, origin, chunk_folder))
    return steps


def _transform_fingerprints(day: Day) -> set[bytes | None]:
    """Returns the fingerprints of the transforms that prepared a day's files.

    The set is empty for a raw day. It includes None if only some of the files are prepared.
    """
    if day.members:
        return set()  # Files inside an archive are always read as raw rows.
    fingerprints = {parquet_metadata(file).get(TRANSFORM_KEY) for file in day.files}
    return fingerprints if any(fingerprints) else set()


def _raw_steps(
    model: Model, day: Day, read_settings: ReadSettings, chunk_folder: Path
) -> Iterator[Step]:
    """Yields one step for each input split of a raw day."""
    check_decompressed_copies(day)
    key = digest(CHUNK_FORMAT, model.identity, read_settings)
    write = partial(tasks.score_raw, VerifiedModel.from_model(model), read_settings)
    for split in cut_day(day, chunks.PART_ROWS, model.transform_metadata.schema):
        yield chunks.split_step(split, key, write, chunk_folder)


def _prepared_step(model: Model, source: Location | DecodedPart, chunk_folder: Path) -> Step:
    """Returns the step for one prepared file, which is scored as it is or after decoding."""
    verified = VerifiedModel.from_model(model)
    path = source.path if isinstance(source, DecodedPart) else source
    status = path.stat()
    key = digest(CHUNK_FORMAT, model.identity, str(path), status.st_size, stat_times(status))
    chunk_path = chunk_folder / f"{key}.parquet"
    if isinstance(source, DecodedPart):
        call = partial(tasks.score_decoded, verified, source, chunk_path)
    else:
        call = partial(tasks.score_prepared, verified, source, chunk_path)
    return Step(key, Task(call, weight=status.st_size))

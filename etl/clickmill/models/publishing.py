"""This module turns trained weights into a new model version, which appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.models.states import RECORD_FILE, VersionStates, write_states
from clickmill.models.stored import (
    METADATA_FILE,
    METRICS_FILE,
    Model,
    ModelMetadata,
    TrainingMetrics,
)
from clickmill.storage import documents
from clickmill.storage.files import (
    FileFingerprint,
    copy_file,
    flush_to_disk,
    stat_times,
    write_file,
)
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.workspace.layout import TRANSFORM


@contextmanager
def staged_version(
    model_folder: Path,
    metadata: ModelMetadata,
    weights_folder: Path,
    transform: tuple[Path, TransformMetadata],
    metrics: TrainingMetrics,
) -> Iterator[Model]:
    """Yields a complete version in a hidden folder, which is deleted unless it is published.

    `metadata.files` lists the files in `weights_folder`. That folder stays, so a failure loses no
    training. `transform` is the folder and metadata of the transform to copy in.
    """
    staging_folder = model_folder.with_name(f".{model_folder.name}.draft")
    shutil.rmtree(staging_folder, ignore_errors=True)
    try:
        fingerprints = metadata.files | _copy_transform(*transform, staging_folder)
        for name in metadata.files:
            _link_or_copy(weights_folder / name, staging_folder / name)
        write_metrics(staging_folder, metrics)
        files = {
            name: replace(fingerprint, times=stat_times((staging_folder / name).stat()))
            for name, fingerprint in fingerprints.items()
        }
        metadata = replace(metadata, files=files)
        write_file(
            staging_folder / METADATA_FILE, [documents.encode_indented(metadata)], durable=True
        )
        yield Model(staging_folder, metadata)
    finally:
        shutil.rmtree(staging_folder, ignore_errors=True)


def write_metrics(staging_folder: Path, metrics: TrainingMetrics) -> None:
    """Writes the metrics.json of a staged version."""
    write_file(staging_folder / METRICS_FILE, [documents.encode_indented(metrics)], durable=True)


def publish_version(
    staged: Model, model_folder: Path, states: VersionStates, *, as_candidate: bool
) -> Path:
    """Makes a staged version the model's next one, and returns its folder.

    The caller must hold the model's lock, from which `states` come.
    """
    for folder in {path.parent for path in staged.folder.rglob("*")}:
        flush_to_disk(folder)
    number = states.next_number
    if as_candidate:  # This comes first, so that no server ever takes the version for live.
        write_states(model_folder, states.with_candidate(number))
    elif (model_folder / RECORD_FILE).exists():
        write_states(model_folder, states.promoted(number))
    version_folder = staged.folder.rename(model_folder / str(number))
    flush_to_disk(model_folder)
    return version_folder


def _copy_transform(
    transform_folder: Path, transform: TransformMetadata, staging_folder: Path
) -> dict[str, FileFingerprint]:
    """Copies and verifies the transform, and returns fingerprints by path within the version.

    With hard links instead, overwriting one version would change the workspace and all others.
    """
    fingerprints = {}
    for name in *transform.files, FILE_NAME:
        source = transform_folder / name
        copy = staging_folder / TRANSFORM / name
        fingerprint = copy_file(source, copy)
        if name == FILE_NAME:
            is_intact = read_metadata(copy.parent).fingerprint == transform.fingerprint
        else:
            is_intact = fingerprint.same_content(transform.files[name])
        if not is_intact:
            raise WorkspaceError(
                f"{source} is damaged or has changed, so the model was not published.\n"
                "Run `clickmill prepare`, and then this command again. The weights are kept."
            )
        flush_to_disk(copy)
        fingerprints[f"{TRANSFORM}/{name}"] = fingerprint
    return fingerprints


def _link_or_copy(source: Path, target: Path) -> None:
    """Hard-links a weights file, or copies it where the filesystem cannot.

    The link does not last, because `source` is deleted once the version is published.
    """
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        shutil.copyfile(source, target)
        flush_to_disk(target)

"""Makes a model version of finished weights. Readers find all of it, or nothing."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.models.stored import CARD, METRICS, Metrics, ModelMetadata
from clickmill.models.versions import next_version
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, copy_file, flush_to_disk, times_of, write_file
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.workspace.layout import TRANSFORM


def publish_version(
    model: Path,
    card: ModelMetadata,
    weights: Path,
    transform: tuple[Path, TransformMetadata],
    metrics: Metrics,
) -> Path:
    """`card` has the stamps of the files in `weights`, which stay there until this has returned."""
    draft = model.with_name(f".{model.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        file_fingerprints = card.files | _copy_transform(*transform, draft)
        for name in card.files:
            _link(weights / name, draft / name)
        write_file(draft / METRICS, [documents.encode_readably(metrics)], durable=True)
        files = {
            n: replace(s, times=times_of((draft / n).stat())) for n, s in file_fingerprints.items()
        }
        card = replace(card, files=files)
        write_file(draft / CARD, [documents.encode_readably(card)], durable=True)
        for folder in {path.parent for path in draft.rglob("*")}:
            flush_to_disk(folder)
        model.mkdir(exist_ok=True)
        version = model / str(next_version(model))
        draft.rename(version)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    flush_to_disk(model)
    shutil.rmtree(weights)
    return version


def _copy_transform(
    folder: Path, fit: TransformMetadata, draft: Path
) -> dict[str, FileFingerprint]:
    """A hard link would let whoever writes over one version change the workspace and all others."""
    file_fingerprints = {}
    for name in *fit.files, FILE_NAME:
        copy = draft / TRANSFORM / name
        file_fingerprint = file_fingerprints[f"{TRANSFORM}/{name}"] = copy_file(folder / name, copy)
        if name == FILE_NAME:
            is_whole = read_metadata(copy.parent).fingerprint == fit.fingerprint
        else:
            is_whole = file_fingerprint.same_content(fit.files[name])
        if not is_whole:
            raise WorkspaceError(
                f"{folder / name} is damaged or has changed, so the model was not published.\n"
                "Run `clickmill prepare`, and then this command again. The training is kept."
            )
        flush_to_disk(copy)
    return file_fingerprints


def _link(source: Path, target: Path) -> None:
    """Moves weights without copying them: `source` is deleted once the version is published."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        shutil.copyfile(source, target)
        flush_to_disk(target)

"""Makes a model version of finished weights. Readers find all of it, or nothing."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.models.stored import CARD, METRICS, Card, Metrics
from clickmill.models.versions import next_version
from clickmill.storage import documents
from clickmill.storage.files import Stamp, copy_file, flush_to_disk, times_of, write_file
from clickmill.transform.description import FILE_NAME, Description, read_description
from clickmill.workspace.layout import TRANSFORM


def publish_version(
    model: Path,
    card: Card,
    weights: Path,
    transform: tuple[Path, Description],
    metrics: Metrics,
) -> Path:
    """`card` has the stamps of the files in `weights`, which stay there until this has returned."""
    draft = model.with_name(f".{model.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        stamps = card.files | _copy_transform(*transform, draft)
        for name in card.files:
            _link(weights / name, draft / name)
        write_file(draft / METRICS, [documents.encode_readably(metrics)], durable=True)
        files = {n: replace(s, times=times_of((draft / n).stat())) for n, s in stamps.items()}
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


def _copy_transform(folder: Path, fit: Description, draft: Path) -> dict[str, Stamp]:
    """A hard link would let whoever writes over one version change the workspace and all others."""
    stamps = {}
    for name in *fit.files, FILE_NAME:
        copy = draft / TRANSFORM / name
        stamp = stamps[f"{TRANSFORM}/{name}"] = copy_file(folder / name, copy)
        if name == FILE_NAME:
            is_whole = read_description(copy.parent).fingerprint == fit.fingerprint
        else:
            is_whole = stamp.same_content(fit.files[name])
        if not is_whole:
            raise WorkspaceError(
                f"{folder / name} is damaged or has changed, so the model was not published.\n"
                "Run `clickmill prepare`, and then this command again. The training is kept."
            )
        flush_to_disk(copy)
    return stamps


def _link(source: Path, target: Path) -> None:
    """Moves weights without copying them: `source` is deleted once the version is published."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        shutil.copyfile(source, target)
        flush_to_disk(target)

"""Makes a model version of finished weights. Readers find all of it, or nothing."""

import errno
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from clickmill.models.stored import CARD, METRICS, Card, Metrics
from clickmill.models.versions import next_version
from clickmill.storage import documents
from clickmill.storage.files import Stamp, flush_to_disk, stamp_of, times_of, write_file
from clickmill.transform.description import FILE_NAME, Description
from clickmill.workspace.layout import TRANSFORM


def publish_version(
    model: Path,
    card: Card,
    weights: Path,
    transform: tuple[Path, Description],
    metrics: Metrics,
) -> Path:
    """`card` has the stamps of the files in `weights`, which stay there until this has returned."""
    draft, (fit_folder, fit) = model.with_name(f".{model.name}.draft"), transform
    shutil.rmtree(draft, ignore_errors=True)
    stamps: dict[str, Stamp] = dict(card.files)
    for name in card.files:
        _link(weights / name, draft / name)
    for name, stamp in (fit.files | {FILE_NAME: stamp_of(fit_folder / FILE_NAME)}).items():
        _link(fit_folder / name, draft / TRANSFORM / name)
        stamps[f"{TRANSFORM}/{name}"] = stamp
    write_file(draft / METRICS, [documents.encode_readably(metrics)], durable=True)
    _write_card(draft, card, stamps)
    for folder in {path.parent for path in draft.rglob("*")}:
        flush_to_disk(folder)
    model.mkdir(exist_ok=True)
    version = model / str(next_version(model))
    draft.rename(version)
    flush_to_disk(model)
    # Removing a file's other name changes its times, which would cost each reader a checksum.
    shutil.rmtree(weights)
    _write_card(version, card, stamps)
    return version


def _write_card(folder: Path, card: Card, stamps: Mapping[str, Stamp]) -> None:
    files = {name: replace(s, times=times_of((folder / name).stat())) for name, s in stamps.items()}
    write_file(folder / CARD, [documents.encode_readably(replace(card, files=files))], durable=True)


def _link(source: Path, target: Path) -> None:
    """Files are only ever replaced, never changed, so two folders can share one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise
        shutil.copyfile(source, target)
        flush_to_disk(target)

"""Moves finished results into view, so that readers find all of a result or none of it."""

import errno
import shutil
from collections.abc import Mapping
from pathlib import Path

from clickmill.storage.files import flush_to_disk
from clickmill.workspace.manifest import Publication


def carry_out(publication: Publication, root: Path, kept: Mapping[str, Path]) -> None:
    """Hide each folder by renaming it, change it, and rename it back.

    The folder itself stays, and with it its permissions, its striping and any file of the user's.
    A file that is named in `kept` is moved to that place instead of being deleted or replaced.
    """
    hidden = {root / name: _hiding_place(root / name) for name in publication.hidden}

    def for_now(name: str) -> Path:
        path = root / name
        for folder, place in hidden.items():
            if path.is_relative_to(folder):
                return place / path.relative_to(folder)
        return path

    for folder, place in hidden.items():
        if folder.exists() and not place.exists():
            folder.rename(place)
    _flush_folders({folder.parent for folder in hidden})
    for name, place in kept.items():
        if for_now(name).exists():
            _move(for_now(name), place)
    for name in publication.removals:
        for_now(name).unlink(missing_ok=True)
    for name, draft in publication.moves.items():
        if (root / draft).exists():
            _move(root / draft, for_now(name))
    _flush_folders({for_now(name).parent for name in (*publication.moves, *publication.removals)})
    for folder, place in reversed(hidden.items()):
        if place.is_symlink() or (place.exists() and any(place.iterdir())):
            place.rename(folder)
        elif place.exists():
            place.rmdir()


def _hiding_place(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.updating")


def _move(draft: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The user has linked the folder to another filesystem.
        arriving = _hiding_place(target)
        shutil.copyfile(draft, arriving)
        flush_to_disk(arriving)
        arriving.replace(target)
        draft.unlink()


def _flush_folders(folders: set[Path]) -> None:
    for folder in folders:
        if folder.exists():
            flush_to_disk(folder)

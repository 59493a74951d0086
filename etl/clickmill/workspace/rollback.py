"""Keeps the files that a command replaces until it has succeeded, so that it can be rolled back."""

import shutil
from pathlib import Path

from clickmill.workspace.layout import PARQUET, Layout
from clickmill.workspace.manifest import Publication, Result
from clickmill.workspace.work_directory import beside_linked_parquet

REPLACED = "replaced"


class Rollback:
    """What it takes to put back the results that were there when a command started.

    Files are renamed and never copied, so keeping them costs room on the disk but no time.
    """

    def __init__(self, layout: Layout, results: dict[str, Result]) -> None:
        self._layout, self.results = layout, dict(results)
        self._hidden: dict[str, None] = {}
        self._earlier: dict[str, Path | None] = {}
        """Where the earlier file of each changed name is kept, or None if there was none."""
        self.drafts: dict[str, Path] = {}
        """Where each new file came from. Once it is back there, the next command reuses it."""

    @property
    def is_needed(self) -> bool:
        """A workspace that had no results keeps those that were finished before the failure."""
        return bool(self.results and self._earlier)

    def record(self, publication: Publication) -> dict[str, Path]:
        """Notes a publication that is about to run, and returns where its old files are to go."""
        root, places = self._layout.root, {}
        self._hidden |= dict.fromkeys(publication.hidden)
        self.drafts |= {name: root / draft for name, draft in publication.moves.items()}
        parquet_folder, folder = _folders(self._layout)
        for name in [*publication.removals, *publication.moves]:
            if name in self._earlier:
                continue
            self._earlier[name] = None
            if (root / name).exists():
                parent = parquet_folder if name.startswith(f"{PARQUET}/") else folder
                self._earlier[name] = places[name] = parent / name
        return places

    def publication(self) -> Publication:
        """Returns the steps that undo all recorded publications."""
        removals = [name for name, kept in self._earlier.items() if not kept]
        moves = {name: self._layout.stored(kept) for name, kept in self._earlier.items() if kept}
        return Publication(list(self._hidden), removals, moves)


def discard_replaced_files(layout: Layout) -> None:
    for folder in _folders(layout):
        shutil.rmtree(folder, ignore_errors=True)


def _folders(layout: Layout) -> tuple[Path, Path]:
    """Returns the folders for replaced Parquet and for all else, each on its files' own disk."""
    folder = layout.state / REPLACED
    return beside_linked_parquet(layout, REPLACED) or folder, folder

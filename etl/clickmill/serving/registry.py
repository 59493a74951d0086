"""Keeps each model's newest sound version loaded. A request holds on to the one that it found."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from clickmill.errors import ClickmillError, ResourceError
from clickmill.models.stored import CARD
from clickmill.models.versions import names_in, standing_versions
from clickmill.serving.metrics import Metrics
from clickmill.serving.version import Shared, Version
from clickmill.storage.files import times_of

POLL_SECONDS = 0.25
OLDER_VERSIONS = 2
"""Of each model, so many that requests have named stay loaded."""

Key = tuple[str, str]
"""A model's name, and a version's number."""


class Registry:
    def __init__(self, shared: Shared, metrics: Metrics) -> None:
        self._shared, self._metrics, self._progress = shared, metrics, shared.progress
        self._folder = Path(shared.settings.models)
        self.newest: dict[str, Version] = {}
        self.offered: dict[str, list[str]] = {}
        self.loaded: dict[Key, Version] = {}
        self.hindered: dict[Key, str] = {}
        """Why versions that may be sound could not be loaded, such as a store that is down."""
        self._cards: dict[Key, object] = {}
        self._damaged: dict[Path, object] = {}
        self._warnings: dict[Path, str] = {}
        self._lock = threading.Lock()

    def watch(self, over: threading.Event) -> None:
        def repeat(chore: Callable[[], None]) -> None:
            while not over.wait(POLL_SECONDS):
                chore()

        chores = self.refresh, self._recover, self._metrics.share, self._shared.copies.delete_unused
        for chore in chores:  # Each may have to wait.
            threading.Thread(target=repeat, args=[chore], daemon=True).start()

    def refresh(self) -> None:
        with self._lock:
            before = set(self.loaded)
            try:
                names = {*names_in(self._folder), *self.newest, *(key[0] for key in self.hindered)}
            except OSError as error:  # What is loaded goes on serving.
                self._warn(self._folder, str(error))
                return
            for name in sorted(names):
                try:
                    self._refresh(name)
                except (ClickmillError, OSError) as error:
                    self._warn(self._folder / name, str(error))
            self._metrics.versions = {name: int(each.number) for name, each in self.newest.items()}
            if before - self.loaded.keys():
                with suppress(AttributeError):  # Only glibc has it, and would keep the freed pages.
                    ctypes.CDLL(None).malloc_trim(0)

    def older(self, name: str, number: str) -> Version | None:
        """It blocks while the version loads."""
        with self._lock:
            found = self._load(name, number) if number in self.offered.get(name, ()) else None
            kept = [key for key in self._keys(name) if self.loaded[key] is not self.newest[name]]
            for key in kept[:-OLDER_VERSIONS]:
                del self.loaded[key]
            return found

    def _recover(self) -> None:
        for version in list(self.loaded.values()):
            if version.cache:
                version.cache.recover()

    def _keys(self, name: str) -> list[Key]:
        return [key for key in self.loaded if key[0] == name]

    def _refresh(self, name: str) -> None:
        folder, before = self._folder / name, self.newest.get(name)
        numbers = [str(number) for number in standing_versions(folder)]
        for key in self._keys(name):
            if self.loaded[key] is not before and not self._is_current(key):
                del self.loaded[key]  # It is loaded again when a request names it.
        found = next(filter(None, (self._load(name, number) for number in reversed(numbers))), None)
        if found:
            sound = (
                number
                for number in numbers
                if (name, number) in self.loaded or folder / number not in self._damaged
            )
            self.offered[name] = [number for number in sound if int(number) <= int(found.number)]
            self.newest[name] = found
            self._warnings.pop(folder, None)
            if found is not before:
                self._progress.say(f"Serving {name}, version {found.number}.")
        elif before and numbers and (name, before.number) in self.loaded:
            self._warn(folder, f"{name} stays at version {before.number}: no other can be loaded.")
        elif before:
            del self.newest[name], self.offered[name]
            self._progress.warn(f"{name} has no version left, and is no longer served.")
        for key in self._keys(name):
            is_retired = self.loaded[key] is before or key[1] not in numbers
            if is_retired and self.loaded[key] is not self.newest.get(name):
                del self.loaded[key]
        self.hindered = {
            k: why for k, why in self.hindered.items() if k[0] != name or k[1] in numbers
        }

    def _card_times(self, key: Key) -> tuple[int, int] | None:
        card = self._folder.joinpath(*key, CARD)
        return times_of(card.stat()) if card.exists() else None

    def _is_current(self, key: Key) -> bool:
        """Other weights come with another model.json, so only that file is watched."""
        return key in self.loaded and self._card_times(key) in (None, self._cards[key])

    def _load(self, name: str, number: str) -> Version | None:
        """A damaged version is tried again once its files change: it may have been half copied.

        Until then, whatever was loaded under that number goes on serving from its copy.
        """
        key, folder, files = (name, number), self._folder / name / number, None
        try:
            if self._is_current(key):
                return self.loaded[key]
            card = self._card_times(key)
            files = {path: times_of(path.stat()) for path in folder.rglob("*")}
            if self._damaged.get(folder) == files:
                return self.loaded.get(key)
            version = Version(folder, self._shared, self._metrics.models[name])
        except Exception as error:  # Whatever is wrong with one version, the others must serve.
            if isinstance(error, ResourceError):
                self.hindered[key] = str(error).splitlines()[0]
            elif not isinstance(error, OSError | MemoryError):
                self._damaged[folder] = files
                self.hindered.pop(key, None)
            outcome = "stays as it was loaded" if key in self.loaded else "is skipped"
            self._warn(folder, f"Version {number} of {name} {outcome}. {error}")
            return self.loaded.get(key)
        self._damaged.pop(folder, None)
        self._warnings.pop(folder, None)
        self.loaded[key], self._cards[key] = version, card
        self.hindered.pop(key, None)
        return version

    def _warn(self, about: Path, text: str) -> None:
        if self._warnings.get(about) != text:
            self._warnings[about] = text
            self._progress.warn(text.replace("\n", " "))

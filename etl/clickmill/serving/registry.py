"""Keeps each model's newest sound version loaded. A request holds on to the one that it found."""

import ctypes
import threading
from contextlib import suppress
from pathlib import Path

from clickmill.errors import ClickmillError, ResourceError
from clickmill.models.stored import CARD
from clickmill.models.versions import names_in, standing_versions
from clickmill.runtime.progress import Progress
from clickmill.serving.metrics import Metrics
from clickmill.serving.settings import ServeSettings
from clickmill.serving.version import Version
from clickmill.storage.files import times_of

POLL_SECONDS = 0.25
STORE_SECONDS = 1
OLDER_VERSIONS = 2
"""Of each model, so many that requests have named stay loaded."""


class Registry:
    def __init__(self, settings: ServeSettings, metrics: Metrics, progress: Progress) -> None:
        self._settings, self._metrics, self._progress = settings, metrics, progress
        self._folder, self._store = Path(settings.models), None
        if settings.store:
            from clickmill.serving.store import Store

            self._store = Store(settings.store, STORE_SECONDS)
        self.newest: dict[str, Version] = {}
        self.offered: dict[str, list[str]] = {}
        self.loaded: dict[tuple[str, str], Version] = {}
        self._cards: dict[tuple[str, str], object] = {}
        self._damaged: dict[Path, object] = {}
        self._warnings: dict[Path, str] = {}
        self._lock = threading.Lock()

    def watch(self, over: threading.Event) -> None:
        while not over.wait(POLL_SECONDS):
            self.refresh()
            for version in list(self.loaded.values()):
                if version.cache:
                    version.cache.recover()
            self._metrics.share()

    def refresh(self) -> None:
        with self._lock:
            before = set(self.loaded)
            try:
                names = {*names_in(self._folder), *self.newest}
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
            kept = [
                key
                for key, each in self.loaded.items()
                if key[0] == name and each is not self.newest.get(name)
            ]
            for key in kept[:-OLDER_VERSIONS]:
                del self.loaded[key]
            return found

    def _refresh(self, name: str) -> None:
        numbers, before = (
            [str(n) for n in standing_versions(self._folder / name)],
            self.newest.get(name),
        )
        found = next(filter(None, (self._load(name, number) for number in reversed(numbers))), None)
        if found:
            sound = (n for n in numbers if self._folder / name / n not in self._damaged)
            self.offered[name] = [n for n in sound if int(n) <= int(found.number)]
            self.newest[name] = found
        elif before and not numbers:
            del self.newest[name], self.offered[name]
            self._progress.say(f"{name} is gone, and is no longer served.")
        if found and found is not before:
            self._progress.say(f"Serving {name}, version {found.number}.")
        for key, each in list(self.loaded.items()):
            is_retired = each is before or key[1] not in numbers
            if key[0] == name and is_retired and each is not self.newest.get(name):
                del self.loaded[key]

    def _load(self, name: str, number: str) -> Version | None:
        """A damaged one is tried again once its files change: it may have been half copied."""
        key, folder, files = (name, number), self._folder / name / number, None
        try:
            card = times_of((folder / CARD).stat()) if (folder / CARD).exists() else None
            if key in self.loaded and card in (None, self._cards[key]):
                return self.loaded[key]
            files = {path: times_of(path.stat()) for path in folder.rglob("*")}
            if self._damaged.get(folder) == files:
                return None
            version = Version(folder, self._settings, self._store, self._metrics.models[name])
        except Exception as error:  # Whatever is wrong with one version, the others must serve.
            if not isinstance(error, ResourceError | OSError | MemoryError):
                self._damaged[folder] = files
            self._warn(folder, f"Version {number} of {name} is skipped. {error}")
            return None
        self._damaged.pop(folder, None)
        self._warnings.pop(folder, None)
        self.loaded[key], self._cards[key] = version, card
        return version

    def _warn(self, about: Path, text: str) -> None:
        if self._warnings.get(about) != text:
            self._warnings[about] = text
            self._progress.warn(text.replace("\n", " "))

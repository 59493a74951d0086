"""This module watches models/, and keeps the live version of each model loaded.

A request keeps a reference to the version that it started with, so a switch never affects it.
"""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from clickmill.errors import ClickmillError, ResourceError
from clickmill.models.states import read_states
from clickmill.models.stored import METADATA_FILE
from clickmill.models.versions import list_models
from clickmill.serving.metrics import ServerMetrics
from clickmill.serving.version import LoadedVersion, WorkerContext
from clickmill.storage.files import stat_times

POLL_SECONDS = 0.25
MAX_OLDER_VERSIONS = 2
"""Besides a model's current version, this many that requests have named stay loaded."""

VersionKey = tuple[str, str]
"""A version is identified by its model's name and its number."""
FileTimes = tuple[int, int]
"""These are a file's mtime and ctime in nanoseconds."""


class Registry:
    """The model versions that one worker serves.

    The event loop reads the public attributes without a lock, while other threads update them.
    """

    def __init__(self, context: WorkerContext, metrics: ServerMetrics) -> None:
        self._context = context
        self._metrics = metrics
        self._progress = context.progress
        self._folder = Path(context.settings.models)
        self.current: dict[str, LoadedVersion] = {}
        """For each model, this version answers the requests that name none."""
        self.offered: dict[str, list[str]] = {}
        """For each model, these are the earlier versions, and last the current one."""
        self._candidates: dict[str, list[str]] = {}
        """A request may name these versions too, but no route lists them."""
        self.loaded: dict[VersionKey, LoadedVersion] = {}
        """These are all versions in memory, current and older, in the order of loading."""
        self.unavailable: dict[VersionKey, str] = {}
        """These versions could not be loaded for an outside reason, such as Redis being down."""
        self._metadata_times: dict[VersionKey, FileTimes | None] = {}
        """These are the times that each version's model.json had when it was loaded."""
        self._damaged: dict[Path, dict[Path, FileTimes] | None] = {}
        """For each damaged version, these are the times that its files had when it failed."""
        self._last_warnings: dict[Path, str] = {}
        self._lock = threading.Lock()

    def start_background_threads(self, stopped: threading.Event) -> None:
        """Runs the worker's periodic tasks until `stopped` is set."""

        def repeat(task: Callable[[], None]) -> None:
            while not stopped.wait(POLL_SECONDS):
                task()

        # Any of these may block, so each gets a thread of its own.
        for task in (
            self.refresh,
            self._retry_store,
            self._metrics.save,
            self._context.copies.delete_unused,
        ):
            threading.Thread(target=repeat, args=[task], daemon=True).start()

    def refresh(self) -> None:
        """Loads and unloads versions so that they match what is in models/ now."""
        with self._lock:
            previously_loaded = set(self.loaded)
            try:
                names = set(list_models(self._folder))
            except OSError as error:  # The loaded versions keep serving.
                self._warn_once(self._folder, str(error))
                return
            # A model whose folder has been deleted must be refreshed too.
            names.update(self.current, self._candidates)
            names.update(name for name, _ in self.unavailable)
            for name in sorted(names):
                try:
                    self._refresh_model(name)
                except (ClickmillError, OSError) as error:
                    self._warn_once(self._folder / name, str(error))
            self._metrics.current_versions = {
                name: int(version.number) for name, version in self.current.items()
            }
            if previously_loaded - self.loaded.keys():
                _release_freed_memory()

    def offers(self, name: str, number: str) -> bool:
        """Returns whether a request may name this version."""
        return number in self.offered.get(name, ()) or number in self._candidates.get(name, ())

    def load_older(self, name: str, number: str) -> LoadedVersion | None:
        """Loads a version that a request has named, and returns None if it cannot be served.

        This blocks while the version loads, so it must not run on the event loop.
        """
        with self._lock:
            version = None
            if self.offers(name, number):
                version = self._load(name, number)
            current = self.current.get(name)
            older_keys = [key for key in self._loaded_keys(name) if self.loaded[key] is not current]
            for key in older_keys[:-MAX_OLDER_VERSIONS]:
                del self.loaded[key]
            return version

    def _retry_store(self) -> None:
        for version in list(self.loaded.values()):
            if version.cache:
                version.cache.retry_store()

    def _loaded_keys(self, name: str) -> list[VersionKey]:
        return [key for key in self.loaded if key[0] == name]

    def _refresh_model(self, name: str) -> None:
        folder = self._folder / name
        previous = self.current.get(name)
        states = read_states(folder)
        numbers = [str(number) for number in states.active]
        candidates = [str(number) for number in states.existing if number in states.candidates]
        self._candidates[name] = candidates
        for key in self._loaded_keys(name):
            if self.loaded[key] is not previous and not self._is_up_to_date(key):
                del self.loaded[key]  # It is loaded again when a request names it.

        newest = self._load_newest(name, numbers)
        if newest:
            self.offered[name] = self._offered_numbers(newest, numbers)
            self.current[name] = newest
            self._last_warnings.pop(folder, None)
            if newest is not previous:
                self._progress.info(f"Serving {name}, version {newest.number}.")
        elif previous and numbers and (name, previous.number) in self.loaded:
            self._warn_once(
                folder, f"{name} stays at version {previous.number}: no other can be loaded."
            )
        elif previous:
            del self.current[name], self.offered[name]
            self._progress.warn(f"{name} has no version left, and is no longer served.")

        # Unload the version that was replaced, and those that were deleted or rolled back.
        for key in self._loaded_keys(name):
            version = self.loaded[key]
            is_retired = version is previous or version.number not in numbers + candidates
            if is_retired and version is not self.current.get(name):
                del self.loaded[key]
        self.unavailable = {
            (other_name, number): reason
            for (other_name, number), reason in self.unavailable.items()
            if other_name != name or number in numbers
        }

    def _load_newest(self, name: str, numbers: list[str]) -> LoadedVersion | None:
        """Returns the last of these versions that can be loaded."""
        for number in reversed(numbers):
            if version := self._load(name, number):
                return version
        return None

    def _offered_numbers(self, newest: LoadedVersion, numbers: list[str]) -> list[str]:
        """Returns the numbers up to that of `newest`, without those known to be unusable."""
        offered = []
        for number in numbers[: numbers.index(newest.number) + 1]:
            is_loaded = (newest.name, number) in self.loaded
            is_damaged = self._folder / newest.name / number in self._damaged
            if is_loaded or not is_damaged:
                offered.append(number)
        return offered

    def _read_metadata_times(self, key: VersionKey) -> FileTimes | None:
        path = self._folder.joinpath(*key, METADATA_FILE)
        return stat_times(path.stat()) if path.exists() else None

    def _is_up_to_date(self, key: VersionKey) -> bool:
        """Returns whether a version is loaded, and no other has been copied over it since.

        Different weights come with a different model.json, so only that file is watched.
        """
        if key not in self.loaded:
            return False
        times = self._read_metadata_times(key)
        return times is None or times == self._metadata_times[key]

    def _load(self, name: str, number: str) -> LoadedVersion | None:
        """Returns a version, and loads it first unless it is up to date.

        A damaged version may just be half copied, so it is tried again once its files change. Until
        then this returns the version that was loaded under that number earlier, or None.
        """
        key = name, number
        folder = self._folder / name / number
        file_times = None
        try:
            if self._is_up_to_date(key):
                return self.loaded[key]
            metadata_times = self._read_metadata_times(key)
            file_times = {path: stat_times(path.stat()) for path in folder.rglob("*")}
            if self._damaged.get(folder) == file_times:
                return self.loaded.get(key)
            version = LoadedVersion(folder, self._context, self._metrics.models[name])
        except Exception as error:  # Whatever is wrong with one version, the others must serve.
            if isinstance(error, ResourceError):
                self.unavailable[key] = str(error).splitlines()[0]
            elif not isinstance(error, OSError | MemoryError):  # Those two may pass by themselves.
                self._damaged[folder] = file_times
                self.unavailable.pop(key, None)
            outcome = "stays as it was loaded" if key in self.loaded else "is skipped"
            self._warn_once(folder, f"Version {number} of {name} {outcome}. {error}")
            return self.loaded.get(key)
        self._damaged.pop(folder, None)
        self._last_warnings.pop(folder, None)
        self.loaded[key] = version
        self._metadata_times[key] = metadata_times
        self.unavailable.pop(key, None)
        return version

    def _warn_once(self, folder: Path, message: str) -> None:
        """Logs a warning, unless it repeats the last one about this folder."""
        if self._last_warnings.get(folder) != message:
            self._last_warnings[folder] = message
            self._progress.warn(message.replace("\n", " "))


def _release_freed_memory() -> None:
    """Makes glibc return freed pages to the system. Other C libraries lack the function."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

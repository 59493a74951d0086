"""A version's embeddings from a store, through a cache that keeps the frequent ones."""

import threading
from contextlib import suppress

import numpy as np

from clickmill.arrays import Array
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.serving.store import Layout, Store, StoreError
from clickmill.storage.tensors import CELL_BYTES

SLOT_EXTRA_BYTES = 9
MAX_CREDIT = 15
_SCATTER = 2_654_435_761
"""A prime, so that the frequent ids at the start of each table do not meet in the same slots."""


def require_published(model: Model, store: Store) -> None:
    if not store.holds(Layout(model)):
        raise StoreError(f"The store at {store.name} does not hold it.\nRun `clickmill publish`.")


class CachedEmbeddings:
    """Each row has one slot. Use earns it credit, and rivals for the slot use that up."""

    def __init__(self, model: Model, store: Store, size: int, progress: Progress) -> None:
        self._store, self._layout, self._progress = store, Layout(model), progress
        self._name = f"{model.folder.parent.name}/{model.folder.name}"
        rows, width = model.shape.matrix
        slots = max(1, min(rows, size // (CELL_BYTES * width + SLOT_EXTRA_BYTES)))
        self._vectors = np.zeros((slots, width), np.float32)
        self._owners, self._credit = np.full(slots, -1), np.zeros(slots, np.int8)
        self._lock = threading.Lock()
        self._failed: tuple[Array, str] | None = None

    def take(self, rows: Array) -> tuple[Array, Array]:
        """The vectors, and which of them the cache lacked."""
        slots = (rows.astype(np.uint64) * _SCATTER % len(self._owners)).astype(np.intp)
        with self._lock:
            vectors, is_missed = self._vectors.take(slots, axis=0), self._owners[slots] != rows
            used = slots[~is_missed]
            self._credit[used] = np.minimum(self._credit[used] + 1, MAX_CREDIT)
        if not is_missed.any():
            return vectors, is_missed
        wanted, first, places = np.unique(rows[is_missed], return_index=True, return_inverse=True)
        found = self._fetch(wanted, is_missed)
        vectors[is_missed] = found[places]
        with self._lock:
            self._admit(wanted, slots[is_missed][first], found)
        return vectors, is_missed

    def recover(self) -> None:
        """Called from time to time, so that no request waits for a store that is down."""
        if self._failed:
            with suppress(StoreError):
                self._store.read(self._layout, self._failed[0])
                self._failed = None
                self._progress.say(f"The store serves {self._name} again.")

    def _fetch(self, wanted: Array, is_missed: Array) -> Array:
        if not (failed := self._failed):
            try:
                return self._store.read(self._layout, wanted)
            except StoreError as error:
                failed = wanted, str(error).splitlines()[0]
            with self._lock:
                if not self._failed:
                    self._failed = failed
                    self._progress.warn(f"{failed[1]} Rows of {self._name} that need it get 503.")
        raise UnavailableError(failed[1], np.asarray(is_missed.any(axis=1)))

    def _admit(self, rows: Array, slots: Array, vectors: Array) -> None:
        slots, rivals = np.unique(slots, return_index=True)
        self._credit[slots] = np.maximum(self._credit[slots] - 1, 0)
        is_free = self._credit[slots] == 0
        slots, rivals = slots[is_free], rivals[is_free]
        self._owners[slots], self._vectors[slots] = rows[rivals], vectors[rivals]


class UnavailableError(StoreError):
    def __init__(self, message: str, needy: Array) -> None:
        super().__init__(message)
        self.needy = needy
        """For each row, whether it needs the store."""

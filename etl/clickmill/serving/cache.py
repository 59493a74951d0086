"""This module reads a version's embeddings from Redis, and caches the frequently used ones."""

import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from clickmill.arrays import Array
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.serving.store import KeyLayout, Store, StoreError
from clickmill.storage.tensors import FLOAT32_BYTES

SLOT_OVERHEAD_BYTES = 9
"""Besides its vector, a slot holds an int64 row number and an int8 credit."""
MAX_CREDIT = 15
_EMPTY_SLOT = -1
_HASH_MULTIPLIER = 2_654_435_761
"""This prime scatters rows, so the frequent ids at the start of each table get different slots."""


class StoreUnavailableError(StoreError):
    """An error that says which input rows missed the cache while the store was failing."""

    def __init__(self, message: str, needs_store: Array) -> None:
        super().__init__(message)
        self.needs_store = needs_store
        """This has one boolean for each input row."""


class _Outage(NamedTuple):
    """A failed read, which is repeated to find out when the store works again."""

    rows: Array
    message: str


def require_published(model: Model, store: Store) -> None:
    """Raises unless all of the model's embeddings have been published to the store."""
    if not store.is_published(KeyLayout(model)):
        raise StoreError(f"The store at {store.name} does not hold it.\nRun `clickmill publish`.")


class CachedEmbeddings:
    """A direct-mapped cache of about `max_bytes` in front of one version's embeddings in Redis.

    Each row of the embedding matrix hashes to one slot. A batch that hits a slot adds one to its
    credit, and a batch that misses it subtracts one. The slot's row is replaced only when the
    credit is zero, so a rare id does not evict a frequent one.
    """

    def __init__(self, model: Model, store: Store, max_bytes: int, progress: Progress) -> None:
        self._store = store
        self._layout = KeyLayout(model)
        self._progress = progress
        self._name = f"{model.folder.parent.name}/{model.folder.name}"
        row_count, width = model.shape.matrix_shape
        slot_bytes = FLOAT32_BYTES * width + SLOT_OVERHEAD_BYTES
        slot_count = max(1, min(row_count, max_bytes // slot_bytes))
        self._vectors = np.zeros((slot_count, width), np.float32)
        self._row_in_slot = np.full(slot_count, _EMPTY_SLOT)
        self._credit = np.zeros(slot_count, np.int8)
        self._lock = threading.Lock()
        self._outage: _Outage | None = None

    def look_up(self, rows: Array) -> tuple[Array, Array]:
        """Returns the vectors of these matrix rows, and a mask of those that missed the cache.

        `rows` has the shape (input rows, categorical columns).
        """
        hashes = rows.astype(np.uint64) * _HASH_MULTIPLIER
        slots = (hashes % len(self._row_in_slot)).astype(np.intp)
        with self._lock:
            vectors = self._vectors.take(slots, axis=0)
            is_miss = self._row_in_slot[slots] != rows
            hit_slots = slots[~is_miss]
            self._credit[hit_slots] = np.minimum(self._credit[hit_slots] + 1, MAX_CREDIT)
        if not is_miss.any():
            return vectors, is_miss
        missed_rows, first_indices, inverse = np.unique(
            rows[is_miss], return_index=True, return_inverse=True
        )
        fetched = self._fetch(missed_rows, is_miss)
        vectors[is_miss] = fetched[inverse]
        with self._lock:
            self._admit(missed_rows, slots[is_miss][first_indices], fetched)
        return vectors, is_miss

    def retry_store(self) -> None:
        """Checks whether a store that failed works again.

        A background thread calls this, so that no request has to wait for a store that is down.
        """
        if self._outage:
            with suppress(StoreError):
                self._store.read(self._layout, self._outage.rows)
                self._outage = None
                self._progress.info(f"The store serves {self._name} again.")

    def _fetch(self, missed_rows: Array, is_miss: Array) -> Array:
        """Reads rows from the store. During an outage it raises at once, without asking."""
        outage = self._outage
        if not outage:
            try:
                return self._store.read(self._layout, missed_rows)
            except StoreError as error:
                outage = _Outage(missed_rows, str(error).splitlines()[0])
            with self._lock:
                if not self._outage:
                    self._outage = outage
                    self._progress.warn(
                        f"{outage.message} Requests for {self._name} that need it get 503."
                    )
        raise StoreUnavailableError(outage.message, np.asarray(is_miss.any(axis=1)))

    def _admit(self, rows: Array, slots: Array, vectors: Array) -> None:
        """Takes one credit from each slot, and stores the new row in those that have none left."""
        slots, candidates = np.unique(slots, return_index=True)  # A slot's first row competes.
        self._credit[slots] = np.maximum(self._credit[slots] - 1, 0)
        is_free = self._credit[slots] == 0
        free_slots = slots[is_free]
        admitted = candidates[is_free]
        self._row_in_slot[free_slots] = rows[admitted]
        self._vectors[free_slots] = vectors[admitted]

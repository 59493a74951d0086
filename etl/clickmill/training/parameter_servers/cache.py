"""This module is a trainer's cache of embedding rows, with the bounded staleness of HET.

A copy has the row as it was pulled, the server's clock at that time, and the sum of the gradients
that the trainer has not pushed yet. Reading it gives the row that the server would have after that
push. A copy is at most `staleness` updates ahead of the server, because the gradients are pushed
before there are more. It is at most that many behind, because each batch sends its clocks, and the
server replaces the copies that are older.

A batch takes four calls: `request`, `receive`, `read` and `update`. The next batch's `request` may
come before `update`, so that its pull overlaps this batch's computing.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.training.any_plan import AnySettings
from clickmill.training.parameter_servers.messages import NOT_HELD, RowRequest

PERMANENT_USES = 10
"""Under LFUOpt, a row stays for good once this many batches have used it."""
MAX_PERMANENT_SHARE = 0.75
"""Such rows take at most this share of the room beside two batches, so others can enter."""
EVICTED_SHARE = 1 / 16
"""A full cache evicts at least this share of its rows at once, since choosing them reads all."""
KERNEL_DEVICES = {"cpu"}
"""On these devices, a kernel takes one pass over the rows where torch would take three."""
_FREE = -1
_NO_ROWS = np.empty(0, np.uint32)


@dataclass(frozen=True)
class PulledRows:
    """The servers' replies to one request, joined."""

    indices: Array
    """The index of each row among the rows that were asked for."""
    values: Array
    clocks: Array
    squares: Array


class RowSource(Protocol):
    """The place from which a trainer gets a batch's rows. `rows` are always distinct."""

    def request(self, rows: Array) -> RowRequest:
        """Returns the request that a batch needs, with any gradients that are due."""

    def receive(self, rows: Array, pulled: PulledRows) -> None:
        """Takes the reply to the request for these rows."""

    def read(self, rows: Array) -> Tensor:
        """Returns the rows of the last `receive`, as a new tensor on the trainer's device."""

    def update(self, rows: Array, gradients: Tensor) -> None:
        """Takes the gradients of the rows of the last `read`."""

    def flush(self) -> RowRequest:
        """Returns a request that pushes all remaining gradients."""


class NoCache:
    """A `RowSource` that pulls every row, and pushes each batch's gradients with the next pull."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._device = device
        self._nothing: tuple[Array, Array] = _NO_ROWS, np.empty((0, width), np.float32)
        self._unpushed = self._nothing
        self._values: Array = self._nothing[1]

    def request(self, rows: Array) -> RowRequest:
        """Returns the request for all of these rows."""
        (pushed, gradients), self._unpushed = self._unpushed, self._nothing
        return RowRequest(pushed, gradients, _NO_ROWS, _NO_ROWS, rows, _NO_ROWS)

    def receive(self, rows: Array, pulled: PulledRows) -> None:
        """Keeps the rows, in the order in which they were asked for."""
        self._values = np.empty(pulled.values.shape, np.float32)
        self._values[pulled.indices] = pulled.values

    def read(self, rows: Array) -> Tensor:
        """Returns the rows that were received."""
        return torch.from_numpy(self._values).to(self._device)

    def update(self, rows: Array, gradients: Tensor) -> None:
        """Keeps the gradients for the next request. The last of an epoch has to be flushed."""
        earlier_rows, earlier_gradients = self._unpushed
        self._unpushed = rows, gradients.cpu().numpy()
        if len(earlier_rows):  # The last batch of a lease has no request before its update.
            self._unpushed = (
                np.concatenate([earlier_rows, rows]),
                np.concatenate([earlier_gradients, self._unpushed[1]]),
            )

    def flush(self) -> RowRequest:
        """Returns a request that only pushes."""
        return self.request(_NO_ROWS)


class RowCache:
    """A `RowSource` that keeps copies of rows. The values are on the trainer's device."""

    def __init__(
        self,
        matrix_shape: tuple[int, int],
        settings: AnySettings,
        device: torch.device,
        *,
        policy: str,
        capacity: int,
        batch_capacity: int,
        staleness: int,
    ) -> None:
        """`batch_capacity` is the most distinct rows in a batch. `capacity` must hold two."""
        row_count, width = matrix_shape
        self._policy = policy
        self._staleness = staleness
        self._device = device
        self._uses_kernels = device.type in KERNEL_DEVICES
        self._learning_rate = float(settings.embedding_learning_rate or 0)
        self._epsilon = settings.embedding_epsilon or 0
        self._is_adagrad = settings.embedding_optimizer == "adagrad"
        self._permanent_room = int(MAX_PERMANENT_SHARE * max(0, capacity - 2 * batch_capacity))

        self._slots_plus_one = np.zeros(row_count, np.int32)
        """For each row of the matrix, its slot plus one. Untouched zeros take no memory."""
        self._rows = np.full(capacity, _FREE, np.int64)
        self._free_slots = np.arange(capacity)
        self._clocks = np.zeros(capacity, np.uint32)
        self._update_counts = np.zeros(capacity, np.uint32)
        self._uses = np.zeros(capacity, np.uint32)
        self._last_used = np.zeros(capacity, np.int64)
        self._is_permanent = np.zeros(capacity, np.bool_)
        self._batch_number = 1
        self._values = torch.empty((capacity, width), device=device)
        self._gradient_sums = torch.empty((capacity, width), device=device)
        self._squares = torch.zeros(capacity, device=device)
        """Each copy's Adagrad sum, as the mean over the row."""
        self._new_squares = torch.zeros(capacity, device=device)
        """The same for the gradients that are not pushed yet."""

    def request(self, rows: Array) -> RowRequest:
        """Returns the request with the rows' clocks, and the gradients that must not wait."""
        self._batch_number += 1
        slots = self._slots_of(rows)
        is_new = slots == _FREE
        held = slots[~is_new]
        self._last_used[held] = self._batch_number
        # A batch that is still being computed may add one more update before these are read.
        due = held[self._update_counts[held] >= max(1, self._staleness)]
        evicted = self._choose_evicted(int(np.count_nonzero(is_new)))
        request = self._write_back(np.concatenate([due, evicted[self._update_counts[evicted] > 0]]))
        self._release(evicted)
        slots[is_new] = self._admit(rows[is_new])
        self._last_used[slots] = self._batch_number
        self._count_uses(slots)
        request.pulled, request.clocks = rows, self._clocks[slots]
        return request

    def receive(self, rows: Array, pulled: PulledRows) -> None:
        """Replaces the copies that the servers have sent. Gradients that are not pushed stay."""
        slots = self._slots_of(rows[pulled.indices])
        self._clocks[slots] = pulled.clocks
        indices = self._on_device(slots)
        self._values.index_copy_(0, indices, self._on_device(pulled.values))
        if self._is_adagrad:
            self._squares.index_copy_(0, indices, self._on_device(pulled.squares))

    def read(self, rows: Array) -> Tensor:
        """Returns the rows with this trainer's own updates applied."""
        return self._updated_values(self._on_device(self._slots_of(rows)))

    def update(self, rows: Array, gradients: Tensor) -> None:
        """Adds a batch's gradients to the sums."""
        slots = self._slots_of(rows)
        self._update_counts[slots] += 1
        indices = self._on_device(slots)
        if self._uses_kernels:
            host().add_to_rows(slots, gradients.contiguous().numpy(), self._gradient_sums.numpy())
        else:
            self._gradient_sums.index_add_(0, indices, gradients)
        squares = torch.linalg.vector_norm(gradients, dim=1).square_()
        self._new_squares.index_add_(0, indices, squares, alpha=1 / gradients.shape[1])

    def flush(self) -> RowRequest:
        """Returns a request that pushes every sum. The copies stay."""
        return self._write_back(np.flatnonzero(self._update_counts))

    def _slots_of(self, rows: Array) -> Array:
        return self._slots_plus_one[rows].astype(np.int64) - 1

    def _on_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _updated_values(self, slots: Tensor) -> Tensor:
        """Applies the server's optimizer to the copies, with one Adagrad sum for a whole row."""
        rates = torch.full((len(slots),), self._learning_rate, device=self._device)
        if self._is_adagrad:
            rates /= (self._squares[slots] + self._new_squares[slots]).sqrt_().add_(self._epsilon)
        if not self._uses_kernels:
            return self._values[slots].addcmul_(
                self._gradient_sums[slots], rates[:, None], value=-1
            )
        values = torch.empty((len(slots), self._values.shape[1]))
        tensors = slots, self._values, self._gradient_sums, rates, values
        host().read_copies(*(tensor.numpy() for tensor in tensors))
        return values

    def _write_back(self, slots: Array) -> RowRequest:
        """Returns the request that pushes these slots' sums, and moves those into the copies."""
        indices = self._on_device(slots)
        gradients = self._gradient_sums.index_select(0, indices)
        self._values.index_copy_(0, indices, self._updated_values(indices))
        squares = self._new_squares[indices]
        self._squares.index_add_(0, indices, squares)
        self._new_squares.index_fill_(0, indices, 0)
        self._gradient_sums.index_fill_(0, indices, 0)
        counts = self._update_counts[slots]
        self._update_counts[slots] = 0
        rows = self._rows[slots].astype(np.uint32)
        return RowRequest(
            rows, gradients.cpu().numpy(), counts, squares.cpu().numpy(), _NO_ROWS, _NO_ROWS
        )

    def _choose_evicted(self, new_count: int) -> Array:
        """Returns the slots to empty, so that this many new rows fit."""
        missing = new_count - len(self._free_slots)
        if missing <= 0:
            return np.empty(0, np.int64)
        is_in_use = self._last_used >= self._batch_number - 1
        slots = np.flatnonzero((self._rows != _FREE) & ~is_in_use & ~self._is_permanent)
        count = min(len(slots), max(missing, int(EVICTED_SHARE * len(self._rows))))
        priorities = self._last_used[slots] / self._batch_number  # This is below 1.
        if self._policy != "lru":
            priorities += self._uses[slots]
        return slots[np.argpartition(priorities, count - 1)[:count]]

    def _release(self, slots: Array) -> None:
        if len(slots):
            self._slots_plus_one[self._rows[slots]] = 0
            self._rows[slots] = _FREE
            self._free_slots = np.concatenate([self._free_slots, slots])

    def _admit(self, rows: Array) -> Array:
        slots, self._free_slots = np.split(self._free_slots, [len(rows)])
        self._slots_plus_one[rows] = slots + 1
        self._rows[slots] = rows
        self._clocks[slots] = NOT_HELD
        self._uses[slots] = 0
        self._gradient_sums.index_fill_(0, self._on_device(slots), 0)
        return slots

    def _count_uses(self, slots: Array) -> None:
        self._uses[slots] += 1
        if self._policy == "lfuopt" and self._permanent_room:
            qualified = slots[self._uses[slots] == PERMANENT_USES][: self._permanent_room]
            self._is_permanent[qualified] = True
            self._permanent_room -= len(qualified)

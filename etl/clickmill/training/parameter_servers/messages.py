"""This module defines the messages between the coordinator, the servers and the trainers.

None of them is stored, and all members run the same release, so they can change freely.
"""

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.runtime.members.member import Message
from clickmill.storage.files import FileFingerprint
from clickmill.training.parameter_servers.settings import ServerSettings
from clickmill.training.row_selection import RowSelection

NOT_HELD = np.uint32(0)
"""A trainer sends this as the clock of a row of which it has no copy. Real clocks start at 1."""


# The coordinator sends these to a member.


class BecomeServer(Message):
    """The first order to a server. It answers with `Ready`."""

    folder: str
    settings: ServerSettings
    index: int
    world_size: int
    """The number of trainers that take each step together."""


class BecomeTrainer(Message):
    """The first order to a trainer. It answers with `Ready`."""

    folder: str
    settings: ServerSettings
    rank: int
    world_size: int
    gpu: int | None
    threads: int


class Connect(Message):
    """The order to a trainer to connect to the servers, and to any other trainers."""

    servers: list[str]
    store: str | tuple[str, int] | None = None
    """The address of the trainers' process group, if they form one."""
    nccl_magic: int = 0


class Load(Message):
    """The order to take the weights of a checkpoint, or else the first weights of the run."""

    checkpoint: str | None
    with_optimizer: bool


class Save(Message):
    """The order to write the member's share of a checkpoint. It answers with `Saved`."""

    checkpoint: str
    with_optimizer: bool


class ShiftBias(Message):
    """The order to add a constant to all logits."""

    shift: float


class Train(Message):
    """A lease on the steps from `start` up to `stop`, within one epoch. The answer is `Trained`."""

    start: int
    stop: int
    flushes: bool
    """Whether the servers must have all of the trainer's gradients before it answers."""
    part: int = 0
    part_count: int = 1
    """On a partitioned graph, the steps go to the parts in turn, and a lease has those of one."""

    @property
    def steps(self) -> range:
        """Returns the steps to take, which are counted through all epochs."""
        return range(self.start, self.stop, self.part_count)


class Score(Message):
    """A lease on scoring some rows. The answer is `Scored`."""

    rows: RowSelection
    bin_count: int
    weighted: bool
    negative_rate: float
    mask: Array
    """The rows that count. If it is empty, all do."""


class ScoreExamples(Message):
    """A lease on scoring a range of a graph's held-out examples. The answer is `Scored`."""

    file: str
    start: int
    stop: int
    bin_count: int


class WriteVectors(Message):
    """A lease on writing the vectors of a range of a graph's nodes. The answer is `Scored`."""

    start: int
    stop: int


# A member sends these to the coordinator.


class Ready(Message):
    """A member has started."""

    address: str = ""
    """The address of a server."""
    store: tuple[str, int] | None = None
    """The address at which the first trainer can run the store of a process group."""


class Done(Message):
    """The answer to an order that gives no result."""


class Saved(Message):
    """The fingerprints of what a member has written."""

    files: dict[str, FileFingerprint]
    """The files that it wrote alone."""
    sections: dict[str, Array] = msgspec.field(default_factory=dict)
    """For each shared file, the offset, the size and the checksum of each of its sections."""


class Traffic(msgspec.Struct):
    """A trainer's use of the embedding tables since its last answer."""

    embedding_bytes: int = 0
    cache_hits: int = 0
    look_ups: int = 0
    """The number of distinct rows in each training batch, summed over the batches."""


class Trained(Message):
    """The outcome of a lease on steps."""

    loss: float
    """The sum of the rows' losses."""
    rows: int
    traffic: Traffic
    uses_bfloat16: bool


class Scored(Message):
    """The bins of a `MetricHistogram` that are not empty, and their sums."""

    bins: Array
    sums: Array
    traffic: Traffic = msgspec.field(default_factory=Traffic)

    @classmethod
    def of(cls, sums: Array) -> "Scored":
        """Returns the answer for all bins' sums, whose first row counts the examples."""
        bins = np.flatnonzero(sums[0])
        return cls(bins, sums[:, bins])


# A trainer and a server exchange these.


class RowRequest(Message):
    """Gradients to apply, and then rows to read. Rows are numbered through the whole matrix."""

    pushed: Array
    gradients: Array
    update_counts: Array
    """The number of updates that each gradient sums. It is empty if that is 1 for all."""
    squares: Array
    """With `update_counts`, the sum of those updates' mean squared gradients."""
    pulled: Array
    clocks: Array
    """The clock of the trainer's copy of each pulled row. It is empty if there is no cache."""
    is_step: bool = True
    """Whether, with `bsp`, the server is to wait for the other trainers' requests."""

    @property
    def size(self) -> int:
        """Returns the number of bytes in the arrays."""
        pushed = self.pushed, self.gradients, self.update_counts, self.squares
        return sum(array.nbytes for array in (*pushed, self.pulled, self.clocks))


class RowReply(Message):
    """The pulled rows, without those whose copies are fresh enough."""

    values: Array
    is_sent: Array
    """For a cache, a bit for each pulled row that says whether it is among `values`."""
    clocks: Array
    """For a cache, the clock of each row that is sent."""
    squares: Array
    """For a cache under Adagrad, each such row's mean sum of squared gradients."""

    @property
    def size(self) -> int:
        """Returns the number of bytes in the arrays."""
        return sum(each.nbytes for each in (self.values, self.is_sent, self.clocks, self.squares))


class DenseRequest(Message):
    """The dense layers' gradient, which is empty in a mere read. The answer is `DenseReply`."""

    rank: int
    gradient: Array


class DenseReply(Message):
    """All parameters of the dense layers, as one vector."""

    parameters: Array


ToCoordinator = Ready | Done | Saved | Trained | Scored
ToMember = (
    BecomeServer
    | BecomeTrainer
    | Connect
    | Load
    | Save
    | ShiftBias
    | Train
    | Score
    | ScoreExamples
    | WriteVectors
    | RowRequest
    | RowReply
    | DenseRequest
    | DenseReply
)

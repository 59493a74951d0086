"""The options that say which processes train, and how they share the model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from clickmill.jobs.declaration import option, same_as
from clickmill.jobs.options import BackendOptions, RuntimeOptions
from clickmill.jobs.validation import SIZE, SWITCH, one_of, real_number, whole_number
from clickmill.runtime import trust
from clickmill.units import format_bytes

ALL_REDUCE = "allreduce"
DEFAULT_CACHE = "lfuopt"
DEFAULT_CACHE_BYTES = 250_000_000
DEFAULT_STALENESS = 100
MAX_SERVERS = 4096
MAX_STALENESS = 10**9


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(BackendOptions):
    """The options of a command that trains a model."""

    checkpoint_seconds: float | None = option(
        real_number(lambda seconds: 0 < seconds < math.inf, "a number above 0"),
        "Write a checkpoint at this interval.",
        shown_default="chosen to cost 3% of the time",
    )

    strategy: str = option(
        one_of(ALL_REDUCE, "hybrid", "ps"),
        "Keep the embeddings on the ranks, or on parameter servers. With ps, the dense layers are "
        "on a server too, and trainers may come and go.",
        default=ALL_REDUCE,
    )
    servers: int | None = option(
        whole_number(1, MAX_SERVERS),
        "Divide the embedding rows among this many servers.",
        shown_default="one for each node",
    )
    cache: str | None = option(
        one_of("none", "lru", "lfu", "lfuopt"),
        "Cache embedding rows in each trainer, and evict them by this rule.",
        shown_default=DEFAULT_CACHE,
    )
    cache_size: int | None = option(
        SIZE,
        "Give each trainer's cache this much memory. It always holds two batches.",
        shown_default=format_bytes(DEFAULT_CACHE_BYTES),
    )
    staleness: int | None = option(
        whole_number(0, MAX_STALENESS),
        "Use a cached row only while it is at most this many updates behind or ahead.",
        shown_default=DEFAULT_STALENESS,
    )
    bound: int | None = option(whole_number(0, MAX_STALENESS), "Set --staleness under HET's name.")
    bsp: bool = option(
        SWITCH, "Make the servers wait for all trainers in each step.", default=False
    )
    scheduler: str | None = same_as(RuntimeOptions, "scheduler")
    workers: int | None = option(
        whole_number(1),
        "Start this many ranks or trainers on each node. With --scheduler, wait for this many.",
        shown_default="1, or one for each GPU",
    )
    memory_limit: int | None = option(
        SIZE,
        "Refuse a model that needs more memory than this on a node, or with servers in a process.",
    )
    trusted_network: str | None = same_as(RuntimeOptions, "trusted_network")

    @property
    def cache_settings(self) -> tuple[str, int, int]:
        """Returns the policy, the bytes and the staleness of a trainer's cache."""
        staleness = DEFAULT_STALENESS if self.staleness is None else self.staleness
        return self.cache or DEFAULT_CACHE, self.cache_size or DEFAULT_CACHE_BYTES, staleness

    @property
    def uses_servers(self) -> bool:
        """Whether parameter servers hold the embeddings."""
        return self.strategy != ALL_REDUCE

    @property
    def needs_dask_cluster(self) -> bool:
        return self.uses_servers

    def with_implied_values(self) -> Self:
        return self if self.bound is None else self.with_values(staleness=self.bound)

    def problems(self) -> Iterator[str]:
        server_flags = self.given_flags("servers", "cache", "cache_size", "staleness", "bound")
        if not self.uses_servers and (server_flags or self.bsp):
            yield f"{[*server_flags, '--bsp'][0]} is for --strategy ps or hybrid. Add one of those."
        if len({self.staleness, self.bound} - {None}) > 1:
            yield "--bound is another name for --staleness. Give only one."
        yield from super().problems()

    def check_several_nodes(self) -> None:
        if self.strategy != "ps":  # Its connections are all authenticated.
            trust.require_trusted_network(trust.TRAINING, self.trusted_network)

"""This module keeps a run's servers and trainers going, and gives them their orders.

An asynchronous run replaces a lost trainer, and takes on the trainers of any new site. The loss of
any other member ends the team, and the coordinator starts a new one from the last checkpoint.
"""

import itertools
import os
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clickmill.errors import ResourceError
from clickmill.runtime import nccl, trust
from clickmill.runtime.members.launchers import Launcher
from clickmill.runtime.members.member import Message
from clickmill.runtime.members.roster import Lost, Member, Roster
from clickmill.runtime.members.sites import Site
from clickmill.runtime.ranks.node import STARTUP_TIMEOUT_SECONDS
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.placement import (
    server_sites,
    trainer_places,
    trainer_sites,
)
from clickmill.training.parameter_servers.settings import HYBRID, ServerSettings

SITE_POLL_SECONDS = 1
MAX_LOSSES_IN_ONE_PLACE = 5
"""A place gets no further trainer once it has lost this many since its last finished lease."""
MAX_LOSSES_PER_TRAINER = 10
"""The run ends after this many losses for each trainer of its peak, with no lease in between."""

_Place = tuple[str, int]
"""The name of a site, and the index of a trainer there."""


class TeamLostError(ResourceError):
    """A member is gone, without which the others cannot go on."""


class Team:
    """One start of the servers, and the trainers that work with them."""

    def __init__(
        self,
        roster: Roster,
        launcher: Launcher,
        settings: ServerSettings,
        folder: Path,
        log: Callable[[str], None],
        has_server_room: Callable[[Sequence[Site]], bool],
    ) -> None:
        """The team starts only once `has_server_room` is true of the sites."""
        self._has_server_room = has_server_room
        self._roster = roster
        self._launcher = launcher
        self._settings = settings
        self._folder = str(folder)
        self._log = log
        self.servers: list[Member] = []
        self._trainers: dict[_Place, Member] = {}
        self._peak_trainer_count = 0
        self._losses: Counter[_Place] = Counter()
        self._last_lost: Member | None = None
        self._idle: deque[Member] = deque()
        self._part_owners: dict[int, Member] = {}
        self._addresses: list[str] = []
        self._titles = (f"trainer {number}" for number in itertools.count())
        self._sites_read_at = 0.0
        self._had_trainers_at = time.monotonic()
        self._losses_since_work = 0
        self._postponed: deque[tuple[Member, Any]] = deque()
        self.world_size = 1
        """The number of trainers that take each step together."""

    @property
    def trainers(self) -> list[Member]:
        """Returns the trainers that have been started. In lock step, they are in rank order."""
        return list(self._trainers.values())

    @property
    def dense_holders(self) -> list[Member]:
        """Returns the trainers that hold the dense layers. With `ps`, a server does instead."""
        return self.trainers if self._settings.strategy == HYBRID else []

    def start(self, stack: ExitStack) -> None:
        """Starts all members, and returns once the servers and any lock-step trainers are ready."""
        settings = self._settings
        sites = self._wait_for_sites()
        if settings.is_lock_step:
            self.world_size = len(trainer_places(sites, settings))
        for index, site in enumerate(server_sites(sites, settings.server_count)):
            server = self._roster.start(f"server {index}", site, threads=1)
            self._roster.send(
                server, messages.BecomeServer(self._folder, settings, index, self.world_size)
            )
            self.servers.append(server)
        self._fill_sites(sites)
        self._addresses = [ready.address for ready in self._await(self.servers)]
        if settings.is_lock_step:
            first, *_ = self._await(self.trainers)
            store = self._store_address(first, stack)
            self.ask(self.trainers, messages.Connect(self._addresses, store, nccl.new_magic()))
            self._idle.extend(self.trainers)

    def ask(self, members: Sequence[Member], order: Message) -> list[Any]:
        """Gives members that are not replaceable the same order, and returns their answers."""
        for member in members:
            self._roster.send(member, order)
        return self._await(members)

    def share(self, groups: Iterator[Sequence[Message]]) -> Iterator[tuple[Any, Any]]:
        """Hands each lease to a free trainer, and yields it with its answer.

        A lost trainer's lease goes to another. Leases come in groups, with one for each part of a
        graph. A group is only drawn when a trainer is free for it.
        """
        waiting: list[Message] = []
        held: dict[Member, Message] = {}
        is_exhausted = False
        while held or waiting or not is_exhausted:
            while self._idle and (waiting or not is_exhausted):
                if not waiting:
                    waiting += next(groups, ())
                    is_exhausted = not waiting
                    continue
                trainer = self._idle.popleft()
                held[trainer] = waiting.pop(self._choose_lease(trainer, waiting))
                self._roster.send(trainer, held[trainer])
            if not held and not waiting and is_exhausted:
                return
            member, message = self._postponed.popleft() if self._postponed else self._next_event()
            if isinstance(message, Lost):
                if member in held:
                    waiting.append(held.pop(member))
            elif isinstance(message, messages.Ready):
                self._roster.send(member, messages.Connect(self._addresses))
            elif member in self.trainers:  # It has answered a lease, or is new and has connected.
                self._idle.append(member)
                if member in held:
                    self._losses_since_work = 0
                    self._losses.pop(self._place_of(member), None)
                    yield held.pop(member), message

    def _choose_lease(self, trainer: Member, leases: Sequence[Message]) -> int:
        """Returns the index of a lease, if possible on a part whose rows the trainer has cached."""
        parts = [lease.part for lease in leases if isinstance(lease, messages.Train)]
        if not parts:
            return 0
        owners = [self._part_owners.get(part) for part in parts]
        index = next((owners.index(each) for each in (trainer, None) if each in owners), 0)
        if trainer not in self._part_owners.values() or owners[index] is None:
            self._part_owners[parts[index]] = trainer
        return index

    def _place_of(self, trainer: Member) -> _Place:
        return next(place for place, each in self._trainers.items() if each is trainer)

    def _await(self, members: Sequence[Member]) -> list[Any]:
        answers = {member: message for member, message in self._postponed if member in members}
        self._postponed = deque(each for each in self._postponed if each[0] not in answers)
        while len(answers) < len(members):
            member, message = self._next_event()
            if member in members:
                answers[member] = message
            elif member:
                self._postponed.append((member, message))
        return [answers[member] for member in members]

    def _next_event(self) -> tuple[Any, Any]:
        """Returns the next member and its message, or two Nones after a short wait."""
        if not self._settings.is_lock_step:
            self._replace_trainers()
        member, message = self._roster.next_event() or (None, None)
        if member and isinstance(message, Lost):
            if member in self.servers or self._settings.is_lock_step:
                raise TeamLostError(f"{member.describe_loss()} See {member.log}.")
            self._forget_trainer(member)
        return member, message

    def _forget_trainer(self, member: Member) -> None:
        place = self._place_of(member)
        del self._trainers[place]
        self._losses[place] += 1
        self._losses_since_work += 1
        self._last_lost = member
        if self._losses_since_work > MAX_LOSSES_PER_TRAINER * self._peak_trainer_count:
            raise _repeated_losses_error(member)
        self._log(f"{member.describe_loss()} Another takes over its lease.")
        if self._losses[place] >= MAX_LOSSES_IN_ONE_PLACE:
            self._log(f"It is not started again there, after {self._losses[place]} such losses.")
        self._idle = deque(each for each in self._idle if each is not member)
        owners = self._part_owners.items()
        self._part_owners = {part: owner for part, owner in owners if owner is not member}

    def _replace_trainers(self) -> None:
        now = time.monotonic()
        if now - self._sites_read_at > SITE_POLL_SECONDS:
            sites = self._launcher.sites()
            self._fill_sites(sites)
            if trainer_sites(sites) and not self._trainers and self._last_lost:
                raise _repeated_losses_error(self._last_lost)
        if self._trainers:
            self._had_trainers_at = now
        elif now - self._had_trainers_at > STARTUP_TIMEOUT_SECONDS:
            raise _no_workers_error("trainer")

    def _fill_sites(self, sites: Sequence[Site]) -> None:
        """Starts a trainer in each place that has none."""
        self._sites_read_at = time.monotonic()
        for site, index in trainer_places(sites, self._settings):
            resources = site.resources
            place = site.name, index
            if place in self._trainers or self._losses[place] >= MAX_LOSSES_IN_ONE_PLACE:
                continue
            order = messages.BecomeTrainer(
                self._folder,
                self._settings,
                rank=len(self._trainers) if self._settings.is_lock_step else 0,
                world_size=self.world_size,
                gpu=resources.gpus[index] if resources.gpus else None,
                threads=resources.threads_per_rank,
            )
            trainer = self._roster.start(next(self._titles), site, order.threads)
            self._roster.send(trainer, order)
            self._trainers[place] = trainer
        self._peak_trainer_count = max(self._peak_trainer_count, len(self._trainers))

    def _wait_for_sites(self) -> list[Site]:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            sites = self._launcher.sites()
            has_server_sites = self._has_server_room(sites)
            if has_server_sites and trainer_sites(sites):
                return sites
            if time.monotonic() > deadline:
                raise _no_workers_error("trainer" if has_server_sites else "lost server")
            time.sleep(SITE_POLL_SECONDS)

    def _store_address(
        self, first: messages.Ready, stack: ExitStack
    ) -> str | tuple[str, int] | None:
        """Returns the address of the trainers' process group, or None if they need none."""
        if self._settings.strategy != HYBRID or self.world_size == 1:
            return None
        if len({trainer.site.resources.node for trainer in self.trainers}) > 1:
            trust.require_trusted_network(trust.TRAINING, self._settings.trusted_network)
            return first.store
        private = tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True)
        return os.path.join(stack.enter_context(private), "store")


def _repeated_losses_error(member: Member) -> ResourceError:
    return ResourceError(
        f"{member.describe_loss()} So were many before it, without any progress.\n"
        f"See {member.log}. The same command resumes from the last checkpoint."
    )


def _no_workers_error(role: str) -> ResourceError:
    return ResourceError(
        f"For {STARTUP_TIMEOUT_SECONDS} s, the Dask cluster has had no worker for a {role}.\n"
        "Start some. The same command resumes from the last checkpoint."
    )

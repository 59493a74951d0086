"""A gang over the ranks of a Slurm step. The first leads, and the others follow its call."""

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from clickmill.backends import CPU
from clickmill.errors import ClickmillError, ResourceError, WorkspaceError
from clickmill.runtime import trust
from clickmill.runtime.process import WARNING_SIGNALS
from clickmill.runtime.ranks.coordinator import Nodes
from clickmill.runtime.ranks.node import SILENCE_SECONDS, MemberLostError, Members, Muster, Offer
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.slurm import network
from clickmill.runtime.slurm.gpus import own_gpus
from clickmill.runtime.slurm.rank_info import Place, expand_hosts
from clickmill.runtime.slurm.rendezvous import PREFIX, Meeting
from clickmill.runtime.slurm.roles import POLLS_PER_SECOND, SlurmSettings
from clickmill.runtime.stopping import ending_quietly

Result = TypeVar("Result")

MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.3, 5


@dataclass(frozen=True)
class Note:
    """Each rank posts its own again and again, so that the others can tell that it is alive."""

    beat: int = 0
    offer: Offer | None = None
    muster: Muster | None = None
    first_ranks: tuple[int, ...] = ()
    problem: str | None = None


class SlurmNodes(Nodes):
    def __init__(self, runs: Path, slurm: SlurmSettings) -> None:
        self._place, self._slurm = Place.find(), slurm
        self._meeting = Meeting(runs / f"{PREFIX}{self._place.launch}")
        nodes = self._place.nodes or expand_hosts(os.environ["SLURM_STEP_NODELIST"])
        self._peers = [node for node in nodes if node != self._place.node]
        self.spans_nodes = len(nodes) > 1
        if self._place.size > 1:  # Each task may be in a container with its own temporary folder.
            self.private_folder = self._meeting.private
        self._pause = min(
            max(MIN_PAUSE_SECONDS, self._place.size / POLLS_PER_SECOND), MAX_PAUSE_SECONDS
        )
        self._note, self._deadline = Note(), time.monotonic() + slurm.join_timeout
        self._heard: dict[int, tuple[Note, float]] = {}
        self._listened_at = 0.0

    def run(self, settings: RuntimeSettings, job: Callable[[Nodes], Result]) -> Result | None:
        """None on every rank but the first, so that the step's status is the job's."""
        if self.spans_nodes:
            if self._place.rank and not settings.trusted_network:
                return None  # The first rank says why.
            trust.require_trusted_network(trust.TRAINING, settings.trusted_network)
        over = threading.Event()
        beating = threading.Thread(target=self._beat, args=[over], daemon=True)
        try:
            if self._place.rank == 0:
                self._meeting.open()
                beating.start()
                return job(self)
            for number in *WARNING_SIGNALS, signal.SIGTERM:  # The members need time to save.
                signal.signal(number, signal.SIG_IGN)
            beating.start()
            with ending_quietly():
                self._follow(settings)
            return None
        finally:
            over.set()
            if self._place.rank == 0:
                self._meeting.end()

    def gather(self, settings: RuntimeSettings) -> list[Offer]:
        offers, others = [self._offer(settings)], range(1, self._place.size)
        while True:
            self.check()
            if not (
                late := [r for r in others if r not in self._heard or not self._heard[r][0].offer]
            ):
                return offers + [offer for rank in others if (offer := self._heard[rank][0].offer)]
            if time.monotonic() > self._deadline:
                raise ResourceError(
                    f"{', '.join(map(self._place.name_of, late))} did not join within "
                    f"{self._slurm.join_timeout:g} s.\nCheck that every node sees the workspace."
                )
            time.sleep(self._pause)

    def call(self, muster: Muster, offers: list[Offer]) -> None:
        firsts = itertools.accumulate((offer.members for offer in offers), initial=0)
        self._note = replace(self._note, muster=muster, first_ranks=tuple(firsts))

    def check(self, *, after_loss: bool = False) -> None:
        time.sleep(3 * self._pause * after_loss)  # For the node that saw the cause to report it.
        for rank, note in self._listen(range(1, self._place.size)).items():
            if note.problem:
                raise ResourceError(f"On {self._place.name_of(rank)}: {note.problem}")

    def _offer(self, settings: RuntimeSettings) -> Offer:
        place, trusted = self._place, settings.trusted_network
        if self.spans_nodes and trusted == trust.ALL_NETWORKS:
            self.host = network.own_address(place.node, self._slurm.interface, self._peers)
        elif self.spans_nodes and trusted:
            self.host = trust.address_of(place.node, trusted, "--trusted-network")
        among = slice(None) if settings.backend == CPU else own_gpus(place)
        return Offer.here(settings, place.cores(), place.memory(), among)

    def _follow(self, settings: RuntimeSettings) -> None:
        try:
            offer = self._offer(settings)
            self._note = replace(self._note, offer=offer)
            with closing(Members(settings, offer, self.host, self._meeting.folder)) as members:
                is_started = False
                while leader := self._leader():
                    if leader.muster and not is_started:
                        members.start(leader.muster, leader.first_ranks[self._place.rank])
                        is_started = True
                    list(members.poll())
        except ClickmillError as error:
            self._note = replace(self._note, problem=str(error))
            while self._leader():
                time.sleep(self._pause)

    def _leader(self) -> Note | None:
        """Its note, or None once the job is over or it is gone."""
        with suppress(MemberLostError):
            notes = self._listen(range(1))
            if not notes and time.monotonic() > self._deadline and not self._meeting.has_ended:
                raise WorkspaceError(
                    f"{self._place.node} cannot see the workspace, or the first node did not start."
                    "\nPut the workspace on a filesystem that all nodes share."
                )
            return None if self._meeting.has_ended else notes.get(0, Note())
        return None

    def _listen(self, ranks: range) -> dict[int, Note]:
        now = time.monotonic()
        if now - self._listened_at >= self._pause:
            was_suspended, self._listened_at = now - self._listened_at > SILENCE_SECONDS / 2, now
            for name, note in self._meeting.read([str(rank) for rank in ranks], Note).items():
                if (
                    was_suspended
                    or int(name) not in self._heard
                    or note != self._heard[int(name)][0]
                ):
                    self._heard[int(name)] = note, now
        for rank, (_, heard_at) in self._heard.items():
            if self._listened_at - heard_at > SILENCE_SECONDS:
                raise MemberLostError(
                    f"{self._place.name_of(rank)} was lost: it has been silent for "
                    f"{SILENCE_SECONDS} s.\nThe same command goes on from the last checkpoint."
                )
        return {rank: note for rank, (note, _) in self._heard.items()}

    def _beat(self, over: threading.Event) -> None:
        for beat in itertools.count():
            with suppress(OSError):  # A full disk shows elsewhere, in better words.
                self._meeting.post(str(self._place.rank), replace(self._note, beat=beat))
            self._meeting.beat()
            if over.wait(self._pause):
                return

"""Runs a gang from its first node, alone or with the other nodes of a Slurm step."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from clickmill.errors import ResourceError
from clickmill.runtime.allocation import granted_cores, granted_memory
from clickmill.runtime.executors.local import LOOPBACK
from clickmill.runtime.progress import Progress, Stage
from clickmill.runtime.ranks.node import TORCH_REMEDY, MemberLostError, Members, Muster, Offer
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.stopping import uninterrupted

STOP_SECONDS = 25
"""For a last checkpoint. Slurm warns 30 s before the end."""


class Nodes:
    """Just this one, on loopback."""

    host = LOOPBACK
    spans_nodes = False
    private_folder: Path | None = None
    """A folder that all ranks on this node see. None stands for the system's temporary folder."""

    def gather(self, settings: RuntimeSettings) -> list[Offer]:
        return [Offer.here(settings, granted_cores(), granted_memory())]

    def call(self, muster: Muster, offers: list[Offer]) -> None:
        return

    def check(self, *, after_loss: bool = False) -> None:
        return


class Gang:
    def __init__(self, settings: RuntimeSettings, nodes: Nodes) -> None:
        self._settings, self._nodes = settings, nodes
        self.offers = nodes.gather(settings)
        gpus = [gpu for offer in self.offers for gpu in offer.gpus]
        if gpus and gpus != [rank % (max(gpus) + 1) for rank in range(self.size)]:
            counts = ", ".join(f"{offer.node} has {len(offer.gpus)}" for offer in self.offers)
            raise ResourceError(
                f"Every node needs as many GPUs, and {counts}.\nUse --gpus, or --backend cpu."
            )

    @property
    def size(self) -> int:
        return sum(offer.members for offer in self.offers)

    def run(self, module: str, folder: Path, logs: Path, progress: Progress, name: str) -> None:
        if unused := sorted({offer.node for offer in self.offers if offer.has_unused_gpu}):
            nodes = ", ".join(unused)
            progress.warn(f"torch cannot use the GPU of {nodes}, so the CPU trains. {TORCH_REMEDY}")
        members = Members(self._settings, self.offers[0], self._nodes.host, logs)
        with ExitStack() as stack:
            store, listener = self._open_store(stack)
            stack.enter_context(closing(members))
            stage = stack.enter_context(progress.stage(name, [1]))
            muster = Muster(module, str(folder), self.size, store)
            members.start(muster, 0, listener)
            if listener:
                listener.close()  # The first rank has it now.
            self._nodes.call(muster, self.offers)
            try:
                self._watch(members, progress, stage)
            except MemberLostError:
                self._nodes.check(after_loss=True)
                raise
            except KeyboardInterrupt:
                _await_checkpoint(members)
                raise
            stage.note = ""
            if members.were_stopped:
                raise KeyboardInterrupt

    def _open_store(self, stack: ExitStack) -> tuple[str | tuple[str, int], socket.socket | None]:
        """Returns where the ranks find each other, and the socket if that is a port."""
        if self.size == 1:
            return os.devnull, None
        if self._nodes.spans_nodes:
            # torch would listen on every interface, so it is given a socket that is bound already.
            listener = socket.create_server((self._nodes.host, 0), backlog=socket.SOMAXCONN)
            return stack.enter_context(listener).getsockname(), listener
        folder = tempfile.TemporaryDirectory(
            prefix="clickmill-", dir=self._nodes.private_folder, ignore_cleanup_errors=True
        )
        return os.path.join(stack.enter_context(folder), "store"), None

    def _watch(self, members: Members, progress: Progress, stage: Stage) -> None:
        while members.are_running:
            for word in members.poll():
                if word.progress:
                    stage.note = word.text
                    stage.update(0, *word.progress)
                else:
                    progress.say(word.text)
            self._nodes.check()


def _await_checkpoint(members: Members) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    with uninterrupted(), suppress(ResourceError):
        members.ask_to_stop()
        while members.are_running and time.monotonic() < deadline:
            with suppress(KeyboardInterrupt):  # A second Ctrl-C in a user's own program.
                list(members.poll())

"""The client's wait for the other ranks' workers."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from clickmill.errors import ResourceError
from clickmill.runtime.executors.external import workers_of
from clickmill.runtime.progress import Progress
from clickmill.runtime.slurm.node_workers import rank_mark
from clickmill.runtime.slurm.rendezvous import Arrival, Meeting

if TYPE_CHECKING:
    from distributed import Client

POLL_SECONDS = 0.2
INTERFACE_HINT = (
    "If the nodes have several networks, name their common one with --interface, such as ib0."
)


@dataclass(frozen=True)
class Joining:
    meeting: Meeting
    names: dict[int, str]
    """Of the ranks that have workers."""
    seconds: float
    deadline: float

    def wait(self, client: "Client", progress: Progress) -> None:
        meeting = self.meeting
        progress.say(f"Waiting up to {self.seconds:g} s for workers. Their logs: {meeting.folder}")
        arrivals: dict[int, Arrival] = {}
        while True:
            awaited = {f"rank-{rank}": rank for rank in self.names if rank not in arrivals}
            for name, arrival in meeting.read(list(awaited), Arrival).items():
                if arrival.problem:
                    raise ResourceError(f"On {arrival.node}: {arrival.problem}")
                arrivals[awaited.pop(name)] = arrival
            if meeting.has_ended or client.status != "running":
                raise no_scheduler(meeting)
            late = _late(client, arrivals)
            if not late and not awaited:
                return _describe(arrivals, progress)
            if time.monotonic() > self.deadline:
                raise self._error([self.names[rank] for rank in awaited.values()], late)
            time.sleep(POLL_SECONDS)

    def _error(self, unseen: list[str], late: list[str]) -> ResourceError:
        folder, within = self.meeting.folder, f"within {self.seconds:g} s"
        if unseen:
            what = (
                f"{', '.join(unseen)} did not report {within}, and may not see the workspace "
                f"{folder.parent.parent}.\nIt must be on a filesystem that all nodes share, and be "
                "mounted in the container. If the task ended instead, the job's log says why."
            )
        else:
            what = f"The workers of {', '.join(late)} did not join {within}.\n{INTERFACE_HINT}"
        return ResourceError(f"{what} The logs are in {folder}. --join-timeout waits longer.")


def no_scheduler(meeting: Meeting) -> ResourceError:
    log, last = meeting.log("scheduler"), ""
    with suppress(OSError, IndexError):
        last = f" ({log.read_text(errors='replace').splitlines()[-1]})"
    return ResourceError(f"The job's scheduler ended, or did not start{last}.\nSee {log}.")


def _late(client: "Client", arrivals: dict[int, Arrival]) -> list[str]:
    joined: Counter[str] = Counter()
    with suppress(OSError):  # The next round finds the scheduler gone.
        workers = workers_of(client)
        joined.update(mark for worker in workers for mark in worker["resources"])
    return [a.node for rank, a in sorted(arrivals.items()) if joined[rank_mark(rank)] < a.workers]


def _describe(arrivals: dict[int, Arrival], progress: Progress) -> None:
    alike: dict[tuple[str, bool], list[str]] = {}
    for _, arrival in sorted(arrivals.items()):
        alike.setdefault((arrival.summary, arrival.is_warning), []).append(arrival.node)
    for (summary, is_warning), nodes in alike.items():
        (progress.warn if is_warning else progress.say)(f"{', '.join(nodes)}: {summary}")

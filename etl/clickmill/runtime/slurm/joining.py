"""This module lets the client of a Slurm job wait until every rank's workers have joined."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from clickmill.errors import ResourceError
from clickmill.runtime.executors.external import list_workers
from clickmill.runtime.progress import Progress
from clickmill.runtime.slurm.node_workers import rank_resource
from clickmill.runtime.slurm.rendezvous import SCHEDULER, NodeReport, Rendezvous, report_name

if TYPE_CHECKING:
    from distributed import Client

POLL_SECONDS = 0.2
INTERFACE_HINT = (
    "If the nodes have several networks, name their common one with --interface, such as ib0."
)


@dataclass(frozen=True)
class WorkerWait:
    """The client's wait for each worker rank's node report, and for the workers it announces."""

    rendezvous: Rendezvous
    rank_names: dict[int, str]
    """The name to use in messages for each rank that runs workers."""
    timeout: float
    """The value of --join-timeout, for messages."""
    deadline: float
    """The time at which the wait fails, by `time.monotonic`."""

    def until_joined(self, client: "Client", progress: Progress) -> None:
        """Returns once all workers have joined. Raises ResourceError on a problem or a timeout."""
        rendezvous = self.rendezvous
        progress.info(
            f"Waiting up to {self.timeout:g} s for workers. Their logs: {rendezvous.folder}"
        )
        reports: dict[int, NodeReport] = {}
        unreported = {report_name(rank): rank for rank in self.rank_names}
        while True:
            for name, report in rendezvous.read(unreported, NodeReport).items():
                if report.problem:
                    raise ResourceError(f"On {report.node}: {report.problem}")
                reports[unreported.pop(name)] = report
            if rendezvous.has_ended or client.status != "running":
                raise scheduler_error(rendezvous)
            late_nodes = _nodes_missing_workers(client, reports)
            if not late_nodes and not unreported:
                break
            if time.monotonic() > self.deadline:
                silent_nodes = [self.rank_names[rank] for rank in unreported.values()]
                raise self._timeout_error(silent_nodes, late_nodes)
            time.sleep(POLL_SECONDS)
        _show_reports(reports, progress)

    def _timeout_error(self, silent_nodes: list[str], late_nodes: list[str]) -> ResourceError:
        within = f"within {self.timeout:g} s"
        if silent_nodes:
            problem = (
                f"{', '.join(silent_nodes)} did not report {within}, and may not see the workspace "
                f"{self.rendezvous.workspace}.\nIt must be on a filesystem that all nodes share, "
                "and be mounted in the container. If the task ended instead, the job's log says "
                "why."
            )
        else:
            problem = (
                f"The workers of {', '.join(late_nodes)} did not join {within}.\n{INTERFACE_HINT}"
            )
        return ResourceError(
            f"{problem} The logs are in {self.rendezvous.folder}. To wait longer, raise "
            "--join-timeout."
        )


def scheduler_error(rendezvous: Rendezvous) -> ResourceError:
    """Returns the error for a scheduler that is not running, with the last line of its log."""
    log = rendezvous.log(SCHEDULER)
    detail = ""
    with suppress(OSError, IndexError):  # The log may be missing or empty.
        detail = f" ({log.read_text(errors='replace').splitlines()[-1]})"
    return ResourceError(f"The job's scheduler ended, or did not start{detail}.\nSee {log}.")


def _nodes_missing_workers(client: "Client", reports: dict[int, NodeReport]) -> list[str]:
    workers_by_resource: Counter[str] = Counter()
    with suppress(OSError):  # The caller's next round finds that the scheduler is gone.
        for worker in list_workers(client):
            workers_by_resource.update(worker["resources"].keys())
    return [
        report.node
        for rank, report in sorted(reports.items())
        if workers_by_resource[rank_resource(rank)] < report.worker_count
    ]


def _show_reports(reports: dict[int, NodeReport], progress: Progress) -> None:
    """Shows one line for each group of nodes that have the same workers."""
    nodes_by_summary: dict[tuple[str, bool], list[str]] = {}
    for _, report in sorted(reports.items()):
        nodes_by_summary.setdefault((report.summary, report.is_warning), []).append(report.node)
    for (summary, is_warning), nodes in nodes_by_summary.items():
        show = progress.warn if is_warning else progress.info
        show(f"{', '.join(nodes)}: {summary}")

"""Turns the needs of a command's jobs into the `Plan` that a dry run returns."""

from collections.abc import Mapping

from clickmill.jobs.plan import Plan
from clickmill.jobs.requirements import Needs, check_disk_space
from clickmill.jobs.session import Session


def make_plan(
    session: Session,
    needs: Mapping[str, Needs],
    rows: int,
    synthetic: bool,
    download_bytes: int = 0,
) -> Plan:
    """Returns the plan for jobs that run one after another, whose needs are given by job name.

    Raises `ResourceError` if one of the jobs would not fit in memory or on disk.
    """
    for job, job_needs in needs.items():
        check_disk_space(session, job, job_needs, download_bytes)
    days = next(iter(needs.values())).days
    memory_bytes = max(job_needs.memory_bytes for job_needs in needs.values())
    return Plan(
        days=days,
        rows=rows,
        parts=sum(day.parts for day in days),
        workers=session.runtime.capacity().slots if memory_bytes else 0,
        download_bytes=download_bytes,
        memory_bytes=memory_bytes,
        scratch_bytes=max(job_needs.scratch_bytes for job_needs in needs.values()),
        output_bytes=sum(job_needs.output_bytes for job_needs in needs.values()),
        synthetic=synthetic,
    )

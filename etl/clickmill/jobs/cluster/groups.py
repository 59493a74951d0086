"""Divides the files of a table among the tasks of `cluster`."""

from clickmill.backends import CPU
from clickmill.prepared.table import ParquetTable, TableFile
from clickmill.runtime.runtime import Runtime

GROUPS_PER_THREAD = 8
"""A task on a thread costs little, and with many of them no thread waits long for another."""


def runs_on_cpu_threads(runtime: Runtime) -> bool:
    """Returns whether any task can use the rows that another has loaded, without moving them."""
    runtime.start()  # Only then is it known where the tasks run.
    return runtime.backend_choice.backend == CPU and runtime.is_in_process


def file_groups(runtime: Runtime, table: ParquetTable) -> list[list[TableFile]]:
    """Returns consecutive groups of files, one for each task."""
    slots = runtime.capacity().slots
    return table.group_files(slots * GROUPS_PER_THREAD if runs_on_cpu_threads(runtime) else slots)

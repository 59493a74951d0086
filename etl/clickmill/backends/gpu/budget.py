"""This module divides a GPU's memory between running tasks and device-resident rows."""

from dataclasses import dataclass

DEFAULT_MEMORY_FRACTION = 0.8
"""Without --device-memory-limit, clickmill uses this fraction of a GPU's free memory."""
MIN_LIMIT = 80_000_000
"""A KMeans task needs half of this many bytes, whatever the size of the parts."""
MAX_TASKS = 32
"""More tasks than this would only queue for the same GPU."""
TASK_BYTES = 20_000_000
"""A task needs this many bytes for the text that it parses, whatever the size of its part."""
TASK_BYTES_PER_ROW = 1200
"""At its peak, a task needs this many bytes for each row's keys, codes and hash table entries.

The figure is sized for Criteo's 39 features, and does not scale with the schema. A wider schema
needs more than this, and a narrower one less.
"""


@dataclass(frozen=True)
class Budget:
    """A memory limit, half for running tasks and half for rows that await their next step."""

    limit: int
    """This is the number of bytes that clickmill may use on one GPU."""

    @property
    def resident_bytes(self) -> int:
        """Returns the number of bytes for rows that stay on the device between tasks."""
        return self.limit // 2

    @property
    def max_part_rows(self) -> int:
        """Returns the number of rows in the largest part that one task has room for."""
        return (self.limit // 2 - TASK_BYTES) // TASK_BYTES_PER_ROW

    def max_tasks(self, part_rows: int) -> int:
        """Returns how many tasks may run at once, which is always at least one."""
        return max(1, min(MAX_TASKS, self.limit // self.min_limit_for(part_rows)))

    @staticmethod
    def min_limit_for(part_rows: int) -> int:
        """Returns the smallest limit under which one task can work on a part of this size."""
        return 2 * Budget.task_bytes(part_rows)

    @staticmethod
    def task_bytes(part_rows: int) -> int:
        """Returns the estimated peak memory of one task on a part of this size, in bytes."""
        return max(MIN_LIMIT // 2, TASK_BYTES + part_rows * TASK_BYTES_PER_ROW)

"""Divides a GPU's memory between the tasks that run and the rows that wait on it."""

from dataclasses import dataclass

DEFAULT_SHARE = 0.8
"""Without --device-memory-limit, clickmill uses this share of a GPU's free memory."""
MIN_LIMIT = 80_000_000
"""A task of KMeans needs half of this, whatever the size of the parts."""
MAX_TASKS = 32
"""More tasks than this would only queue for the same GPU."""
TASK_BYTES, TASK_BYTES_PER_ROW = 20_000_000, 1200
"""A task's peak is the text that it parses, and for each row the keys, the codes and the table."""


@dataclass(frozen=True)
class Budget:
    """Half of the limit is for running tasks, and half for rows that wait for their next step."""

    limit: int

    @property
    def held_bytes(self) -> int:
        return self.limit // 2

    @property
    def max_part_rows(self) -> int:
        """The rows of the largest part that one task has room for."""
        return (self.limit // 2 - TASK_BYTES) // TASK_BYTES_PER_ROW

    def tasks(self, part_rows: int) -> int:
        """Returns how many tasks may run at once. It is at least one."""
        return max(1, min(MAX_TASKS, self.limit // self.least_for(part_rows)))

    @staticmethod
    def least_for(part_rows: int) -> int:
        """Returns the least limit under which one task can work on a part of this size."""
        return 2 * Budget.task_bytes(part_rows)

    @staticmethod
    def task_bytes(part_rows: int) -> int:
        return max(MIN_LIMIT // 2, TASK_BYTES + part_rows * TASK_BYTES_PER_ROW)

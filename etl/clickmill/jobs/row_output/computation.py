"""Defines what a command computes for each raw row."""

from pathlib import Path
from typing import Protocol

from clickmill.arrays import Array, Block, LogRows


class RowFunction(Protocol):
    """A function from raw rows to one number for each."""

    @property
    def column(self) -> str:
        """Returns the name of the output column."""

    @property
    def dtype(self) -> str:
        """Returns the name of the numbers' NumPy type."""

    @property
    def side_tables(self) -> Path:
        """Returns the folder with the copies of the side tables that the schema joins."""

    def of_block(self, block: Block) -> Array:
        """Returns the numbers for rows of integers and hashes."""

    def of_log_rows(self, rows: LogRows) -> Array:
        """Returns the numbers for rows of a user's log."""

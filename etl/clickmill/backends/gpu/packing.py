"""Lays out the work of the kernel that looks codes up and packs them."""

from collections.abc import Sequence

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.rows import WORD_BITS, WORD_BYTES
from clickmill.backends.gpu.source import prepare_source

UNCHANGED = 0
"""Given in place of a table's address, this leaves the codes as they are."""


class Packer:
    """Collects segments of output, and then fills them all with one launch.

    Segments refer to device arrays by address, so the caller must keep those until `run` returns.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._segments: list[tuple[int, ...]] = []
        self._tables: DeviceArray = None
        self.words = 0
        """The size of the output so far."""

    def upload_tables(self, tables: Sequence[Array]) -> list[int]:
        """Uploads all of the uint32 tables in one copy, and returns their addresses."""
        self._tables = self._device.upload(np.concatenate(tables))
        sizes = np.array([0, *(table.nbytes for table in tables[:-1])])
        addresses: list[int] = (self._device.address(self._tables) + sizes.cumsum()).tolist()
        return addresses

    def add(
        self, source: int, source_width: int, first: int, count: int, table: int, width: int
    ) -> int:
        """Adds `table[source[first : first + count]]`, and returns the index of its first word."""
        first_word = self.words
        self._segments.append((source, source_width, first, count, table, width, first_word))
        self.words += -(-count * width // WORD_BITS)
        return first_word

    def pad_to(self, first_word: int, size: int) -> None:
        """Adds words of 0, until there are at least `size` bytes from `first_word` on."""
        self.words = max(self.words, first_word + -(-size // WORD_BYTES))

    def run(self) -> DeviceArray:
        """Starts the kernel, and returns its output."""
        device = self._device
        segments = device.upload(np.array(self._segments, np.int64))
        words = device.part_array((self.words,), np.uint32)
        arguments = segments, len(segments), words, self.words
        device.launch(prepare_source(), "look_up_and_pack", self.words, *arguments)
        return words

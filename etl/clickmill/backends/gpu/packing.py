"""This module plans the work of the kernel in packing.cu, which looks codes up and packs them."""

from collections.abc import Sequence

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.rows import WORD_BITS, WORD_BYTES
from clickmill.backends.gpu.source import prepare_source

NO_TABLE = 0
"""This null pointer, in place of a table's address, leaves the codes as they are."""


class Packer:
    """A builder that collects segments of output, and then fills them all with one launch.

    Segments refer to device arrays by address, so the caller must keep those arrays alive until
    `run` returns.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._segments: list[tuple[int, ...]] = []
        self._tables: DeviceArray = None
        self.word_count = 0
        """This is the size of the output so far, in 32-bit words."""

    def upload_tables(self, tables: Sequence[Array]) -> list[int]:
        """Uploads all of the uint32 tables in one copy, and returns their addresses."""
        self._tables = self._device.upload(np.concatenate(tables))
        offsets = np.cumsum([0, *(table.nbytes for table in tables[:-1])])
        addresses: list[int] = (self._device.address(self._tables) + offsets).tolist()
        return addresses

    def add(
        self, source: int, source_width: int, first: int, count: int, table: int, width: int
    ) -> int:
        """Adds a segment for `table[source[first : first + count]]`, and returns its first word.

        `source` and `table` are device addresses. The source's codes have `source_width` bits each,
        and the output's have `width`.
        """
        first_word = self.word_count
        # These are the fields of `Segment` in packing.cu.
        self._segments.append((source, source_width, first, count, table, width, first_word))
        self.word_count += -(-count * width // WORD_BITS)
        return first_word

    def pad_to(self, first_word: int, size: int) -> None:
        """Adds words of zeros until there are at least `size` bytes from `first_word` on."""
        self.word_count = max(self.word_count, first_word + -(-size // WORD_BYTES))

    def run(self) -> DeviceArray:
        """Launches the kernel, and returns its output without waiting for it."""
        device = self._device
        segments = device.upload(np.array(self._segments, np.int64))
        words = device.part_array((self.word_count,), np.uint32)
        arguments = segments, len(segments), words, self.word_count
        device.launch(prepare_source(), "look_up_and_pack", self.word_count, *arguments)
        return words

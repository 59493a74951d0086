"""This module has the handles to a part on the GPU: keys once parsed, and codes once counted."""

from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Block, Codes
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.schema import Schema

# The GPU packs codes into 32-bit words.
WORD_BYTES = 4
WORD_BITS = 32
BYTE_BITS = 8
"""Labels and missing flags take one byte each, so they can be read as codes of this width."""


@dataclass(frozen=True)
class DeviceRows:
    """A `Block` in device memory. Its arrays may be views of some rows of a larger block."""

    labels: DeviceArray
    keys: DeviceArray
    missing: DeviceArray
    stride: int
    """This is the distance from one column to the next in `keys` and `missing`, in elements."""
    labelled: bool

    @classmethod
    def empty(
        cls, device: Device, schema: Schema, row_count: int, *, labelled: bool
    ) -> "DeviceRows":
        """Allocates room for `row_count` rows. The labels are zero, and the rest is unfilled."""
        shape = len(schema.features), row_count
        keys = device.part_array(shape, np.uint32)
        missing = device.part_array(shape, np.bool_)
        return cls(device.xp.zeros(row_count, np.uint8), keys, missing, row_count, labelled)

    @classmethod
    def uploaded(cls, device: Device, block: Block) -> "DeviceRows":
        """Returns a copy of a host block on the device."""
        labels = device.upload(block.labels)
        keys = device.upload(block.keys)
        missing = device.upload(block.missing)
        return cls(labels, keys, missing, len(block), block.labelled)

    def __len__(self) -> int:
        return len(self.labels)

    def between(self, start: int, stop: int) -> "DeviceRows":
        """Returns a view of the rows from `start` up to `stop`."""
        keys = self.keys[:, start:stop]
        missing = self.missing[:, start:stop]
        return DeviceRows(self.labels[start:stop], keys, missing, self.stride, self.labelled)


@dataclass(frozen=True)
class DeviceCodes:
    """A column's `Codes` in device memory. The columns of a counted part share one `words`."""

    words: DeviceArray
    first_word: int
    width: int
    """Each code has this many bits."""
    rows: int

    @classmethod
    def uploaded(cls, device: Device, codes: Codes) -> "DeviceCodes":
        """Returns a copy of host codes on the device."""
        # Rounding down to whole words cuts off only spare bytes.
        whole_words = codes.packed[: len(codes.packed) // WORD_BYTES * WORD_BYTES]
        return cls(device.upload(whole_words).view(np.uint32), 0, codes.width, codes.rows)

    def address(self, device: Device) -> int:
        """Returns the device address of this column's first word."""
        return device.address(self.words) + self.first_word * WORD_BYTES

    def downloaded(self, device: Device) -> Codes:
        """Returns a copy of the codes in host memory."""
        packed = self.words[self.first_word :].view(np.uint8)
        size = Codes.bytes_for(self.rows, self.width)
        return Codes(device.download(packed[:size]), self.width, self.rows)

"""The GPU's handles to the rows of a part: as keys after parsing, and as codes after counting."""

from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Block, Codes
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.schema import Schema

WORD_BYTES, WORD_BITS = 4, 32


@dataclass(frozen=True)
class DeviceRows:
    """A `Block` on the device. Its arrays may be the first columns of wider ones."""

    labels: DeviceArray
    keys: DeviceArray
    missing: DeviceArray
    stride: int
    """The elements from one column's start to the next, in `keys` and in `missing`."""
    labelled: bool

    @classmethod
    def empty(cls, device: Device, schema: Schema, rows: int, *, labelled: bool) -> "DeviceRows":
        shape = len(schema.features), rows
        keys, missing = device.part_array(shape, np.uint32), device.part_array(shape, np.bool_)
        return cls(device.xp.zeros(rows, np.uint8), keys, missing, rows, labelled)

    @classmethod
    def uploaded(cls, device: Device, block: Block) -> "DeviceRows":
        labels, keys, missing = [
            device.upload(a) for a in (block.labels, block.keys, block.missing)
        ]
        return cls(labels, keys, missing, len(block), block.labelled)

    def __len__(self) -> int:
        return len(self.labels)

    def between(self, start: int, stop: int) -> "DeviceRows":
        keys, missing = self.keys[:, start:stop], self.missing[:, start:stop]
        return DeviceRows(self.labels[start:stop], keys, missing, self.stride, self.labelled)


@dataclass(frozen=True)
class DeviceCodes:
    """`Codes` on the device. All columns of a part share one array of 32-bit words."""

    words: DeviceArray
    first_word: int
    width: int
    rows: int

    @classmethod
    def uploaded(cls, device: Device, codes: Codes) -> "DeviceCodes":
        # The bytes that this cuts off are spare ones.
        whole_words = codes.packed[: len(codes.packed) // WORD_BYTES * WORD_BYTES]
        return cls(device.upload(whole_words).view(np.uint32), 0, codes.width, codes.rows)

    def address(self, device: Device) -> int:
        return device.address(self.words) + self.first_word * WORD_BYTES

    def downloaded(self, device: Device) -> Codes:
        packed = self.words[self.first_word :].view(np.uint8)
        size = Codes.bytes_for(self.rows, self.width)
        return Codes(device.download(packed[:size]), self.width, self.rows)

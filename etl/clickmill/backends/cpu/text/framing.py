"""This module turns length-prefixed strings into lines of text."""

from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import kernel, reads, writes

LENGTH_BYTES = 4
"""Each string follows its length, which is a little-endian integer of this size."""
NEWLINE = ord("\n")


@kernel((reads("uint8"), writes("uint8"), writes("int64")))
def join_lines(framed: Array, text: Array, ends: Array) -> bool:
    """Copies the strings so that each ends in a newline, and records where each line ends.

    It returns False unless the input holds exactly as many strings as there are ends to record.
    """
    position = written = 0
    for line in range(len(ends)):
        if position + LENGTH_BYTES > len(framed):
            return False
        size = 0
        for byte in range(LENGTH_BYTES):
            size |= int(framed[position + byte]) << (8 * byte)
        position += LENGTH_BYTES
        if position + size > len(framed):
            return False
        # The string's own newline, if it has one, is not copied.
        line_bytes = size - int(size > 0 and framed[position + size - 1] == NEWLINE)
        for index in range(line_bytes):
            text[uint64(written + index)] = framed[uint64(position + index)]
        text[written + line_bytes] = NEWLINE
        position += size
        written = written + line_bytes + 1
        ends[line] = written
    return position == len(framed)

"""Turns strings that each follow their length into lines of text."""

from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import kernel, reads, writes

LENGTH_BYTES = 4
NEWLINE = ord("\n")


@kernel((reads("uint8"), writes("uint8"), writes("int64")))
def join_lines(framed: Array, text: Array, ends: Array) -> bool:
    at = filled = 0
    for line in range(len(ends)):
        if at + LENGTH_BYTES > len(framed):
            return False
        size = 0
        for byte in range(LENGTH_BYTES):
            size |= int(framed[at + byte]) << (8 * byte)
        at += LENGTH_BYTES
        if at + size > len(framed):
            return False
        kept = size - int(size > 0 and framed[at + size - 1] == NEWLINE)
        for index in range(kept):
            text[uint64(filled + index)] = framed[uint64(at + index)]
        text[filled + kept] = NEWLINE
        at, filled = at + size, filled + kept + 1
        ends[line] = filled
    return at == len(framed)

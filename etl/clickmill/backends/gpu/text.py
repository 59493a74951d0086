"""Parses and checks click-log text on the device, by the same rules as the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.backends.gpu import device, kernels
from clickmill.backends.gpu.device import launch, to_device, to_host, xp
from clickmill.schema import CRITEO, Array, Block, LineRules

BUFFER_BYTES = 1 << 25
"""About 130,000 lines, which fill a large GPU. CuPy pins memory in powers of two."""
LEAST_LINES_AT_ONCE = 8 if device.SIMULATED else 1024
NEWLINE = ord("\n")


@dataclass
class Text:
    content: Any
    starts: Any
    """Of each line within `content`, and then its end."""
    places: Array
    """The same, on the host and within the buffer."""
    lines_at_once: int
    """What follows a faulty line is parsed again, so after one, fewer lines are tried."""


def scratch_block(rows: int, *, labelled: bool) -> Block:
    shape = len(CRITEO.features), rows
    keys, missing = xp.empty(shape, np.uint32), xp.empty(shape, np.bool_)
    return Block(xp.zeros(rows, np.uint8), keys, missing, labelled)


def text_buffers() -> list[Array]:
    return [device.pinned(BUFFER_BYTES), device.pinned(BUFFER_BYTES)]


def load_text(buffer: Array, start: int, stop: int) -> Text:
    content = to_device(buffer[start:stop])
    starts = xp.concatenate([xp.zeros(1, np.int64), xp.flatnonzero(content == NEWLINE) + 1])
    return Text(content, starts, to_host(starts) + start, len(starts))


def parse_lines(
    text: Text, start: int, stop: int, rules: LineRules, block: Block, row: int
) -> tuple[int, int, int, int]:
    first, last = text.places.searchsorted((start, stop)).tolist()
    line, padded, roles = first, 0, to_device(np.array(rules.roles, np.int64))
    options = ord(rules.separator), rules.short_hashes, rules.pad_short_rows
    arrays = block.labels, block.keys, block.missing
    while count := min(last - line, len(block) - row, text.lines_at_once):
        judged = xp.empty(count, np.uint8)
        lines = text.content, text.starts, line
        launch(kernels.parse_lines, count, *lines, roles, *options, *arrays, row, judged)
        verdicts = to_host(judged)
        faulty = np.flatnonzero(verdicts == kernels.FAULTY)
        passed = int(faulty[0]) if len(faulty) else count
        kept = np.flatnonzero(verdicts[:passed] != kernels.BLANK)
        if 0 < len(kept) < passed:
            sources = to_device(row + kept)
            for array in arrays:
                array[..., row : row + len(kept)] = xp.take(array, sources, axis=array.ndim - 1)
        padded += int(np.count_nonzero(verdicts[:passed] == kernels.PADDED))
        line, row = line + passed, row + len(kept)
        if passed < count:
            text.lines_at_once = max(LEAST_LINES_AT_ONCE, 2 * passed)
            break
        text.lines_at_once = max(text.lines_at_once, 2 * passed)
    return int(text.places[line]), row, line - first, padded

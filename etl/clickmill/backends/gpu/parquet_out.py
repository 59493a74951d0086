"""Packs the pages of a Parquet file on the device. The host only compresses and frames them.

The file has the same bytes as the one that the CPU backend writes.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickmill.arrays import Array, Codes
from clickmill.backends.cpu.parquet import writer
from clickmill.backends.cpu.parquet.writer import PAGE_ROWS
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.packing import UNCHANGED, Packer
from clickmill.backends.gpu.rows import WORD_BITS, WORD_BYTES, DeviceCodes
from clickmill.backends.steps import OutputColumn
from clickmill.schema import Schema


@dataclass(frozen=True)
class _Page:
    rows: int
    prefix: bytes
    start: int
    stop: int
    """The body lies between these bytes of the packed output, which leaves room for the prefix."""


def write_parquet(
    device: Device,
    codes: Sequence[DeviceCodes],
    schema: Schema,
    outputs: Sequence[OutputColumn],
    metadata: Mapping[str, str],
    map_pages: Callable[..., list[writer.Page]],
) -> Iterator[Any]:
    """`map_pages` does what `list(map(...))` does, perhaps on several threads."""
    rows, packer = codes[0].rows, Packer(device)
    dictionaries, tables = zip(*(writer.dictionary_of(o.values) for o in outputs), strict=True)
    sources, pages = [], []
    for output, dictionary, table in zip(
        outputs, dictionaries, packer.upload_tables(tables), strict=True
    ):
        source, levels = output.codes_among(codes, schema), None
        if output.is_optional:
            source, levels = _without_nulls(device, source, len(output.values))
        sources.append(source)
        width = Codes.width_for(len(dictionary))
        pages.append(list(_add_pages(device, packer, source, levels, rows, table, width)))
    batches = _batches(device, packer.run(), list(itertools.chain(*pages)))
    compressed = (page for batch in batches for page in map_pages(writer.data_page, *batch))

    def chunks() -> Iterator[writer.Chunk]:
        for dictionary, source, own in zip(dictionaries, sources, pages, strict=True):
            data_pages = list(itertools.islice(compressed, len(own)))
            yield writer.column_chunk(dictionary, data_pages, rows, rows - source.rows)

    return writer.parquet_file(outputs, chunks(), metadata)


def _without_nulls(device: Device, codes: DeviceCodes, values: int) -> tuple[DeviceCodes, Array]:
    """Returns the codes of the rows that have a value, and a bit for each row that marks those."""
    packer = Packer(device)
    packer.add(codes.address(device), codes.width, 0, codes.rows, UNCHANGED, WORD_BITS)
    unpacked = packer.run()
    is_present = unpacked < values
    kept = unpacked[device.xp.flatnonzero(is_present)]
    packer = Packer(device)
    packer.add(device.address(is_present), 8, 0, codes.rows, UNCHANGED, 1)
    levels = device.download(packer.run()).view(np.uint8)[: -(-codes.rows // 8)]
    return DeviceCodes(kept, 0, WORD_BITS, len(kept)), levels


def _add_pages(
    device: Device,
    packer: Packer,
    source: DeviceCodes,
    levels: Array | None,
    rows: int,
    table: int,
    width: int,
) -> Iterator[_Page]:
    address, done = source.address(device), 0
    for first in range(0, rows, PAGE_ROWS):
        page_rows = filled = min(PAGE_ROWS, rows - first)
        own_levels = None
        if levels is not None:
            own_levels = levels[first // 8 : (first + PAGE_ROWS) // 8]
            filled = int(np.bitwise_count(own_levels).sum())
        prefix = writer.page_prefix(own_levels, filled, width)
        size = writer.packed_size(filled, width)
        packer.pad_to(packer.words, len(prefix))
        first_word = packer.add(address, source.width, done, filled, table, width)
        packer.pad_to(first_word, size)
        done += filled
        start = first_word * WORD_BYTES
        yield _Page(page_rows, prefix, start - len(prefix), start + size)


def _batches(
    device: Device, words: DeviceArray, pages: Sequence[_Page]
) -> Iterator[tuple[list[int], list[memoryview]]]:
    """Yields the rows and the bodies of as many pages at once as the pinned buffer holds."""
    packed, buffer = words.view(np.uint8), device.stream.transfer_buffer
    while pages:
        first = pages[0].start
        batch = [page for page in pages if page.stop - first <= len(buffer)]
        device.copy_to_pinned(packed[first : batch[-1].stop], buffer[: batch[-1].stop - first])
        device.wait()
        bodies = [buffer.data[page.start - first : page.stop - first] for page in batch]
        for page, body in zip(batch, bodies, strict=True):
            body[: len(page.prefix)] = page.prefix
        yield [page.rows for page in batch], bodies
        pages = pages[len(batch) :]

"""This module packs Parquet pages on the device. The host only compresses them and adds headers.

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
from clickmill.backends.gpu.packing import NO_TABLE, Packer
from clickmill.backends.gpu.rows import BYTE_BITS, WORD_BITS, WORD_BYTES, DeviceCodes
from clickmill.backends.steps import OutputColumn
from clickmill.schema import Schema


@dataclass(frozen=True)
class _PageLayout:
    """The layout of one data page in the packed output."""

    row_count: int
    prefix: bytes
    """The host writes these bytes at `start`, in front of the codes."""
    start: int
    stop: int
    """The page's body, including room for the prefix, runs from byte `start` to this byte."""


def write_parquet(
    device: Device,
    codes: Sequence[DeviceCodes],
    schema: Schema,
    outputs: Sequence[OutputColumn],
    metadata: Mapping[str, str],
    map_pages: Callable[..., list[writer.Page]],
) -> Iterator[Any]:
    """Returns the buffers of a Parquet file with one row group.

    `map_pages` does what `list(map(...))` does, perhaps on several threads.
    """
    row_count = outputs[0].source_codes(codes, schema).rows
    packer = Packer(device)
    dictionaries, tables = zip(
        *(writer.dictionary_of(output.values, output.value_rows) for output in outputs), strict=True
    )
    table_addresses = packer.upload_tables(tables)
    sources = []
    pages_by_column = []
    for output, dictionary, table in zip(outputs, dictionaries, table_addresses, strict=True):
        source = output.source_codes(codes, schema)
        levels = None
        if output.is_optional:
            source, levels = _without_nulls(device, source, len(output.values))
        sources.append(source)
        width = Codes.width_for(len(dictionary))
        pages_by_column.append(
            list(_add_pages(device, packer, source, levels, row_count, table, width))
        )
    batches = _download_pages(device, packer.run(), list(itertools.chain(*pages_by_column)))
    compressed = (page for batch in batches for page in map_pages(writer.data_page, *batch))

    def chunks() -> Iterator[writer.EncodedChunk]:
        for dictionary, source, column_pages in zip(
            dictionaries, sources, pages_by_column, strict=True
        ):
            data_pages = list(itertools.islice(compressed, len(column_pages)))
            yield writer.column_chunk(dictionary, data_pages, row_count, row_count - source.rows)

    return writer.parquet_file(outputs, chunks(), metadata)


def _without_nulls(
    device: Device, codes: DeviceCodes, value_count: int
) -> tuple[DeviceCodes, Array]:
    """Returns the codes of the non-null rows, and a bitmap that marks those rows."""
    packer = Packer(device)
    packer.add(codes.address(device), codes.width, 0, codes.rows, NO_TABLE, WORD_BITS)
    unpacked = packer.run()
    is_present = unpacked < value_count
    non_null = unpacked[device.xp.flatnonzero(is_present)]
    packer = Packer(device)
    packer.add(device.address(is_present), BYTE_BITS, 0, codes.rows, NO_TABLE, 1)
    levels = device.download(packer.run()).view(np.uint8)[: -(-codes.rows // BYTE_BITS)]
    return DeviceCodes(non_null, 0, WORD_BITS, len(non_null)), levels


def _add_pages(
    device: Device,
    packer: Packer,
    source: DeviceCodes,
    levels: Array | None,
    row_count: int,
    table: int,
    width: int,
) -> Iterator[_PageLayout]:
    """Adds a segment to the packer for each page of one column, and yields the pages' layouts."""
    address = source.address(device)
    first_code = 0
    for first_row in range(0, row_count, PAGE_ROWS):
        page_rows = code_count = min(PAGE_ROWS, row_count - first_row)
        page_levels = None
        if levels is not None:
            page_levels = levels[first_row // BYTE_BITS : (first_row + PAGE_ROWS) // BYTE_BITS]
            code_count = int(np.bitwise_count(page_levels).sum())
        prefix = writer.page_prefix(page_levels, code_count, width)
        size = writer.packed_size(code_count, width)
        packer.pad_to(packer.word_count, len(prefix))
        first_word = packer.add(address, source.width, first_code, code_count, table, width)
        packer.pad_to(first_word, size)
        first_code += code_count
        start = first_word * WORD_BYTES
        yield _PageLayout(page_rows, prefix, start - len(prefix), start + size)


def _download_pages(
    device: Device, words: DeviceArray, pages: Sequence[_PageLayout]
) -> Iterator[tuple[list[int], list[memoryview]]]:
    """Yields the row counts and bodies of as many pages at a time as fit in the pinned buffer.

    The bodies are views of that buffer, so they are valid only until the next batch is requested.
    """
    packed = words.view(np.uint8)
    buffer = device.stream.transfer_buffer
    while pages:
        batch_start = pages[0].start
        batch = [page for page in pages if page.stop - batch_start <= len(buffer)]
        device.copy_to_pinned(
            packed[batch_start : batch[-1].stop], buffer[: batch[-1].stop - batch_start]
        )
        device.wait()
        bodies = [buffer.data[page.start - batch_start : page.stop - batch_start] for page in batch]
        for page, body in zip(batch, bodies, strict=True):
            body[: len(page.prefix)] = page.prefix
        yield [page.row_count for page in batch], bodies
        pages = pages[len(batch) :]

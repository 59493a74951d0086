"""This kernel decodes the levels and values of decompressed Parquet pages.

A dictionary page already lists a column's distinct values, and the data pages hold indices into it.
So the rows are never expanded to keys: the result is an `IndexedColumn`. A PLAIN page, which has no
dictionary, adds each of its values to the column's keys.
"""

from numpy import int64, uint32, uint64

from clickmill.arrays import CODE_GROUP, Array
from clickmill.backends.cpu.counting.bit_packing import unpack_groups
from clickmill.backends.cpu.intrinsics import load_word
from clickmill.backends.cpu.jit import FLAG, INT, helper, kernel, reads, writes
from clickmill.backends.cpu.parquet.thrift import VARINT_BITS, VARINT_MASK, VARINT_MORE
from clickmill.backends.cpu.text.fields import LOW_HALF, WORD_BYTES, hex_key

MAX_BIT_WIDTH = 32
"""Parquet allows a bit-packed value to be this wide."""
MAX_RUN_HEADER_SHIFT = 28
"""A run's header is a 32-bit varint, so its last byte is shifted by this much at most."""
INT32_BYTES = 4
LENGTH_BYTES = 4
"""A PLAIN string follows its length, and so do the levels of a version 1 data page."""
HASH_RECORD_BYTES = LENGTH_BYTES + WORD_BYTES
"""A PLAIN string of eight hex digits takes this many bytes."""
SPARE_BYTES = MAX_BIT_WIDTH + WORD_BYTES
"""The kernel may read this far past a page, since it unpacks whole groups and loads whole words."""

# These are the kinds of page.
DICTIONARY = 0
PLAIN_DATA = 1
INDEXED_DATA = 2

LEVELS_IN_BODY = -1
"""This stands for the size of a version 1 page's levels, which its first four bytes hold."""
DAMAGED = -1


@helper
def _read_plain(content: Array, start: int, is_text: bool, zero_key: int, keys: Array) -> bool:
    """Converts PLAIN values to keys, and returns whether every string is eight hex digits."""
    all_valid = True
    if is_text:
        for index in range(len(keys)):
            record = start + index * HASH_RECORD_BYTES
            keys[index], valid = hex_key(load_word(content, record + LENGTH_BYTES))
            all_valid &= valid & (load_word(content, record) & LOW_HALF == uint64(WORD_BYTES))
    else:
        for index in range(len(keys)):
            # The zero key is 0 or 2^31, so XOR adds it modulo 2^32.
            keys[index] = load_word(content, start + index * INT32_BYTES) ^ uint64(zero_key)
    return all_valid


@helper
def _unpack_runs(
    content: Array, position: int, end: int, width: int, count: int, output: Array
) -> int:
    """Decodes `count` codes, and returns the largest plus one, or DAMAGED.

    The codes are in Parquet's hybrid of run-length encoding and bit packing. Each run starts with a
    varint. If its lowest bit is set, the other bits count groups of eight bit-packed codes.
    Otherwise they count the repeats of a single code, which is stored in whole bytes.

    Whole groups are written, so `output` needs room for a spare one.
    """
    filled = 0
    while filled < count:
        run_header = shift = 0
        while shift == 0 or content[position - 1] >= VARINT_MORE:
            if position >= end or shift > MAX_RUN_HEADER_SHIFT:
                return DAMAGED
            run_header |= (content[position] & VARINT_MASK) << shift
            shift += VARINT_BITS
            position += 1
        if run_header & 1:
            run_codes = min(count - filled, (run_header >> 1) * CODE_GROUP)
            run_bytes = (run_codes * width + 7) >> 3
            run_width = width
            base = 0
        else:
            # Repeats are unpacked as codes of no bits, which are added to the repeated one.
            run_codes = min(count - filled, run_header >> 1)
            run_bytes = (width + 7) >> 3
            run_width = 0
            base = int(int64(load_word(content, position))) & ((1 << (8 * run_bytes)) - 1)
        if run_codes == 0 or position + run_bytes > end:
            return DAMAGED
        unpack_groups(content, position, run_width, base, output, filled, run_codes)
        filled += run_codes
        position += run_bytes
    largest = uint32(0)
    for index in range(count):
        largest = max(largest, output[index])
    return int(int64(largest)) + 1


# These are the types of the arguments of `decode_pages`, in order.
_INPUT_TYPES = reads("uint8"), reads("int64", 2), FLAG, FLAG, INT


@kernel((*_INPUT_TYPES, *[writes("uint32")] * 4))
def decode_pages(
    content: Array,
    pages: Array,
    is_optional: bool,
    is_text: bool,
    zero_key: int,
    keys: Array,
    indices: Array,
    levels: Array,
    codes: Array,
) -> int:
    """Fills in the arrays of an `IndexedColumn`, and returns the length of its keys, or DAMAGED.

    The rows of `pages` have each page's kind, its number of rows or dictionary entries, its size,
    and the size of its levels. The pages lie one after another in `content`.

    `keys` must have room for every value that `content` could hold. `levels` and `codes` are
    working space for one page and a spare group.
    """
    value_bytes = HASH_RECORD_BYTES if is_text else INT32_BYTES
    key_count = 1
    dictionary_start = dictionary_size = row = end = 0
    for page in range(pages.shape[1]):
        kind = pages[0, page]
        row_count = value_count = pages[1, page]
        levels_start = end
        end += pages[2, page]
        start = levels_start + max(0, pages[3, page])

        # A definition level is 1 for a row with a value, and 0 for a null, which has no value.
        if is_optional and kind != DICTIONARY:
            if pages[3, page] == LEVELS_IN_BODY:
                start += LENGTH_BYTES + int(int64(load_word(content, start) & LOW_HALF))
                levels_start += LENGTH_BYTES
            if start > end:
                return DAMAGED
            if not 0 < _unpack_runs(content, levels_start, start, 1, row_count, levels) <= 2:
                return DAMAGED
            level_sum = uint32(0)
            for index in range(row_count):
                level_sum = uint32(level_sum + levels[index])
            value_count = int64(level_sum)

        first_index = dictionary_start
        if kind == INDEXED_DATA:
            if value_count:
                width = int(int64(content[start]))  # The codes follow their bit width.
                if width > MAX_BIT_WIDTH:
                    return DAMAGED
                code_limit = _unpack_runs(content, start + 1, end, width, value_count, codes)
                if not 0 < code_limit <= dictionary_size:
                    return DAMAGED
        else:
            if value_count * value_bytes != end - start:
                return DAMAGED
            first_index = key_count
            key_count += value_count
            if not _read_plain(content, start, is_text, zero_key, keys[first_index:key_count]):
                return DAMAGED
            if kind == DICTIONARY:
                dictionary_start = first_index
                dictionary_size = value_count
                continue
            for index in range(value_count):
                codes[index] = index

        page_indices = indices[row:]
        if value_count == row_count:
            for index in range(row_count):
                page_indices[index] = codes[index] + uint32(first_index)
        else:
            # Multiplying by the level gives a null the index 0, without a branch.
            next_code = uint64(0)
            for index in range(row_count):
                level = levels[index]
                page_indices[index] = (codes[next_code] + uint32(first_index)) * level
                next_code += uint64(level)
        row += row_count
    return key_count

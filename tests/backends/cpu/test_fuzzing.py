"""The parsers agree with the plain reader on random and damaged input.

`make fuzz` runs more seeds, with bounds checks on.
"""

import bz2
import contextlib
import gzip
import lzma
import random

import pyarrow as pa
import pytest

from clickmill import DataError
from clickmill.arrays import Block
from clickmill.criteo import CRITEO
from clickmill.sources.parquet.columns import fill_rows
from tests.support import plain_reader
from tests.support.fuzzing import SEEDS
from tests.support.lines import (
    CELLS,
    PIECES,
    ROWS,
    assert_like_plain_reader,
    check_damaged_text,
    check_every_byte,
    check_exponents,
    damaged,
    spelled,
)
from tests.support.oracle import NAMES
from tests.support.reading import block_rows, keys_of, read
from tests.support.rows import as_table, as_text, write, write_parquet, zipped


def test_two_short_lines_are_not_taken_for_one_row():
    line = as_text(ROWS[:1])
    text = line + line.replace(b"\t", b"\n", 1) + line
    assert assert_like_plain_reader(text, b"\t", NAMES) == (2, 2)


def test_every_byte_at_every_position_is_parsed_like_the_plain_reader():
    check_every_byte()


def test_numbers_with_exponents_are_parsed_like_the_plain_reader():
    check_exponents()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_text_is_read_like_the_plain_reader(seed):
    check_damaged_text(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_arrow_strings_are_read_like_the_plain_reader(seed):
    chance = random.Random(seed)
    for _ in range(300):
        cells = [
            damaged(spelled(row["C1"], "C1", chance), chance, PIECES[:25])
            for row in chance.sample(CELLS, chance.choice([1, 2, 50]))
        ]
        block, short_hashes = Block.empty(CRITEO, len(cells), labelled=False), chance.random() < 0.5
        batch = pa.record_batch({"C1": pa.array([b"x", *cells], pa.binary())[1:]})
        faults = fill_rows(block, 0, batch, {13: "C1"}, CRITEO, short_hashes=short_hashes)
        for row, cell in enumerate(cells):
            expected = None
            with contextlib.suppress(plain_reader.BadCellError):
                expected = plain_reader.cell_key("C", cell, short_hashes)
            assert (None if faults and faults[13][row] else block_rows(block)[row][13]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_files_are_read_right_or_refused(seed, tmp_path):
    """This also covers format detection and decompression.

    A compressed file that is not refused must give the original rows.
    """
    chance, rows, refused = random.Random(seed), ROWS[:40], 0
    text = as_text(rows)
    parquet = write_parquet(tmp_path / "whole", as_table(rows), write_page_checksum=True)
    packed = [gzip.compress(text), bz2.compress(text), lzma.compress(text), zipped({"day": text})]
    for _ in range(300):
        original = chance.choice(
            [text, text, rows.to_csv().encode(), parquet.read_bytes(), *packed]
        )
        content = damaged(original, chance, PIECES[:25])
        try:
            found = read(write(tmp_path / "day", content), chance.choice([7, 1000]))
        except DataError:
            refused += 1
            continue
        if original in packed or content == original:
            assert found == keys_of(rows)
        elif original is text:
            lines = plain_reader.read_lines(content.replace(b"\r\n", b"\n"), b"\t", NAMES)
            expected = [row and list(row.values()) for _, row in lines]
            is_ambiguous = b"\r" in content or len(expected) < 2 or None in expected[:1]
            assert found == expected or is_ambiguous
    assert 100 < refused < 290

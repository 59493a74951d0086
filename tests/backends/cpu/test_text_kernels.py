"""The kernels for users' own logs agree with plain Python on random bytes."""

import csv
import io

import numpy as np
import pyarrow as pa
import pytest

from clickmill.backends import host
from clickmill.backends.text import TEXT_PADDING, RecordRules
from clickmill.storage.arrow import buffers_to_arrow, text_buffers


def random_texts(seed, alphabet):
    random = np.random.default_rng(seed)
    count, longest = random.choice([0, 1, 9, 6000]), random.choice([1, 4, 20])
    letters = np.frombuffer(alphabet, np.uint8)
    return [random.choice(letters, random.integers(longest + 1)).tobytes() for _ in range(count)]


def buffers_of(texts):
    return text_buffers(pa.array([b"skipped", *texts], pa.large_binary())[1:])


@pytest.mark.parametrize("seed", range(12))
def test_texts_are_indexed_sorted_and_found(seed):
    texts = random_texts(seed, b"ab\0\xff")
    first_rows, indices = host().index_texts(buffers_of(texts))
    distinct = [texts[row] for row in first_rows]
    assert distinct == list(dict.fromkeys(texts))
    assert [distinct[index - 1] for index in indices] == texts

    keys = host().hash_texts(buffers_of(texts)) % np.uint32(500)  # Many texts now share a key.
    order, ranks = host().sort_texts(keys, buffers_of(texts))
    assert sorted(texts[row] for row in order) == sorted(distinct)
    assert [texts[row] for row in host().take_indices(order, ranks)] == texts
    known = order[::2]
    position_of = {texts[row]: position for position, row in enumerate(known)}
    found = host().find_texts(keys[known], buffers_of(position_of), keys, buffers_of(texts))
    assert found.tolist() == [position_of.get(text, -1) for text in texts]


@pytest.mark.parametrize("seed", range(12))
def test_lists_are_split_and_shortened(seed):
    texts = random_texts(seed, b"ab^")
    offsets, items = host().split_texts(buffers_of(texts), ord("^"))
    lists = pa.LargeListArray.from_arrays(offsets, buffers_to_arrow(*items)).to_pylist()
    assert lists == [text.decode().split("^") for text in texts]

    sizes = np.diff(items.offsets).astype(np.uint32)
    kept, lengths = host().keep_last_items(sizes, np.diff(offsets), np.arange(21) > 0, 2)
    expected = [[len(item) for item in each if item][-2:] for each in lists]
    assert lengths.tolist() == list(map(len, expected))
    assert kept.tolist() == [size for each in expected for size in each]


@pytest.mark.parametrize("seed", range(12))
def test_records_end_where_the_csv_module_ends_them(seed):
    text = b"".join(random_texts(seed, b'aa,," \n\r')) + b'a,",a\n'
    padded = np.frombuffer(text + bytes(TEXT_PADDING), np.uint8)
    records = host().find_records(padded, len(text), RecordRules(b",", b'"'), 10**6, is_last=True)
    reader = csv.reader(io.StringIO(text.decode(), newline=""), skipinitialspace=True)
    lines = [reader.line_num for _ in reader]
    # The module also returns a last record whose quote is never closed.
    assert records.lines.tolist() in (lines, lines[:-1])


@pytest.mark.parametrize("seed", range(12))
def test_moved_quotes_give_the_cells_that_skipping_spaces_does(seed):
    def cells(text, **options):
        rows = csv.reader(io.StringIO(text.decode(), newline=""), **options)
        return [[cell.lstrip(" ") for cell in row] for row in rows]

    text = b"".join(random_texts(seed, b'a,,"  \n')) + b'a, " a"\n'
    moved = host().move_quotes(text, RecordRules(b",", b'"')).tobytes()
    assert cells(moved) == cells(text, skipinitialspace=True)

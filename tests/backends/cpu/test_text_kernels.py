"""The kernels for users' own logs agree with plain Python on random bytes."""

import csv
import io
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pytest

from clickmill.backends import host
from clickmill.backends.cpu.counting import lists as list_kernels
from clickmill.backends.cpu.counting import text_index
from clickmill.backends.text import TEXT_PADDING, RecordRules
from clickmill.storage.arrow import buffers_to_arrow, text_buffers


def random_texts(seed, alphabet):
    random = np.random.default_rng(seed)
    count, longest = random.choice([0, 1, 9, 6000]), random.choice([1, 4, 20])
    letters = np.frombuffer(alphabet, np.uint8)
    return [random.choice(letters, random.integers(longest + 1)).tobytes() for _ in range(count)]


def buffers_of(texts):
    return text_buffers(pa.array([b"skipped", *texts], pa.large_binary())[1:])


def chunks_of(texts, data_type):
    cuts = 0, len(texts) // 3, len(texts) // 3, len(texts)
    column = pa.array(texts, data_type)
    return [text_buffers(column[start:stop]) for start, stop in pairwise(cuts)]


def as_list(buffers):
    return buffers_to_arrow(*buffers).view(pa.large_binary()).to_pylist()


@pytest.mark.parametrize("seed", range(12))
def test_texts_are_indexed_exactly_even_if_their_hashes_collide(seed, monkeypatch):
    # The low bytes are those that the word of a shorter text ends in.
    texts = random_texts(seed, b"a\0\x08\x09\xff" if seed % 2 else b"\0\x08")
    if seed % 3:
        monkeypatch.setattr(text_index, "HASH_MASK", 7)
    distinct, indices = host().index_texts(chunks_of(texts, pa.binary()))
    index_of = {text: index for index, text in enumerate(dict.fromkeys(texts), 1)}
    assert as_list(distinct) == list(index_of)
    assert indices.tolist() == [index_of[text] for text in texts]


def test_the_index_grows_beyond_the_cache():
    numbers = np.random.default_rng(0).integers(60_000, size=200_000) * 9973
    texts = pa.array(numbers).cast(pa.large_string())
    distinct, indices = host().index_texts([text_buffers(texts)])
    expected = texts.dictionary_encode()
    assert buffers_to_arrow(*distinct) == expected.dictionary
    np.testing.assert_array_equal(indices - 1, expected.indices)


@pytest.mark.parametrize("seed", range(12))
def test_texts_are_sorted_taken_and_found(seed):
    texts = random_texts(seed, b"ab\0\xff")
    distinct = set(texts)
    words = [int.from_bytes(text[:8].ljust(8, b"\0"), "big") for text in texts]
    assert host().leading_words(buffers_of(texts)).tolist() == words

    keys = host().hash_texts(buffers_of(texts)) % np.uint32(500)  # Many texts now share a key.
    order, ranks = host().sort_texts(keys, buffers_of(texts))
    assert sorted(texts[row] for row in order) == sorted(distinct)
    assert [texts[row] for row in host().take_indices(order, ranks)] == texts
    assert as_list(host().take_texts(buffers_of(texts), order)) == [texts[row] for row in order]
    values = np.arange(len(texts))
    sums = host().sum_by_rank(ranks, values, len(order))
    np.testing.assert_array_equal(sums, np.bincount(ranks, values))
    known = order[::2]
    position_of = {texts[row]: position for position, row in enumerate(known)}
    found = host().find_texts(keys[known], buffers_of(position_of), keys, buffers_of(texts))
    assert found.tolist() == [position_of.get(text, -1) for text in texts]
    ascending = [texts[row] for row in order]
    found = host().find_texts(
        keys[known], buffers_of(position_of), keys[order], buffers_of(ascending)
    )
    assert found.tolist() == [position_of.get(text, -1) for text in ascending]


@pytest.mark.parametrize("seed", range(12))
def test_lists_are_split_and_shortened(seed, monkeypatch):
    monkeypatch.setattr(list_kernels, "BATCH_ROWS", 1000)
    texts = [text * (1 + len(text) % 7) for text in random_texts(seed, b"ab^")]
    lists = [text.split(b"^") for text in texts]
    max_length = seed % 3
    chunks = chunks_of(texts, pa.binary())
    distinct, indices, lengths = host().index_items(chunks, ord("^"), max_length)
    last_items = [[item for item in each if item][-max_length:] for each in lists]
    items = as_list(distinct)
    assert lengths.tolist() == list(map(len, last_items))
    assert [items[index - 1] for index in indices] == list(chain(*last_items))

    sizes = np.array(list(map(len, chain(*lists))), np.uint32)
    lengths = np.array(list(map(len, lists)), np.int32)
    kept, lengths = host().keep_last_items(sizes, lengths, np.arange(200) > 0, 2)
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

"""Each step of the GPU backend, against the CPU's or a plain calculation."""

import gc

import numpy as np
import pytest

from clickmill import DataError
from clickmill.backends import CPU, UnusualChunkError, backend, host, parity, using
from clickmill.schema import CRITEO, LABEL_ROLE, MAX_LINE_BYTES, Assignment, Counts
from tests.support import lines
from tests.support.oracle import NAMES
from tests.support.reading import block_rows, keys_of, read
from tests.support.rows import as_text, make_rows, write, write_gzip


def on_both(step):
    with using(CPU):
        expected = step()
    return step(), expected


def test_comparison_finds_no_difference(many_rows, monkeypatch):
    """At the size and with the steps that a GPU with cuDF gets."""
    monkeypatch.setattr(parity, "is_simulated", lambda: False)
    monkeypatch.setattr(parity, "libraries", lambda: ["cuDF"])
    differences = parity.compare()
    assert len(differences) == 8
    assert not any(differences.values()), differences


@pytest.mark.parametrize(
    ("function", "fault", "step", "words"),
    [
        ("look_up", lambda ids: ids + 1, "look up", "the ids differs"),
        ("nearest", lambda pair: (pair[0], pair[1] + np.float32(1e-3)), "KMeans", "distances"),
        ("merge_counts", lambda counts: counts[1:], "merge counts", "another size"),
        ("code_columns", lambda columns: reversed(list(columns)), "count", "I1's keys"),
        ("load_text", lambda _: 1 / 0, "parse text", "ZeroDivisionError"),
    ],
)
def test_comparison_names_a_planted_fault(many_rows, monkeypatch, function, fault, step, words):
    from clickmill.backends.gpu import backend as gpu

    right = getattr(gpu, function)
    monkeypatch.setattr(gpu, function, lambda *given: fault(right(*given)))
    assert words in parity.compare()[step]


@pytest.mark.slow
def test_every_byte_in_every_place_is_judged_like_the_plain_reader(many_rows, on_gpu):
    lines.check_every_byte()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_damaged_text_is_read_like_the_plain_reader(many_rows, on_gpu, seed):
    lines.check_damaged_text(seed)


@pytest.mark.parametrize("length", [MAX_LINE_BYTES - 1, MAX_LINE_BYTES, 30 * MAX_LINE_BYTES])
def test_long_lines_end_as_on_the_cpu(many_rows, on_gpu, tmp_path, length):
    text = as_text(make_rows(3000))
    first = text.partition(b"\n")[0]
    path = write(tmp_path / "day", text + first.rjust(length) + b"\n" + text)

    def outcome():
        try:
            return read(path)
        except DataError as error:
            return str(error)

    found, expected = on_both(outcome)
    assert found == expected
    assert isinstance(found, list) == (length < MAX_LINE_BYTES)


def test_lines_that_straddle_the_two_buffers_stay_whole(many_rows, on_gpu, tmp_path, monkeypatch):
    from clickmill.backends.gpu import text

    monkeypatch.setattr(text, "BUFFER_BYTES", 1 << 20)
    rows = make_rows(12_000)
    assert read(write_gzip(tmp_path / "day.gz", rows), 5000, spare_core=True) == keys_of(rows)


@pytest.mark.parametrize("rows", [1, 8, 9, 70_001])
def test_counts_and_codes_are_the_cpus_byte_for_byte(many_rows, on_gpu, monkeypatch, rows):
    from clickmill.backends.gpu import columns, counting, device

    monkeypatch.setattr(counting, "SORT_CELLS", 3 * rows)
    random = np.random.default_rng(rows)
    keys = np.stack([random.integers(0, top, rows, np.uint32) for top in (1, 2, 300, 2**32) * 2])
    keys[3, -1] = 2**32 - 1
    missing = random.random(keys.shape) < np.array([0, 0, 0, 0, 1, 0.5, 0.5, 0.1])[:, None]
    labels = random.integers(0, 2, rows, np.uint8)
    found, expected = on_both(lambda: list(backend().code_columns(keys, missing, labels)))
    for index, (column, wanted) in enumerate(zip(found, expected, strict=True)):
        for part, right in (column.counts, wanted.counts), (column.codes, wanted.codes):
            for name, value in vars(right).items():
                assert type(vars(part)[name]) is type(value)
                np.testing.assert_array_equal(vars(part)[name], value, strict=True)
        values = np.append(column.counts.keys, np.uint32(7)).view(np.int32)
        cells = np.where(missing[index], np.uint32(7), keys[index]).view(np.int32)
        expanded = device.to_host(columns.expanded(values, column.codes))
        np.testing.assert_array_equal(expanded, cells, strict=True)


def test_merging_keeps_counts_beyond_32_bits(on_gpu):
    big = Counts(np.array([0, 2**32 - 1], np.uint32), np.array([2**32, 4]), np.array([2**31, 1]))
    small = Counts(np.array([0, 5], np.uint32), *[np.array([255, 2], np.uint8)] * 2)
    merged = backend().merge_counts([big, small, big, small])
    assert merged.keys.tolist() == [0, 5, 2**32 - 1]
    assert merged.rows.tolist() == [2**33 + 510, 4, 8]
    assert merged.clicks.tolist() == [2**32 + 510, 4, 2]


def decoded(rows, **changes):
    """Columns as cuDF's documentation describes them, with rubbish in the place of each null."""
    from clickmill.backends.gpu.columns import Decoded
    from clickmill.backends.gpu.device import to_device

    columns = {}
    for role, name in enumerate(NAMES, LABEL_ROLE):
        cells, nulls = rows[name], rows[name].isna().to_numpy()
        if name in CRITEO.categorical:
            words = np.array([int(cell, 16) for cell in cells.fillna("abc")], np.uint32)
            arrays = {"lengths": np.where(nulls, 3, 8), "is_hex": ~nulls}
        else:
            words, arrays = cells.fillna(99).to_numpy(np.int32).view(np.uint32), {}
        arrays |= {"words": words.copy(), "nulls": nulls.copy()}
        for part, value in changes.get(name, {}).items():
            arrays[part][0] = value
        columns[role] = Decoded(**{part: to_device(array) for part, array in arrays.items()})
    return columns


def test_decoded_columns_become_a_block_only_if_faultless(on_gpu):
    from clickmill.backends.gpu.columns import checked_block

    rows = make_rows(50)
    assert block_rows(checked_block(decoded(rows), 50)) == keys_of(rows)
    empty = {"nulls": False, "lengths": 0, "is_hex": False}
    assert block_rows(checked_block(decoded(rows, C3=empty), 50))[0][16] == -1
    faults = [{"label": {"words": 2}}, {"label": {"nulls": True}}]
    faults += [{"C3": {"lengths": 7}}, {"C3": {"lengths": 9}}, {"C3": {"is_hex": False}}]
    for fault in faults:
        with pytest.raises(UnusualChunkError):
            checked_block(decoded(rows, **fault), 50)


@pytest.mark.parametrize(("size", "columns", "k"), [(1, 1, 1), (33, 8, 3), (9000, 13, 300)])
def test_kmeans_kernels_equal_numpy(many_rows, on_gpu, size, columns, k):
    from clickmill.backends.gpu import device, kmeans

    random = np.random.default_rng(size)
    # Whole numbers are exact in any order of adding, and put many rows between two centres.
    rows = random.integers(-9, 9, (size, columns)).astype(np.float32)
    centres, tiles = random.integers(-3, 3, (k, columns)).astype(float), host().tile(rows.T)
    distances = np.stack([((rows - centre) ** 2).sum(axis=1) for centre in centres])
    closest, state = distances.argmin(axis=0), Assignment.blank(tiles.room, centres)
    steps = np.column_stack([(rows.astype(np.int64) - 1) * 2**40, np.ones(size, np.int64)])
    for given in tiles, backend().hold(tiles):
        backend().assign(given, centres, state, np.array([[1.0] * columns, [2.0**40] * columns]))
        np.testing.assert_array_equal(state.sums, [steps[closest == c].sum(0) for c in range(k)])
        labels, squares = backend().nearest(given, centres)
        np.testing.assert_array_equal(labels, closest)
        np.testing.assert_array_equal(squares, distances.min(axis=0))
    table = device.to_host(kmeans.as_table([tiles, given]))
    np.testing.assert_array_equal(table, np.concatenate([rows, rows]), strict=True)


def test_rows_are_held_while_there_is_room_and_streamed_after(on_gpu, monkeypatch):
    from clickmill.backends.gpu import device, kmeans

    gc.collect()
    tiles = host().tile(np.zeros((4, 320), np.float32))
    share = 2.5 * tiles.values.nbytes / device.own_gpu().memory_bytes
    monkeypatch.setattr(kmeans, "HELD_SHARE", share)
    held = [backend().hold(tiles) for _ in range(3)]
    assert [each is tiles for each in held] == [False, False, True]
    del held
    assert backend().hold(tiles) is not tiles

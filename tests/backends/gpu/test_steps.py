"""Each step of the GPU backend agrees with the CPU backend or with a plain calculation."""

import io
import os
import pickle
import queue
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from clickmill.arrays import Block
from clickmill.backends import GPU, BackendSettings, host, parity
from clickmill.backends.cpu.parquet import writer
from clickmill.backends.gpu import counting, kmeans, text
from clickmill.backends.gpu.backend import GpuBackend
from clickmill.backends.gpu.device import PINNED_BYTES
from clickmill.backends.steps import OutputColumn, Position, RejectedLine
from clickmill.schema import LABEL_ROLE, MAX_LINE_BYTES, LineRules, Schema

SMALL = Schema("clicked", ("price", "age"), ("user", "item", "site"), ())
RULES = LineRules(b",", (2, LABEL_ROLE, 0, 1, 3, 4), pad_short_rows=True)


def random_block(rows, distinct, missing_shares, seed=0):
    random = np.random.default_rng(seed)
    keys = np.stack([random.integers(2**32 - n, 2**32, rows, np.uint32) for n in distinct])
    missing = random.random(keys.shape) < np.array(missing_shares)[:, None]
    return Block(random.integers(0, 2, rows, np.uint8), keys, missing, labelled=True)


def counted(backend, rows):
    """Returns all that counting gives, in a form that compares with ==."""
    part = backend.count(rows, SMALL, first_rows=True)
    columns = [
        (
            [array.tolist() for array in vars(column.counts).values() if array is not None],
            backend.codes_to_host(column.codes).packed.tobytes(),
            column.first_null,
        )
        for column in part.columns
    ]
    return part.clicks, part.products.tolist(), part.missing_together.tolist(), columns


def parsed(backend, content, part_rows):
    position, found = Position(), []
    stream = io.BytesIO(content)
    for item in backend.read_text(stream, SMALL, RULES, part_rows, position, lambda _: False):
        is_line = isinstance(item, RejectedLine)
        found.append((position.lines, item.text) if is_line else counted(backend, item))
    return found, position


def test_comparison_finds_no_difference():
    differences = parity.compare(BackendSettings(GPU), parity.CUPY_STEPS)
    assert differences == dict.fromkeys(parity.CUPY_STEPS)


@pytest.mark.parametrize(
    ("owner", "function", "fault", "step", "words"),
    [
        (text.DeviceLineParser, "load", lambda _: 1 / 0, parity.PARSE, "ZeroDivisionError"),
        (
            counting,
            "sum_cross_products",
            lambda sums: (sums[0] + 1, sums[1]),
            parity.COUNT,
            "products",
        ),
        (GpuBackend, "write_parquet", lambda buffers: list(buffers)[1:], parity.WRITE, "size"),
        (kmeans.DeviceLloydPass, "sums", lambda sums: sums[::-1], parity.KMEANS, "first pass"),
    ],
)
def test_comparison_names_a_planted_fault(monkeypatch, owner, function, fault, step, words):
    right = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *given: fault(right(*given)))
    assert words in parity.compare(BackendSettings(GPU), [step])[step]


def test_another_schema_goes_from_text_to_parquet(gpu):
    content = b"0000000b,1,5,,0000000a,\n0000000b,0,-2,7,ffffffff,0000000c\n0000000a,0,5\n"
    for backend in host(), gpu:
        [rows] = backend.read_text(
            io.BytesIO(content), SMALL, RULES, 9, Position(), lambda _: False
        )
        columns = list(backend.count(rows, SMALL, first_rows=False).columns)
        outputs = [
            OutputColumn(name, name, column.counts.keys ^ np.uint32(zero_key), is_optional=True)
            for name, zero_key, column in zip(
                [*SMALL.features, SMALL.label], [2**31, 2**31, 0, 0, 0, 0], columns, strict=True
            )
        ]
        buffers = backend.write_parquet([c.codes for c in columns], SMALL, outputs, {"a": "b"})
        assert pq.read_table(io.BytesIO(b"".join(buffers))).to_pydict() == {
            "price": [5, 2**32 - 2, 5],
            "age": [None, 7, None],
            "user": [11, 11, 10],
            "item": [10, 2**32 - 1, None],
            "site": [None, 12, None],
            "clicked": [1, 0, 0],
        }


def test_every_byte_at_every_position_is_parsed_like_the_plain_reader(gpu):
    pytest.importorskip("pandas")
    from tests.support import lines

    lines.check_every_byte()


@pytest.mark.slow
@pytest.mark.gpu_check
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_damaged_text_is_read_like_the_plain_reader(gpu, seed):
    pytest.importorskip("pandas")
    from tests.support import lines

    lines.check_damaged_text(seed)


@pytest.mark.parametrize("part_rows", [1, 7, 1000])
def test_blank_short_and_bad_lines_may_fall_on_the_edge_of_a_part(gpu, part_rows):
    kinds = [b"%08x,1,%d,2,0000000a,", b"%08x,0,%d", b" " * 3, b"%08x,2,%d,,,", b"%08x,1,%d,,,,"]
    chosen = np.random.default_rng(part_rows).choice(5, 60, p=[0.3, 0.2, 0.2, 0.2, 0.1])
    lines = [kinds[k] % (n, n) if k != 2 else kinds[k] for n, k in enumerate(chosen.tolist())]
    content = b"\n".join(lines)
    assert parsed(gpu, content, part_rows) == parsed(host(), content, part_rows)


@pytest.mark.parametrize("length", [MAX_LINE_BYTES - 1, MAX_LINE_BYTES])
def test_line_that_is_too_long_is_refused(gpu, length):
    line = b"0000000b,1,5,,0000000a,"
    content = b"\n".join([line, line.rjust(length), line, b""])
    items, _ = found = parsed(gpu, content, 10)
    assert found == parsed(host(), content, 10)
    assert len(items) == (1 if length < MAX_LINE_BYTES else 2)


def test_lines_that_straddle_two_buffers_stay_whole(gpu):
    content = b"".join(b"%08x,1,%d,,%s,\n" % (n, n, b" " * 1000) for n in range(20_000))
    assert len(content) > 2 * PINNED_BYTES
    assert parsed(gpu, content, 9000) == parsed(host(), content, 9000)


@pytest.mark.parametrize("rows", [1, 8, 9, 33, 70_001])
def test_counts_and_codes_are_the_cpus(gpu, rows):
    block = random_block(rows, [1, 300, 2, 2**32, 70], [0, 0.5, 1, 0.1, 0.5], seed=rows)
    assert counted(gpu, gpu.from_host(block)) == counted(host(), block)


@pytest.mark.parametrize("label", [0, 1])
def test_part_with_one_label_has_the_cpus_codes(gpu, label):
    block = random_block(50, [3] * 5, [0] * 5)
    block.labels[:] = label
    assert counted(gpu, gpu.from_host(block)) == counted(host(), block)


@pytest.mark.parametrize(("max_probes", "tables"), [(counting.MAX_PROBES, 3), (1, 9)])
def test_more_values_than_the_table_holds_are_counted_exactly(gpu, monkeypatch, max_probes, tables):
    """The table has 65,536 entries, for about 100,000 values."""
    tried, right = [], counting._try_to_count
    monkeypatch.setattr(counting, "MAX_PROBES", max_probes)
    monkeypatch.setattr(counting, "_try_to_count", lambda *a: tried.append(a[3]) or right(*a))
    block = random_block(20_000, [2**32] * 5, [0, 0, 0.2, 0.2, 0.2])
    assert counted(gpu, gpu.from_host(block)) == counted(host(), block)
    assert len(tried) == tables


@pytest.mark.parametrize("rows", [1, 131_072, 131_073, 900_001])
def test_parquet_has_the_cpus_bytes(gpu, rows):
    """The largest file needs the pinned buffer more than once, and one page has only nulls."""
    block = random_block(rows, [1, 2**32, 300, 2**32, 70], [0, 0, 1, 0.1, 0.5])
    block.missing[4, :131_072] = True

    def written(backend, codes):
        outputs = [
            OutputColumn(
                f"{name} {is_optional}", name, values[: len(values) - is_optional], is_optional
            )
            for name, column in zip(SMALL.features, on_cpu, strict=False)
            for values in [np.arange(len(column.counts) + 1, dtype=np.int32) // 2]
            for is_optional in (False, True)
        ]
        return b"".join(backend.write_parquet(codes, SMALL, outputs, {"a": "b"}))

    on_cpu = list(host().count(block, SMALL, first_rows=False).columns)
    on_gpu = gpu.count(gpu.from_host(block), SMALL, first_rows=False).columns
    expected = written(host(), [column.codes for column in on_cpu])
    assert written(gpu, [column.codes for column in on_gpu]) == expected
    assert written(gpu, [column.codes for column in on_cpu]) == expected


@pytest.mark.parametrize(("size", "columns", "k"), [(1, 1, 1), (33, 8, 3), (9001, 13, 300)])
def test_kmeans_kernels_equal_numpy(gpu, size, columns, k):
    random = np.random.default_rng(size)
    # Sums of integers are exact in any order, and many rows tie between two centers.
    rows = random.integers(-9, 9, (size, columns)).astype(np.float32)
    steps = np.column_stack([(rows.astype(np.int64) - 1) * 2**40, np.ones(size, np.int64)])
    on_host = host().matrix(host().tile(rows.T))
    grid = np.repeat(np.array([[1.0], [2.0**40]]), columns, axis=1)
    matrix, state = gpu.cache_matrix(on_host), None
    for _ in range(3):
        centers = random.integers(-3, 3, (k, columns)).astype(float)
        squares = np.stack([((rows - center) ** 2).sum(axis=1) for center in centers])
        closest, least = squares.argmin(axis=0), squares.min(axis=0)
        lloyd = gpu.lloyd_pass(centers, grid)
        state = lloyd.update(matrix, state)
        lloyd.add(gpu.load_matrix(on_host))
        expected = [2 * steps[closest == cluster].sum(axis=0) for cluster in range(k)]
        np.testing.assert_array_equal(lloyd.sums(), expected)
    nearest, chosen = matrix.nearest(centers), random.random(size) < 0.3
    np.testing.assert_array_equal(nearest.labels(), closest)
    np.testing.assert_array_equal(nearest.sizes(chosen), np.bincount(closest[chosen], minlength=k))
    np.testing.assert_allclose(nearest.distance_sums(), np.bincount(closest, least**0.5, k), 1e-12)
    assert nearest.inertia() == least.sum()
    far = np.argsort(-least, kind="stable")[:20]
    np.testing.assert_array_equal(nearest.farthest(20), [far, least[far], closest[far]])
    np.testing.assert_array_equal(matrix.take(far), rows[far], strict=True)
    table = gpu.device.download(kmeans.as_table([on_host, matrix], gpu.load_matrix))
    np.testing.assert_array_equal(table, np.concatenate([rows, rows]), strict=True)


def test_rows_that_dask_moves_arrive_in_host_memory(gpu):
    rows = np.arange(99, dtype=np.float32).reshape(33, 3)
    moved = pickle.loads(pickle.dumps(gpu.cache_matrix(host().matrix(host().tile(rows.T)))))
    assert gpu.load_matrix(moved) is not moved
    np.testing.assert_array_equal(moved.take(np.arange(33)), rows)


def test_rows_are_cached_while_there_is_room(is_real):
    matrix = host().matrix(host().tile(np.zeros((4, 320), np.float32)))
    gpu = BackendSettings(GPU, device_memory_limit=2 * 5 * 320 * 4 * 5 // 2).load()
    with gpu.task_context():
        held = [gpu.cache_matrix(matrix) for _ in range(3)]
        assert [each is not None for each in held] == [True, True, False]
        del held
        assert gpu.cache_matrix(matrix)
    assert gpu.end_job() == ["Rows that did not fit the GPU's memory were sent to it in each pass."]


def test_jobs_in_one_process_keep_their_own_parts_and_fallbacks(is_real):
    """The limit has room for two parts. Another job's parts are evicted only when it is full."""
    block = random_block(8000, [2] * 5, [0] * 5)
    first, second = (BackendSettings(GPU, 0, 2 * 14_000, job).load() for job in ("first", "second"))

    def hold(gpu, name):
        with gpu.task_context():
            columns = gpu.count(gpu.from_host(block), SMALL, first_rows=False).columns
            return gpu.cache_codes(name, [column.codes for column in columns])

    assert (hold(first, "a"), hold(second, "b")) == (True, True)
    assert (first.cached_parts(), second.cached_parts()) == (["a"], ["b"])
    assert (hold(second, "c"), hold(second, "d")) == (True, False)
    assert (first.cached_parts(), second.cached_parts()) == ([], ["b", "c"])
    assert not any("scratch files" in sentence for sentence in first.end_job())
    assert second.cached_parts() == ["b", "c"]
    assert any("scratch files" in sentence for sentence in second.end_job())
    assert hold(second, "late")
    assert BackendSettings(GPU, 0, 2 * 14_000, "second").load().cached_parts() == []


@pytest.mark.parametrize(("cores", "uses_threads"), [(1, False), (2, True)])
def test_idle_cores_compress_pages(gpu, monkeypatch, cores, uses_threads):
    threads, right = set(), writer.data_page
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr(
        writer, "data_page", lambda *given: threads.add(threading.get_ident()) or right(*given)
    )
    block = random_block(100, [9] * 5, [0] * 5)
    columns = gpu.count(gpu.from_host(block), SMALL, first_rows=False).columns
    outputs = [OutputColumn("user", "user", np.arange(9, dtype=np.int32))]
    list(gpu.write_parquet([column.codes for column in columns], SMALL, outputs, {"a": "b"}))
    assert (threads != {threading.get_ident()}) == uses_threads


@pytest.mark.parametrize(("part_rows", "admitted"), [(800_000, 2), (1_000_000, 1), (10**8, 1)])
def test_tasks_wait_for_room_on_the_gpu(is_real, part_rows, admitted):
    gpu = BackendSettings(GPU, 0, 4_000_000_000, "waiting", part_rows).load()
    entered, may_end = queue.SimpleQueue(), threading.Event()

    def task():
        with gpu.task_context():
            entered.put(None)
            may_end.wait()

    threads = [threading.Thread(target=task, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(admitted):
        entered.get(timeout=60)
    with pytest.raises(queue.Empty):
        entered.get(timeout=0.2)
    may_end.set()
    for thread in threads:
        thread.join()
    assert entered.qsize() == len(threads) - admitted

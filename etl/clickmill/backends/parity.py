"""This module runs a small sample through each step of both backends, and reports differences.

A job does so before it trusts a GPU with any rows, and `clickmill doctor` does so for every step.
"""

import io
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import DENSE_ZERO_KEY, KEY_SPACE, Array, Block, dense_values
from clickmill.backends import BackendSettings, host
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.gpu.devices import first_line
from clickmill.backends.gpu.environment import libraries
from clickmill.backends.steps import (
    COUNT,
    KMEANS,
    PARSE,
    READ,
    WRITE,
    Backend,
    OutputColumn,
    Position,
    RejectedLine,
    RowGroups,
    Rows,
)
from clickmill.criteo import CRITEO
from clickmill.errors import ResourceError
from clickmill.schema import LABEL_ROLE, LineRules
from clickmill.units import format_count

CUPY_STEPS = PARSE, COUNT, WRITE, KMEANS
"""These steps need no GPU library but CuPy."""
SAMPLE_ROWS = 5003
"""This fills several blocks of GPU threads, but not the last tile or the last group of codes."""
FLOAT_TOLERANCE = 1e-5
"""Floats may differ by this much, both relatively and absolutely."""
CENTER_COUNT = 5
MISSING_FRACTION = 0.2
CLICK_FRACTION = 0.3
NULLABLE_EVERY = 19
"""One in this many columns is written as nullable, which covers both types of column."""

_RULES = LineRules(b"\t", (LABEL_ROLE, *range(len(CRITEO.features))), pad_short_rows=True)
_UNUSUAL_LINES = [
    b'1\t+5\t"7.0"\t NA \t-2147483648' + b"\t" * 10 + b"0xAb\tFFFFFFFF\r",
    b"0\t1.2E+05\t-2,147483648e9\t1200e-2\t5,0",
    b"0\t1.25E+01",
    b" ",
    b"0\t2147483648",
    b"2\t1",
    b"1" + b"\t" * 14 + b"1234567g",
    b"0" + b"\t" * 40,
]
"""These lines need the parser's slow path, or must be rejected."""

Results = dict[str, Array]
"""The arrays that a step produced. Each name is the subject of a message if its array differs."""
StepRunner = Callable[[Backend, Block], Results]
"""A function that runs one step of a backend on the sample."""


def compare(settings: BackendSettings, names: Collection[str]) -> dict[str, str | None]:
    """Returns, for each named step, how the GPU differs from the CPU, or None if they agree.

    It raises ResourceError if the GPU is full or broken, since that is not a difference.
    """
    runners: dict[str, StepRunner] = {
        PARSE: _run_parse,
        COUNT: _run_count,
        WRITE: _run_write,
        KMEANS: _run_kmeans,
        READ: _run_read,
    }
    block = _sample_block(SAMPLE_ROWS)
    return {name: _find_difference(runners[name], settings, block) for name in names}


def diagnose(settings: BackendSettings) -> dict[str, str | None]:
    """Compares every step that this machine can run, and reports a ResourceError as a result."""
    names = list(CUPY_STEPS)
    if "cuDF" in libraries():
        names.append(READ)
    differences: dict[str, str | None] = {}
    for name in names:
        try:
            differences |= compare(settings, [name])
        except ResourceError as error:
            differences[name] = str(error).splitlines()[0]
    return differences


def _find_difference(run: StepRunner, settings: BackendSettings, block: Block) -> str | None:
    """Runs a step on both backends, and describes the first result that differs, if any."""
    cpu_results = run(host(), block)
    try:
        gpu = settings.load()
        with gpu.task_context():
            gpu_results = run(gpu, block)
    except ResourceError:
        raise
    except Exception as error:
        return f"it failed ({first_line(error)})"
    for name, expected in cpu_results.items():
        actual = gpu_results.get(name, np.empty(0))
        if actual.shape != expected.shape:
            return f"{name} has a different size"
        if expected.dtype.kind == "f":
            is_same = np.isclose(actual, expected, FLOAT_TOLERANCE, FLOAT_TOLERANCE)
        else:
            is_same = actual == expected
        if wrong_count := int(np.count_nonzero(~is_same)):
            return f"{name} differs in {format_count(wrong_count, 'value')} of {expected.size:,}"
    return None


def _sample_block(row_count: int) -> Block:
    """Returns random rows whose later columns have more distinct values, and so wider codes."""
    random = np.random.default_rng(0)
    block = Block.empty(CRITEO, row_count, labelled=True)
    extremes = np.array([0, DENSE_ZERO_KEY - 1, DENSE_ZERO_KEY, KEY_SPACE - 1], np.uint32)
    for index, keys in enumerate(block.keys):
        others = random.integers(KEY_SPACE, size=index**3 // 8, dtype=np.uint32)
        keys[:] = random.choice(np.concatenate([extremes, others]), row_count)
    block.missing[:] = random.random(block.keys.shape) < MISSING_FRACTION
    # One column is always missing, and one never is.
    block.missing[-1] = True
    block.missing[-2] = False
    block.labels[:] = random.random(row_count) < CLICK_FRACTION
    return block


def _count_results(backend: Backend, rows: Rows) -> Results:
    """Returns the counts and codes of the rows, which determine every cell on either backend."""
    counted = backend.count(rows, CRITEO, first_rows=True)
    results = {
        "the number of clicks": np.array(counted.clicks),
        "the sum of products": counted.products,
        "the count of missing pairs": counted.missing_together,
    }
    for name, column in zip((*CRITEO.features, CRITEO.label), counted.columns, strict=True):
        for field, array in vars(column.counts).items():
            if array is not None:  # Only a column of texts has all fields.
                results[f"{name}'s array of {field}"] = array
        results[f"{name}'s array of codes"] = backend.codes_to_host(column.codes).packed
        results[f"{name}'s first missing row"] = np.array(column.first_null)
    return results


def _read_as_text(
    backend: Backend,
    block: Block,
    part_rows: int,
    position: Position,
    extra_lines: Sequence[bytes] = (),
) -> Iterator[Rows | RejectedLine]:
    """Formats the block as text, adds the extra lines near its start, and parses it."""
    lines = bytes(host().format_lines(block, CRITEO)).splitlines()
    stream = io.BytesIO(b"\n".join([*lines[:3], *extra_lines, *lines[3:], b""]))
    return backend.read_text(stream, CRITEO, _RULES, part_rows, position, lambda _: False)


def _load_rows(backend: Backend, block: Block) -> Rows:
    """Returns the block as the backend's own rows. `from_host` would record a fallback."""
    return next(_read_as_text(backend, block, len(block), Position()))


def _run_parse(backend: Backend, block: Block) -> Results:
    position = Position()
    bad_line_numbers = []
    counts: Results = {}
    for item in _read_as_text(backend, block, 2 * len(block), position, _UNUSUAL_LINES):
        if isinstance(item, RejectedLine):
            bad_line_numbers.append(position.lines)
        else:
            counts = _count_results(backend, item)
    return {
        "the list of bad lines": np.array(bad_line_numbers),
        "the last position": np.array(astuple(position)),
        **counts,
    }


def _run_count(backend: Backend, block: Block) -> Results:
    """Counts keys that are nearly all distinct, so the columns do not fit one GPU hash table."""
    keys = np.random.default_rng(0).integers(KEY_SPACE, size=block.keys.shape, dtype=np.uint32)
    distinct_block = Block(block.labels, keys, block.missing, labelled=True)
    return _count_results(backend, _load_rows(backend, distinct_block))


def _run_write(backend: Backend, block: Block) -> Results:
    """Writes a Parquet file, from codes that have passed through the backend's cache."""
    columns = list(backend.count(_load_rows(backend, block), CRITEO, first_rows=False).columns)
    outputs = []
    for index, name in enumerate(CRITEO.features):
        is_optional = index % NULLABLE_EVERY == 0
        value_count = len(columns[index].counts)
        if not is_optional:
            value_count += 1  # Missing cells need a value too.
        dtype = np.float32 if name in CRITEO.dense else np.int32
        values = np.arange(value_count).astype(dtype) // 2  # Each two codes share a value.
        outputs.append(OutputColumn(name, name, values, is_optional))
    codes = [column.codes for column in columns]
    part_name = Path("sample")
    backend.cache_codes(part_name, codes)
    cached_codes = backend.take_codes(part_name)
    buffers = backend.write_parquet(cached_codes or codes, CRITEO, outputs, {"a": "b"})
    return {"the file": np.frombuffer(b"".join(buffers), np.uint8)}


def _run_kmeans(backend: Backend, block: Block) -> Results:
    """Clusters rows that lie so close to their centers that rounding cannot change a label."""
    random = np.random.default_rng(0)
    row_count = len(block)
    column_count = len(CRITEO.dense)
    centers = random.normal(size=(CENTER_COUNT, column_count))
    rows = centers[random.integers(CENTER_COUNT, size=row_count)]
    rows += random.normal(0, 0.05, rows.shape)
    rows[[7, -1]] += [[0.3], [0.2]]  # These two are clearly the farthest from their centers.
    matrix = backend.load_matrix(host().matrix(host().tile(rows.astype(np.float32).T)))

    results = {}
    origins = [0.25] * column_count
    steps_per_unit = [2.0**40] * column_count
    state = None
    # The centers are reversed in the first pass, so that most rows change cluster in the second.
    for name, pass_centers in ("first", centers[::-1]), ("second", centers):
        lloyd = backend.lloyd_pass(pass_centers, np.array([origins, steps_per_unit]))
        state = lloyd.update(matrix, state)
        results[f"the {name} pass's array of sums"] = lloyd.sums()

    nearest = matrix.nearest(centers)
    seeding = matrix.seeding(np.ones(row_count, np.float32))
    chosen = [seeding.add_best(np.array(candidates)) for candidates in ([0], [1, 7, 20, 30])]
    far_rows, squared_distances, _ = nearest.farthest(2)
    results |= _run_mixed_kmeans(backend, rows, centers)
    return results | {
        "the list of labels": nearest.labels(),
        "the inertia": np.array(nearest.inertia()),
        "the list of clicks": nearest.sizes(block.labels > 0),
        "the sum of distances": nearest.distance_sums(),
        "the farthest row": matrix.take(far_rows[[squared_distances.argmax()]]),
        "the choice of centers": np.array(chosen),
        "the cost of tiles": seeding.tile_costs(),
        "the cost of rows": seeding.costs_in(np.array([3, 0])),
    }


def _run_mixed_kmeans(backend: Backend, numbers: Array, number_centers: Array) -> Results:
    """Clusters the same rows with two light category columns added."""
    random = np.random.default_rng(1)
    layout = CategoryLayout(numbers.shape[1], (3, 4), (0.25, 0.25, 0, 0.5, 0.5, 0.5, 0))
    levels = random.integers([0, 3], [3, 7], (len(numbers), 2))
    matrix = backend.load_matrix(host().matrix(np.hstack([numbers, levels]), layout))
    centers = np.hstack([number_centers, random.random((CENTER_COUNT, 7)) * layout.weights])
    scaling = np.repeat([[0.25], [2.0**40]], centers.shape[1], axis=1)
    state = None
    for pass_centers in centers[::-1], centers:
        lloyd = backend.lloyd_pass(pass_centers, scaling, layout)
        state = lloyd.update(matrix, state)
        sums = lloyd.sums()
    nearest = matrix.nearest(centers)
    return {
        "the array of sums with categories": sums,
        "the list of labels with categories": nearest.labels(),
        "the inertia with categories": np.array(nearest.inertia()),
        "a row with categories": matrix.take(np.array([7])),
    }


def _run_read(backend: Backend, block: Block) -> Results:
    """Reads the block from the second row group of a file whose first one holds other rows."""
    columns = {CRITEO.label: pa.array(block.labels.astype(np.int32))}
    for name, keys, missing in zip(CRITEO.features, block.keys, block.missing, strict=True):
        if name in CRITEO.dense:
            columns[name] = pa.array(dense_values(keys), pa.int32(), missing)
        else:
            columns[name] = pa.array(host().format_hashes(keys).view("S8"), pa.string(), missing)
    row_count = len(block)
    table = pa.table(columns)
    both_groups = pa.concat_tables([table.take([1] * row_count), table])
    names_by_role = dict(enumerate(columns, LABEL_ROLE))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.parquet")
        pq.write_table(both_groups, path, row_group_size=row_count, write_page_checksum=True)
        second_group = RowGroups(path, pq.read_metadata(path), range(1, 2), names_by_role)
        [rows] = backend.read_parquet(second_group, CRITEO, row_count, row_count)
    return _count_results(backend, rows)

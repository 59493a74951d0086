"""Puts a small block through each step of both backends, and tells where they differ."""

import io
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import DENSE_ZERO_KEY, KEY_SPACE, Array, Block, dense_values
from clickmill.backends import BackendSettings, host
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
    RefusedLine,
    RowGroups,
    Rows,
)
from clickmill.criteo import CRITEO
from clickmill.errors import ResourceError
from clickmill.schema import LABEL_ROLE, LineRules
from clickmill.units import format_count

USUAL_STEPS = PARSE, COUNT, WRITE, KMEANS
"""These need no library but CuPy."""
SAMPLE_ROWS = 5003
"""Several blocks of threads, with a last tile and a last group of codes that are not full."""
FLOAT_TOLERANCE = 1e-5
CENTERS = 5

_RULES = LineRules(b"\t", (LABEL_ROLE, *range(len(CRITEO.features))), pad_short_rows=True)
_ODD_LINES = [
    b'1\t+5\t"7.0"\t NA \t-2147483648' + b"\t" * 10 + b"0xAb\tFFFFFFFF\r",
    b"0\t1.2E+05\t-2,147483648e9\t1200e-2\t5,0",
    b"0\t1.25E+01",
    b" ",
    b"0\t2147483648",
    b"2\t1",
    b"1" + b"\t" * 14 + b"1234567g",
    b"0" + b"\t" * 40,
]

Outcome = dict[str, Array]
Step = Callable[[Backend, Block], Outcome]


def compare(settings: BackendSettings, names: Collection[str]) -> dict[str, str | None]:
    """Returns, for each named step, how the GPU differs from the CPU, or None.

    A GPU that is full or broken raises its own ResourceError.
    """
    steps: dict[str, Step] = {
        PARSE: _parse,
        COUNT: _count,
        WRITE: _write,
        KMEANS: _cluster,
        READ: _read,
    }
    block = _sample(SAMPLE_ROWS)
    return {name: _difference(steps[name], settings, block) for name in names}


def diagnose(settings: BackendSettings) -> dict[str, str | None]:
    """Compares every step that this machine can run, and goes on after one that fails."""
    differences: dict[str, str | None] = {}
    for name in (*USUAL_STEPS, READ) if "cuDF" in libraries() else USUAL_STEPS:
        try:
            differences |= compare(settings, [name])
        except ResourceError as error:
            differences[name] = str(error).splitlines()[0]
    return differences


def _difference(step: Step, settings: BackendSettings, block: Block) -> str | None:
    expected = step(host(), block)
    try:
        with (gpu := settings.load()).working():
            found = step(gpu, block)
    except ResourceError:
        raise
    except Exception as error:
        return f"it failed ({first_line(error)})"
    for name, wanted in expected.items():
        given = found.get(name, np.empty(0))
        if given.shape != wanted.shape:
            return f"{name} has another size"
        if wanted.dtype.kind == "f":
            same = np.isclose(given, wanted, FLOAT_TOLERANCE, FLOAT_TOLERANCE)
        else:
            same = given == wanted
        if wrong := int(np.count_nonzero(~same)):
            return f"{name} differs in {format_count(wrong, 'value')} of {wanted.size:,}"
    return None


def _sample(size: int) -> Block:
    """The later columns have more distinct values, and so wider codes."""
    random, block = np.random.default_rng(0), Block.empty(CRITEO, size, labelled=True)
    extremes = np.array([0, DENSE_ZERO_KEY - 1, DENSE_ZERO_KEY, KEY_SPACE - 1], np.uint32)
    for index, keys in enumerate(block.keys):
        others = random.integers(KEY_SPACE, size=index**3 // 8, dtype=np.uint32)
        keys[:] = random.choice(np.concatenate([extremes, others]), size)
    block.missing[:] = random.random(block.keys.shape) < 0.2
    block.missing[-1], block.missing[-2] = True, False
    block.labels[:] = random.random(size) < 0.3
    return block


def _counted(backend: Backend, rows: Rows) -> Outcome:
    """Codes and counts together stand for all of the rows, wherever those lie."""
    counted = backend.count(rows, CRITEO, first_rows=True)
    outcome = {
        "the clicks": np.array(counted.clicks),
        "the sum of products": counted.products,
        "the count of missing pairs": counted.missing_together,
    }
    for name, column in zip((*CRITEO.features, CRITEO.label), counted.columns, strict=True):
        arrays = vars(column.counts) | {"codes": backend.codes_to_host(column.codes).packed}
        outcome |= {f"{name}'s array of {what}": array for what, array in arrays.items()}
        outcome[f"{name}'s first missing row"] = np.array(column.first_null)
    return outcome


def _text(block: Block, odd_lines: Sequence[bytes] = ()) -> io.BytesIO:
    lines = bytes(host().format_lines(block, CRITEO)).splitlines()
    return io.BytesIO(b"\n".join([*lines[:3], *odd_lines, *lines[3:], b""]))


def _rows(backend: Backend, block: Block) -> Rows:
    text = _text(block)
    return next(backend.read_text(text, CRITEO, _RULES, len(block), Position(), lambda _: False))


def _parse(backend: Backend, block: Block) -> Outcome:
    position, refused, outcome = Position(), [], {}
    text = _text(block, _ODD_LINES)
    for item in backend.read_text(text, CRITEO, _RULES, 2 * len(block), position, lambda _: False):
        if isinstance(item, RefusedLine):
            refused.append(position.lines)
        else:
            outcome = _counted(backend, item)
    end = np.array(list(vars(position).values()))
    return {"the list of bad lines": np.array(refused), "the last position": end} | outcome


def _count(backend: Backend, block: Block) -> Outcome:
    """With so many distinct values, the columns do not fit the GPU's table together."""
    keys = np.random.default_rng(0).integers(KEY_SPACE, size=block.keys.shape, dtype=np.uint32)
    return _counted(backend, _rows(backend, Block(block.labels, keys, block.missing, True)))


def _write(backend: Backend, block: Block) -> Outcome:
    columns = list(backend.count(_rows(backend, block), CRITEO, first_rows=False).columns)
    outputs = []
    for index, (name, column) in enumerate(zip(CRITEO.features, columns, strict=False)):
        is_optional, kind = index % 19 == 0, np.float32 if name in CRITEO.dense else np.int32
        values = np.arange(len(column.counts) + (not is_optional)).astype(kind) // 2
        outputs.append(OutputColumn(name, name, values, is_optional))
    codes = [column.codes for column in columns]
    backend.hold_codes(held := Path("sample"), codes)
    buffers = backend.write_parquet(backend.take_codes(held) or codes, CRITEO, outputs, {"a": "b"})
    return {"the file": np.frombuffer(b"".join(buffers), np.uint8)}


def _cluster(backend: Backend, block: Block) -> Outcome:
    """The rows lie close to their centers, so rounding cannot put one in another cluster."""
    random, size, columns = np.random.default_rng(0), len(block), len(CRITEO.dense)
    centers = random.normal(size=(CENTERS, columns))
    rows = centers[random.integers(CENTERS, size=size)] + random.normal(0, 0.05, (size, columns))
    rows[[7, -1]] += [[0.3], [0.2]]
    on_host = host().matrix(host().tile(rows.astype(np.float32).T))
    matrix, outcome, state = backend.load_matrix(on_host), {}, None
    grid = np.array([[0.25] * columns, [2.0**40] * columns])
    for name, order in ("first", centers[::-1]), ("second", centers):
        lloyd = backend.lloyd_pass(order, grid)
        state = lloyd.update(matrix, state)
        outcome[f"the {name} pass's sums"] = lloyd.sums()
    nearest, seeding = matrix.nearest(centers), matrix.seeding(np.ones(size, np.float32))
    chosen = [seeding.add_best(np.array(candidates)) for candidates in ([0], [1, 7, 20, 30])]
    far, squares, _ = nearest.farthest(2)
    return outcome | {
        "the list of labels": nearest.labels(),
        "the inertia": np.array(nearest.inertia()),
        "the list of clicks": nearest.sizes(block.labels > 0),
        "the sum of distances": nearest.distance_sums(),
        "the farthest row": matrix.take(far[[squares.argmax()]]),
        "the choice of centers": np.array(chosen),
        "the cost of tiles": seeding.tile_costs(),
        "the cost of rows": seeding.costs_in(np.array([3, 0])),
    }


def _read(backend: Backend, block: Block) -> Outcome:
    columns = {CRITEO.label: pa.array(block.labels.astype(np.int32))}
    for name, keys, missing in zip(CRITEO.features, block.keys, block.missing, strict=True):
        if name in CRITEO.dense:
            columns[name] = pa.array(dense_values(keys), pa.int32(), missing)
        else:
            columns[name] = pa.array(host().format_hashes(keys).view("S8"), pa.string(), missing)
    with tempfile.TemporaryDirectory() as folder:
        path, table, size = Path(folder, "sample.parquet"), pa.table(columns), len(block)
        both = pa.concat_tables([table.take([1] * size), table])
        pq.write_table(both, path, row_group_size=size, write_page_checksum=True)
        names = dict(enumerate(columns, LABEL_ROLE))
        stored = RowGroups(path, pq.read_metadata(path), range(1, 2), names)
        [rows] = backend.read_parquet(stored, CRITEO, size, size)
    return _counted(backend, rows)

"""Puts a small block through each step of both backends, and tells where they differ."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import CPU, GPU, TEXT_PADDING, backend, host, using
from clickmill.backends.gpu.probe import first_line, is_simulated, libraries
from clickmill.schema import (
    CRITEO,
    DENSE_ZERO_KEY,
    KEY_SPACE,
    LABEL_ROLE,
    Array,
    Assignment,
    Block,
    CodedColumn,
    LineRules,
    dense_values,
)
from clickmill.units import format_count

GPU_ROWS, SIMULATOR_ROWS = 5003, 35
"""Several blocks of threads, with a last tile and a last group of codes that are not full."""
FLOAT_TOLERANCE = 1e-5
CENTRES, RARE = 5, 2

_RULES = LineRules(b"\t", (LABEL_ROLE, *range(len(CRITEO.features))), pad_short_rows=True)
_ODD_LINES = [
    b'1\t+5\t"7.0"\t NA \t-2147483648' + b"\t" * 10 + b"0xAb\tFFFFFFFF\r",
    b" ",
    b"0\t2147483648",
    b"2\t1",
    b"1" + b"\t" * 14 + b"1234567g",
    b"0" + b"\t" * 40,
]

Outcome = dict[str, Array]


def compare() -> dict[str, str | None]:
    """For each step, how the GPU's outcome differs from the CPU's, or None."""
    block = _sample(SIMULATOR_ROWS if is_simulated() else GPU_ROWS)
    steps: dict[str, Callable[[Block], Outcome]] = {
        "parse text": _parse,
        "count": _count,
        "sum pairs": _pairs,
        "merge counts": _merge,
        "look up": _look_up,
        "KMeans": _cluster,
    }
    if "cuDF" in libraries():
        steps |= {"read Parquet": _read, "write Parquet": _write}
    return {name: _difference(step, block) for name, step in steps.items()}


def _difference(step: Callable[[Block], Outcome], block: Block) -> str | None:
    with using(CPU):
        expected = step(block)
    try:
        with using(GPU):
            found = step(block)
    except Exception as error:
        return f"it failed ({first_line(error)})"
    for name, wanted in expected.items():
        given = found.get(name, np.empty(0))
        if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} has another size or type"
        if wanted.dtype.kind == "f":
            same = np.isclose(given, wanted, FLOAT_TOLERANCE, FLOAT_TOLERANCE)
        else:
            same = given == wanted
        if wrong := int(np.count_nonzero(~same)):
            return f"{name} differs in {format_count(wrong, 'value')} of {wanted.size:,}"
    return None


def _sample(size: int) -> Block:
    """The later columns have more distinct values, and so wider codes."""
    random, block = np.random.default_rng(0), Block.empty(size, labelled=True)
    extremes = np.array([0, DENSE_ZERO_KEY - 1, DENSE_ZERO_KEY, KEY_SPACE - 1], np.uint32)
    for index, keys in enumerate(block.keys):
        others = random.integers(KEY_SPACE, size=index**3 // 8, dtype=np.uint32)
        keys[:] = random.choice(np.concatenate([extremes, others]), size)
    block.missing[:] = random.random(block.keys.shape) < 0.2
    block.missing[-1], block.missing[-2] = True, False
    block.labels[:] = random.random(size) < 0.3
    return block


def _coded(block: Block) -> dict[str, CodedColumn]:
    columns = backend().code_columns(block.keys, block.missing, block.labels)
    return dict(zip(CRITEO.features, columns, strict=True))


def _count(block: Block) -> Outcome:
    """Codes and counts together stand for all of a block, wherever that lies."""
    return {
        f"{name}'s {what}": array
        for name, column in _coded(block).items()
        for what, array in (vars(column.counts) | {"codes": column.codes.packed}).items()
    }


def _parse(block: Block) -> Outcome:
    lines = bytes(host().format_lines(block)).splitlines()
    content = b"\n".join([*lines[:3], *_ODD_LINES, *lines[3:], b""])
    parsed = backend().scratch_block(2 * len(block), labelled=True)
    # A GPU's own buffer is pinned, and the CPU's too small.
    buffer = max(backend().text_buffers()[0], np.empty(len(content) + TEXT_PADDING, "u1"), key=len)
    buffer[: len(content)] = np.frombuffer(content, np.uint8)
    text, start, row, stops = backend().load_text(buffer, 0, len(content)), 0, 0, []
    while start < len(content):
        stops.append(backend().parse_lines(text, start, len(content), _RULES, parsed, row))
        start, row = content.find(b"\n", stops[-1][0]) + 1 or len(content), stops[-1][1]
    return {"the list of faulty lines": np.array(stops)} | _count(parsed.head(row))


def _pairs(block: Block) -> Outcome:
    products, together = backend().pair_sums(block)
    return {"the products": products.astype(np.float64), "the missing pairs": together}


def _merge(block: Block) -> Outcome:
    with using(CPU):
        runs = [column.counts for column in _coded(block).values()]
    return vars(backend().merge_counts(runs))


def _look_up(block: Block) -> Outcome:
    known = np.unique(block.keys[-2])[1:-1:2].copy()
    ids, directory = np.arange(len(known), dtype=np.int32) + 3, np.array([0, len(known)], np.uint32)
    table = backend().load_look_up(known, ids, directory)
    return {"the ids": backend().look_up(block.keys[-2], table, RARE)}


def _cluster(block: Block) -> Outcome:
    """The rows lie close to their centres, so rounding cannot put one in another cluster."""
    random, size, columns = np.random.default_rng(0), len(block), len(CRITEO.dense)
    centres = random.normal(size=(CENTRES, columns))
    rows = centres[random.integers(CENTRES, size=size)] + random.normal(0, 0.05, (size, columns))
    tiles = host().tile(rows.astype(np.float32).T)
    state = Assignment.blank(tiles.room, centres)
    backend().assign(tiles, centres, state, np.array([[0.25] * columns, [2.0**40] * columns]))
    labels, distances = backend().nearest(backend().hold(tiles), centres)
    return {"the sums": state.sums, "the labels": labels, "the distances": distances}


def _read(block: Block) -> Outcome:
    columns = {CRITEO.label: pa.array(block.labels.astype(np.int32))}
    for name, keys, missing in zip(CRITEO.features, block.keys, block.missing, strict=True):
        cells: Any = dense_values(keys) if name in CRITEO.dense else [f"{k:08x}" for k in keys]
        columns[name] = pa.array(
            cells, pa.int32() if name in CRITEO.dense else pa.string(), missing
        )
    with tempfile.TemporaryDirectory() as folder:
        path, table = Path(folder, "sample.parquet"), pa.table(columns)
        other_group = table.take([1] * len(block))
        pq.write_table(pa.concat_tables([other_group, table]), path, row_group_size=len(block))
        read = backend().read_groups(path, range(1, 2), dict(enumerate(columns, LABEL_ROLE)))
    return _count(read or block)


def _write(block: Block) -> Outcome:
    with using(CPU):
        coded = _coded(block)
    columns = {}
    for name, column in coded.items():
        kind = np.float32 if name in CRITEO.dense else np.int32
        columns[name] = np.arange(len(column.counts) + 1).astype(kind) // 2, column.codes
    content = b"".join(backend().encode_parquet(columns, {"key": "value"}))
    file = pq.ParquetFile(io.BytesIO(content))
    schema = [f"{field.name} {field.type} {field.nullable}" for field in file.schema_arrow]
    about = {"the schema": schema, "the metadata": [file.metadata.metadata.get(b"key")]}
    values = {name: file.read([name])[name].to_numpy() for name in columns}
    return {name: np.array(each) for name, each in (about | values).items()}

"""A new file format takes one reader, and one entry in the list of readers."""

import gzip
import io
import json
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill.arrays import Block
from clickmill.errors import DataError
from clickmill.schema import LABEL_ROLE
from clickmill.sources.parquet.columns import fill_rows, row_problem
from clickmill.sources.readers import selection
from clickmill.sources.readers.base import FileInfo, Reader
from clickmill.sources.readers.streams import open_content
from tests.support.commands import contents
from tests.support.rows import as_text, make_rows, tarred, write

ROWS = make_rows(250)
JSON_LINES = ROWS.to_json(orient="records", lines=True).encode()


class JsonLinesReader(Reader):
    """A toy reader for files that have one JSON object on each line."""

    def recognizes(self, first_bytes):
        return first_bytes.startswith(b'{"')

    def inspect(self, probe, schema):
        head = probe.head
        first_line = head.content.partition(b"\n")[0]
        return FileInfo(
            description="JSON lines",
            labelled=schema.label in json.loads(first_line),
            expected_rows=max(1, head.size // len(first_line)),
            codecs=head.codecs,
        )

    def read(self, split, state):
        schema = split.schema
        names = dict(enumerate(schema.features))
        if split.labelled:
            names[LABEL_ROLE] = schema.label
        with split.file.opened() as source, open_content(source, split, state) as content:
            # A task that is resumed skips the lines that it has already read.
            lines = islice(io.BufferedReader(content), state.position.lines, None)
            while rows := [json.loads(line) for line in islice(lines, split.part_rows)]:
                batch = pa.RecordBatch.from_pylist(rows)
                block = Block.empty(schema, len(rows), labelled=split.labelled)
                if bad_cells := fill_rows(block, 0, batch, names, schema):
                    row = min(int(mask.argmax()) for mask in bad_cells.values())
                    location = f"{split.file}, line {state.position.lines + row + 1}"
                    problem = row_problem(batch, names, bad_cells, row, schema)
                    raise problem.to_error(location, skippable=False)
                state.position.lines += len(rows)
                yield state.backend.from_host(block)


@pytest.fixture(autouse=True)
def json_lines_reader(monkeypatch):
    monkeypatch.setattr(selection, "READERS", [JsonLinesReader(), *selection.READERS])


def test_new_format_is_prepared_like_text(tmp_path, client):
    def prepare(name, files):
        inputs = [write(tmp_path / name / file, content) for file, content in files.items()]
        base = tmp_path / f"{name}-work"
        result = clickmill.prepare(inputs, base_dir=base, client=client, part_rows=100, min_count=2)
        assert result.rows == len(files) * len(ROWS)
        table = pq.read_table(base / "crit_parquet")
        return table.to_pydict(), contents(base / "transform", ["vocab"])

    def stored_three_ways(content):
        return {
            "day_0": content,
            "day_1.gz": gzip.compress(content),
            "days.tar": tarred({"day_2": content}),
        }

    from_json = prepare("json", stored_three_ways(JSON_LINES))
    assert all(from_json)
    assert from_json == prepare("text", stored_three_ways(as_text(ROWS)))


def test_new_reader_reports_a_bad_row(tmp_path, mill):
    bad_row = json.loads(JSON_LINES.splitlines()[0]) | {"C3": "oops"}
    path = write(tmp_path / "day_0", JSON_LINES + json.dumps(bad_row).encode())
    with pytest.raises(DataError, match='day_0, line 251, column C3: "oops" is not a hex value'):
        mill.prepare(path)

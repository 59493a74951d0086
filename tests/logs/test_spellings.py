"""A value keeps its meaning however it is typed or stored, and no row is taken for a header."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, Transform, UsageError

CATEGORY = '[columns]\nc = { role = "category" }'
NUMERIC = '[columns]\nx = { role = "numeric" }'


def derived(expression, role="category", more=""):
    return f'[columns]\nz = {{ role = "{role}", sql = {json.dumps(expression)} }}\n{more}'


@pytest.mark.parametrize(
    ("cells", "typed"),
    [
        (["True", "False"], [True, False]),
        (["FALSE", "TRUE"], [False, True]),
        (["7.0", "8.0", "nan"], [7, 8]),
        (["2026-01-02 10:00:00"], [datetime.datetime(2026, 1, 2, 10)]),
    ],
)
def test_typed_values_get_the_ids_of_their_text(jobs, base, tmp_path, cells, typed):
    (tmp_path / "log.csv").write_text("\n".join(["c", *cells]))
    (tmp_path / "s.toml").write_text(CATEGORY)
    jobs.prepare(tmp_path / "log.csv", schema=tmp_path / "s.toml", min_count=1)
    ids = pq.read_table(base / "crit_parquet")["c"].to_pylist()[: len(typed)]
    assert min(ids) >= 3
    assert Transform.load(base / "transform").apply(pa.table({"c": typed}))["c"].to_pylist() == ids


@pytest.mark.parametrize("entry", ["", 'u = { role = "id" }', 'u = { role = "category" }'])
def test_sql_computes_exactly_with_unsigned_64_bit_ids(read, entry):
    ids = [2**64 - 1, 2**64 - 2, 10**19 + 3]
    schema = derived("u % 10", more=entry)
    assert read("\n".join(map(str, ["u", *ids])), schema)["z"] == ["5", "4", "3"]
    assert read(pa.table({"u": pa.array(ids, pa.uint64())}), schema)["z"] == ["5", "4", "3"]


def test_later_rows_are_not_bent_to_the_types_of_the_first(read):
    first_rows = "u\n" + "12\n" * 21_000
    assert read(first_rows + "012\nA1\n1e5", derived("u::VARCHAR"))["z"][-3:] == [
        "012",
        "A1",
        "1e5",
    ]
    with pytest.raises(DataError, match=r"line 21,?002, column u: .* more digits than a float"):
        read(f"{first_rows}{2**53 + 1}", derived("u % 10"))
    assert read("a,b\n9,10\n10,9", derived("a < b"))["z"] == ["true", "false"]


def test_sql_sees_a_float32_as_it_is_written(read):
    table = pa.table({"x": pa.array([0.1, 0.2, None], pa.float32())})
    assert read(table, derived("x > 0.1"))["z"] == ["false", "true", None]


def test_sql_that_gives_an_interval_is_refused(read):
    rows = "a,b\n2026-01-02 10:00:00,2026-01-02 09:00:00"
    with pytest.raises(UsageError, match="epoch"):
        read(rows, derived("a - b", "numeric"))
    assert read(rows, derived("epoch(a - b)", "numeric"))["z"] == [3600]


def test_points_are_thousands_in_a_file_with_decimal_commas(read):
    assert read("y;x\n1;58.916\n0;277\n1;1.234,5", NUMERIC)["x"] == [58916, 277, 1234.5]
    with pytest.raises(DataError, match=r"line 2, column x: .* between its thousands"):
        read("y;x\n1;58.916\n" + "0;277\n" * 300 + "1;3,5", NUMERIC)


def test_a_row_of_data_is_not_taken_for_the_header(read, tmp_path):
    labelled = CATEGORY + '\ny = { role = "label" }'
    for rows in "1,a,home\n0,b,c\n1,d,home", "0,b,c\n1,d,home":
        with pytest.raises(DataError, match="has no header"):
            read(rows, labelled)
    assert read("a\nb\nc\nd", '[file]\nnames = ["c"]\n' + CATEGORY)["c"] == list("abcd")
    assert read("c\na\nc\nd", CATEGORY)["c"] == list("acd")
    numbered = '[file]\nnames = ["0", "1"]\n[columns]\n1 = { role = "numeric" }'
    assert read("5,7\n0,1\n4,4", numbered)["1"] == [7, 1, 4]
    (tmp_path / "log.csv").write_text("1,view\n0,view\n1,click\n0,view")
    with pytest.raises(DataError, match='no column "click"'):
        clickmill.infer_schema(tmp_path / "log.csv", label="click")


def test_concatenated_files_may_each_have_a_byte_order_mark(read):
    assert read("\ufeffc,d\na,1\n\ufeffc,d\nb,2\n", CATEGORY)["c"] == ["a", "b"]


def test_a_nested_key_may_first_occur_late(jobs, base, tmp_path):
    lines = [json.dumps({"c": "a" * 1000})] * 1100 + [json.dumps({"c": "b", "u": {"k": "v"}})]
    (tmp_path / "day_0.jsonl").write_text(lines[-1])
    (tmp_path / "day_1.jsonl").write_text("\n".join(lines))
    (tmp_path / "s.toml").write_text(CATEGORY + '\n"u.k" = { role = "category" }')
    jobs.prepare(sorted(tmp_path.glob("day_*")), schema=tmp_path / "s.toml")
    assert pq.read_table(base / "crit_parquet")["u.k"].to_pylist() == [3, *[1] * 1100, 3]


def test_side_tables_are_checked_and_watched(jobs, tmp_path, capsys):
    (tmp_path / "log.csv").write_text("c,y\na,1\nb,0")
    (tmp_path / "side.csv").write_text("c,x\na,1\nb,oops")
    (tmp_path / "s.toml").write_text('[[join]]\npath = "side.csv"\non = "c"\n' + NUMERIC)
    with pytest.raises(DataError, match=r"side\.csv, line 3, column x"):
        jobs.prepare(tmp_path / "log.csv", schema=tmp_path / "s.toml")
    (tmp_path / "side.csv").write_text("c,x\na,1\nb,2")
    jobs.prepare(tmp_path / "log.csv", schema=tmp_path / "s.toml")
    jobs.prepare()
    assert "has changed" not in capsys.readouterr().err
    (tmp_path / "side.csv").write_text("c,x\na,1\nb,30")
    jobs.prepare()
    assert "side.csv has changed" in capsys.readouterr().err


def test_a_feature_that_comes_from_the_label_gets_a_warning(read, capsys):
    read(
        "y,c\n1,a\n0,b", derived("y * 2", more='y = { role = "label" }\nc = { role = "category" }')
    )
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "label away" in line]
    assert "feature z" in warning


@pytest.mark.parametrize("spell", ["{}", "${}", "{} %"])
def test_inference_sees_the_numbers_in_amounts_and_among_errors(jobs, base, tmp_path, spell):
    cells = [spell.format(f"{number * 1.37:.2f}") for number in range(200)]
    if spell == "{}":
        cells[::20] = ["#DIV/0!"] * 10
    rows = [f"{number % 3 % 2},{cell}" for number, cell in enumerate(cells)]
    (tmp_path / "log.csv").write_text("\n".join(["y,price", *rows]))
    jobs.prepare(tmp_path / "log.csv", label="y")
    prices = pq.read_table(base / "crit_parquet")["price"].to_pylist()
    assert prices[1] < prices[2] < 0 < prices[-1]


def test_inference_leaves_out_names_that_it_would_refuse(jobs, base, tmp_path):
    rows = [f"{number % 2},{number % 5},{number % 7},t{number}" for number in range(1200)]
    (tmp_path / "log.csv").write_text("\n".join(["y,c,C,score", *rows]))
    jobs.prepare(tmp_path / "log.csv", label="y")
    assert pq.read_table(base / "crit_parquet").column_names == ["y", "c"]

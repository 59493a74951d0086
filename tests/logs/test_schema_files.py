"""A schema's faults are all reported, and its SQL sees only its own row."""

import duckdb
import msgspec
import pyarrow as pa
import pytest

from clickmill import DataError, Transform, UsageError
from clickmill.sources.logs import sql
from clickmill.sources.logs.schema_file import parse_schema
from tests.support import shop

LOG = "a,b,zip,note\n7,2,02134,x\n9,0,10001,12\n"


def derived(read, expression, role="numeric", extra="", text=LOG):
    quoted = msgspec.json.encode(expression).decode()
    schema = f'{extra}\n[columns]\nout = {{ role = "{role}", sql = {quoted} }}'
    return read(text, schema)["out"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('format = 2\n[columns]\na = { role = "id" }', "format version 2"),
        ("[columns]", "must list from 1 to 2,000"),
        ('[columns]\na = "category"', "write the column as"),
        ('[columns]\na = { role = "text" }', 'role must be "category", '),
        ('[columns]\na = { role = "numeric", list = "|" }', 'there is no key "list"'),
        ('[columns]\na = { role = "category", inputs = ["b"] }', 'there is no key "inputs"'),
        ('[columns]\na = { role = "label" }', "there is no feature"),
        ('[columns]\na = { role = "category", vocabulary = "b" }', "must be a category"),
        ('[columns]\na = { role = "category", max_length = 3 }', "max_length is for a list"),
        ('[columns]\na = { role = "time", format = "yyyy", parts = "hour" }', "format must be"),
        ('[columns]\na = { role = "time", format = "%Q", parts = "hour" }', "format must be"),
        ('[columns]\na = { role = "time", parts = ["hour"] }\na_hour = { role = "id" }', "two col"),
        ('[file]\nencoding = "klingon"\n[columns]\na = { role = "category" }', "no encoding"),
        ('[file]\nencoding = "zip"\n[columns]\na = { role = "category" }', "no encoding"),
        ('[[join]]\non = "a"\n[columns]\na = { role = "category" }', "needs a path"),
        ('[types]\na = "int"\n[columns]\na = { role = "category" }', "type must be"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(UsageError, match=message):
        parse_schema(text, "schema")


def test_sql_sees_fitting_types(read):
    assert derived(read, "A / b") == [3.5, None]
    assert derived(read, "a // 2") == [3, 4]
    assert derived(read, "a || '-' || b", "category") == ["7-2", "9-0"]
    assert derived(read, "zip[:2]", "category") == ["02", "10"]
    assert derived(read, "length(a)") == [1, 1]
    assert derived(read, "a > 8", "category") == ["false", "true"]
    assert derived(read, "zip + 1", extra='[types]\nzip = "integer"') == [2135, 10002]
    assert derived(read, "hour(t)", text="t\n2026-01-01 05:00:00+02\n") == [3]


def test_a_whole_number_may_have_a_fraction_in_later_rows(read):
    values = derived(read, "a * 2", text="a\n" + "1\n" * 30_000 + "1.25\n")
    assert values[-2:] == [2, 2.5]


def test_derived_columns_build_on_each_other(read):
    schema = """
        where = "b > 0 OR note = '12'"
        [columns]
        a = { role = "numeric", sql = "a * 10" }
        sum = { role = "numeric", sql = "a + b" }
        y = { role = "label", sql = "sum > 8 AND b = 0" }
        both = { role = "category", cross = ["sum", "note"] }
    """
    assert read(LOG, schema) == {"a": [70, 90], "sum": [9, 9], "y": [0, 1], "both": ["9|x", "9|12"]}


def test_crosses_of_different_values_differ(read):
    schema = '[columns]\nx = { role = "category", cross = ["a", "b"] }'
    values = read("a,b,c\np|q,r,1\np,q|r,1\np\\,|r,1\n,p,1\np,,1\n,,1\n", schema)["x"]
    assert len(set(values)) == 6
    assert values[-1] is None


def test_a_row_on_which_sql_fails_is_bad(read):
    with pytest.raises(DataError, match=r"line 2, column out: its SQL fails \(Conversion Error"):
        derived(read, "CAST(note AS INTEGER)")
    schema = '[columns]\nout = { role = "numeric", sql = "CAST(note AS INTEGER)" }'
    assert read(LOG, schema, bad_rows="skip") == {"out": [12]}


def test_a_filtered_row_is_not_checked(read):
    schema = 'where = "a > 8"\n[columns]\nnote = { role = "numeric" }'
    assert read(LOG, schema) == {"note": [12]}
    with pytest.raises(DataError, match=r"No row of .* meets the schema's condition"):
        read(LOG, schema.replace("8", "80"))
    with pytest.raises(UsageError, match="must be a condition"):
        read(LOG, schema.replace("a > 8", "note"))


@pytest.mark.parametrize(
    "expression",
    [
        "a +",
        "a + nonsense",
        "year(age(make_date(a, 1, 1)))",
        "1; SELECT 2",
        "a FROM range(3)",
        "a, b",
        "(SELECT 1)",
        "sum(a)",
        "row_number() OVER ()",
        "random()",
        "epoch(now())",
        "epoch(current_timestamp)",
        "year(current_date)",
        "unnest([1, 2])",
        "geomean(a)",
        "COLUMNS(*)",
    ],
)
def test_sql_must_be_one_expression_over_its_row(read, expression):
    with pytest.raises(UsageError, match="out: the SQL cannot be run"):
        derived(read, expression)


def test_sql_reads_no_file_and_reaches_no_server(jobs, base, tmp_path, web):
    (tmp_path / "secret.csv").write_text("x\n42\n")
    web.files["/secret.csv"] = b"x\n42\n"
    for source in tmp_path / "secret.csv", f"{web.url}/secret.csv":
        with pytest.raises(sql.SqlError, match=r"Permission Error|extension"):
            sql.select(f"(SELECT x FROM read_csv('{source}'))", pa.table({"a": [1]}))
    for statement in "SET enable_external_access = true", "INSTALL httpfs", "ATTACH 'other.db'":
        with pytest.raises(duckdb.Error):
            sql.connection().execute(statement)
    assert not web.requests

    # The same holds for SQL that was edited into a stored transform.
    rows = shop.make_rows(20)
    jobs.prepare(shop.write_csv(tmp_path / "log.csv", rows), schema=shop.write_schema(tmp_path))
    path = base / "transform/transform.json"
    edited = f"(SELECT x FROM read_csv('{tmp_path}/secret.csv'))"
    path.write_text(path.read_text().replace("price / quantity", edited))
    with pytest.raises(UsageError, match="cannot be run"):
        Transform.load(base / "transform").apply(pa.Table.from_pylist(rows))

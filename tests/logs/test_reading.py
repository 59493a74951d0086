"""A log gives the same rows however it was saved, and a bad cell gets file, line and column."""

import codecs
import csv
import datetime
import decimal
import gzip
import io
import json
import random

import pyarrow as pa
import pytest

from clickmill import DataError
from clickmill.sources.logs import cells as cell_module
from clickmill.sources.logs.formats import base as formats
from clickmill.sources.logs.formats import json_lines, records

SCHEMA = """
[columns]
y = { role = "label" }
price = { role = "numeric" }
city = { role = "category" }
"""
CLEAN = "y,price,city\n1,2.5,Oslo\n0,,NA\n0,-4,São Paulo\n"
EXPECTED = {"y": [1, 0, 0], "price": [2.5, None, -4], "city": ["Oslo", "NA", "São Paulo"]}

SAVED = {
    "clean": CLEAN,
    "semicolons and a decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "two colons": CLEAN.replace(",", "::"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "spaces before quotes": 'y, price, city\n1, 2.5, "Oslo"\n0, , "NA"\n0, -4, "São Paulo"\n',
    "spaces before some quotes": 'y,price,city\n1, 2.5,  "Oslo"\n0,,"NA"\n "0", -4,São Paulo\n',
    "spaces in some rows": 'y, price, city\n1, 2.5, "Oslo"\n0,,NA\n0, -4,"São Paulo"\n',
    "all quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "title": "Clicks, by city\n\n" + CLEAN,
    "padded title": "Clicks,,\n,,\n" + CLEAN,
    "separator line": "sep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "upper case": CLEAN.replace("y,price,city", " Y ,PRICE,City"),
    "other order": "city,extra,y,price\nOslo,a,1,2.5\nNA,b,0,\nSão Paulo,c,0,-4\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": "y,price,city\n" + CLEAN[13:].replace("\n", ",\n"),
    "an index": ",y,price,city\n0,1,2.5,Oslo\n1,0,,NA\n2,0,-4,São Paulo\n",
    "concatenated": CLEAN.replace("0,,NA\n", "y,price,city\n0,,NA\n"),
    "concatenated in other spellings": CLEAN.replace("0,,", '\ufeff"Y","Price", CITY\n0,,'),
    "other spellings": "y,price,city\nTRUE,2.50,Oslo \nfalse,NULL,NA\n0.0,-4e0,São Paulo\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON lines": '{"Y": true, "price": 2.5, "city": "Oslo"}\r\n\n{"Y": 0, "city": "NA"}\n'
    '{"city": "S\\u00e3o Paulo", "price": "-4", "Y": "0"}',
    "JSON keys that change case": '{"Y": 1, "Price": 2.5, "city": "Oslo"}\n{"y": 0, "CITY": "NA"}\n'
    '{"City": "São Paulo", "PRICE": -4, "y": 0}',
    "Parquet": pa.table(
        {
            "Y": [True, False, False],
            "price": [decimal.Decimal("2.5"), None, decimal.Decimal(-4)],
            "city": pa.array(EXPECTED["city"]).dictionary_encode(),
        }
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(read, form):
    assert read(SAVED[form], SCHEMA) == EXPECTED


def test_a_json_key_may_change_its_case_after_the_first_lines(read, monkeypatch):
    monkeypatch.setattr(json_lines, "SAMPLE_BYTES", 10)
    schema = '[columns]\n"user.city" = { role = "category" }\nid = { role = "category" }'
    rows = [
        {"user": {"city": "a"}, "id": 1, "ID": 7},
        {"USER": {"City": "b"}, "ID": 8},
        {"User.City": "c", "Id": 3},
        {"user": 4},
    ]
    columns = read("\n".join(map(json.dumps, rows)), schema)
    assert columns == {"user.city": ["a", "b", "c", None], "id": ["1", None, "3", None]}


def test_a_second_header_in_another_order_is_refused(read):
    schema = '[columns]\nuser = { role = "category" }\nitem = { role = "category" }'
    first = "user,item,page\n" + "item,item,item\nuser,page,a\n" * 5
    assert read(first, schema)["user"] == ["item", "user"] * 5
    with pytest.raises(DataError, match="line 12: this is a second header"):
        read(first + "Item,Page,User\na,b,c\n", schema, bad_rows="skip", part_rows=4)
    assert read(first + "USER,ITEM,PAGE\na,b,c\n", schema, part_rows=1)["item"][-2:] == [
        "page",
        "b",
    ]


def test_commas_in_cells_beside_a_comma_and_a_space(read):
    assert read("y, price, city\n1, 2, a,b\n0, 3, c\n", SCHEMA)["city"] == ["a,b", "c"]
    text = 'y,price,city\n1, 2, "a, ""b"", ""c""\nd"\n0,3,5" "e"\n'
    for separator in ",", ", ":
        columns = read(text, f'[file]\nseparator = "{separator}"' + SCHEMA)
        assert columns["city"] == ['a, "b", "c"\nd', '5" "e"']


def test_files_without_a_header(read):
    schema = '[file]\nnames = ["y", "price", "city"]\nencoding = "latin-1"\ncomment = "|"' + SCHEMA
    rows = CLEAN[13:]
    for text in rows, CLEAN, "Title\n" + rows, '|a "comment\n' + rows.replace(",", ";") + "|end":
        assert read(text.encode("latin-1"), schema) == EXPECTED
    with pytest.raises(DataError, match=r"has no header(.|\n)*`names`"):
        read(rows, SCHEMA)


@pytest.mark.parametrize("seed", range(6))
def test_quoted_cells_survive_any_cut(read, monkeypatch, seed):
    monkeypatch.setattr(formats, "MIN_PART_BYTES", 64)
    generator = random.Random(seed)
    pieces = ["a", "é", '"', ",", "\n", "\r\n", "\r", ";", '""', "\n1,x\n", "long" * 40]
    cells = [
        "<" + "".join(generator.choices(pieces, k=generator.randrange(5))) + ">" for _ in range(80)
    ]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=",;\t"[seed % 3], lineterminator="\r\n")
    writer.writerows([("y", "word"), *((number % 2, cell) for number, cell in enumerate(cells))])
    content = text.getvalue().encode()
    schema = '[columns]\ny = { role = "label" }\nword = { role = "category" }'
    content = gzip.compress(content) if seed == 5 else content
    assert read(content, schema, part_rows=[1, 3, 17][seed // 2])["word"] == cells


def test_a_quote_inside_a_cell_is_text(read):
    schema = '[columns]\nname = { role = "category" }'
    assert read('name,x\n5" disk,1\nit\'s "ok",2\n', schema)["name"] == ['5" disk', 'it\'s "ok"']
    with pytest.raises(DataError, match=r'line 3: a quote is never closed(.|\n)*quote = ""'):
        read('name,x\na,1\n"b,2\nc,3\n', schema)
    assert read('name,x\n"b,2\nc,3\n', '[file]\nquote = ""\n' + schema)["name"] == ['"b', "c"]


BAD_ROWS = {
    b"2,1,a": 'column y: "2" is not 0 or 1',
    b",1,a": "column y: the cell is missing",
    b"1,cheap,a": 'column price: "cheap" is not a number',
    b"1,1e99,a": 'column price: "1e99" is infinite, or too large',
    b'1,"1,234",a': 'column price: "1,234" may have a decimal comma',
    b"1,1,caf\xe9": "column city: .* is not UTF-8",
    b"1,1": "column city: the row has 2 cells, and should have 3",
    b"1,1,caf\xe9,b": "column city: the row has 4 cells",
}


@pytest.mark.parametrize("row", BAD_ROWS)
def test_a_bad_cell_is_named_or_skipped(read, row):
    good = b'0,1,"two\nlines"\n\n' * 20
    content = b"title\ny,price,city\n" + good + row + b"\n" + good
    with pytest.raises(DataError, match=rf"log\.csv, line 63, {BAD_ROWS[row]}"):
        read(content, SCHEMA, part_rows=8)
    assert read(content, SCHEMA, part_rows=8, bad_rows="skip")["city"] == ["two\nlines"] * 40
    [path] = read.result.rejected_files
    rejected = json.loads(path.read_text())
    assert (rejected["line"], rejected["text"]) == (63, row.decode(errors="replace"))


def test_bad_rows_in_other_formats(read):
    lines = '{"y": 1, "price": 1, "city": "a"}\n\n'
    for line, message in ('{"y": 1, "pri', "not a JSON object"), ('{"y": 7}', "column y"):
        with pytest.raises(DataError, match=f"line 3, .*{message}"):
            read(lines + line, SCHEMA)
        assert read(lines + line, SCHEMA, bad_rows="skip")["city"] == ["a"]
    with pytest.raises(DataError, match="row 2, column y: the cell is missing"):
        read(pa.table({"y": [1, None], "price": [1, 2], "city": ["a", "b"]}), SCHEMA)
    with pytest.raises(DataError, match=r"row 1, column city: .* is not a single value"):
        read(pa.table({"y": [1], "price": [1], "city": [["a"]]}), SCHEMA)
    with pytest.raises(DataError, match="is one JSON array"):
        read('[\n {"y": 1}]', SCHEMA)
    with pytest.raises(DataError, match=r"has no column city. Its columns are y, price, town"):
        read(CLEAN.replace("city", "town"), SCHEMA)
    with pytest.raises(DataError, match="is empty"):
        read("y,price,city\n", SCHEMA)


def test_short_rows_can_be_padded(read):
    columns = read("y,price,city\n1,2\n0,3,a\n1\n", SCHEMA, pad_short_rows=True)
    assert columns == {"y": [1, 0, 1], "price": [2, 3, None], "city": [None, "a", None]}
    assert read.result.padded_rows == 2


def test_a_category_is_its_text(read):
    schema = '[file]\nmissing = ["?"]\n[columns]\nc = { role = "category" }'
    whole = read("c,x\n7,1\n7.0,1\n007,1\n 7 ,1\n?,1\n18446744073709551615,1\n", schema)
    assert whole["c"] == ["7", "7", "007", "7", None, "18446744073709551615"]
    versions = read("c,x\n1,1\n1.0,1\n1.10,1\n1.1,1\nNone,1\n", schema)
    assert versions["c"] == ["1", "1.0", "1.10", "1.1", "None"]
    assert read(pa.table({"c": [7.0, None, float("nan"), 1e15]}), schema)["c"] == [
        "7",
        None,
        None,
        str(10**15),
    ]
    assert read(pa.table({"c": [2.0, 2.5]}), schema)["c"] == ["2.0", "2.5"]
    big = [2**64 - 1, 2**64 - 2]
    assert read(pa.table({"c": pa.array(big, pa.uint64())}), schema)["c"] == list(map(str, big))
    assert read("".join(f'{{"c": {each}}}\n' for each in big), schema)["c"] == list(map(str, big))


def test_numbers_in_other_spellings(read):
    schema = '[columns]\nx = { role = "numeric" }'
    text = "x;z\n1.234,5;0\n1,234.5;0\n1,234,567;0\n0,125;0\n+3;0\nn/a;0\ntrue;0\n"
    assert read(text, schema)["x"] == [1234.5, 1234.5, 1234567, 0.125, 3, None, 1]
    text = "x;z\n1,250;0\n1.250;0\n"
    assert read(text, '[file]\ndecimal = ","\n' + schema)["x"] == [1.25, 1250]
    assert read(text, '[file]\ndecimal = "."\n' + schema)["x"] == [1250, 1.25]
    assert read("x\n-1\n-1.0\n2\n", schema.replace(" }", ", missing = [-1] }"))["x"] == [
        None,
        None,
        2,
    ]


def test_numbers_that_seldom_repeat(read, monkeypatch):
    monkeypatch.setattr(cell_module, "REPEAT_SAMPLE_ROWS", 4)
    schema = '[columns]\nx = { role = "numeric" }'
    text = "x,z\n1.5,0\n-2,0\n,0\n4,0\n1.50,0\nNA,0\n4,0\n"
    assert read(text, schema)["x"] == [1.5, -2, None, 4, 1.5, None, 4]
    with pytest.raises(DataError, match='line 9, column x: "five" is not a number'):
        read(text + "five,0\n", schema)


def test_a_late_quote_is_found_before_the_file_is_cut(read, monkeypatch):
    monkeypatch.setattr(formats, "MIN_PART_BYTES", 64)
    monkeypatch.setattr(records, "SEARCH_BYTES", 32)
    cell = "0,1,b\n" * 30 + "c"
    text = "y,price,city\n" + "1,2,a\n" * 30 + f'0,3,"{cell}"\n'
    assert read(text, SCHEMA, part_rows=10)["city"] == ["a"] * 30 + [cell]


def test_ids_keep_their_values(read):
    schema = '[columns]\nid = { role = "id" }\nc = { role = "category" }'
    assert read("id,c\n007,a\n1.0,a\n,a\n", schema)["id"] == ["007", "1.0", None]
    big = pa.array([2**64 - 1, None], pa.uint64())
    assert read(pa.table({"id": big, "c": ["a", "b"]}), schema)["id"] == big.to_pylist()
    typed = schema.replace('"id" }', '"id", type = "int64" }')
    assert read("id,c\n7,a\n8.0,a\n", typed)["id"] == [7, 8]
    with pytest.raises(DataError, match='line 3, column id: "x8" is not of the type int64'):
        read("id,c\n7,a\nx8,a\n", typed)


@pytest.mark.parametrize(
    ("cell", "time_format"),
    [
        ("2026-03-01T23:30:00Z", "iso"),
        ("2026-03-02 01:30:00+02:00", "iso"),
        ("2026/03/01 23:30", "iso"),
        ("1772407800", "s"),
        ("1772407800000", "ms"),
        ("46082.97917", "spreadsheet"),
        ("2603012330", "%y%m%d%H%M"),
        ("01/03/2026 11:30 PM", "%d/%m/%Y %I:%M %p"),
        ("2026-03-01 23:30:00", "%d/%m/%Y %H:%M"),
        ("01/Mar/2026:18:30:00 -0500", "%d/%b/%Y:%H:%M:%S %z"),
    ],
)
def test_times_are_in_utc(read, cell, time_format):
    parts = '["year", "month", "day", "weekday", "weekend", "hour", "minute"]'
    schema = f'[columns]\nt = {{ role = "time", format = "{time_format}", parts = {parts} }}'
    columns = read(f"t,x\n{cell},1\n,1\n", schema)
    assert columns.pop("t") == [datetime.datetime(2026, 3, 1, 23, 30, tzinfo=datetime.UTC), None]
    assert list(columns.values()) == [
        [part, None] for part in ["2026", "3", "1", "6", "1", "23", "30"]
    ]
    for bad in "2026-02-30", "01/02/03":
        with pytest.raises(DataError, match="line 2, column t"):
            read(f"t,x\n{bad},1\n", schema)


def test_a_serial_date_among_other_times_is_pointed_out(read):
    with pytest.raises(DataError, match=r"line 3, column t: .* a spreadsheet's serial date"):
        read("t,x\n2026-03-01,1\n46082,1\n", '[columns]\nt = { role = "time", parts = ["day"] }')


def test_lists(read):
    schema = (
        '[file]\nmissing = ["?"]\n[columns]\nh = { role = "category", list = "|", max_length = 2 }'
    )
    text = "h,x\na|b|c,1\n,1\n?,1\n a | b |,1\na|?,1\n"
    assert read(text, schema)["h"] == [["b", "c"], [], [], ["a", "b"], ["a", None]]
    schema = '[columns]\nh = { role = "category", list = "|", max_length = 2 }'
    assert read("h,x\na|b||c|,1\n,1\n|d,1\n", schema)["h"] == [["b", "c"], [], ["d"]]
    assert read("h,x\na| b| |,1\né|c|d,1\n", schema)["h"] == [["a", "b"], ["c", "d"]]
    schema = '[columns]\nh = { role = "category", list = true }'
    expected = [["1", "2"], [], [], ["3", None]]
    lists = [[1, 2], [], None, [3, None]]
    assert read(pa.table({"h": pa.array(lists, pa.large_list(pa.int8()))}), schema)["h"] == expected
    assert read("".join(json.dumps({"h": each}) + "\n" for each in lists), schema)["h"] == expected
    assert read("""h;x\n['1', '2'];1\n[];1\n;1\n[3, null];1\n""", schema)["h"] == expected
    assert read(pa.table({"h": pa.array([[], []], pa.list_(pa.int8()))}), schema)["h"] == [[], []]


def test_nested_fields_have_dotted_names(read):
    schema = '[columns]\n"user.age" = { role = "numeric" }'
    rows = [{"user": {"age": 3, "name": "a"}}, {"user": None}]
    assert read(pa.Table.from_pylist(rows), schema) == {"user.age": [3, None]}
    assert read("\n".join(map(json.dumps, rows)), schema) == {"user.age": [3, None]}


def test_labels_by_value(read):
    schema = '[columns]\ny = { role = "label", positive = [">50K", 1] }\nc = { role = "category" }'
    assert read("y,c\n>50K,a\n<=50K,a\n1.0,a\n>50k,a\n", schema)["y"] == [1, 0, 1, 1]
    with pytest.raises(DataError, match='"other" is in neither'):
        read("y,c\n>50K,a\nother,a\n", schema.replace("1]", '1], negative = "<=50K"'))

"""A synthetic log of a web shop, with a schema that uses every role and a plain Python oracle."""

import csv
import datetime
import json
import math
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SCHEMA = """
format = 1
where = "quantity > 0"

[[join]]
path = "items.dat"
on = "item"
file = { separator = "::", names = ["item", "title", "genres"], encoding = "latin-1" }

[columns]
request = { role = "id", type = "string" }
clicked = { role = "label" }
rating = { role = "label", above = 3 }
weight = { role = "weight" }
price = { role = "numeric" }
item = { role = "category" }
country = { role = "category" }
history = { role = "category", list = "^", max_length = 4, vocabulary = "item" }
genres = { role = "category", list = "|" }
time = { role = "time", format = "%d.%m.%Y %H:%M", parts = ["hour", "weekday"] }
unit_price = { role = "numeric", sql = "price / quantity" }
where_when = { role = "category", cross = ["country", "time_weekday"] }
"""
MIN_COUNT = 3
COUNTRIES = "NA", "None", "Österreich", "日本", 'say "hi", twice', "two\nlines", "007", ""
GENRES = {str(item): ["Drama", "Comédie", "Action"][: item % 4] for item in range(25)}
"""The side table. The log also has items that it lacks."""
FEATURE_INPUTS = "price", "item", "country", "history", "time", "quantity"


def make_rows(count, seed=0):
    """Returns rows as dicts of text. A click depends on the history, the country and the price."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        history = [str(item) for item in random.zipf(1.3, random.integers(7)) % 60]
        country = COUNTRIES[random.integers(len(COUNTRIES))]
        price = round(float(random.normal(10, 20)), 2)
        logit = 4 * ("1" in history[-4:]) + (country == "NA") - price / 30 - 2
        time = datetime.datetime(2026, 3, 1) + datetime.timedelta(minutes=int(random.integers(1e5)))
        row = {
            "request": f"{seed}{2**63 + number}",
            "clicked": str(int(random.random() < 1 / (1 + math.exp(-logit)))),
            "rating": str(random.integers(1, 6)),
            "weight": str(random.choice([0.5, 2.0])),
            "price": "" if random.random() < 0.1 else str(price),
            "quantity": str(random.integers(12)),
            "item": str(random.zipf(1.3) % 40),
            "country": country,
            "history": "^".join(history),
            "time": time.strftime("%d.%m.%Y %H:%M"),
            "ignored": "x",
        }
        rows.append(row)
    return rows


def write_schema(folder, text=SCHEMA):
    """Writes the schema and its side table, and returns the schema's path."""
    lines = [f"{item}::Café: {item}::{'|'.join(genres)}\n" for item, genres in GENRES.items()]
    (folder / "items.dat").write_text("".join(lines), "latin-1")
    (folder / "shop.toml").write_text(text)
    return folder / "shop.toml"


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n"} | dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def typed(row):
    """Returns the row with the types that JSON and Parquet have for its cells."""
    integers = {name: int(row[name]) for name in ("rating", "quantity", "item")}
    return row | integers | {
        "clicked": row["clicked"] == "1",
        "weight": float(row["weight"]),
        "price": float(row["price"]) if row["price"] else None,
        "country": row["country"] or None,
        "history": [int(item) for item in row["history"].split("^") if item],
    }  # fmt: skip


def write_json_lines(path, rows):
    present = ({key: cell for key, cell in typed(row).items() if cell is not None} for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in present))
    return path


def write_parquet(path, rows, **options):
    table = pa.Table.from_pylist([typed(row) | {"time": parse_time(row)} for row in rows])
    pq.write_table(table, path, **options)
    return path


def parse_time(row):
    return datetime.datetime.strptime(row["time"], "%d.%m.%Y %H:%M").replace(tzinfo=datetime.UTC)


def derive(row):
    """Returns a row's values before any fit. A missing one is None."""
    time = parse_time(row)
    price = float(row["price"]) if row["price"] else None
    quantity = int(row["quantity"])
    return {
        "request": row["request"],
        "clicked": int(row["clicked"]),
        "rating": int(int(row["rating"]) > 3),
        "weight": float(row["weight"]),
        "price": price,
        "item": row["item"],
        "country": row["country"] or None,
        "history": [item for item in row["history"].split("^") if item][-4:],
        "genres": GENRES.get(row["item"], []),
        "time": time,
        "time_hour": str(time.hour),
        "time_weekday": str(time.weekday()),
        "unit_price": price / quantity if price is not None and quantity else None,
        "where_when": f"{row['country']}|{time.weekday()}",
    }


def kept(rows):
    return [derive(row) for row in rows if int(row["quantity"]) > 0]


def count_values(rows, *names):
    """Returns how often each value occurs in these columns of derived rows, commonest first."""
    counts = Counter()
    for cell in (row[name] for row in rows for name in names):
        counts.update(cell if isinstance(cell, list) else [cell] if cell is not None else [])
    return sorted(counts.items(), key=lambda item: (-item[1], item[0].encode()))


def signed_log(value):
    return math.copysign(math.log1p(abs(value)), value)


def expected_columns(rows, fitted):
    """Returns what the default recipe makes of derived rows, after a fit to others."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name in "price", "unit_price":
        logs = [signed_log(row[name]) for row in fitted if row[name] is not None]
        mean, std = statistics.fmean(logs), statistics.stdev(logs)
        columns[name] = [0 if x is None else (signed_log(x) - mean) / std for x in columns[name]]
    groups = ["item", "history"], ["country"], ["genres"], ["time_hour"], ["time_weekday"]
    for names in *groups, ["where_when"]:
        frequent = [value for value, count in count_values(fitted, *names) if count >= MIN_COUNT]
        ids = {None: 1} | {value: number for number, value in enumerate(frequent, 3)}
        for name in names:
            columns[name] = [
                [ids.get(item, 2) for item in cell] if isinstance(cell, list) else ids.get(cell, 2)
                for cell in columns[name]
            ]
    return columns


def assert_columns_equal(table, expected):
    assert table.column_names == list(expected)
    for name, cells in expected.items():
        if table[name].type == pa.float32():
            np.testing.assert_allclose(table[name], cells, atol=1e-6, rtol=1e-6, err_msg=name)
        else:
            assert table[name].to_pylist() == cells, name

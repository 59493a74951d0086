"""This module generates synthetic logs of two shapes that are not Criteo's, as CSV files.

The first has Avazu's columns, with about as many values in each as its training set has. The second
has floats and a history of items, as a shop's log does.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

CHUNK_ROWS = 500_000
AVAZU_CATEGORIES = {
    "C1": 7,
    "banner_pos": 7,
    "site_id": 4_737,
    "site_domain": 7_745,
    "site_category": 26,
    "app_id": 8_552,
    "app_domain": 559,
    "app_category": 36,
    "device_id": 2_686_408,
    "device_ip": 6_729_486,
    "device_model": 8_251,
    "device_type": 5,
    "device_conn_type": 4,
    "C14": 2_626,
    "C15": 8,
    "C16": 9,
    "C17": 435,
    "C18": 4,
    "C19": 68,
    "C20": 172,
    "C21": 60,
}
"""The number of values that each column is drawn from."""
SHOP_SCHEMA = """\
[columns]
request = { role = "id", type = "int64" }
clicked = { role = "label" }
price = { role = "numeric" }
dwell = { role = "numeric" }
relevance = { role = "numeric" }
user = { role = "category" }
item = { role = "category" }
history = { role = "category", list = "^", max_length = 20, vocabulary = "item" }
"""
SHOP_ITEMS = 500_000
MEAN_HISTORY = 10

Generate = Callable[[np.random.Generator, int, int], pl.DataFrame]
"""A function that returns a chunk of rows, given a generator, its first row's number and a size."""


def _ranks(random: np.random.Generator, value_count: int, size: int) -> np.ndarray:
    """Draws from Zipf's law with an exponent of about 1, so that 0 is the most common value."""
    return ((value_count + 1) ** random.random(size)).astype(np.int64) - 1


def _hex(ranks: np.ndarray) -> pl.Series:
    hashes = ((ranks + 1) * 0x9E3779B1).astype(">u4")
    return pl.Series(np.frombuffer(hashes.tobytes().hex().encode(), "S8")).cast(pl.String)


def avazu_rows(random: np.random.Generator, first_row: int, size: int) -> pl.DataFrame:
    """Returns rows with Avazu's columns. An hour has 100,000 rows."""
    hours = (first_row + np.arange(size)) // 100_000 % 240
    columns = {
        "id": random.integers(2**64, size=size, dtype=np.uint64),
        "click": (random.random(size) < 0.17).astype(np.int8),
        "hour": 14102100 + hours // 24 * 100 + hours % 24,
    }
    for name, value_count in AVAZU_CATEGORIES.items():
        ranks = _ranks(random, value_count, size)
        if name == "device_id":  # Most of Avazu's rows have one placeholder here.
            ranks *= random.random(size) < 0.2
        is_hash = name.startswith(("site", "app")) or name in (
            "device_id",
            "device_ip",
            "device_model",
        )
        columns[name] = _hex(ranks) if is_hash else ranks * 7 + value_count % 1000
    return pl.DataFrame(columns)


def shop_rows(random: np.random.Generator, first_row: int, size: int) -> pl.DataFrame:
    """Returns rows with floats of 2, 3 and 6 decimals, and a history of 10 items on average."""
    lengths = random.geometric(1 / (MEAN_HISTORY + 1), size) - 1
    items = pl.DataFrame(
        {
            "row": np.repeat(np.arange(size), lengths),
            "history": _ranks(random, SHOP_ITEMS, lengths.sum()),
        }
    )
    histories = items.group_by("row").agg(pl.col("history").cast(pl.String).str.join("^"))
    dwell = np.where(random.random(size) < 0.1, np.nan, random.lognormal(2, 1, size).round(3))
    rows = pl.DataFrame(
        {
            "row": np.arange(size),
            "request": first_row + np.arange(size) + 10**15,
            "clicked": (random.random(size) < 0.05).astype(np.int8),
            "price": random.lognormal(3, 1, size).round(2),
            "dwell": pl.Series(dwell, nan_to_null=True),
            "relevance": random.normal(0, 0.2, size).round(6),
            "user": _hex(_ranks(random, 5_000_000, size)),
            "item": _ranks(random, SHOP_ITEMS, size),
        }
    )
    return rows.join(histories, on="row", how="left", maintain_order="left").drop("row")


def log_days(data: Path, generate: Generate, day_count: int, day_rows: int) -> Path:
    """Returns a folder of days that are made of these rows. It writes them if they are missing."""
    folder = data / f"{generate.__name__}-{day_count}x{day_rows}"
    folder.mkdir(parents=True, exist_ok=True)
    for day in range(day_count):
        path = folder / f"day_{day}.csv"
        if path.exists():
            continue
        random = np.random.default_rng(day)
        unfinished = folder / ".unfinished"
        with unfinished.open("wb") as file:
            for start in range(0, day_rows, CHUNK_ROWS):
                rows = generate(random, day * day_rows + start, min(CHUNK_ROWS, day_rows - start))
                rows.write_csv(file, include_header=start == 0)
        unfinished.rename(path)
    return folder

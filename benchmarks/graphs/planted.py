"""This benchmark learns vectors from a synthetic log in which users click their group's items."""

from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.graphs.commands import clickmill
from benchmarks.measure import Report, emptied

USERS, ITEMS, GROUPS = 5000, 2000, 10
DAY_ROWS = 150_000
OWN_CLICK_RATE, OTHER_CLICK_RATE = 0.6, 0.01
NEIGHBOURS = 10
SEEDS = range(3)
SCHEMA = """format = 1
[columns]
click = { role = "label" }
user = { role = "category" }
item = { role = "category" }
"""


def write_log(base: Path) -> None:
    """Writes four days of random impressions. A name's number modulo GROUPS is its group."""
    random = np.random.default_rng(0)
    (base / "crit_orig").mkdir(parents=True)
    (base / "log.toml").write_text(SCHEMA)
    for day in range(4):
        users, items = random.integers(USERS, size=DAY_ROWS), random.integers(ITEMS, size=DAY_ROWS)
        rates = np.where(users % GROUPS == items % GROUPS, OWN_CLICK_RATE, OTHER_CLICK_RATE)
        clicks = (random.random(DAY_ROWS) < rates).astype(np.int8)
        table = pa.table({"click": clicks, "user": users, "item": items})
        csv.write_csv(table, base / f"crit_orig/day_{day}.csv")


def purity(path: Path, column: str) -> float:
    """Returns the share of all nodes' nearest neighbours in a column that are of their group."""
    table = pq.read_table(path, filters=[("column", "=", column)])
    groups = table["node"].cast(pa.int64()).to_numpy() % GROUPS
    vectors = np.stack(table["embedding"].to_numpy())
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -1)
    nearest = np.argpartition(-cosines, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    return float((groups[nearest] == groups[:, None]).mean())


def planted(data: Path, report: Report) -> None:
    """Measures the neighbours' groups, and the AUC of DeepFM with and without the vectors."""
    base = emptied(data / "planted")
    write_log(base)
    clickmill(base, "prepare --fit-days=0-2 --min-count=1 --schema", base / "log.toml")
    report.table("Graph's days", "Link AUC", "Users' neighbours in their group", "Items'")
    for days, target in ("0-3", 0.9), ("0-1", 0):  # In two days, many users click once or twice.
        clickmill(base, f"graph build --from-columns=user,item --days={days}")
        learned = clickmill(base, "graph train --task=link")
        shares = [purity(Path(learned["path"]), column) for column in ("user", "item")]
        cells = (report.judge(f"{share:.1%}", met=share > target) for share in shares)
        report.row(days, f"{learned['auc']:.4f}", *cells)

    report.table("Training days", "AUC from random embeddings", "With --init-embeddings")
    for days in "2", "0-1", "0-2":
        train = f"train --model=deepfm --valid-days=3 --train-days={days} --candidate"
        scores = (
            mean(clickmill(base, f"{train} --seed={seed} {flag}")["auc"] for seed in SEEDS)
            for flag in ("", "--init-embeddings")
        )
        report.row(days, *(f"{score:.4f}" for score in scores))

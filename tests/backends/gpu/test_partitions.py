"""Both backends fill in the columns whose values come from a file's partition folders."""

import json

import pyarrow.parquet as pq

from tests.support.same_results import on_both

I3_FIELD, C6_FIELD = 3, 19


def test_partition_columns_are_counted(on, synthetic, tmp_path):
    text = tmp_path / "logs/label=0/I3=-7/C6=/part-0"
    parquet = tmp_path / "logs/label=1/I3=NULL/C6=ad98e872/part-0"
    for path in text, parquet:
        path.parent.mkdir(parents=True)
    kept = [field for field in range(1, 40) if field not in (I3_FIELD, C6_FIELD)]
    rows = [line.split("\t") for line in synthetic(3000)[0].read_text().splitlines()[:90]]
    text.write_text("".join("\t".join(row[field] for field in kept) + "\n" for row in rows))
    table = pq.ParquetFile(next(synthetic(3000, "parquet")[0].glob("*.parquet"))).read()
    pq.write_table(table.select(kept)[:110], parquet)
    result = on_both(on, "stats", tmp_path / "logs", part_rows=60)
    stats = json.loads(result.path.read_text())
    dense, category = stats["columns"]["I3"], stats["columns"]["C6"]
    assert (stats["rows"], stats["clicks"]) == (200, 110)
    assert (dense["nulls"], dense["min"], dense["max"]) == (110, -7, -7)
    assert (category["nulls"], category["distinct"]) == (90, 1)
    assert category["top"][0]["value"] == "ad98e872"

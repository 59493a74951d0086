"""This baseline computes the exact counts, quantiles and top values of stats.json in DuckDB.

It prints them as JSON, so that the benchmark can compare them with clickmill's.

usage: stats.py FILE...
"""

import json
import sys

import duckdb

DENSE, CATEGORICAL = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
TYPES = dict.fromkeys(["label", *DENSE], "INTEGER") | dict.fromkeys(CATEGORICAL, "VARCHAR")

# The text is read once, with each hash as an integer.
hashes = ", ".join(f"('0x' || {name})::UINTEGER AS {name}" for name in CATEGORICAL)
duckdb.execute(
    f"CREATE TABLE logs AS SELECT label, {', '.join(DENSE)}, {hashes} "
    "FROM read_csv($1, delim = '\t', header = false, auto_detect = false, columns = $2)",
    [sys.argv[1:], TYPES],
)
found = {}
for name in DENSE:
    figures = f"count(DISTINCT {name}), quantile_disc({name}, [0.01, 0.25, 0.5, 0.75, 0.99])"
    others = ", ".join(f"{each}({name})" for each in ("count", "min", "max", "avg", "stddev_samp"))
    [(distinct, quantiles, *_)] = duckdb.sql(f"SELECT {figures}, {others} FROM logs").fetchall()
    found[name] = {"distinct": distinct, "quantiles": quantiles}
for name in CATEGORICAL:
    top = duckdb.sql(
        f"WITH counts AS MATERIALIZED (SELECT {name} AS value, count(*) AS n, sum(label) AS clicks "
        f"FROM logs WHERE {name} IS NOT NULL GROUP BY 1) "
        "SELECT (SELECT count(*) FROM counts), * FROM counts ORDER BY n DESC, value LIMIT 20"
    ).fetchall()
    found[name] = {"distinct": top[0][0], "top": [row[1:] for row in top]}
print(json.dumps(found))

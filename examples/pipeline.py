"""Makes three synthetic days, then prepares, describes and clusters them.

Usage: python examples/pipeline.py WORKSPACE

The other examples use the workspace that this one leaves.
"""

import json
import sys
from pathlib import Path

import clickmill

workspace = Path(sys.argv[1])

# With real logs, leave this line out and pass their paths to `prepare`.
clickmill.synth(base_dir=workspace, days="0-2", rows=5_000, format="text")

# All three days are encoded, but day 2 stays out of the fit so that it can validate a model.
prepared = clickmill.prepare(base_dir=workspace, fit_days="0-1", min_count=5)
print(f"Prepared {prepared.rows} rows in {prepared.parquet}")

clickmill.stats(base_dir=workspace)
statistics = json.loads((workspace / "stats.json").read_text())
print(f"Clicks: {statistics['clicks']}")
print(f"Distinct values of C1: {statistics['columns']['C1']['distinct']}")

clusters = clickmill.cluster(base_dir=workspace, k=6)
print(f"Cluster sizes: {list(clusters.sizes)}")

"""This script runs NVTabular on a text file, in the way that NVTabular's own example does.

Run it as `plain_nvtabular.py FILE MIN_COUNT OUT_FOLDER` in NVTabular's environment. It shares no
code with the engine or the readers.
"""

import sys

import nvtabular
import pandas as pd
from nvtabular import ops

DENSE, CATEGORICAL = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]

path, min_count, out = sys.argv[1:]
types = dict.fromkeys(DENSE, float) | dict.fromkeys(CATEGORICAL, object)
names = ["label", *DENSE, *CATEGORICAL]
rows = nvtabular.Dataset(pd.read_csv(path, sep="\t", names=names, dtype=types), cpu=True)
dense = DENSE >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
categorical = CATEGORICAL >> ops.Categorify(out_path=out, freq_threshold=int(min_count))
workflow = nvtabular.Workflow(dense + categorical + ["label"])
workflow.fit_transform(rows).to_ddf().compute(scheduler="sync").to_parquet(f"{out}/rows.parquet")

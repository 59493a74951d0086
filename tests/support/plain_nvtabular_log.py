"""This script applies NVTabular's operators to a Taobao log, and shares no code with clickmill.

Run it as `plain_nvtabular_log.py FOLDER` in NVTabular's environment. It fits on day_0.csv, joins
brands.csv, and writes the rows of each day to day_N.parquet in that folder.
"""

import sys

import nvtabular
import pandas as pd
from nvtabular import ops

folder = sys.argv[1]


def apply(node, frame):
    """Returns the result of operators that fit nothing."""
    workflow = nvtabular.Workflow(node).fit_schema(nvtabular.Dataset(frame, cpu=True).schema)
    return workflow.transform(frame).reset_index(drop=True)


def compute(dataset):
    return dataset.to_ddf().compute(scheduler="sync").reset_index(drop=True)


def read_day(name):
    frame = pd.read_csv(f"{folder}/{name}.csv", dtype={"pid": str, "clk": float})
    frame["click_sequence"] = frame["click_sequence"].fillna("")
    brands = pd.read_csv(f"{folder}/brands.csv")
    joined = list(frame) >> ops.JoinExternal(brands, on="cate_id")
    frame = apply(joined >> ops.Filter(lambda rows: rows["price"] < 1000), frame)
    cells = frame.pop("click_sequence")
    frame["history"] = [[int(item) for item in cell.split("^") if item] for cell in cells]
    frame["history"] = apply(["history"] >> ops.ListSlice(-3), frame)["history"]
    return nvtabular.Dataset(frame, cpu=True)


def categorify(name, **options):
    return ops.Categorify(out_path=f"{folder}/{name}", freq_threshold=2, **options)


days = {name: read_day(name) for name in ("day_0", "day_1")}
outputs = [
    ["cate_id", "top_brand"] >> categorify("plain"),
    [["adgroup_id", "history"]] >> categorify("joint"),
    [["pid", "age_level"]] >> categorify("combo", encode_type="combo"),
    ["price"] >> ops.LambdaOp(lambda column: column % 10) >> ops.Rename(name="ending"),
    ["cate_id"] >> ops.TargetEncoding("clk", kfold=1, p_smooth=20, out_path=f"{folder}/target"),
    ["price"] >> ops.Clip(max_value=500) >> ops.LogOp() >> ops.Normalize(),
    ["pvalue_level"] >> ops.FillMissing(add_binary_cols=True),
    ["price"] >> ops.NormalizeMinMax() >> ops.Rename(name="scaled"),
    ["price"] >> ops.Bucketize([10, 89, 300]) >> ops.Rename(name="band"),
]
counts = ["cate_id"] >> ops.JoinGroupby(["clk"], ["count"], out_path=f"{folder}/count")
workflows = [nvtabular.Workflow(output).fit(days["day_0"]) for output in outputs]
for name, rows in days.items():
    columns = [compute(workflow.transform(rows)) for workflow in workflows]
    if name == "day_0":  # On the CPU, this operator fails on a value that its fit did not see.
        columns.append(compute(nvtabular.Workflow(counts).fit_transform(rows)))
    pd.concat(columns, axis=1).to_parquet(f"{folder}/{name}.parquet")

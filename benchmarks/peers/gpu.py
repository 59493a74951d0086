"""This baseline runs the default recipe in dask-cudf, or KMeans in cuML, on all visible GPUs.

usage: gpu.py prepare OUT_FOLDER FILE...
       gpu.py cluster PARQUET_FOLDER K
"""

import json
import sys
from pathlib import Path

import cudf
import cupy
import dask
import dask_cudf
from cuml.dask.cluster import KMeans
from dask_cuda import LocalCUDACluster
from distributed import Client

DENSE = [f"I{n}" for n in range(1, 14)]
CATEGORICAL = [f"C{n}" for n in range(1, 27)]
NAMES = ["label", *DENSE, *CATEGORICAL]
MIN_COUNT, SEED = 15, 100
MISSING_ID, RARE_ID, FIRST_ID = 1, 2, 3


def read(files: list[str]):
    """Returns a Dask DataFrame with the hashes as integers and the dense columns as logarithms."""
    if files[0].endswith(".parquet"):
        return dask_cudf.read_parquet(files).map_partitions(from_hub).map_partitions(logarithms)
    types = {name: "hex" if name in CATEGORICAL else "int32" for name in NAMES}
    options = {"sep": "\t", "names": NAMES, "header": None, "dtype": types}
    return dask_cudf.read_csv(files, **options).map_partitions(logarithms)


def from_hub(rows):
    """Renames the columns of the Hugging Face Hub's Parquet files, and parses the hex hashes."""
    rows = rows.rename(columns=dict(zip(rows.columns, NAMES, strict=True)))
    return rows.assign(**{name: rows[name].str.hex_to_int() for name in CATEGORICAL})


def logarithms(rows):
    """Applies log1p to the dense columns, after replacing missing and negative values with 0."""
    values = {name: rows[name].fillna(0).clip(lower=0).to_cupy() for name in DENSE}
    return rows.assign(
        **{name: cupy.log1p(each.astype("float64")) for name, each in values.items()}
    )


def vocabulary(counts):
    """Returns the values with at least MIN_COUNT rows, by descending count and then by value."""
    kept = counts[counts >= MIN_COUNT]
    table = cudf.DataFrame({"value": kept.index.values, "rows": kept.values})
    return cudf.Index(table.sort_values(["rows", "value"], ascending=[False, True])["value"])


def encode(rows, fit: dict):
    """Standardizes the dense columns, and maps the categorical values to ids.

    `fit` holds the mean and standard deviation of each dense column, and the vocabulary of each
    categorical column.
    """
    columns = {"label": rows["label"].to_cupy()}
    for name in DENSE:
        mean, std = fit[name]
        columns[name] = ((rows[name].to_cupy() - mean) / (std or 1)).astype("float32")
    for name in CATEGORICAL:
        places = fit[name].get_indexer(rows[name].fillna(-1))
        ids = cupy.where(places < 0, RARE_ID, places + FIRST_ID)
        columns[name] = cupy.where(rows[name].isna().to_cupy(), MISSING_ID, ids).astype("int32")
    return cudf.DataFrame(columns)


def write(rows, fit: dict, path: str) -> None:
    """Encodes one partition, and writes it as a Parquet file."""
    encode(rows, fit).to_parquet(path, index=False)


def prepare(out: str, *files: str) -> dict:
    """Fits the recipe on all rows, and writes one Parquet file for each partition."""
    rows = read(list(files)).persist()
    fit = {name: (rows[name].mean(), rows[name].std()) for name in DENSE}
    fit |= {name: dask.delayed(vocabulary)(rows[name].value_counts()) for name in CATEGORICAL}
    shared = dask.delayed(fit)
    Path(out).mkdir(parents=True)
    parts = enumerate(rows.to_delayed())
    dask.compute([dask.delayed(write)(part, shared, f"{out}/{n}.parquet") for n, part in parts])
    return {}


def cluster(folder: str, k: str) -> dict:
    """Fits KMeans to the dense columns, and returns the centers and the number of iterations."""
    rows = dask_cudf.read_parquet(folder, columns=DENSE).persist()
    model = KMeans(n_clusters=int(k), random_state=SEED).fit(rows)
    return {"centers": model.cluster_centers_.to_numpy().tolist(), "iterations": int(model.n_iter_)}


if __name__ == "__main__":
    with (
        LocalCUDACluster(
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            rmm_pool_size=0.5,
            rmm_allocator_external_lib_list=["cupy"],
            enable_cudf_spill=True,
        ) as workers,
        Client(workers),
    ):
        print(json.dumps({"prepare": prepare, "cluster": cluster}[sys.argv[1]](*sys.argv[2:])))

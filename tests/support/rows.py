"""These helpers make random rows with many edge cases, and write them in each input format."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.oracle import CATEGORICAL, DENSE

ODD_INTEGERS = [-(2**31), 2**31 - 1, -3, -1, 0, 25304793, 99999999, 100000000, -9999999, -10000000]
ODD_HASHES = ["00000000", "ffffffff", "80000000", "7fffffff", "6691e292", "12345678", "0000000a"]
HUB_NAMES = {name: f"integer_feature_{name[1:]}" for name in DENSE} | {
    name: f"categorical_feature_{name[1:]}" for name in CATEGORICAL
}


def make_rows(count, seed=0):
    """Returns a frame of random Criteo rows, with missing cells and extreme values."""
    random = np.random.default_rng(seed)
    columns = {"label": pd.array(random.random(count) < 0.3, "Int64")}
    for index, name in enumerate(DENSE + CATEGORICAL):
        if name in DENSE:
            values = random.lognormal(index / 2, 1.5, count).astype(np.int64)
            odd = random.random(count) < 0.02
            values[odd] = random.choice(ODD_INTEGERS, odd.sum())
            column = pd.array(values, "Int64")
        else:
            ranks = random.zipf(1.1 + index % 5 / 4, count).tolist()
            hashes = [
                ODD_HASHES[rank - 2]
                if 2 <= rank < 9
                else f"{(rank + index) * 2654435761 % 2**32:08x}"
                for rank in ranks
            ]
            column = pd.array(hashes, "string")
        column[random.random(count) < (index + 1) % 3 * 0.2] = pd.NA
        columns[name] = column
    return pd.DataFrame(columns)


def as_text(rows, newline="\n"):
    """Returns the rows as tab-separated bytes without a header."""
    return rows.to_csv(sep="\t", header=False, index=False, lineterminator=newline).encode()


def as_table(rows):
    """Returns the rows as an Arrow table with the column names and types of the Hub's dataset."""
    kinds = {name: pa.string() if name in CATEGORICAL else pa.int32() for name in rows}
    return pa.table({HUB_NAMES.get(name, name): pa.array(rows[name], kinds[name]) for name in rows})


def write(path, content):
    """Writes bytes to `path`, creating its folders, and returns the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_text(path, rows):
    return write(path, as_text(rows))


def write_gzip(path, rows):
    return write(path, gzip.compress(as_text(rows), 1))


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def write_hub(folder, rows, cuts=(), **options):
    """Writes a day as Parquet files that are split at the row indices `cuts`.

    The files' numbers have gaps, as those on the Hub do.
    """
    edges = [0, *cuts, len(rows)]
    for index in range(len(edges) - 1):
        table = as_table(rows[edges[index] : edges[index + 1]])
        write_parquet(folder / f"part-{index * 79:05}-x.c000.snappy.parquet", table, **options)
    return folder


def with_cell(rows, line, column, cell):
    """Returns the rows as text, with one cell replaced. Lines are numbered from 1."""
    lines = as_text(rows).split(b"\n")
    cells = lines[line - 1].split(b"\t")
    cells[list(rows.columns).index(column)] = cell
    lines[line - 1] = b"\t".join(cells)
    return b"\n".join(lines)


def zipped(members):
    """Returns the bytes of a zip archive of `members`, which maps names to contents."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def tarred(members):
    """Returns the bytes of a tar archive of `members`, which maps names to contents."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, member in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(member)
            archive.addfile(entry, io.BytesIO(member))
    return content.getvalue()


def create_workspace(root, schema):
    """Starts a workspace for rows that are written as Criteo's are, but have other columns."""
    from clickmill.workspace.layout import Layout
    from clickmill.workspace.manifest import Manifest, save_manifest

    manifest = Manifest()
    manifest.set_schema(schema)
    save_manifest(manifest, Layout.from_base_dir(root).manifest)

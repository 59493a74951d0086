"""What each trainer's files are called and hold."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.errors import UsageError
from clickmill.jobs.export.encodings import Csv, Encoding, Matrix, Parquet
from clickmill.prepared import splits
from clickmill.schema import Column, Schema
from clickmill.storage.documents import encode_indented
from clickmill.units import format_count

FILE_ROWS = 10_000_000
"""About as many as a file has, where no number of shards is asked for."""


@dataclass(frozen=True)
class Contents:
    """What there is to export, and where it goes."""

    columns: Sequence[Column]
    days: Mapping[str, int]
    sizes: Mapping[str, int]
    """The rows of each split. With no splitting, its name is empty."""
    split: str
    shards: int | None
    folder: Path
    metadata: Mapping[str, str]
    schema: Schema


@dataclass(frozen=True)
class OutputFile:
    """Holds the rows at some places. Places run through all splits, one after the other."""

    name: str
    encoding: Encoding
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass
class Files:
    of_rows: list[OutputFile] = field(default_factory=list)
    small: dict[str, bytes] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """Further names, each with the name of the file of rows that it stands for."""


@dataclass(frozen=True)
class Format:
    files: Callable[[Contents], Files]
    row_bytes: Callable[[Sequence[Column]], int]
    """About."""
    recipe: str | None = None
    """The one to name if the rows will not do. None if any will."""
    needs_its_steps: bool = False
    """Whether the trainer relies on that recipe's dense values, and has one file for all rows."""
    needs_labels: bool = False
    split: str = splits.NONE


def _torchrec(contents: Contents) -> Files:
    dense, sparse = len(contents.schema.dense), len(contents.schema.categorical)
    kinds = {
        "dense": Matrix(1, dense, "float32"),
        "sparse": Matrix(1 + dense, sparse, "int32"),
        "labels": Matrix(0, 1, "int32"),
    }
    groups = contents.days if contents.split == splits.NONE else contents.sizes
    return Files(
        [
            OutputFile(f"{name}_{kind}.npy", encoding, start, stop)
            for name, start, stop in _spans(groups)
            for kind, encoding in kinds.items()
        ]
    )


def _dlrm(contents: Contents) -> Files:
    if len(contents.sizes) != len(splits.SPLIT_NAMES):
        raise UsageError(
            "The format dlrm has three files of rows.\nUse --split halves, or --split 8:1:1."
        )
    # MLPerf v1 tests on the first half of the last day, where v2 validates.
    names = (
        ["train", "test", "val"] if contents.split == splits.HALVES else ["train", "val", "test"]
    )
    sizes, encoding = (
        dict(zip(names, contents.sizes.values(), strict=True)),
        Matrix(0, len(contents.columns)),
    )
    files = [OutputFile(f"{name}_data.bin", encoding, *ends) for name, *ends in _spans(sizes)]
    counts = np.array([column.ids for column in contents.columns if column.ids], np.int32)
    rows = np.array(list(contents.days.values()), np.int64)
    small = {"day_fea_count.npz": _npz("counts", counts)}
    small["day_day_count.npz"] = _npz("total_per_file", rows)
    # DLRM's loader test has the first names. Its trainer makes these of --processed-data-file.
    aliases = {f"terabyte_processed_{name}.bin": f"{name}_data.bin" for name in names}
    return Files(files, small, aliases)


def _parquet(contents: Contents) -> Files:
    encoding = Parquet(contents.columns, contents.columns, contents.metadata)
    return Files([file for _, files in _shards(contents, "parquet", encoding) for file in files])


def _csv(contents: Contents) -> Files:
    shards = _shards(contents, "csv", Csv(contents.columns))
    return Files([file for _, files in shards for file in files])


def _merlin(contents: Contents) -> Files:
    features = [_merlin_feature(column, contents.schema) for column in contents.columns]
    schema = encode_indented({"feature": features})
    small = {str(Path(split, ".merlin", "schema.json")): schema for split in contents.sizes}
    return replace(_parquet(contents), small=small)


def _hugectr(contents: Contents) -> Files:
    columns, found = contents.columns, Files()
    stored = [replace(column, dtype="int64" if column.ids else "float32") for column in columns]
    roles: dict[str, list[Any]] = {"cats": [], "conts": [], "labels": []}
    for index, column in enumerate(columns):
        role = (
            "labels"
            if column == contents.schema.label_column
            else "cats"
            if column.ids
            else "conts"
        )
        roles[role].append({"col_name": column.name, "index": index})
    for split, files in _shards(contents, "parquet", Parquet(columns, stored, contents.metadata)):
        stats = [{"file_name": Path(file.name).name, "num_rows": file.rows} for file in files]
        lines = [len(files), *(contents.folder / file.name for file in files)]
        found.of_rows += files
        found.small[str(Path(split, "_file_list.txt"))] = "".join(f"{n}\n" for n in lines).encode()
        found.small[str(Path(split, "_metadata.json"))] = encode_indented(
            {"file_stats": stats, **roles}
        )
    sizes = {column.name: column.ids for column in columns if column.ids}
    slots = {"slot_size_array": list(sizes.values()), "slot_sizes": sizes}
    found.small["_slot_sizes.json"] = encode_indented(slots)
    return found


def _binary_bytes(columns: Sequence[Column]) -> int:
    return 4 * len(columns)


def _parquet_bytes(columns: Sequence[Column]) -> int:
    return 3 * len(columns) // 2


def _csv_bytes(columns: Sequence[Column]) -> int:
    digits = {"float32": 10, "uint32": 8, "int32": 2}
    return sum(1 + (len(str(each.ids)) if each.ids else digits[each.dtype]) for each in columns)


FORMATS = {
    "torchrec": Format(
        _torchrec, _binary_bytes, "torchrec", needs_its_steps=True, needs_labels=True
    ),
    "dlrm": Format(
        _dlrm, _binary_bytes, "dlrm", needs_its_steps=True, needs_labels=True, split=splits.HALVES
    ),
    "merlin": Format(_merlin, _parquet_bytes, "nvtabular"),
    "hugectr": Format(_hugectr, _parquet_bytes, "nvtabular", needs_labels=True),
    "parquet": Format(_parquet, _parquet_bytes),
    "csv": Format(_csv, _csv_bytes),
}


def _spans(sizes: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    edges = pairwise(accumulate(sizes.values(), initial=0))
    return ((name, *ends) for name, ends in zip(sizes, edges, strict=True))


def _shards(
    contents: Contents, suffix: str, encoding: Encoding
) -> Iterator[tuple[str, list[OutputFile]]]:
    """For each split, files whose rows differ by one at most."""
    for split, start, stop in _spans(contents.sizes):
        rows = stop - start
        count = contents.shards or -(-rows // FILE_ROWS)
        if count > rows:
            raise UsageError(
                f"{split or 'The export'} has {format_count(rows, 'row')}, too few for --shards "
                f"{count}.\nAsk for fewer."
            )
        edges = pairwise(start + -(-rows * index // count) for index in range(count + 1))
        names = (str(Path(split, f"part-{index:06}.{suffix}")) for index in range(count))
        yield split, [OutputFile(n, encoding, *ends) for n, ends in zip(names, edges, strict=True)]


def _npz(key: str, array: Any) -> bytes:
    """As np.savez writes it, but without the time of day."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive, archive.open(f"{key}.npy", "w") as member:
        np.save(member, array)
    return content.getvalue()


def _merlin_feature(column: Column, schema: Schema) -> dict[str, Any]:
    """A feature of TensorFlow Metadata's schema, with the properties that Merlin adds."""
    about: dict[str, Any] = {"is_list": False, "is_ragged": False, "dtype_item_size": 32}
    feature: dict[str, Any] = {"name": column.name}
    feature["type"] = "FLOAT" if column.dtype == "float32" else "INT"
    tags = ["target", "binary_classification"] if column == schema.label_column else ["continuous"]
    if column.ids:
        tags, width = ["categorical"], min(max(16, round(1.6 * column.ids**0.56)), 512)
        about["embedding_sizes"] = {
            "cardinality": column.ids,
            "dimension": width,
        }  # NVTabular's rule.
        domain = {"name": column.name, "max": str(column.ids - 1), "isCategorical": True}
        feature["intDomain"] = domain
    return feature | {"annotation": {"tag": tags, "extraMetadata": [about]}}

"""Defines the export formats: the files that each trainer expects, and the rows that they hold."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import UsageError
from clickmill.jobs.export.encodings import (
    WORD_BYTES,
    BinaryEncoding,
    CsvEncoding,
    Encoding,
    ParquetEncoding,
)
from clickmill.log_schema import LABEL
from clickmill.prepared import splits
from clickmill.prepared.row_matrix import count_row_words
from clickmill.schema import Column, Schema
from clickmill.storage.documents import encode_indented
from clickmill.units import format_count

DEFAULT_SHARD_ROWS = 10_000_000
"""Without --shards, a split gets one file for every this many rows, rounded up."""
PARQUET_CELL_BYTES = 1.5
"""The typical size of a compressed cell."""
CSV_CELL_CHARACTERS = {"float32": 10, "uint32": 8, "int32": 2}
"""The typical width of a cell that is not an id, by its type."""
CARRIED_CELL_CHARACTERS = 24

_MERLIN_TYPES = {"float32": "FLOAT", "float": "FLOAT", "int32": "INT", "int64": "INT"}
"""Merlin's schema lists the columns of these types. Its loader cannot take texts or times."""


@dataclass(frozen=True)
class ExportContents:
    """The facts about an export from which a format derives its files."""

    schema: Schema
    columns: Sequence[Column]
    """The prepared columns, starting with the label if there is one."""
    rows_by_day: Mapping[str, int]
    rows_by_split: Mapping[str, int]
    """The number of rows in each split. An export that is not split has one, with an empty name."""
    split_name: str
    """The value of --split, or its default."""
    shards: int | None
    folder: Path
    """The output folder."""
    parquet_metadata: Mapping[str, str]


@dataclass(frozen=True)
class DataFile:
    """An output file that holds the rows from output position `start` up to `stop`."""

    name: str
    """The path relative to the output folder."""
    encoding: Encoding
    start: int
    stop: int

    @property
    def rows(self) -> int:
        """The number of rows in the file."""
        return self.stop - self.start


@dataclass(frozen=True)
class ExportFiles:
    """All the files that a format writes."""

    data_files: list[DataFile]
    """The files that hold rows, in ascending order of their output positions."""
    metadata_files: dict[str, bytes] = field(default_factory=dict)
    """The content of each small file that describes the rows, by its name."""
    aliases: dict[str, str] = field(default_factory=dict)
    """This maps each additional name of a data file to its first name."""


@dataclass(frozen=True)
class ExportFormat:
    """The files that one trainer reads, and what it requires of the rows."""

    list_files: Callable[[ExportContents], ExportFiles]
    estimate_row_bytes: Callable[[Sequence[Column]], int]
    """This returns the approximate size of a row, for the check of free disk space."""
    recipe: str | None = None
    """A recipe whose rows the trainer can use, or None if it can use the rows of any recipe.

    If it is set, the rows must have ids instead of hashes, and no nulls.
    """
    needs_recipe_dense: bool = False
    """Whether the trainer also relies on the way in which `recipe` transforms dense values."""
    needs_labels: bool = False
    has_fixed_layout: bool = False
    """Whether a row is a label, numbers and single ids, with no room for any other column."""
    takes_shards: bool = True
    default_split: str = splits.NONE


def _torchrec_files(contents: ExportContents) -> ExportFiles:
    """Lists three .npy files for each split, or for each day if the rows are not split."""
    dense_count = len(contents.schema.dense)
    sparse_count = len(contents.schema.categorical)
    encodings = {
        "dense": BinaryEncoding(1, dense_count, "float32"),
        "sparse": BinaryEncoding(1 + dense_count, sparse_count, "int32"),
        "labels": BinaryEncoding(0, 1, "int32"),
    }
    sizes = contents.rows_by_day if contents.split_name == splits.NONE else contents.rows_by_split
    data_files = [
        DataFile(f"{name}_{suffix}.npy", encoding, start, stop)
        for name, start, stop in _position_ranges(sizes)
        for suffix, encoding in encodings.items()
    ]
    return ExportFiles(data_files)


def _dlrm_files(contents: ExportContents) -> ExportFiles:
    """Lists one binary file for each of the three splits, and the counts of ids and of rows."""
    if len(contents.rows_by_split) != len(splits.SPLIT_NAMES):
        raise UsageError(
            "The format dlrm needs training, validation and test rows.\n"
            "Use --split halves, or --split 8:1:1."
        )
    names = ["train", "val", "test"]
    if contents.split_name == splits.HALVES:
        # MLPerf v1 tests on the first half of the last day, which v2 validates on.
        names = ["train", "test", "val"]
    sizes = dict(zip(names, contents.rows_by_split.values(), strict=True))
    encoding = BinaryEncoding(0, len(contents.columns))
    data_files = [
        DataFile(f"{name}_data.bin", encoding, start, stop)
        for name, start, stop in _position_ranges(sizes)
    ]

    id_counts = np.array([column.ids for column in contents.columns if column.ids], np.int32)
    row_counts = np.array(list(contents.rows_by_day.values()), np.int64)
    metadata_files = {
        "day_fea_count.npz": _npz_bytes("counts", id_counts),
        "day_day_count.npz": _npz_bytes("total_per_file", row_counts),
    }
    # DLRM's loader test opens the first names. Its trainer derives the aliases from its flag
    # --processed-data-file.
    aliases = {f"terabyte_processed_{name}.bin": f"{name}_data.bin" for name in names}
    return ExportFiles(data_files, metadata_files, aliases)


def _parquet_files(contents: ExportContents) -> ExportFiles:
    encoding = ParquetEncoding(contents.columns, contents.columns, contents.parquet_metadata)
    shards = _shards_by_split(contents, "parquet", encoding)
    return ExportFiles([file for files in shards.values() for file in files])


def _csv_files(contents: ExportContents) -> ExportFiles:
    shards = _shards_by_split(contents, "csv", CsvEncoding(contents.columns))
    return ExportFiles([file for files in shards.values() for file in files])


def _merlin_files(contents: ExportContents) -> ExportFiles:
    """Lists the Parquet files, and a Merlin schema in the folder of each split."""
    features = [
        _merlin_feature(column, contents.schema)
        for column in contents.columns
        if column.dtype in _MERLIN_TYPES
    ]
    schema_json = encode_indented({"feature": features})
    metadata_files = {
        str(Path(split, ".merlin", "schema.json")): schema_json for split in contents.rows_by_split
    }
    return ExportFiles(_parquet_files(contents).data_files, metadata_files)


def _hugectr_files(contents: ExportContents) -> ExportFiles:
    """Lists Parquet files of float32 and int64 columns, and HugeCTR's descriptions of them."""
    columns = contents.columns
    file_columns = [
        replace(column, dtype="int64" if column.ids else "float32") for column in columns
    ]
    columns_by_role: dict[str, list[dict[str, Any]]] = {"cats": [], "conts": [], "labels": []}
    for index, column in enumerate(columns):
        role = _hugectr_role(column, contents.schema)
        columns_by_role[role].append({"col_name": column.name, "index": index})

    data_files = []
    metadata_files = {}
    encoding = ParquetEncoding(columns, file_columns, contents.parquet_metadata)
    for split, files in _shards_by_split(contents, "parquet", encoding).items():
        data_files += files
        lines = [len(files), *(contents.folder / file.name for file in files)]
        file_list = "".join(f"{line}\n" for line in lines)
        metadata_files[str(Path(split, "_file_list.txt"))] = file_list.encode()
        file_stats = [{"file_name": Path(file.name).name, "num_rows": file.rows} for file in files]
        metadata = {"file_stats": file_stats, **columns_by_role}
        metadata_files[str(Path(split, "_metadata.json"))] = encode_indented(metadata)

    id_counts = {column.name: column.ids for column in columns if column.ids}
    slot_sizes = {"slot_size_array": list(id_counts.values()), "slot_sizes": id_counts}
    metadata_files["_slot_sizes.json"] = encode_indented(slot_sizes)
    return ExportFiles(data_files, metadata_files)


def _binary_row_bytes(columns: Sequence[Column]) -> int:
    return WORD_BYTES * len(columns)


def _parquet_row_bytes(columns: Sequence[Column]) -> int:
    return int(PARQUET_CELL_BYTES * count_row_words(columns))


def _csv_row_bytes(columns: Sequence[Column]) -> int:
    row_bytes = len(columns)  # A comma or a newline follows each cell.
    for column in columns:
        if column.ids:
            row_bytes += len(str(column.ids)) * max(1, column.max_items // 2)
        else:
            row_bytes += CSV_CELL_CHARACTERS.get(column.dtype, CARRIED_CELL_CHARACTERS)
    return row_bytes


FORMATS = {
    "torchrec": ExportFormat(
        _torchrec_files,
        _binary_row_bytes,
        recipe="torchrec",
        needs_recipe_dense=True,
        needs_labels=True,
        has_fixed_layout=True,
        takes_shards=False,
    ),
    "dlrm": ExportFormat(
        _dlrm_files,
        _binary_row_bytes,
        recipe="dlrm",
        needs_recipe_dense=True,
        needs_labels=True,
        has_fixed_layout=True,
        takes_shards=False,
        default_split=splits.HALVES,
    ),
    "merlin": ExportFormat(_merlin_files, _parquet_row_bytes, recipe="nvtabular"),
    "hugectr": ExportFormat(
        _hugectr_files,
        _parquet_row_bytes,
        recipe="nvtabular",
        needs_labels=True,
        has_fixed_layout=True,
    ),
    "parquet": ExportFormat(_parquet_files, _parquet_row_bytes),
    "csv": ExportFormat(_csv_files, _csv_row_bytes),
}
"""The formats that export rows, by the name that --format takes."""


def _position_ranges(sizes: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    """Yields the name, start and stop of each group of rows, with the groups laid end to end."""
    start = 0
    for name, rows in sizes.items():
        yield name, start, start + rows
        start += rows


def _shards_by_split(
    contents: ExportContents, suffix: str, encoding: Encoding
) -> dict[str, list[DataFile]]:
    """Returns the files of each split. Their numbers of rows differ by one at most."""
    shards = {}
    for split, start, stop in _position_ranges(contents.rows_by_split):
        rows = stop - start
        count = contents.shards or _divide_rounding_up(rows, DEFAULT_SHARD_ROWS)
        if count > rows:
            subject = f"The split {split}" if split else "The export"
            raise UsageError(
                f"{subject} has {format_count(rows, 'row')}, too few for --shards {count}.\n"
                "Ask for fewer shards."
            )
        edges = [start + _divide_rounding_up(rows * index, count) for index in range(count + 1)]
        shards[split] = [
            DataFile(str(Path(split, f"part-{index:06}.{suffix}")), encoding, low, high)
            for index, (low, high) in enumerate(pairwise(edges))
        ]
    return shards


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _npz_bytes(name: str, array: Array) -> bytes:
    """Returns a .npz archive of one array, without a timestamp that would differ between runs."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive, archive.open(f"{name}.npy", "w") as member:
        np.save(member, array)
    return content.getvalue()


def _hugectr_role(column: Column, schema: Schema) -> str:
    if column == schema.label_column:
        return "labels"
    return "cats" if column.ids else "conts"


def _merlin_feature(column: Column, schema: Schema) -> dict[str, Any]:
    """Returns the column as a TensorFlow Metadata feature, with the properties that Merlin adds."""
    feature: dict[str, Any] = {
        "name": column.name,
        "type": _MERLIN_TYPES[column.dtype],
    }
    is_list = column.max_items > 0
    bits = 64 if column.dtype == "int64" else 32
    properties: dict[str, Any] = {"is_list": is_list, "is_ragged": is_list, "dtype_item_size": bits}
    labels = [each.name for each in schema.log.with_role(LABEL)] if schema.log else [schema.label]
    if column.ids:
        tags = ["categorical", "list"] if is_list else ["categorical"]
        properties["embedding_sizes"] = {
            "cardinality": column.ids,
            "dimension": _nvtabular_embedding_dimension(column.ids),
        }
        feature["intDomain"] = {
            "name": column.name,
            "max": str(column.ids - 1),
            "isCategorical": True,
        }
    elif column.name in labels:
        tags = ["target", "binary_classification"]
    else:
        tags = [] if column.is_carried else ["continuous"]
    feature["annotation"] = {"tag": tags, "extraMetadata": [properties]}
    return feature


def _nvtabular_embedding_dimension(cardinality: int) -> int:
    """Returns the embedding dimension that NVTabular's rule of thumb suggests."""
    dimension: int = round(1.6 * cardinality**0.56)
    return min(max(16, dimension), 512)

"""This module applies a fitted transform, by turning raw keys into output values.

The jobs, `Transform.apply` and the server all use these encoders, so they give the same values.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, ArrowArray, Block, Codes, LogRows
from clickmill.backends import host
from clickmill.backends.steps import Backend, CodesHandle, OutputColumn
from clickmill.counts.parts import StagedColumn, StagedPart
from clickmill.schema import FLAG_SUFFIX
from clickmill.storage.arrow import numbers_to_arrow, parquet_bytes
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.transform.encodings import AddedColumns, folds_of
from clickmill.transform.keys import KeyMapper
from clickmill.transform.look_up import LookUp
from clickmill.transform.metadata import SEGMENTS_FOLDER, TransformMetadata, has_text_vocabulary
from clickmill.transform.numbers import NumberEncoder
from clickmill.transform.segments.model import NOISE, Labeller
from clickmill.transform.text_vocabulary import TextLookUp

PARQUET_FORMAT = 1
"""The version of the format of prepared Parquet files."""
NOT_FOUND = -1
"""With several rare buckets, the look-up gives a rare key this id until its bucket is known."""
ID_LIST = pa.list_(pa.field("element", pa.int32(), nullable=False))


class IdEncoder:
    """A function from a column's keys to its int32 ids.

    `look_up` is None if the column has no vocabulary. If it has no modulus either, the outputs are
    the uint32 hashes themselves. Only the first `value_count` values of the vocabulary get their
    ids. It has more if `has_newer_values`, and those count as rare.
    """

    def __init__(
        self,
        key_mapper: KeyMapper,
        look_up: LookUp | TextLookUp | None,
        value_count: int,
        *,
        has_newer_values: bool = False,
    ) -> None:
        rules = key_mapper.rules
        self._key_mapper = key_mapper
        self._rules = rules
        self._rare_id = rules.rare_id(value_count)
        has_one_rare_id = rules.rare_buckets == 1
        default_id = self._rare_id if has_one_rare_id else NOT_FOUND
        self._default_id = default_id
        self._look_up = look_up
        self._first_newer_id = rules.first_value_id + value_count if has_newer_values else None
        self.table: tuple[Array, Array, Array, int] | None = None
        """The keys, ids, prefix directory and rare id, if encoding is nothing but a look-up.

        The server passes these to a kernel that looks up all columns in one call.
        """
        is_plain = has_one_rare_id and key_mapper.is_identity and not has_newer_values
        if isinstance(look_up, LookUp) and is_plain:
            self.table = look_up.keys, look_up.ids, look_up.directory, default_id
        self.missing = self._missing_id()
        """The output for a missing cell as an array of one element, or None if it is a null."""

    def __call__(self, keys: Array, texts: ArrowArray | None = None) -> Array:
        """Returns the output for each raw key. A category of a user's log has texts too."""
        return self._encode_mapped(self._key_mapper(keys), texts)

    def _missing_id(self) -> Array | None:
        missing_key = self._key_mapper.missing_key
        if missing_key is not None:
            return self._encode_mapped(missing_key)
        if self._rules.missing == "null":
            return None
        if self._rules.missing == "rare":
            return np.array([self._rare_id], np.int32)
        return np.array([self._rules.missing], np.int32)

    def _encode_mapped(self, keys: Array, texts: ArrowArray | None = None) -> Array:
        """Returns the outputs for keys that have been through the key mapper."""
        rules = self._rules
        if self._look_up is None:
            values = keys ^ np.uint32(self._key_mapper.zero_key)
            if not rules.modulus:
                return values
            return values.view(np.int32) + np.int32(rules.first_value_id)
        if isinstance(self._look_up, TextLookUp):
            ids = self._look_up.find_ids(keys, texts, self._default_id)
        else:
            ids = self._look_up.find_ids(keys, self._default_id)
        if self._first_newer_id is not None:
            ids[ids >= self._first_newer_id] = self._default_id
        if rules.rare_buckets > 1:
            rare = np.flatnonzero(ids == NOT_FOUND)
            ids[rare] = self._rare_id + keys[rare] % np.uint32(rules.rare_buckets)
        return ids


def column_encoder(
    metadata: TransformMetadata, folder: Path, name: str
) -> NumberEncoder | IdEncoder:
    """Returns the encoder of one column of the transform that is stored in `folder`."""
    rules = metadata.rules
    learned = metadata.dense.get(name, {})
    if name not in rules.categorical:
        return NumberEncoder(rules.dense[name], learned)
    key_mapper = KeyMapper(rules.categorical[name], rules.dense.get(name), learned)
    vocabulary = metadata.categorical.get(name)
    if vocabulary is None:
        return IdEncoder(key_mapper, None, 0)
    path = folder / metadata.vocabulary_files(name).look_up
    has_texts = has_text_vocabulary(metadata.schema, rules, name)
    look_up = TextLookUp(path) if has_texts else LookUp.open(path, vocabulary.values)
    usable = metadata.usable_values(name)
    return IdEncoder(key_mapper, look_up, usable, has_newer_values=usable < vocabulary.values)


class Encoder:
    """An encoder for all columns of the transform that is stored in `folder`."""

    def __init__(self, metadata: TransformMetadata, folder: Path) -> None:
        self.metadata = metadata
        self.schema = metadata.schema
        self.columns = {
            name: column_encoder(metadata, folder, name) for name in self.schema.features
        }
        """The encoder of each feature, in the order of the schema."""
        self._flagged_columns = metadata.rules.flagged_columns
        self._added = {
            name: AddedColumns(name, additions, (metadata.fold_totals or {})[name], folder)
            for name, additions in metadata.rules.additions.items()
        }
        self._labeller = None
        if metadata.segments:
            self._labeller = Labeller(metadata.segments, folder / SEGMENTS_FOLDER)

    def encode(self, block: Block) -> dict[str, Array]:
        """Returns the output columns of a block, without the label.

        A cell that should be a null has an arbitrary value, and `block.missing` marks it.
        """
        columns = {}
        for (name, encode), keys, missing in zip(
            self.columns.items(), block.keys, block.missing, strict=True
        ):
            values = encode(keys)
            if encode.missing is not None:
                values = np.where(missing, encode.missing, values)
            columns[name] = values
        for name in self._flagged_columns:
            missing = block.missing[self.schema.features.index(name)]
            columns[name + FLAG_SUFFIX] = missing.astype(np.float32)
        for name, added in self._added.items():
            index = self.schema.features.index(name)
            codes = np.where(block.missing[index], len(block), np.arange(len(block)))
            columns |= added.encode(block.keys[index], None, codes)
        if self._labeller:
            name, ids = self._segment_column(self._labeller.label_block(block, self.schema))
            columns[name] = ids
        return columns

    def encode_log_rows(self, rows: LogRows) -> dict[str, ArrowArray]:
        """Returns the output columns of rows of a user's log, in the order of a prepared file."""
        columns = dict(rows.carried)
        if rows.labelled:
            columns[self.schema.label] = numbers_to_arrow(rows.labels.astype(np.int32))
        for name, encode in self.columns.items():
            column = rows.features[name]
            values = encode(column.keys, column.texts)
            fill = np.zeros(1, values.dtype) if encode.missing is None else encode.missing
            nulls = column.indices == 0 if encode.missing is None else None
            columns[name] = numbers_to_arrow(np.concatenate([fill, values])[column.indices], nulls)
            if column.lengths is not None:
                columns[name] = _lists(columns[name], column.lengths)
        for name in self._flagged_columns:
            flags = (rows.features[name].indices == 0).astype(np.float32)
            columns[name + FLAG_SUFFIX] = numbers_to_arrow(flags)
        for name, added in self._added.items():
            column = rows.features[name]
            codes = column.indices.astype(np.int64) - 1  # A missing cell gets the last entry.
            for added_name, values in added.encode(column.keys, column.texts, codes).items():
                columns[added_name] = numbers_to_arrow(values)
        if self._labeller:
            name, ids = self._segment_column(self._labeller.label_log_rows(rows))
            columns[name] = numbers_to_arrow(ids)
        return {name: columns[name] for name in self.metadata.output_order if name in columns}

    def as_table(self, columns: Mapping[str, ArrowArray]) -> pa.Table:
        """Returns output columns as a table whose fields are nullable as in a prepared file."""
        required = {column.name for column in self.metadata.columns if not column.is_optional}
        required.add(self.schema.label)
        fields = [pa.field(name, each.type, name not in required) for name, each in columns.items()]
        return pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))

    def write_part(
        self,
        backend: Backend,
        part: StagedPart,
        path: Path,
        metadata: Mapping[str, str],
        fold_start: int | None = None,
    ) -> FileFingerprint:
        """Writes a staged part as a Parquet file, with `metadata` in its footer.

        Only each column's distinct keys are encoded. The backend then gives each row the value
        that its code points to. `fold_start` is as `TransformMetadata.fold_start` returns it.
        """
        outputs = self._coded_outputs(part)
        names = *self.schema.features, self.schema.label
        codes = [part[name].codes for name in names if name in part]
        files = self._other_files(backend, part, fold_start)
        if not files:
            return write_file(path, backend.write_parquet(codes, self.schema, outputs, metadata))

        if outputs:
            file = b"".join(backend.write_parquet(codes, self.schema, outputs, metadata))
            files.insert(0, (file, [output.name for output in outputs]))
        source_of = {name: index for index, (_, held) in enumerate(files) for name in held}
        sources = [source_of[name] for name in self.metadata.output_order if name in source_of]
        return write_file(path, host().join_columns([file for file, _ in files], sources, metadata))

    def _other_files(
        self, backend: Backend, part: StagedPart, fold_start: int | None
    ) -> list[tuple[Any, list[str]]]:
        """Returns Parquet files of the columns that the backend does not write, and their names."""
        files = [(file, [name]) for name, file in part.carried.items()]
        for name in self.schema.lists:
            column, encode = part[name], self.columns[name]
            assert column.lengths is not None
            assert encode.missing is not None
            ids = np.concatenate([encode(column.keys, column.texts), encode.missing])
            output = OutputColumn(name, name, ids, value_rows=column.code_rows)
            file = host().list_file(output, _on_host(backend, column.codes), column.lengths)
            files.append((file, [name]))
        added: dict[str, Array] = {}
        for name, encoder in self._added.items():
            column = replace(part[name], codes=_on_host(backend, part[name].codes))
            folds = None if fold_start is None else folds_of(fold_start, column.codes.rows)
            added |= encoder.encode_staged(column, folds)
        if self._labeller and self.metadata.segments:
            clustered = {
                name: replace(part[name], codes=_on_host(backend, part[name].codes))
                for name in self.metadata.segments.space.columns
            }
            name, ids = self._segment_column(self._labeller.label_part(StagedPart(clustered)))
            added[name] = ids
        if names := [name for name in self.metadata.output_order if name in added]:
            table = self.as_table({name: numbers_to_arrow(added[name]) for name in names})
            files.append((parquet_bytes(table, {}), names))
        return files

    def _segment_column(self, labels: Array) -> tuple[str, Array]:
        """Returns the name and the ids of the segment. An id cannot be -1, so noise is the last."""
        column = self.metadata.columns[-1]
        return column.name, np.where(labels == NOISE, np.int32((column.ids or 0) - 1), labels)

    def _coded_outputs(self, part: StagedPart) -> list[OutputColumn]:
        """Returns the columns that the backend writes from their codes, in output order."""
        label = self.schema.label
        outputs = []
        if label in part:
            values = part[label].keys.astype(np.int32)
            outputs.append(OutputColumn(label, label, values, value_rows=part[label].key_rows))
        for name, encode in self.columns.items():
            if name in self.schema.lists:
                continue
            values = encode(part[name].keys, part[name].texts)
            value_rows = part[name].key_rows
            if part[name].null_count and encode.missing is not None:
                values = np.concatenate([values, encode.missing])
                value_rows = part[name].code_rows
            is_optional = encode.missing is None
            outputs.append(OutputColumn(name, name, values, is_optional, value_rows))
        for name in self._flagged_columns:
            outputs.append(OutputColumn(name + FLAG_SUFFIX, name, _missing_flags(part[name])))
        by_name = {output.name: output for output in outputs}
        return [by_name[name] for name in self.metadata.output_order if name in by_name]


def _on_host(backend: Backend, codes: CodesHandle) -> Codes:
    return codes if isinstance(codes, Codes) else backend.codes_to_host(codes)


def _lists(items: ArrowArray, lengths: Array) -> ArrowArray:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(numbers_to_arrow(offsets), items, ID_LIST)


def _missing_flags(column: StagedColumn) -> Array:
    """Returns the flag for each of a column's codes: 0 for a key, and 1 for a missing cell."""
    flags = np.zeros(len(column.keys), np.float32)
    if column.null_count:
        return np.append(flags, np.float32(1))
    return flags

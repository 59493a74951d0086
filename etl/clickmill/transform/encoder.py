"""This module applies a fitted transform, by turning raw keys into output values.

The jobs, `Transform.apply` and the server all use these encoders, so they give the same values.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Block, dense_values
from clickmill.backends.steps import Backend, OutputColumn
from clickmill.counts.parts import StagedColumn, StagedPart
from clickmill.schema import FLAG_SUFFIX
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.transform.keys import KeyMapper, round_to_int32
from clickmill.transform.look_up import LookUp
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.rules import Dense
from clickmill.transform.steps import Learned, apply_steps
from clickmill.transform.vocabulary import vocabulary_files

PARQUET_FORMAT = 1
"""The version of the format of prepared Parquet files."""
NOT_FOUND = -1
"""With several rare buckets, the look-up gives a rare key this id until its bucket is known."""


class NumberEncoder:
    """A function from a dense column's keys to its float32 or int32 outputs."""

    def __init__(self, rules: Dense, learned: Learned) -> None:
        self._rules = rules
        self._learned = learned
        self.missing = None if rules.keep_nulls else self._encode_values(np.array([np.nan]))
        """The output for a missing cell as an array of one element, or None if it is a null."""

    def __call__(self, keys: Array) -> Array:
        """Returns the output for each raw key."""
        return self._encode_values(dense_values(keys).astype(np.float64))

    def _encode_values(self, values: Array) -> Array:
        values = apply_steps(self._rules.steps, values, self._learned)
        return round_to_int32(values) if self._rules.type == "int32" else values.astype(np.float32)


class IdEncoder:
    """A function from a column's keys to its int32 ids.

    `look_up` is None if the column has no vocabulary. If it has no modulus either, the outputs are
    the uint32 hashes themselves.
    """

    def __init__(self, key_mapper: KeyMapper, look_up: LookUp | None) -> None:
        rules = key_mapper.rules
        self._key_mapper = key_mapper
        self._rules = rules
        self._rare_id = rules.rare_id(len(look_up.keys) if look_up else 0)
        has_one_rare_id = rules.rare_buckets == 1
        default_id = self._rare_id if has_one_rare_id else NOT_FOUND
        self._find_ids = look_up.id_finder(default_id) if look_up else None
        self.table: tuple[Array, Array, Array, int] | None = None
        """The keys, ids, prefix directory and rare id, if encoding is nothing but a look-up.

        The server passes these to a kernel that looks up all columns in one call.
        """
        if look_up and has_one_rare_id and key_mapper.is_identity:
            self.table = look_up.keys, look_up.ids, look_up.directory, default_id
        self.missing = self._missing_id()
        """The output for a missing cell as an array of one element, or None if it is a null."""

    def __call__(self, keys: Array) -> Array:
        """Returns the output for each raw key."""
        return self._encode_mapped(self._key_mapper(keys))

    def _missing_id(self) -> Array | None:
        missing_key = self._key_mapper.missing_key
        if missing_key is not None:
            return self._encode_mapped(missing_key)
        if self._rules.missing == "null":
            return None
        if self._rules.missing == "rare":
            return np.array([self._rare_id], np.int32)
        return np.array([self._rules.missing], np.int32)

    def _encode_mapped(self, keys: Array) -> Array:
        """Returns the outputs for keys that have been through the key mapper."""
        rules = self._rules
        if self._find_ids is None:
            values = keys ^ np.uint32(self._key_mapper.zero_key)
            if not rules.modulus:
                return values
            return values.view(np.int32) + np.int32(rules.first_value_id)
        ids = self._find_ids(keys)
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
    look_up = None
    if vocabulary := metadata.categorical.get(name):
        look_up = LookUp.open(folder / vocabulary_files(name).look_up, vocabulary.values)
    return IdEncoder(KeyMapper(rules.categorical[name], rules.dense.get(name), learned), look_up)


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
        return columns

    def write_part(
        self, backend: Backend, part: StagedPart, path: Path, metadata: Mapping[str, str]
    ) -> FileFingerprint:
        """Writes a staged part as a Parquet file, with `metadata` in its footer.

        Only each column's distinct keys are encoded. The backend then gives each row the value
        that its code points to.
        """
        label = self.schema.label
        outputs = []
        if label in part:
            values = part[label].keys.astype(np.int32)
            outputs.append(OutputColumn(label, label, values, value_rows=part[label].key_rows))
        for name, encode in self.columns.items():
            values = encode(part[name].keys)
            value_rows = part[name].key_rows
            if part[name].null_count and encode.missing is not None:
                values = np.concatenate([values, encode.missing])
                value_rows = part[name].code_rows
            is_optional = encode.missing is None
            outputs.append(OutputColumn(name, name, values, is_optional, value_rows))
        for name in self._flagged_columns:
            outputs.append(OutputColumn(name + FLAG_SUFFIX, name, _missing_flags(part[name])))
        codes = [part[name].codes for name in (*self.schema.features, label) if name in part]
        return write_file(path, backend.write_parquet(codes, self.schema, outputs, metadata))


def _missing_flags(column: StagedColumn) -> Array:
    """Returns the flag for each of a column's codes: 0 for a key, and 1 for a missing cell."""
    flags = np.zeros(len(column.keys), np.float32)
    if column.null_count:
        return np.append(flags, np.float32(1))
    return flags

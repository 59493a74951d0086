"""Turns keys into output values. Batch work, `Transform.apply` and the server all go through it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Block, dense_values
from clickmill.backends.steps import Backend, OutputColumn
from clickmill.counts.parts import StagedPart
from clickmill.schema import FLAG_SUFFIX
from clickmill.storage.files import FileFingerprint, write_file
from clickmill.transform.keys import KeyMapper, whole_numbers
from clickmill.transform.look_up import LookUp
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.rules import Dense
from clickmill.transform.steps import Learned, apply_steps
from clickmill.transform.vocabulary import vocabulary_files

PARQUET_FORMAT = 1
UNKNOWN = -1


class Numbers:
    def __init__(self, rules: Dense, learned: Learned) -> None:
        self._rules, self._learned = rules, learned
        self.missing = None if rules.keep_nulls else self._of(np.array([np.nan]))
        """What a missing cell becomes, or None for a null."""

    def __call__(self, keys: Array) -> Array:
        return self._of(dense_values(keys).astype(np.float64))

    def _of(self, values: Array) -> Array:
        values = apply_steps(self._rules.steps, values, self._learned)
        return whole_numbers(values) if self._rules.type == "int32" else values.astype(np.float32)


class Ids:
    def __init__(self, key_mapper: KeyMapper, look_up: LookUp | None) -> None:
        self._keying, self._rules = key_mapper, key_mapper.rules
        self._rare_id = self._rules.rare_id(len(look_up.keys) if look_up else 0)
        default = self._rare_id if self._rules.rare_buckets == 1 else UNKNOWN
        self._look_up = look_up.loaded(default) if look_up else None
        is_plain = not key_mapper.dense and not self._rules.divisor and default != UNKNOWN
        self.table = (
            (look_up.keys, look_up.ids, look_up.directory, default)
            if look_up and is_plain
            else None
        )
        """Where a look-up is all that it does: the keys, ids and directory, and the rare id."""
        self.missing: Array | None = None
        if (key := key_mapper.missing_key) is not None:
            self.missing = self._of(key)
        elif (missing := self._rules.missing) != "null":
            self.missing = np.array([self._rare_id if missing == "rare" else missing], np.int32)

    def __call__(self, keys: Array) -> Array:
        return self._of(self._keying(keys))

    def _of(self, keys: Array) -> Array:
        rules = self._rules
        if self._look_up is None:
            values = keys ^ np.uint32(self._keying.zero_key)
            return values.view(np.int32) + np.int32(rules.start) if rules.modulus else values
        ids = self._look_up(keys)
        if rules.rare_buckets > 1:
            rare = np.flatnonzero(ids == UNKNOWN)
            ids[rare] = self._rare_id + keys[rare] % np.uint32(rules.rare_buckets)
        return ids


def column_encoder(description: TransformMetadata, folder: Path, name: str) -> Numbers | Ids:
    """Returns the function from one column's raw keys to its output values."""
    rules, learned, look_up = description.rules, description.dense.get(name, {}), None
    if name not in rules.categorical:
        return Numbers(rules.dense[name], learned)
    if vocabulary := description.categorical.get(name):
        look_up = LookUp.open(folder / vocabulary_files(name)[1], vocabulary.values)
    return Ids(KeyMapper(rules.categorical[name], rules.dense.get(name), learned), look_up)


class Encoder:
    def __init__(self, description: TransformMetadata, folder: Path) -> None:
        self.description, rules = description, description.rules
        self.schema = description.schema
        self._flagged = [name for name, dense in rules.dense.items() if dense.missing_flag]
        self.columns = {
            name: column_encoder(description, folder, name) for name in self.schema.features
        }

    def encode(self, block: Block) -> dict[str, Array]:
        """The output's columns without the label. The value of a null is arbitrary."""
        columns = {}
        for (name, encode), keys, missing in zip(
            self.columns.items(), block.keys, block.missing, strict=True
        ):
            values, filling = encode(keys), encode.missing
            columns[name] = values if filling is None else np.where(missing, filling, values)
        for name in self._flagged:
            missing = block.missing[self.schema.features.index(name)]
            columns[name + FLAG_SUFFIX] = missing.astype(np.float32)
        return columns

    def write_part(
        self, backend: Backend, part: StagedPart, path: Path, metadata: Mapping[str, str]
    ) -> FileFingerprint:
        """Encodes each column's distinct values. The backend then spreads them over the rows."""
        outputs = []
        if label := part.get(self.schema.label):
            outputs.append(
                OutputColumn(self.schema.label, self.schema.label, label.keys.astype(np.int32))
            )
        for name, encode in self.columns.items():
            values = encode(part[name].keys)
            if part[name].has_missing and encode.missing is not None:
                values = np.concatenate([values, encode.missing])
            outputs.append(OutputColumn(name, name, values, is_optional=encode.missing is None))
        for name in self._flagged:
            flags = np.zeros(len(part[name].keys) + part[name].has_missing, np.float32)
            flags[len(part[name].keys) :] = 1
            outputs.append(OutputColumn(name + FLAG_SUFFIX, name, flags))
        codes = [
            part[name].codes for name in (*self.schema.features, self.schema.label) if name in part
        ]
        return write_file(path, backend.write_parquet(codes, self.schema, outputs, metadata))

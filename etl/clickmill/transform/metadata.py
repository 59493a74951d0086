"""This module defines transform.json, which holds all of a transform but its vocabularies."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import UNSET, UnsetType

from clickmill.criteo import CRITEO
from clickmill.errors import WorkspaceError
from clickmill.schema import FLAG_SUFFIX, Column, Schema
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files
from clickmill.transform.encodings import FoldTotals, table_file
from clickmill.transform.recipe import built_in_recipe
from clickmill.transform.rules import COUNT, Categorical, Dense, Rules
from clickmill.transform.segments.model import CORES_FILE, SegmentModel
from clickmill.transform.steps import apply_steps
from clickmill.transform.vocabulary import Vocabulary, VocabularyFiles, vocabulary_files

FORMAT = 3
"""The version of transform.json that adds users' schemas, encodings and segments."""
GROWN_FORMAT = 4
"""The newest version, which adds the record of growth. Only a grown transform has it."""
OLDEST_FORMAT = 2
"""The oldest version that clickmill reads. It still writes it where that version is enough."""
FILE_NAME = "transform.json"
SIDE_TABLES = "tables"
"""The folder within a transform that holds the copies of the side tables."""
SEGMENTS_FOLDER = "segments"
"""The folder within a transform that holds the files of its clustering."""
SEGMENT_CORES = f"{SEGMENTS_FOLDER}/{CORES_FILE}"
SEGMENT = "segment"
"""The name of the column with each row's cluster, unless another column has that name."""
MIN_MODEL_ITEMS = 16
MAX_MODEL_ITEMS = 256
"""A model takes this many of a list's last items at most, unless the schema has a `max_length`."""

_REMEDY = "Copy the whole transform/ folder again, or run `clickmill prepare` where it was fitted."
_REMEDY_IF_OLDER = "Fit it again: delete this file and run `clickmill prepare` where it was fitted."


@dataclass(frozen=True)
class Growth:
    """One step in which a transform's vocabularies grew. The field names are a stored format."""

    parent: str
    """The fingerprint that the transform had before this step."""
    days: list[str]
    """The days whose rows it grew on."""
    added: dict[str, int]
    """The number of new values in each vocabulary that got any, by the column that owns it."""


@dataclass(frozen=True)
class TransformMetadata:
    """The content of transform.json. The field names are a stored format."""

    format: int
    recipe: str
    """The name of the built-in recipe, or of the recipe's file."""
    min_count: int
    """The recipe's general `min_count`. `rules` has the value that applies to each column."""
    max_vocab: int | None
    """The recipe's general `max_vocab`, or None for no cap."""
    fit_days: list[str]
    """The names of the days that the transform was fitted on, and then of those it grew on."""
    rows: int
    """The number of rows that it was fitted on, without those that it grew on."""
    synthetic: bool
    """Whether it was fitted on synthetic rows."""
    dense: dict[str, dict[str, float | list[float] | None]]
    """What the steps of each dense column learned, such as its "mean" and "std"."""
    categorical: dict[str, Vocabulary]
    """The summary of each vocabulary, for the columns that have one."""
    files: dict[str, FileFingerprint]
    """The fingerprints of the vocabularies' files, by their paths within the transform's folder."""
    rules: Rules
    custom_schema: Schema | UnsetType = UNSET
    """The schema, unless it is Criteo's. The stored file leaves this field out if it is unset."""
    longest_lists: dict[str, int] | UnsetType = UNSET
    """The most items that each column of lists had in a row of the fit."""
    fold_totals: dict[str, list[FoldTotals]] | UnsetType = UNSET
    """The totals of each column with added encodings, in each of its folds."""
    fit_keys: list[str] | UnsetType = UNSET
    """The content keys of the fit's days, if their rows need targets from the other folds."""
    segments: SegmentModel | UnsetType = UNSET
    """The clustering of --segments, which gives each row one more column of ids."""
    growths: list[Growth] | UnsetType = UNSET
    """The steps in which the transform has grown since its fit, the oldest first."""

    @cached_property
    def lineage(self) -> list[str]:
        """Returns the fingerprints of all generations of the transform, with its own last.

        An id from any of them still stands for the same value. But rows that an earlier generation
        prepared have the rare id for the values that were added since.
        """
        parents = [growth.parent for growth in self.growths or []]
        return list(dict.fromkeys([*parents, self.fingerprint]))

    def generation(self, fingerprint: str) -> "TransformMetadata":
        """Returns metadata that encodes as one of `lineage` did, from this transform's folder."""
        if fingerprint == self.fingerprint:
            return self
        step = [growth.parent for growth in self.growths or []].index(fingerprint)
        values = {field.name: getattr(self, field.name) for field in fields(TransformMetadata)}
        return _EarlierGeneration(**values, step=step)

    def without_growths(self) -> "TransformMetadata":
        """Returns the metadata without its lineage, and in the oldest format that can hold it."""
        if not self.growths:
            return self
        is_plain = self.custom_schema is UNSET and not self.has_added_columns
        return replace(self, format=OLDEST_FORMAT if is_plain else FORMAT, growths=UNSET)

    def usable_values(self, column: str) -> int:
        """Returns how many of the values in a column's vocabulary get their own ids."""
        return self.categorical[column].values

    @property
    def value_count(self) -> int:
        """Returns the number of values in all vocabularies. A shared one counts once."""
        owners = set(map(self.schema.vocabulary_of, self.categorical))
        return sum(self.categorical[name].values for name in owners)

    def vocabulary_files(self, column: str) -> VocabularyFiles:
        """Returns the files of a column's vocabulary, which may be named after another column."""
        has_texts = has_text_vocabulary(self.schema, self.rules, column)
        return vocabulary_files(self.schema.vocabulary_of(column), has_texts=has_texts)

    def fold_start(self, day_key: str, first_row: int) -> int | None:
        """Returns `first_row` if this day needs targets from the other folds, or else None."""
        return first_row if self.fit_keys and day_key in self.fit_keys else None

    @property
    def schema(self) -> Schema:
        """Returns the schema of the rows that this transform takes."""
        return CRITEO if self.custom_schema is UNSET else self.custom_schema

    # Workspaces, Parquet files and models store digests from the next two properties, so their
    # formulas must not change. In both, rules count only where they differ from the default recipe.
    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest that two transforms share only if they encode every row alike."""
        inputs: list[Any] = [self.dense, self._look_up_fingerprints(self.schema.categorical)]
        inputs += self.dense_digest_inputs[1:]  # Its first item is `self.dense` again.
        custom_rules = {
            name: rules for name, rules in self._id_rules.items() if rules != Categorical()
        }
        if custom_rules:
            inputs.append(custom_rules)
        if self.custom_schema is not UNSET:
            inputs.append(self.custom_schema)
        if self.longest_lists:
            inputs.append(self.longest_lists)
        if self.rules.additions:
            tables = [self.files[table_file(name)] for name in self.rules.additions]
            inputs += [self.rules.additions, self.fold_totals, self.fit_keys or [], tables]
        if self.segments:
            inputs += [self.segments, self.files.get(SEGMENT_CORES)]
        return documents.digest(*inputs)

    @cached_property
    def dense_digest_inputs(self) -> list[Any]:
        """Returns everything that the outputs of the dense columns depend on, for use in digests.

        The list has a single item exactly if all dense columns have the default rules.
        """
        if set(self.rules.dense.values()) == {Dense()}:
            return [self.dense]
        id_rules = [self._id_rules.get(name) for name in self.schema.dense]
        look_ups = self._look_up_fingerprints(self.schema.dense)
        return [self.dense, self.rules.dense, id_rules, look_ups]

    @cached_property
    def columns(self) -> list[Column]:
        """Returns the outputs that a model can use: features, flags, encodings and the segment."""
        features = [self._output_column(name) for name in self.schema.features]
        flags = [Column(name + FLAG_SUFFIX, "float32") for name in self.rules.flagged_columns]
        added = [
            Column(f"{name}_{kind}", "float32", is_count=kind == COUNT)
            for name, additions in self.rules.additions.items()
            for kind in additions.add
        ]
        columns = features + flags + added
        if self.segments:
            taken = {name.lower() for name in self.schema.output_order}
            name = SEGMENT
            while name in taken:
                name += "_"
            columns.append(Column(name, "int32", self.segments.id_count))
        return columns

    @property
    def has_added_columns(self) -> bool:
        """Returns whether there are outputs that do not follow from one raw cell of their row."""
        return bool(self.rules.additions or self.segments)

    def file_columns(self, arrow_schema: pa.Schema) -> list[Column]:
        """Returns the columns of a prepared file with this schema, including the carried ones."""
        known = {column.name: column for column in (self.schema.label_column, *self.columns)}
        return [
            known.get(field.name) or Column(field.name, str(field.type), is_carried=True)
            for field in arrow_schema
        ]

    @cached_property
    def output_order(self) -> list[str]:
        """Returns the names of all columns that prepared rows can have, in order."""
        added = self.columns[len(self.schema.features) :]
        return [*self.schema.output_order, *(column.name for column in added)]

    @property
    def has_learned(self) -> bool:
        """Returns whether any output depends on the rows that the transform was fitted on."""
        return bool(self.categorical or self.rules.additions) or any(self.dense.values())

    @cached_property
    def keeps_raw_values(self) -> bool:
        """Returns whether the output is still a raw click log, which can be prepared again."""
        if self.schema.log or self.segments:
            return False
        return self.rules == built_in_recipe("raw", self.schema).rules

    @property
    def look_up_files(self) -> list[str]:
        """Returns the relative paths of the files that encoding needs."""
        tables = {self.vocabulary_files(name).table for name in self.categorical}
        return [name for name in self.files if name not in tables]

    @cached_property
    def _id_rules(self) -> dict[str, Categorical]:
        """Returns the categorical rules, with the limits of each vocabulary reset to the defaults.

        Those limits affect the output only through the look-up file, which has its own fingerprint.
        """
        defaults = {"min_count": Categorical().min_count, "max_vocab": 0}
        return {
            name: msgspec.structs.replace(rules, **defaults) if rules.has_vocabulary else rules
            for name, rules in self.rules.categorical.items()
        }

    def _look_up_fingerprints(self, names: tuple[str, ...]) -> list[FileFingerprint]:
        return [
            self.files[self.vocabulary_files(name).look_up]
            for name in names
            if name in self.categorical
        ]

    def _output_column(self, name: str) -> Column:
        dense = self.rules.dense.get(name)
        rules = self.rules.categorical.get(name)
        if rules is None:
            assert dense
            return Column(name, dense.type, is_optional=dense.keep_nulls)
        is_filled = dense is not None and dense.is_filled
        is_optional = rules.missing == "null" and not is_filled
        max_items = 0
        if name in self.schema.lists:
            # Training pads every list to this length, so it is not far above the longest one.
            room = max(MIN_MODEL_ITEMS, 2 * (self.longest_lists or {})[name])
            max_items = min(room, self.schema.lists[name] or MAX_MODEL_ITEMS)
        if rules.has_vocabulary:
            return Column(name, "int32", self.categorical[name].ids, is_optional, max_items)
        if rules.modulus:
            return Column(name, "int32", rules.id_count(0), is_optional, max_items)
        return Column(name, "uint32", is_optional=is_optional)


@dataclass(frozen=True)
class _EarlierGeneration(TransformMetadata):
    """A grown transform that treats its newer values as rare. It is never stored."""

    step: int = 0
    """The index in `growths` of the first step to leave out."""

    @cached_property
    def fingerprint(self) -> str:
        return (self.growths or [])[self.step].parent

    def usable_values(self, column: str) -> int:
        owner = self.schema.vocabulary_of(column)
        later_growths = (self.growths or [])[self.step :]
        added = sum(growth.added.get(owner, 0) for growth in later_growths)
        return self.categorical[column].values - added


def has_text_vocabulary(schema: Schema, rules: Rules, column: str) -> bool:
    """Returns whether a column's ids stand for texts. After a modulus, they stand for hashes."""
    return schema.has_texts(column) and not rules.categorical[column].modulus


def read_metadata(folder: Path) -> TransformMetadata:
    """Reads the folder's transform.json, and raises WorkspaceError if it is absent or unusable."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise WorkspaceError(
            f"{folder} is not a Transform: it has no {FILE_NAME}.\n"
            "Name the transform/ folder of a prepared workspace."
        )
    metadata = documents.decode(
        path.read_bytes(),
        TransformMetadata,
        newest=GROWN_FORMAT,
        path=path,
        remedy=_REMEDY,
        oldest=OLDEST_FORMAT,
        remedy_if_older=_REMEDY_IF_OLDER,
    )
    if not _covers_every_column(metadata) or not _is_consistent(metadata):
        raise WorkspaceError(f"{path} is damaged: it does not describe each column.\n{_REMEDY}")
    return metadata


def check_files(folder: Path, metadata: TransformMetadata, names: list[str]) -> None:
    """Raises a WorkspaceError unless each named file in `folder` has its recorded fingerprint."""
    fingerprints = {folder / name: metadata.files[name] for name in names}
    if damaged := fingerprints.keys() - find_intact_files(fingerprints).keys():
        raise WorkspaceError(f"{min(damaged)} is missing or damaged.\n{_REMEDY}")


def check_schema(folder: Path, metadata: TransformMetadata, schema: Schema) -> None:
    """Raises a WorkspaceError unless the transform in `folder` is for rows with this schema."""
    if metadata.schema != schema and metadata.schema.output_order == schema.output_order:
        raise WorkspaceError(
            f"{folder} was fitted with another schema for the same columns.\n"
            "Leave out --schema and --label, since a transform brings its own schema."
        )
    if metadata.schema != schema:
        raise WorkspaceError(
            f"{folder} was fitted on the columns {metadata.schema.label}, "
            f"{metadata.schema.describe_features()}, but this workspace has {schema.label}, "
            f"{schema.describe_features()}.\nName a transform that was fitted on these columns."
        )


def _covers_every_column(metadata: TransformMetadata) -> bool:
    """Returns whether each section has an entry for exactly the columns that need one."""
    rules = metadata.rules
    schema = metadata.schema
    dense_categories = [name for name, dense in rules.dense.items() if dense.type == "category"]
    has_sections = (
        metadata.dense.keys() == rules.dense.keys() == set(schema.dense)
        and rules.categorical.keys() == {*dense_categories, *schema.categorical}
        and metadata.categorical.keys() == set(rules.with_vocabulary)
        and (metadata.fold_totals or {}).keys() == rules.additions.keys()
        and (metadata.longest_lists or {}).keys() == schema.lists.keys()
    )
    if not has_sections:
        return False
    file_names = {path for name in metadata.categorical for path in metadata.vocabulary_files(name)}
    file_names.update(map(table_file, rules.additions))
    if metadata.segments:
        if not metadata.segments.fits(schema):
            return False
        if metadata.segments.centers is None:
            file_names.add(SEGMENT_CORES)
    if schema.log:
        file_names.update(f"{SIDE_TABLES}/{Path(name).name}" for name in schema.log.table_files)
    return metadata.files.keys() == file_names


def _is_consistent(metadata: TransformMetadata) -> bool:
    """Returns whether the rules are valid, and the fitted values are those that they need."""
    rules = metadata.rules
    if any(rules.problems(name) for name in metadata.schema.features):
        return False
    try:
        for name, dense in rules.dense.items():
            apply_steps(dense.steps, np.zeros(1), metadata.dense[name])
    except (KeyError, TypeError, ValueError):
        return False
    return all(
        vocabulary.ids == rules.categorical[name].id_count(vocabulary.values)
        for name, vocabulary in metadata.categorical.items()
    )

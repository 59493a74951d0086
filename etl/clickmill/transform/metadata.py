"""This module defines transform.json, which holds all of a transform but its vocabularies."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from clickmill.criteo import CRITEO
from clickmill.errors import WorkspaceError
from clickmill.schema import FLAG_SUFFIX, Column, Schema
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files
from clickmill.transform.recipe import built_in_recipe
from clickmill.transform.rules import Categorical, Dense, Rules
from clickmill.transform.steps import apply_steps
from clickmill.transform.vocabulary import Vocabulary, vocabulary_files

FORMAT = 2
"""The version of transform.json that clickmill writes."""
OLDEST_FORMAT = 2
"""The oldest version that it still reads."""
FILE_NAME = "transform.json"

_REMEDY = "Copy the whole transform/ folder again, or run `clickmill prepare` where it was fitted."
_REMEDY_IF_OLDER = "Fit it again: delete this file and run `clickmill prepare` where it was fitted."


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
    """The names of the days that the transform was fitted on."""
    rows: int
    """The number of rows that it was fitted on."""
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
        """Returns the output columns without the label: the features, and then any flags."""
        features = [self._output_column(name) for name in self.schema.features]
        flags = [Column(name + FLAG_SUFFIX, "float32") for name in self.rules.flagged_columns]
        return features + flags

    @property
    def has_learned(self) -> bool:
        """Returns whether any output depends on the rows that the transform was fitted on."""
        return bool(self.categorical) or any(self.dense.values())

    @cached_property
    def keeps_raw_values(self) -> bool:
        """Returns whether the output is still a raw click log, which can be prepared again."""
        return self.rules == built_in_recipe("raw", self.schema).rules

    @property
    def look_up_files(self) -> list[str]:
        """Returns the relative paths of the look-up files. Encoding needs no other files."""
        return [vocabulary_files(name).look_up for name in self.categorical]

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
            self.files[vocabulary_files(name).look_up] for name in names if name in self.categorical
        ]

    def _output_column(self, name: str) -> Column:
        dense = self.rules.dense.get(name)
        rules = self.rules.categorical.get(name)
        if rules is None:
            assert dense
            return Column(name, dense.type, is_optional=dense.keep_nulls)
        is_filled = dense is not None and dense.is_filled
        is_optional = rules.missing == "null" and not is_filled
        if rules.has_vocabulary:
            return Column(name, "int32", self.categorical[name].ids, is_optional)
        if rules.modulus:
            return Column(name, "int32", rules.id_count(0), is_optional)
        return Column(name, "uint32", is_optional=is_optional)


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
        newest=FORMAT,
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
    file_names = {path for name in metadata.categorical for path in vocabulary_files(name)}
    return (
        metadata.dense.keys() == rules.dense.keys() == set(schema.dense)
        and rules.categorical.keys() == {*dense_categories, *schema.categorical}
        and metadata.categorical.keys() == set(rules.with_vocabulary)
        and metadata.files.keys() == file_names
    )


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

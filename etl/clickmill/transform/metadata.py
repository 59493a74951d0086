"""transform.json: all of a fit but the vocabularies' values."""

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
OLDEST_FORMAT = 2
FILE_NAME = "transform.json"

_REMEDY = "Copy the whole transform/ folder again, or run `clickmill prepare` where it was fitted."
_REMEDY_IF_OLDER = "Fit it again: delete this file and run `clickmill prepare` where it was fitted."


@dataclass(frozen=True)
class TransformMetadata:
    format: int
    recipe: str
    min_count: int
    max_vocab: int | None
    fit_days: list[str]
    rows: int
    synthetic: bool
    dense: dict[str, dict[str, float | list[float] | None]]
    """What each column's steps learned."""
    categorical: dict[str, Vocabulary]
    files: dict[str, FileFingerprint]
    rules: Rules
    custom_schema: Schema | UnsetType = UNSET
    """The schema, unless it is Criteo's. The stored file leaves this field out if it is unset."""

    @property
    def schema(self) -> Schema:
        """Returns the schema of the rows that this transform takes."""
        return CRITEO if self.custom_schema is UNSET else self.custom_schema

    # In both digests, rules count only where they differ from the default recipe's. Workspaces,
    # Parquet files and models store these digests, so the formulas must not change.
    @property
    def fingerprint(self) -> str:
        """Equal for two fits only if they turn every row into the same output."""
        own = {name: rules for name, rules in self._numbering.items() if rules != Categorical()}
        others = [*self.dense_basis[1:], *[own] * bool(own)]
        if self.custom_schema is not UNSET:
            others.append(self.custom_schema)
        return documents.digest(self.dense, self._look_ups(self.schema.categorical), *others)

    @property
    def dense_basis(self) -> list[Any]:
        """All that the values in the dense columns depend on."""
        if set(self.rules.dense.values()) == {Dense()}:
            return [self.dense]
        numbering = [self._numbering.get(name) for name in self.schema.dense]
        return [self.dense, self.rules.dense, numbering, self._look_ups(self.schema.dense)]

    @cached_property
    def columns(self) -> list[Column]:
        """Of the output, without the label."""
        columns = []
        for name in self.schema.features:
            dense, rules = self.rules.dense.get(name), self.rules.categorical.get(name)
            if rules is None:
                assert dense
                columns.append(Column(name, dense.type, is_optional=dense.keep_nulls))
                continue
            is_optional = rules.missing == "null" and not (dense and dense.is_filled)
            if rules.has_vocabulary or rules.modulus:
                ids = self.categorical[name].ids if rules.has_vocabulary else rules.ids(0)
                columns.append(Column(name, "int32", ids, is_optional))
            else:
                columns.append(Column(name, "uint32", is_optional=is_optional))
        flagged = (name for name, dense in self.rules.dense.items() if dense.missing_flag)
        return [*columns, *(Column(name + FLAG_SUFFIX, "float32") for name in flagged)]

    @property
    def has_learned(self) -> bool:
        """Whether any output depends on the rows that it was fitted on."""
        return bool(self.categorical) or any(self.dense.values())

    @property
    def keeps_values(self) -> bool:
        """Whether the output is still a click log, which can be prepared again."""
        return self.rules == built_in_recipe("raw", self.schema).rules

    @property
    def look_up_files(self) -> list[str]:
        return [vocabulary_files(name)[1] for name in self.categorical]

    @property
    def _numbering(self) -> dict[str, Categorical]:
        """The rules without the limits, where a look-up file shows what came of those."""
        limits = {"min_count": Categorical().min_count, "max_vocab": 0}
        return {
            name: msgspec.structs.replace(rules, **limits) if rules.has_vocabulary else rules
            for name, rules in self.rules.categorical.items()
        }

    def _look_ups(self, names: tuple[str, ...]) -> list[FileFingerprint]:
        return [self.files[vocabulary_files(name)[1]] for name in names if name in self.categorical]


def read_metadata(folder: Path) -> TransformMetadata:
    path = folder / FILE_NAME
    if not path.is_file():
        raise WorkspaceError(
            f"{folder} is not a Transform: it has no {FILE_NAME}.\n"
            "Name the transform/ folder of a prepared workspace."
        )
    found = documents.decode(
        path.read_bytes(),
        TransformMetadata,
        newest=FORMAT,
        path=path,
        remedy=_REMEDY,
        oldest=OLDEST_FORMAT,
        remedy_if_older=_REMEDY_IF_OLDER,
    )
    if not _is_complete(found):
        raise WorkspaceError(f"{path} is damaged: it does not describe each column.\n{_REMEDY}")
    return found


def check_files(folder: Path, description: TransformMetadata, names: list[str]) -> None:
    file_fingerprints = {folder / name: description.files[name] for name in names}
    if damaged := sorted(file_fingerprints.keys() - find_intact_files(file_fingerprints).keys()):
        raise WorkspaceError(f"{damaged[0]} is missing or damaged.\n{_REMEDY}")


def check_schema(folder: Path, metadata: TransformMetadata, schema: Schema) -> None:
    """Raises a WorkspaceError unless the transform in `folder` is for rows with this schema."""
    if metadata.schema != schema:
        raise WorkspaceError(
            f"{folder} was fitted on the columns {metadata.schema.label}, "
            f"{metadata.schema.describe_features()}, but this workspace has {schema.label}, "
            f"{schema.describe_features()}.\nName a transform that was fitted on these columns."
        )


def _is_complete(found: TransformMetadata) -> bool:
    rules = found.rules
    categories = [name for name, dense in rules.dense.items() if dense.type == "category"]
    if (
        not found.dense.keys() == rules.dense.keys() == set(found.schema.dense)
        or rules.categorical.keys() != {*categories, *found.schema.categorical}
        or found.categorical.keys() != set(rules.with_vocabulary)
        or found.files.keys() != {f for name in found.categorical for f in vocabulary_files(name)}
        or any(map(rules.problems, found.schema.features))
    ):
        return False
    try:
        for name, dense in rules.dense.items():
            apply_steps(dense.steps, np.zeros(1), found.dense[name])
    except (KeyError, TypeError, ValueError):
        return False
    return all(v.ids == rules.categorical[n].ids(v.values) for n, v in found.categorical.items())

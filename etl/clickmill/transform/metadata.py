"""transform.json: all of a fit but the vocabularies' values."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clickmill.errors import WorkspaceError
from clickmill.schema import CRITEO, Column
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, intact
from clickmill.transform.recipe import built_in_recipe
from clickmill.transform.rules import Categorical, Dense, Rules
from clickmill.transform.steps import apply_steps
from clickmill.transform.vocabulary import Vocabulary, vocabulary_files

FORMAT = 2
OLDEST_FORMAT = 2
FILE_NAME = "transform.json"
FLAG_SUFFIX = "_missing"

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

    # In both digests, rules count only where they differ from the default recipe's. Workspaces,
    # Parquet files and models store these digests, so the formulas must not change.
    @property
    def fingerprint(self) -> str:
        """Equal for two fits only if they turn every row into the same output."""
        own = {name: rules for name, rules in self._numbering.items() if rules != Categorical()}
        others = [*self.dense_basis[1:], *[own] * bool(own)]
        return documents.digest(self.dense, self._look_ups(CRITEO.categorical), *others)

    @property
    def dense_basis(self) -> list[Any]:
        """All that the values in the dense columns depend on."""
        if set(self.rules.dense.values()) == {Dense()}:
            return [self.dense]
        numbering = [self._numbering.get(name) for name in CRITEO.dense]
        return [self.dense, self.rules.dense, numbering, self._look_ups(CRITEO.dense)]

    @cached_property
    def columns(self) -> list[Column]:
        """Of the output, without the label."""
        columns = []
        for name in CRITEO.features:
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
        return self.rules == built_in_recipe("raw").rules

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
    if damaged := sorted(file_fingerprints.keys() - intact(file_fingerprints).keys()):
        raise WorkspaceError(f"{damaged[0]} is missing or damaged.\n{_REMEDY}")


def _is_complete(found: TransformMetadata) -> bool:
    rules = found.rules
    categories = [name for name, dense in rules.dense.items() if dense.type == "category"]
    if (
        not found.dense.keys() == rules.dense.keys() == set(CRITEO.dense)
        or rules.categorical.keys() != {*categories, *CRITEO.categorical}
        or found.categorical.keys() != set(rules.with_vocabulary)
        or found.files.keys() != {f for name in found.categorical for f in vocabulary_files(name)}
        or any(map(rules.problems, CRITEO.features))
    ):
        return False
    try:
        for name, dense in rules.dense.items():
            apply_steps(dense.steps, np.zeros(1), found.dense[name])
    except (KeyError, TypeError, ValueError):
        return False
    return all(v.ids == rules.categorical[n].ids(v.values) for n, v in found.categorical.items())

"""This module defines the rules that say how each column is encoded.

The defaults are those of the default recipe. The fields, their order and their defaults are a
stored format: they are the keys of a recipe, transform.json holds them, and they enter digests.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from clickmill.transform.steps import LEARNING_STEPS, Clip, Fill, Log, SignedLog, Standardize, Step

FIRST_ID = 3
"""The default id of the first value. Id 0 is unused, 1 is for missing cells and 2 for rare ones."""
COUNT, TARGET = "count", "target"
NUMERIC_STEPS = SignedLog(), Standardize(), Fill()
"""These are the default steps for the numeric columns of a user's log."""
LOG_MIN_COUNT = 2
"""This is the default for a user's log. Criteo's 15 would make most values of a small log rare."""

# With these limits, every id fits an int32.
_ReservedId = Annotated[int, Meta(ge=0, le=1_000_000)]
_Modulus = Annotated[int, Meta(ge=0, le=2_000_000_000)]
_BucketCount = Annotated[int, Meta(ge=1, le=100_000_000)]

_MAX_INT64 = 2**63 - 1


class Dense(msgspec.Struct, frozen=True):
    """The rules for a column of integers."""

    steps: tuple[Step, ...] = Fill(), Clip(min=0.0), Log(), Standardize()
    """The steps, in the order in which they are applied."""
    type: Literal["float32", "int32", "category"] = "float32"
    """The type of the output. A "category" is rounded, and then gets ids by `Categorical` rules."""
    missing_flag: bool = False
    """Whether the output has an extra column that is 1 where this one was missing."""
    keep_nulls: bool = False
    """Whether missing cells are written as nulls."""

    @property
    def is_filled(self) -> bool:
        """Returns whether a step gives the missing cells a value."""
        return any(isinstance(step, Fill) for step in self.steps)


class Categorical(msgspec.Struct, frozen=True):
    """The rules that give ids to the values of a column."""

    order: Literal["frequency", "first-seen", "value", "none"] = "frequency"
    """The order of the ids. With "none" there is no vocabulary, and ids come from the modulus."""
    min_count: Annotated[int, Meta(ge=1, le=_MAX_INT64)] = 15
    """A value with fewer rows than this is rare."""
    max_vocab: Annotated[int, Meta(ge=0, le=_MAX_INT64)] = 0
    """The maximum number of ids, including the reserved ones. With 0, there is no cap."""
    modulus: _Modulus = 0
    """Values are first taken modulo this number, unless it is 0."""
    first_id: _ReservedId = FIRST_ID
    """The requested id of the first value. The actual id, `first_value_id`, may be higher."""
    missing: _ReservedId | Literal["zero", "rare", "null"] = 1
    """The id of a missing cell.

    With "zero", it gets the id of the value 0. With "rare", it gets the id of rare values. With
    "null", it stays a null.
    """
    rare: _ReservedId | Literal["last"] = 2
    """The id of rare and unseen values. With "last", it follows the ids of the vocabulary."""
    rare_buckets: _BucketCount = 1
    """The number of consecutive ids that rare values are spread over."""

    @property
    def has_vocabulary(self) -> bool:
        """Returns whether the ids come from a vocabulary that is fitted to the data."""
        return self.order != "none"

    @property
    def first_value_id(self) -> int:
        """Returns the id of the first value: `first_id`, or more if rare buckets need the room."""
        if self.has_vocabulary and self.rare != "last" and self.rare < self.first_id:
            return max(self.first_id, self.rare + self.rare_buckets)
        return self.first_id

    @property
    def reserved_id_count(self) -> int:
        """Returns the number of ids that do not stand for a value of their own."""
        if self.has_vocabulary and self.rare == "last":
            return self.first_value_id + self.rare_buckets
        return self.first_value_id

    @property
    def effective_modulus(self) -> int:
        """Returns the modulus that is applied, or 0 for none.

        Without a vocabulary, only a lower modulus can keep the ids within `max_vocab`.
        """
        if self.max_vocab and self.modulus and not self.has_vocabulary:
            return min(self.modulus, self.max_vocab - self.reserved_id_count)
        return self.modulus

    def without_unused_limits(self) -> "Categorical":
        """Returns the rules with `min_count` and `max_vocab` reset wherever they have no effect.

        An unused limit then cannot change a digest, or make equivalent rules compare as different.
        """
        if self.has_vocabulary:
            return self
        max_vocab = self.max_vocab if self.modulus else 0
        return msgspec.structs.replace(self, min_count=Categorical().min_count, max_vocab=max_vocab)

    def rare_id(self, value_count: int) -> int:
        """Returns the first id for rare values, given the number of values in the vocabulary."""
        return self.first_value_id + value_count if self.rare == "last" else self.rare

    def id_count(self, value_count: int) -> int:
        """Returns the greatest id plus one, given the number of values in the vocabulary.

        That is the number of rows that an embedding table needs.
        """
        if not self.has_vocabulary:
            return self.first_value_id + self.effective_modulus
        return max(self.first_value_id + value_count, self.rare_id(value_count) + self.rare_buckets)


class Additions(msgspec.Struct, frozen=True):
    """The encodings that are added to a category, each as a column NAME_count or NAME_target."""

    add: tuple[Literal["count", "target"], ...] = ()
    smoothing: Annotated[float, Meta(ge=0, le=1e12)] = 20.0
    """A target is computed as if the value had this many more rows with the overall click rate."""


class Rules(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rules of all columns, by name. A dense column of the type "category" is in both dicts."""

    dense: dict[str, Dense]
    categorical: dict[str, Categorical]
    additions: dict[str, Additions] = {}
    """The encodings of the columns that have any. It is not stored if it is empty."""

    @property
    def has_targets(self) -> bool:
        """Returns whether any column has target encoding, whose values depend on a row's number."""
        return any(TARGET in additions.add for additions in self.additions.values())

    @property
    def with_vocabulary(self) -> list[str]:
        """Returns the names of the columns that have a vocabulary."""
        return [name for name, rules in self.categorical.items() if rules.has_vocabulary]

    @property
    def flagged_columns(self) -> list[str]:
        """Returns the names of the dense columns whose missing cells get a column of flags."""
        return [name for name, rules in self.dense.items() if rules.missing_flag]

    @property
    def needs_first_rows(self) -> bool:
        """Returns whether the counts must record the first row of each value."""
        return any(rules.order == "first-seen" for rules in self.categorical.values())

    def problems(self, column: str) -> list[str]:
        """Returns a message for each contradiction within the rules of this column."""
        problems = []
        if column in self.dense:
            problems += _dense_problems(self.dense[column])
        if rules := self.categorical.get(column):
            problems += _categorical_problems(rules)
            if column in self.dense and not rules.has_vocabulary and not rules.modulus:
                problems.append('a dense category needs a modulus, or an order other than "none".')
        return problems


def _dense_problems(rules: Dense) -> list[str]:
    problems = []
    if rules.type != "category" and not rules.is_filled and not rules.keep_nulls:
        problems.append('missing cells need a step { op = "fill" }, or keep_nulls = true.')
    if rules.is_filled and rules.keep_nulls:
        problems.append('keep_nulls contradicts the step "fill". Remove one of them.')
    if rules.type == "category" and rules.keep_nulls:
        problems.append('a category keeps its nulls by missing = "null", not by keep_nulls.')
    # A column's steps store what they learn in one dict, so a second one would overwrite the first.
    for step_type in LEARNING_STEPS:
        if sum(isinstance(step, step_type) for step in rules.steps) > 1:
            problems.append(f"the step {step_type.__struct_config__.tag} may be used only once.")
    for step in rules.steps:
        if not isinstance(step, Clip):
            continue
        if step.min is None and step.max is None:
            problems.append("clip needs a min, a max or both.")
        elif step.min is not None and step.max is not None and step.min > step.max:
            problems.append("clip's min is above its max.")
    return problems


def _categorical_problems(rules: Categorical) -> list[str]:
    if not rules.has_vocabulary and not rules.modulus:
        if rules.missing in ("zero", "null"):
            return []
        return ['with order "none" and no modulus, missing must be "zero" or "null".']
    problems = []
    # A vocabulary may be empty, as all values can be rare. A modulus needs at least one id.
    if rules.has_vocabulary:
        min_ids = max(1, rules.reserved_id_count)
    else:
        min_ids = rules.reserved_id_count + 1
    if 0 < rules.max_vocab < min_ids:
        problems.append(f"max_vocab {rules.max_vocab} leaves no id for a value. Raise it.")
    if isinstance(rules.missing, int) and rules.missing >= rules.first_id:
        problems.append(
            f'missing must be below first_id ({rules.first_id}), "zero", "rare" or "null".'
        )
    if rules.has_vocabulary:
        problems += _rare_id_problems(rules)
    elif rules.missing == "rare":
        problems.append('missing cannot be "rare" with order "none", which has no rare values.')
    return problems


def _rare_id_problems(rules: Categorical) -> list[str]:
    if rules.rare == "last":
        return []
    problems = []
    if rules.rare >= max(1, rules.first_id):  # If first_id is 0, rare values may share that id.
        problems.append(f'rare must be below first_id ({rules.first_id}), or "last".')
    if isinstance(rules.missing, int) and 0 < rules.missing - rules.rare < rules.rare_buckets:
        problems.append("the rare buckets would take the id of missing. Put missing below rare.")
    if rules.rare_buckets > 1 and rules.first_id == 0:
        problems.append('with first_id 0, rare buckets need rare = "last".')
    return problems

"""How each column is encoded. The defaults are those of the default recipe."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from clickmill.transform.steps import LEARNING_STEPS, Clip, Fill, Log, Standardize, Step

FIRST_ID = 3

# With these limits, every id fits an int32.
_Reserved = Annotated[int, Meta(ge=0, le=1_000_000)]
_Size = Annotated[int, Meta(ge=0, le=2_000_000_000)]


class Dense(msgspec.Struct, frozen=True):
    steps: tuple[Step, ...] = Fill(), Clip(min=0.0), Log(), Standardize()
    type: Literal["float32", "int32", "category"] = "float32"
    missing_flag: bool = False
    keep_nulls: bool = False

    @property
    def is_filled(self) -> bool:
        return any(isinstance(step, Fill) for step in self.steps)


class Categorical(msgspec.Struct, frozen=True):
    order: Literal["frequency", "first-seen", "value", "none"] = "frequency"
    min_count: Annotated[int, Meta(ge=1, le=2**63 - 1)] = 15
    max_vocab: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    """0 for no cap, as `modulus` is 0 for none."""
    modulus: _Size = 0
    first_id: _Reserved = FIRST_ID
    missing: _Reserved | Literal["zero", "rare", "null"] = 1
    rare: _Reserved | Literal["last"] = 2
    rare_buckets: Annotated[int, Meta(ge=1, le=100_000_000)] = 1

    @property
    def has_vocabulary(self) -> bool:
        return self.order != "none"

    @property
    def start(self) -> int:
        """The id of the first value. Buckets for rare values push it up."""
        if self.has_vocabulary and self.rare != "last" and self.rare < self.first_id:
            return max(self.first_id, self.rare + self.rare_buckets)
        return self.first_id

    @property
    def reserved(self) -> int:
        """The ids that stand for no value."""
        return self.start + self.rare_buckets * (self.has_vocabulary and self.rare == "last")

    @property
    def divisor(self) -> int:
        """The modulus in force: with no vocabulary, only that can keep ids under the cap."""
        if self.max_vocab and self.modulus and not self.has_vocabulary:
            return min(self.modulus, self.max_vocab - self.reserved)
        return self.modulus

    def without_idle_limits(self) -> "Categorical":
        if self.has_vocabulary:
            return self
        idle = {"min_count": Categorical().min_count} | ({} if self.modulus else {"max_vocab": 0})
        return msgspec.structs.replace(self, **idle)

    def rare_id(self, values: int) -> int:
        return self.start + values if self.rare == "last" else self.rare

    def ids(self, values: int) -> int:
        """The rows that an embedding table needs, for a vocabulary of so many values."""
        if not self.has_vocabulary:
            return self.start + self.divisor
        return max(self.start + values, self.rare_id(values) + self.rare_buckets)


class Rules(msgspec.Struct, frozen=True):
    dense: dict[str, Dense]
    categorical: dict[str, Categorical]
    """Also for the dense columns of type "category"."""

    @property
    def with_vocabulary(self) -> list[str]:
        return [name for name, rules in self.categorical.items() if rules.has_vocabulary]

    @property
    def needs_first_rows(self) -> bool:
        return any(rules.order == "first-seen" for rules in self.categorical.values())

    def problems(self, column: str) -> list[str]:
        """Where the rules of a column contradict each other."""
        found = _dense_problems(self.dense[column]) if column in self.dense else []
        if rules := self.categorical.get(column):
            found += _categorical_problems(rules)
            if column in self.dense and not rules.has_vocabulary and not rules.modulus:
                found.append('a dense category needs a modulus, or an order other than "none".')
        return found


def _dense_problems(rules: Dense) -> list[str]:
    found = []
    if rules.type != "category" and not rules.is_filled and not rules.keep_nulls:
        found.append('missing cells need a step { op = "fill" }, or keep_nulls = true.')
    if rules.is_filled and rules.keep_nulls:
        found.append("keep_nulls contradicts the step that fills them. Leave one out.")
    if rules.type == "category" and rules.keep_nulls:
        found.append('a category keeps its nulls by missing = "null", not by keep_nulls.')
    for kind in LEARNING_STEPS:
        if sum(isinstance(step, kind) for step in rules.steps) > 1:
            found.append(f"{kind.__struct_config__.tag} may be among the steps only once.")
    for step in rules.steps:
        if isinstance(step, Clip) and step.min is None and step.max is None:
            found.append("clip needs a min, a max or both.")
        elif isinstance(step, Clip) and None not in (step.min, step.max):
            found += ["clip's min is above its max."] * ((step.min or 0) > (step.max or 0))
    return found


def _categorical_problems(rules: Categorical) -> list[str]:
    found = []
    if not rules.has_vocabulary and not rules.modulus:
        are_valid = rules.missing in ("zero", "null")
        return [] if are_valid else ['for hashes as they are, missing must be "zero" or "null".']
    if 0 < rules.max_vocab < rules.reserved + (not rules.has_vocabulary or not rules.reserved):
        found.append(f"max_vocab {rules.max_vocab} leaves no id for a value. Raise it.")
    if isinstance(rules.missing, int) and rules.missing >= rules.first_id:
        found.append(
            f'missing must be below first_id ({rules.first_id}), "zero", "rare" or "null".'
        )
    if not rules.has_vocabulary:
        return found + ['with order "none" nothing is rare.'] * (rules.missing == "rare")
    if rules.rare != "last":
        if rules.rare >= max(1, rules.first_id):
            found.append(f'rare must be below first_id ({rules.first_id}), or "last".')
        if isinstance(rules.missing, int) and 0 < rules.missing - rules.rare < rules.rare_buckets:
            found.append("the rare buckets would take the id of missing. Put that below rare.")
        if rules.rare_buckets > 1 and not rules.first_id:
            found.append('with first_id 0, rare buckets need rare = "last".')
    return found

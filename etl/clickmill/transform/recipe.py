"""Recipes: TOML files that give each column its rules. The built-in ones are in recipes/."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import msgspec

from clickmill.schema import Schema
from clickmill.storage import toml
from clickmill.transform.rules import Categorical, Dense, Rules

DEFAULT = "default"
ALL_DAYS, ALL_BUT_LAST = "all", "all-but-last"


class _File(msgspec.Struct):
    format: Literal[1] = 1
    description: str = ""
    fit_days: Literal["all", "all-but-last"] = "all"
    dense: dict[str, Any] = {}
    categorical: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    fit_on_validation: bool = False


@dataclass(frozen=True)
class Recipe:
    description: str
    rules: Rules
    options: dict[str, Any]
    """The values that it gives to the options of `prepare`."""
    fit_on_validation: bool
    """Whether `train` and `export` keep a fit that saw held-out rows, as some benchmarks do."""


@cache
def built_in_recipes() -> dict[str, str]:
    return toml.read_built_in_files("clickmill.transform", "recipes")


def built_in_description(name: str) -> str:
    """Returns the one-line description of a built-in recipe, which needs no schema."""
    return str(tomllib.loads(built_in_recipes()[name])["description"])


@cache
def built_in_recipe(name: str, schema: Schema) -> Recipe:
    return parse_recipe(built_in_recipes()[name], name, schema)


def parse_recipe(
    text: str, source: str, schema: Schema, limits: Mapping[str, int] | None = None
) -> Recipe:
    """`limits` replace entries of [categorical]. A column's own entries still stand."""
    reader = toml.SettingsParser(text, source)
    file = toml.build_struct(_File, reader.parse_table(reader.content, "", _File))
    common = reader.parse_table(file.dense, "[dense]", Dense)
    common |= reader.parse_table(file.categorical, "[categorical]", Categorical) | dict(
        limits or {}
    )
    for name in sorted(file.columns.keys() - set(schema.features)):
        valid = schema.describe_features()
        reader.add_problem("[columns]", f'there is no column "{name}". The columns are {valid}.')
    rules = Rules({}, {})
    for name in schema.features:
        table = file.columns.get(name, {})
        kinds: list[type[msgspec.Struct]] = [Dense] if name in schema.dense else [Categorical]
        own_type = table.get("type") if isinstance(table, dict) else None
        if name in schema.dense and (own_type or common.get("type")) == "category":
            kinds.append(Categorical)
        given = common | reader.parse_table(table, f"[columns.{name}]", *kinds)
        if Dense in kinds:
            rules.dense[name] = toml.build_struct(Dense, given)
        if Categorical in kinds:
            rules.categorical[name] = toml.build_struct(Categorical, given).without_idle_limits()
    reader.raise_problems()
    columns_with: dict[str, list[str]] = {}
    for name in schema.features:
        for problem in rules.problems(name):
            columns_with.setdefault(problem, []).append(name)
    for problem, (first, *others) in columns_with.items():
        reader.add_problem(f"column {first}" + f" and {len(others)} more" * bool(others), problem)
    reader.raise_problems()
    usual = toml.build_struct(Categorical, common)
    options: dict[str, Any] = {"min_count": usual.min_count, "max_vocab": usual.max_vocab}
    options |= {"fit_days": file.fit_days}
    return Recipe(file.description, rules, options, file.fit_on_validation)

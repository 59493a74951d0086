"""This module parses recipes, which are TOML files that give each column its rules.

The built-in recipes are in the folder recipes/, and docs/recipes.md describes the keys.
"""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import msgspec

from clickmill.schema import FLAG_SUFFIX, Schema
from clickmill.storage import toml
from clickmill.transform.rules import (
    LOG_MIN_COUNT,
    NUMERIC_STEPS,
    Additions,
    Categorical,
    Dense,
    Rules,
)

DEFAULT = "default"
"""The name of the default recipe."""

# These are the values of a recipe's `fit_days`.
ALL_DAYS = "all"
ALL_BUT_LAST = "all-but-last"


class _RecipeFile(msgspec.Struct):
    """The top level of a recipe. The field names are the keys that users write."""

    format: Literal[1] = 1
    description: str = ""
    fit_days: Literal["all", "all-but-last"] = "all"
    dense: dict[str, Any] = {}
    numeric: dict[str, Any] | None = None
    categorical: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    fit_on_validation: bool = False


@dataclass(frozen=True)
class Recipe:
    """A parsed and validated recipe."""

    description: str
    rules: Rules
    options: dict[str, Any]
    """The values that it gives to `min_count`, `max_vocab` and `fit_days` of `prepare`."""
    fit_on_validation: bool
    """Whether `train` and `export` keep a fit that saw held-out rows, as some benchmarks do."""


@cache
def built_in_recipes() -> dict[str, str]:
    """Returns the TOML text of each built-in recipe, by name."""
    return toml.read_built_in_files("clickmill.transform", "recipes")


def built_in_description(name: str) -> str:
    """Returns the one-line description of a built-in recipe, which needs no schema."""
    return str(tomllib.loads(built_in_recipes()[name])["description"])


@cache
def built_in_recipe(name: str, schema: Schema) -> Recipe:
    """Returns the built-in recipe of this name, with rules for the columns of the schema."""
    return parse_recipe(built_in_recipes()[name], name, schema)


def parse_recipe(
    text: str, source: str, schema: Schema, limits: Mapping[str, int] | None = None
) -> Recipe:
    """Parses a recipe for the columns of the schema, or raises a UsageError that lists its faults.

    Error messages call the text `source`. `limits` holds the values of `--min-count` and
    `--max-vocab`, which override those in [categorical], but not those in a [columns.NAME].
    """
    parser = toml.SettingsParser(text, source)
    file = toml.build_struct(_RecipeFile, parser.parse_table(parser.content, "", _RecipeFile))
    defaults = parser.parse_table(file.dense, "[dense]", Dense)
    numeric = parser.parse_table(file.numeric or {}, "[numeric]", Dense)
    if schema.log:
        log_defaults = {"steps": NUMERIC_STEPS, "min_count": LOG_MIN_COUNT}
        defaults = log_defaults | (defaults if file.numeric is None else numeric)
    defaults |= parser.parse_table(file.categorical, "[categorical]", Categorical)
    defaults.update(limits or {})
    rules = _parse_columns(parser, file.columns, defaults, schema)
    parser.raise_problems()
    _add_contradictions(parser, rules, schema)
    parser.raise_problems()
    categorical = toml.build_struct(Categorical, defaults)
    options: dict[str, Any] = {
        "min_count": categorical.min_count,
        "max_vocab": categorical.max_vocab,
        "fit_days": file.fit_days,
    }
    return Recipe(file.description, rules, options, file.fit_on_validation)


def _parse_columns(
    parser: toml.SettingsParser, tables: dict[str, Any], defaults: dict[str, Any], schema: Schema
) -> Rules:
    """Returns each column's rules, which are the defaults overridden by its own table, if any."""
    for name in sorted(tables.keys() - set(schema.features)):
        valid = schema.describe_features()
        parser.add_problem("[columns]", f'there is no column "{name}". The columns are {valid}.')
    rules = Rules(dense={}, categorical={}, additions={})
    for name in schema.features:
        table = tables.get(name, {})
        own_type = table.get("type") if isinstance(table, dict) else None
        structs: list[type[msgspec.Struct]]
        if name not in schema.dense:
            structs = [Categorical, Additions]
        elif (own_type or defaults.get("type")) == "category":
            structs = [Dense, Categorical]
        else:
            structs = [Dense]
        values = defaults | parser.parse_table(table, f"[columns.{name}]", *structs)
        if Dense in structs:
            rules.dense[name] = toml.build_struct(Dense, values)
        if Categorical in structs:
            rules.categorical[name] = toml.build_struct(Categorical, values).without_unused_limits()
        if values.get("add"):
            values["add"] = tuple(dict.fromkeys(values["add"]))
            rules.additions[name] = toml.build_struct(Additions, values)
    for name, owner in schema.shared_vocabularies.items():
        table = tables.get(name, {})
        if isinstance(table, dict) and table.keys() & set(Categorical.__struct_fields__):
            problem = f"it shares the vocabulary of {owner}, so set its rules for that column."
            parser.add_problem(f"[columns.{name}]", problem)
        rules.categorical[name] = rules.categorical[owner]
    return rules


def _schema_problems(rules: Rules, schema: Schema, name: str) -> Iterator[str]:
    """Yields a message for each of a column's rules that its schema rules out."""
    added = [f"{name}_{kind}" for kind in rules.additions.get(name, Additions()).add]
    if name in rules.dense and rules.dense[name].missing_flag:
        added.append(name + FLAG_SUFFIX)
    for added_name in (each for each in added if each in schema.output_order):
        yield f'the recipe adds a column "{added_name}", and the schema has one already.'
    categorical = rules.categorical.get(name)
    if not schema.log or not categorical:
        return
    if categorical.order == "first-seen":
        yield 'the order "first-seen" is only for Criteo\'s logs. Use "frequency" or "value".'
    if schema.has_texts(name) and not categorical.modulus:
        if not categorical.has_vocabulary:
            yield 'the values are texts, so the order "none" needs a modulus.'
        if categorical.missing == "zero":
            yield 'the values are texts, so missing = "zero" needs a modulus.'
    if name in schema.lists and (name in rules.additions or categorical.missing == "null"):
        yield 'a list can have neither add nor missing = "null".'


def _add_contradictions(parser: toml.SettingsParser, rules: Rules, schema: Schema) -> None:
    """Records each contradiction within a column's rules once, however many columns have it."""
    columns_by_problem: dict[str, list[str]] = {}
    for name in schema.features:
        for problem in *rules.problems(name), *_schema_problems(rules, schema, name):
            columns_by_problem.setdefault(problem, []).append(name)
    for problem, (first, *others) in columns_by_problem.items():
        section = f"column {first}"
        if others:
            section += f" and {len(others)} more"
        parser.add_problem(section, problem)

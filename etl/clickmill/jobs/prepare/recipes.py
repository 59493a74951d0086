"""Works out the recipe and the limits that are in force."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from clickmill.errors import UsageError
from clickmill.jobs.prepare.options import FIT_OPTIONS, NVTABULAR, PrepareOptions
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.jobs.session import Session
from clickmill.schema import Schema
from clickmill.storage import toml
from clickmill.transform.metadata import read_metadata
from clickmill.transform.recipe import DEFAULT, Recipe, built_in_recipes, parse_recipe
from clickmill.transform.rules import Rules
from clickmill.workspace.layout import TRANSFORM


def prepare_settings(session: Session[PrepareOptions]) -> PrepareSettings:
    options, changes = session.options, dict[str, Any]()
    before = PrepareSettings(**session.workspace.manifest.request.options.get("prepare", {}))
    if options.recipe is not None:
        changes = _named_recipe(session, options.recipe, before)
    if options.transform is not None:
        changes["transform"] = session.layout.stored_path(Path(options.transform))
    elif options.given_flags(*FIT_OPTIONS):  # Asking about a fit ends the use of a given one.
        changes["transform"] = ""
        if before.transform and options.recipe is None:
            session.progress.warn(f"This ends --transform, and fits the recipe {before.recipe}.")
    settings = session.settings("prepare", PrepareSettings, **changes)
    _check(session, settings)
    return settings


def recipe_name(settings: PrepareSettings) -> str:
    return Path(settings.recipe).name


def rules_of(settings: PrepareSettings, schema: Schema) -> Rules:
    return _parsed(
        settings, schema, min_count=settings.min_count, max_vocab=settings.max_vocab
    ).rules


def _parsed(settings: PrepareSettings, schema: Schema, **limits: int) -> Recipe:
    text = built_in_recipes().get(settings.recipe, settings.recipe_text)
    return parse_recipe(text, f"recipe {settings.recipe}", schema, limits)


def _named_recipe(session: Session, name: str, before: PrepareSettings) -> dict[str, Any]:
    """Another recipe brings its own limits. Days that the user chose for the fit stay."""
    text = ""
    if name not in built_in_recipes():
        # With a folder in it, the path of a file is never taken for a built-in name.
        stored, text = session.layout.stored_path(Path(name)), toml.read_text(Path(name))
        name = f"./{stored}" if stored in built_in_recipes() else stored
    changes: dict[str, Any] = {"recipe": name, "recipe_text": text}
    fitted = session.workspace.manifest.results.get(TRANSFORM)
    if not fitted or fitted.details.get("recipe", DEFAULT) != Path(name).name:
        changes["transform"] = ""
    if (name, text) == (before.recipe, before.recipe_text):
        return changes
    schema = session.workspace.manifest.schema
    old, new = _parsed(before, schema).options, _parsed(replace(before, **changes), schema).options
    for option in sorted(new.keys() - set(session.options.given)):
        was_chosen = getattr(before, option) != old[option]
        if was_chosen and option == "fit_days":
            continue
        if was_chosen and getattr(before, option) != new[option]:
            flag = f"--{option.replace('_', '-')} {getattr(before, option)}"
            session.progress.warn(f"{flag} was for the earlier recipe. Give it again to keep it.")
        changes[option] = new[option]
    return changes | {"transform": ""}


def _check(session: Session[PrepareOptions], settings: PrepareSettings) -> None:
    options, name = session.options, recipe_name(settings)
    if options.transform is not None:
        name = read_metadata(Path(options.transform)).recipe
        if options.recipe is not None and name != recipe_name(settings):
            raise UsageError(
                f"--transform was fitted with the recipe {name}, so --recipe would have no effect. "
                "Leave one of them out."
            )
    elif settings.transform and (fitted := session.workspace.manifest.results.get(TRANSFORM)):
        name = fitted.details.get("recipe", DEFAULT)
    if settings.engine == NVTABULAR and name != DEFAULT:
        raise UsageError(
            f"--engine nvtabular knows only the default recipe, and {name} is in force.\n"
            "Use --engine native, or --recipe default."
        )
    if not settings.transform:
        _mention_limits(session, rules_of(settings, session.workspace.manifest.schema), name)
    file = session.layout.root / settings.recipe
    is_remembered = settings.recipe not in built_in_recipes() and options.recipe is None
    with suppress(UsageError):  # It may be gone.
        if is_remembered and toml.read_text(file) != settings.recipe_text:
            session.progress.warn(f"{file} has changed. It is read again only with --recipe.")


def _mention_limits(session: Session[PrepareOptions], rules: Rules, name: str) -> None:
    columns, warn = rules.categorical.values(), session.progress.warn
    if session.options.min_count is not None and not rules.with_vocabulary:
        warn(f"The recipe {name} has no vocabulary, so --min-count has no effect.")
    if session.options.max_vocab and not any(each.max_vocab for each in columns):
        warn(f"The recipe {name} gives no ids, so --max-vocab has no effect.")
    sharing = (each for each in columns if each.has_vocabulary and each.rare == each.first_id)
    if any(each.min_count > 1 or each.max_vocab for each in sharing):
        warn(f"The recipe {name} has no id for rare values, so they share 0 with the first value.")

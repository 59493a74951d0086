"""Works out the current recipe and its limits, from the options and the remembered settings."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from clickmill.errors import UsageError
from clickmill.jobs.prepare.options import FIT_OPTIONS, PrepareOptions
from clickmill.jobs.prepare.settings import PrepareSettings
from clickmill.jobs.session import PREPARE_SETTINGS, Session
from clickmill.schema import Schema
from clickmill.storage import toml
from clickmill.transform.metadata import read_metadata
from clickmill.transform.recipe import Recipe, built_in_recipes, parse_recipe
from clickmill.transform.rules import Rules
from clickmill.workspace.details import TransformDetails
from clickmill.workspace.layout import TRANSFORM


def prepare_settings(session: Session[PrepareOptions]) -> PrepareSettings:
    """Returns the current settings and remembers them. It warns of options that have no effect."""
    options = session.options
    remembered = session.workspace.manifest.request.options.get(PREPARE_SETTINGS, {})
    previous = PrepareSettings(**remembered)
    changes: dict[str, Any] = {}
    if "min_count" not in remembered and options.min_count is None:  # It depends on the schema.
        defaults = _parse(previous, session.workspace.manifest.schema, limits={}).options
        changes["min_count"] = defaults["min_count"]
    previous = replace(previous, **changes)
    if options.recipe is not None:
        changes |= _changes_for_recipe(session, options.recipe, previous)
    if options.transform is not None:
        changes["transform"] = session.layout.stored_path(Path(options.transform))
    elif options.refit or options.given_flags(*FIT_OPTIONS):
        changes["transform"] = ""  # These ask for a fit, and so end an old --transform.
        if previous.transform and options.recipe is None:
            session.progress.warn(
                f"The earlier --transform is no longer used. The recipe {previous.recipe} is "
                "fitted instead."
            )
    settings = session.settings(PREPARE_SETTINGS, PrepareSettings, **changes)

    _refuse_recipe_that_contradicts_transform(session, settings)
    if not settings.transform:
        _warn_about_limits(session, settings)
    _warn_if_recipe_file_changed(session, settings)
    return settings


def recipe_name(settings: PrepareSettings) -> str:
    """Returns the name of the built-in recipe, or the recipe file's name without its folder."""
    return Path(settings.recipe).name


def applied_recipe_name(session: Session[PrepareOptions], settings: PrepareSettings) -> str:
    """Returns the name of the recipe that the rows will follow. A given transform has its own."""
    if session.options.transform is not None:
        return read_metadata(Path(session.options.transform)).recipe
    if settings.transform and (committed_name := _committed_recipe_name(session)):
        return committed_name
    return recipe_name(settings)


def recipe_rules(settings: PrepareSettings, schema: Schema) -> Rules:
    """Returns the recipe's rules for each column, with --min-count and --max-vocab filled in."""
    limits = {"min_count": settings.min_count, "max_vocab": settings.max_vocab}
    return _parse(settings, schema, limits).rules


def _parse(settings: PrepareSettings, schema: Schema, limits: dict[str, int]) -> Recipe:
    text = built_in_recipes().get(settings.recipe, settings.recipe_text)
    return parse_recipe(text, f"recipe {settings.recipe}", schema, limits)


def _committed_recipe_name(session: Session) -> str | None:
    """Returns the name of the recipe that transform/ follows, or None if there is no transform."""
    result = session.workspace.manifest.results.get(TRANSFORM)
    return TransformDetails.from_result(result).recipe if result else None


def _changes_for_recipe(session: Session, recipe: str, previous: PrepareSettings) -> dict[str, Any]:
    """Returns the settings that --recipe changes."""
    text = ""
    if recipe not in built_in_recipes():
        text = toml.read_text(Path(recipe))
        recipe = session.layout.stored_path(Path(recipe))
        if recipe in built_in_recipes():  # A file's path must not be taken for a built-in name.
            recipe = f"./{recipe}"
    changes: dict[str, Any] = {"recipe": recipe, "recipe_text": text}
    is_new_recipe = (recipe, text) != (previous.recipe, previous.recipe_text)
    if is_new_recipe:
        changes |= _defaults_of_new_recipe(session, previous, replace(previous, **changes))
    if is_new_recipe or _committed_recipe_name(session) != Path(recipe).name:
        changes["transform"] = ""
    return changes


def _defaults_of_new_recipe(
    session: Session, previous: PrepareSettings, new: PrepareSettings
) -> dict[str, Any]:
    """Returns the new recipe's own value for each option that this command does not give.

    The exception is an earlier --fit-days, which is about the data rather than the recipe.
    """
    schema = session.workspace.manifest.schema
    old_defaults = _parse(previous, schema, limits={}).options
    new_defaults = _parse(new, schema, limits={}).options
    changes = {}
    for option in sorted(new_defaults.keys() - set(session.options.given)):
        old_value = getattr(previous, option)
        was_chosen_by_user = old_value != old_defaults[option]
        if was_chosen_by_user and option == "fit_days":
            continue
        if was_chosen_by_user and old_value != new_defaults[option]:
            flag = f"--{option.replace('_', '-')} {old_value}"
            session.progress.warn(f"{flag} was for the earlier recipe. Give it again to keep it.")
        changes[option] = new_defaults[option]
    return changes


def _refuse_recipe_that_contradicts_transform(
    session: Session[PrepareOptions], settings: PrepareSettings
) -> None:
    if session.options.transform is None or session.options.recipe is None:
        return
    name = applied_recipe_name(session, settings)
    if name != recipe_name(settings):
        raise UsageError(
            f"--transform was fitted with the recipe {name}, so --recipe would have no effect. "
            "Leave one of them out."
        )


def _warn_about_limits(session: Session[PrepareOptions], settings: PrepareSettings) -> None:
    """Warns if --min-count or --max-vocab will not do what the user probably expects."""
    warn = session.progress.warn
    name = recipe_name(settings)
    rules = recipe_rules(settings, session.workspace.manifest.schema)
    columns = rules.categorical.values()
    if session.options.min_count is not None and not rules.with_vocabulary:
        warn(f"The recipe {name} has no vocabulary, so --min-count has no effect.")
    if session.options.max_vocab and not any(column.max_vocab for column in columns):
        warn(f"The recipe {name} gives no ids, so --max-vocab has no effect.")
    without_rare_id = (
        column for column in columns if column.has_vocabulary and column.rare == column.first_id
    )
    if any(column.min_count > 1 or column.max_vocab for column in without_rare_id):
        warn(f"The recipe {name} has no id for rare values, so they share 0 with the first value.")


def _warn_if_recipe_file_changed(
    session: Session[PrepareOptions], settings: PrepareSettings
) -> None:
    if session.options.recipe is not None or settings.recipe in built_in_recipes():
        return
    path = session.layout.root / settings.recipe
    with suppress(UsageError):  # The file may be gone, which does no harm.
        if toml.read_text(path) != settings.recipe_text:
            session.progress.warn(f"{path} has changed. It is read again only with --recipe.")

"""The settings of `prepare` that a workspace remembers."""

from dataclasses import dataclass

from clickmill.jobs.prepare.options import NATIVE
from clickmill.transform.recipe import ALL_DAYS, DEFAULT


@dataclass(frozen=True)
class PrepareSettings:
    """The current values of `PrepareOptions`. The manifest stores them under these names."""

    min_count: int = 15
    """How often a categorical value must occur to get an id of its own."""
    max_vocab: int = 0
    """The largest number of ids in a column, or 0 for no limit."""
    fit_days: str = ALL_DAYS
    """The selection of days that the transform is fitted on."""
    transform: str = ""
    """The folder of the transform to apply, or an empty string to fit one."""
    engine: str = NATIVE
    """The name of the engine that fits and applies the transform."""
    recipe: str = DEFAULT
    """The name of a built-in recipe, or the path of a recipe file."""
    recipe_text: str = ""
    """The text that the recipe file had when --recipe named it."""

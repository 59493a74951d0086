"""The settings of `prepare` that a workspace remembers."""

from dataclasses import dataclass

from clickmill.jobs.prepare.options import NATIVE
from clickmill.transform.recipe import ALL_DAYS, DEFAULT


@dataclass(frozen=True)
class PrepareSettings:
    """The current values of `PrepareOptions`. The fields are a stored format."""

    min_count: int = 15
    max_vocab: int = 0
    """The largest number of ids in a column, or 0 for no limit."""
    fit_days: str = ALL_DAYS
    transform: str = ""
    """The folder of the Transform to apply, or an empty string to fit one."""
    engine: str = NATIVE
    recipe: str = DEFAULT
    """The name of a built-in recipe, or the path of a recipe file."""
    recipe_text: str = ""
    """What the recipe file held when --recipe named it."""

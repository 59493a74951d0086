"""The settings of `prepare` that a workspace remembers."""

from dataclasses import dataclass

from clickmill.jobs.prepare.options import NATIVE
from clickmill.jobs.session import Session
from clickmill.transform.recipe import ALL_DAYS, DEFAULT
from clickmill.workspace.manifest import DAILY_SETTINGS, Manifest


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


@dataclass(frozen=True)
class DailySettings:
    """The options for a workspace that gains and loses days. The fields are a stored format."""

    grow: bool = False
    """Whether the vocabularies grow on new days."""
    keep_last: int = 0
    """The number of days to keep, or 0 for all."""

    @classmethod
    def remembered(cls, manifest: Manifest) -> "DailySettings":
        """Returns the settings that the workspace has, whatever the command's options are."""
        return cls(**manifest.request.options.get(DAILY_SETTINGS, {}))


def daily_settings(session: Session) -> DailySettings:
    """Returns the current settings and remembers them, unless they have never been used.

    Remembering them raises the manifest's format version, which older releases refuse.
    """
    remembered = session.workspace.manifest.request.options
    is_new = DAILY_SETTINGS not in remembered
    settings = session.settings(DAILY_SETTINGS, DailySettings)
    if is_new and settings == DailySettings():
        del remembered[DAILY_SETTINGS]
    return settings

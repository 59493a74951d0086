"""The options of `models`."""

from dataclasses import dataclass

from clickmill.jobs.command import Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import QuietOptions
from clickmill.jobs.validation import TEXT, whole_number


@dataclass(frozen=True, kw_only=True)
class ListModelsOptions(QuietOptions):
    """The options that say which models to list, and how many of their versions stay."""

    model: str | None = option(
        TEXT, "Take only the model with this name.", metavar="NAME", shown_default="all models"
    )
    keep: int | None = option(
        whole_number(0),
        "Delete all but this many of each model's newest versions. The live one and the one that "
        "a rollback returns to always stay.",
    )


COMMAND = Command("list_models", ListModelsOptions)

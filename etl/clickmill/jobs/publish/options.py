"""The options of `publish`."""

from dataclasses import dataclass

from clickmill.jobs.command import Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import QuietOptions
from clickmill.jobs.serve.options import STORE
from clickmill.jobs.validation import LOCATION, SWITCH


@dataclass(frozen=True, kw_only=True)
class PublishOptions(QuietOptions):
    """The options that say which embeddings go into which store."""

    store: str = option(
        STORE, "Load the embeddings into this Redis or Redis Cluster.", required=True
    )
    model: str | None = option(
        LOCATION,
        "Publish this model, as NAME or NAME/VERSION.",
        metavar="MODEL",
        shown_default="the newest version of each model",
    )
    remove: bool = option(SWITCH, "Remove that version from the store instead.", default=False)


COMMAND = Command("publish", PublishOptions)

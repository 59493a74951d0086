"""The options of `rollback`."""

from dataclasses import dataclass

from clickmill.jobs.command import Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import QuietOptions
from clickmill.jobs.serve.options import STORE
from clickmill.jobs.validation import TEXT, whole_number


@dataclass(frozen=True, kw_only=True)
class RollbackOptions(QuietOptions):
    """The options that say which version of which model to go back to."""

    model: str = option(TEXT, "Roll back the model with this name.", metavar="NAME", required=True)
    to: int | None = option(
        whole_number(1),
        "Go to this version, which may be one that was rolled back before.",
        shown_default="the previous version",
    )
    store: str | None = option(
        STORE, "Accept only a version whose embeddings are in this Redis or Redis Cluster."
    )


COMMAND = Command("rollback", RollbackOptions)

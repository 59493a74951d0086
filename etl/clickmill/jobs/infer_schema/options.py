"""The options of `schema`."""

from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import QuietOptions
from clickmill.jobs.validation import NAMES


@dataclass(frozen=True, kw_only=True)
class InferSchemaOptions(QuietOptions):
    """The options that tell inference what it cannot guess."""

    label: tuple[str, ...] | None = option(
        NAMES, "Make this column the label, or these columns.", metavar="NAME"
    )


COMMAND = Command(
    "infer_schema", InferSchemaOptions, backend_use=BackendUse.CPU_ONLY, read_only=True
)

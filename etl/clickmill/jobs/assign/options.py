"""The options of `assign`."""

from collections.abc import Iterator
from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import Mount, option, same_as
from clickmill.jobs.options import ReadOptions, RuntimeOptions
from clickmill.jobs.validation import LOCATION, NAMES, OUTPUT_PATH, one_of


@dataclass(frozen=True, kw_only=True)
class AssignOptions(RuntimeOptions):
    """The options that say which clustering labels the rows, and where the labels go."""

    clusters: str | None = option(
        LOCATION,
        "Use the clustering with this name, or in this JSON file.",
        metavar="NAME",
        mount=Mount.IF_LOCAL,
        shown_default="the only one, or else kmeans",
    )
    out: str = option(
        OUTPUT_PATH,
        "Write this Parquet or CSV file, with a column `cluster` in the order of the input rows.",
        metavar="FILE",
        mount=Mount.PARENT,
        required=True,
    )
    keep: tuple[str, ...] = option(
        NAMES, "Copy these columns of the input to the output, beside any ids.", default=()
    )
    bad_rows: str | None = option(
        one_of("stop", "null", "skip"),
        "Choose whether a malformed row stops the command, or gets a null cluster.",
        metavar="stop|null",
        shown_default="stop",
    )
    pad_short_rows: bool | None = same_as(ReadOptions, "pad_short_rows")

    def problems(self) -> Iterator[str]:
        if "" in self.keep:
            yield "--keep must be the names of columns, with commas between them."
        yield from super().problems()


COMMAND = Command(
    "assign",
    AssignOptions,
    backend_use=BackendUse.CPU_ONLY,
    read_only=True,
    task_modules=("clickmill.jobs.assign.tasks",),
    starts_workers_early=True,
)

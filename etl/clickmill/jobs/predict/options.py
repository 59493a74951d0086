"""The options of `predict`."""

from collections.abc import Iterator
from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import Mount, option, same_as
from clickmill.jobs.options import ReadOptions, RuntimeOptions
from clickmill.jobs.validation import LOCATION, NAMES, OUTPUT_PATH, one_of


@dataclass(frozen=True, kw_only=True)
class PredictOptions(RuntimeOptions):
    """The options that say which model scores the rows, and where the scores go."""

    model: str = option(
        LOCATION,
        "Score with this model, as NAME, NAME/VERSION, or the folder of a version.",
        metavar="MODEL",
        mount=Mount.IF_LOCAL,
        required=True,
    )
    out: str = option(
        OUTPUT_PATH,
        "Write this Parquet or CSV file, with a column `score` in the order of the input rows.",
        metavar="FILE",
        mount=Mount.PARENT,
        required=True,
    )
    keep: tuple[str, ...] = option(
        NAMES, "Copy these columns of the input to the output, beside any ids.", default=()
    )
    bad_rows: str | None = option(
        one_of("stop", "null", "skip"),
        "Choose whether a malformed row stops the command, or gets a null score.",
        metavar="stop|null",
        shown_default="stop",
    )
    pad_short_rows: bool | None = same_as(ReadOptions, "pad_short_rows")

    def problems(self) -> Iterator[str]:
        if "" in self.keep:
            yield "--keep must be the names of columns, with commas between them."
        yield from super().problems()


COMMAND = Command(
    "predict",
    PredictOptions,
    backend_use=BackendUse.CPU_ONLY,
    read_only=True,
    task_modules=("clickmill.jobs.predict.tasks",),
    starts_workers_early=True,
    # torch's number of threads is a setting of the whole process, and a task must have one.
    needs_processes=True,
)

"""The options of `evaluate`."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, Mount, ValueType, option, same_as
from clickmill.jobs.options import ReadOptions, ScratchOptions
from clickmill.jobs.validation import DAY_SELECTION, LOCATION, OUTPUT_PATH, one_of

MARKDOWN_SUFFIX = ".md"
CSV_SUFFIX = ".csv"


def _parse_inputs(value: Any) -> tuple[str, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)
    return tuple(map(LOCATION.parse, value if is_list else [value]))


def _parse_column(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidValueError("the name of a column")
    return value.strip()


_COLUMN = ValueType(_parse_column, "str", "COLUMN")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ScratchOptions):
    """The options that say on which rows the models are evaluated, and what is reported."""

    days: str | None = option(DAY_SELECTION, "Evaluate on these prepared days.")
    input: tuple[str, ...] | None = option(
        ValueType(_parse_inputs, "PathLike | Iterable[PathLike]", "PATH", is_repeated=True),
        "Evaluate on the labelled rows in this file, folder, glob or URL. Repeat it for several.",
        mount=Mount.IF_LOCAL,
    )
    part: str | None = option(
        one_of("valid", "test"), "Evaluate on this part of the split that the models share."
    )
    group_by: str | None = option(
        _COLUMN, "Also give the AUC within the rows that share a value of this column."
    )
    slice: str | None = option(
        _COLUMN, "Also give the figures for each value of this column, or each of these clusters."
    )
    out: str | None = option(
        OUTPUT_PATH,
        "Write the means and deviations over seeds to this Markdown (.md) or CSV file.",
        metavar="FILE",
        mount=Mount.PARENT,
    )
    bad_rows: str | None = option(
        one_of("stop", "skip"),
        "Choose whether a malformed row of --input stops the command, or is left out.",
        shown_default="stop",
    )
    pad_short_rows: bool | None = same_as(ReadOptions, "pad_short_rows")

    def problems(self) -> Iterator[str]:
        if len(self.given_flags("days", "part")) + bool(self.input) != 1:
            yield "Give one of --days, --input and --part."
        if self.out and Path(self.out).suffix.lower() not in (MARKDOWN_SUFFIX, CSV_SUFFIX):
            yield f"--out must end in {MARKDOWN_SUFFIX} or {CSV_SUFFIX}."
        yield from super().problems()


COMMAND = Command(
    "evaluate",
    EvaluateOptions,
    backend_use=BackendUse.CPU_ONLY,
    read_only=True,
    task_modules=("clickmill.jobs.comparison.tasks",),
    starts_workers_early=True,
)

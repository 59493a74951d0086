"""The options of `export`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET, UnsetType

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, Mount, ValueType, option
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.validation import (
    DAY_SELECTION,
    LOCATION,
    OUTPUT_PATH,
    SEED,
    SWITCH,
    comma_separated,
    one_of_loaded,
    whole_number,
)

TRITON = "triton"
"""The format that exports a model. All other formats export rows."""
MAX_SHARDS = 100_000


@dataclass(frozen=True)
class ExportSettings:
    """The options that decide what the exported files hold. The fields are part of a digest."""

    format: str
    split: str | None = None
    valid_days: str | None = None
    shuffle: bool = False
    seed: int = 0
    shards: int | None = None
    split_seed: int | UnsetType = UNSET
    """The seed of a split by shares, unless it is `seed`. A digest leaves it out if it is unset."""


def _format_names() -> list[str]:
    from clickmill.jobs.export.formats import FORMATS

    return [*FORMATS, TRITON]


def _parse_split(value: Any) -> str:
    from clickmill.prepared import splits

    text = comma_separated(value)
    if text not in (splits.NONE, splits.BY_DAY, splits.HALVES) and not splits.parse_fractions(text):
        raise InvalidValueError(
            "none, day, halves, or two or three shares such as 0.9,0.1 or 8:1:1"
        )
    return text


@dataclass(frozen=True, kw_only=True)
class ExportOptions(ScratchOptions):
    """The options that say what to export, and where to."""

    format: str = option(one_of_loaded(_format_names), "Write this output format.", required=True)
    model: str | None = option(
        LOCATION,
        "Export this model, as NAME or NAME/VERSION. This is only for --format triton.",
        metavar="MODEL",
        mount=Mount.IF_LOCAL,
    )
    out: str = option(
        OUTPUT_PATH,
        "Write to this folder, which must be new, empty, or that of an earlier export.",
        metavar="DIR",
        mount=Mount.PARENT,
        required=True,
    )
    split: str | None = option(
        ValueType(_parse_split, "str | Iterable[float]", "none|day|halves|8:1:1"),
        "Split the rows into training, validation and test sets in this way.",
        shown_default="the format's",
    )
    valid_days: str | None = option(
        DAY_SELECTION, "Use these days for validation.", shown_default="the last day"
    )
    segments: str | None = option(
        LOCATION,
        "Add the column `segment`, with each row's cluster under this saved clustering.",
        metavar="NAME",
        mount=Mount.IF_LOCAL,
    )
    shuffle: bool = option(
        SWITCH, "Shuffle the training rows across all days.", default=ExportSettings.shuffle
    )
    seed: int = option(SEED, "Seed the shuffle.", default=ExportSettings.seed)
    split_seed: int | None = option(SEED, "Seed a split by shares.", shown_default="--seed")
    shards: int | None = option(
        whole_number(1, MAX_SHARDS),
        "Write each set as this many files with equal numbers of rows.",
        shown_default="one for every 10 million rows",
    )

    def problems(self) -> Iterator[str]:
        if self.format == TRITON:
            for flag in self.given_flags(
                "seed", "segments", "shards", "shuffle", "split", "split_seed", "valid_days"
            ):
                yield f"{flag} is not for --format {self.format}."
            if "model" not in self.given:
                yield "--format triton needs --model."
        elif self.format and self.model:
            yield f"--model is not for --format {self.format}."
        yield from super().problems()

    def export_settings(self) -> ExportSettings:
        """Returns the options that an export of rows depends on."""
        return ExportSettings(
            format=self.format,
            split=self.split,
            valid_days=self.valid_days,
            shuffle=self.shuffle,
            seed=self.seed,
            shards=self.shards,
            split_seed=UNSET
            if self.split_seed is None or self.split_seed == self.seed
            else self.split_seed,
        )


COMMAND = Command(
    "export",
    ExportOptions,
    backend_use=BackendUse.CPU_ONLY,
    task_modules=("clickmill.jobs.export.tasks",),
)

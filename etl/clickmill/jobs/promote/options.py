"""The options of `promote`."""

from dataclasses import dataclass
from typing import Any

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, ValueType, option
from clickmill.jobs.options import ScratchOptions
from clickmill.jobs.validation import DAY_SELECTION, LOCATION


def _parse_version(value: Any) -> str:
    reference: str = LOCATION.parse(value).rstrip("/")
    if not reference.rpartition("/")[2].isdecimal() or "/" not in reference:
        raise InvalidValueError("NAME/VERSION, such as deepfm/2")
    return reference


@dataclass(frozen=True, kw_only=True)
class PromoteOptions(ScratchOptions):
    """The options that say which version goes live, and on what condition."""

    model: str = option(
        ValueType(_parse_version, "PathLike", "NAME/VERSION"),
        "Make this version the live one.",
        required=True,
    )
    if_better_on: str | None = option(
        DAY_SELECTION,
        "Promote it only if it beats the live version on these prepared days, and otherwise exit "
        "with status 3.",
    )


COMMAND = Command(
    "promote",
    PromoteOptions,
    backend_use=BackendUse.CPU_ONLY,
    read_only=True,
    task_modules=("clickmill.jobs.comparison.tasks",),
)

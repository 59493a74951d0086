"""The options of `prepare`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, Mount, ValueType, option
from clickmill.jobs.options import ReadOptions
from clickmill.jobs.validation import DAY_SELECTION, LOCATION, PATH, SWITCH, one_of, whole_number

if TYPE_CHECKING:
    from clickmill.workspace.layout import Layout

NATIVE, NVTABULAR = "native", "nvtabular"
FIT_OPTIONS = "min_count", "max_vocab", "fit_days"
"""The options that only affect how a Transform is fitted."""
MIN_VOCAB = 3


def _parse_recipe(value: Any) -> str:
    """Returns the name of a built-in recipe, or the absolute path of a recipe file."""
    from clickmill.transform.recipe import built_in_recipes

    if isinstance(value, str) and value in built_in_recipes():
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        path: str = PATH.parse(value)
        if LOCATION.parse(value).endswith(".toml") or os.path.isfile(path):
            return path
    raise InvalidValueError(f"{', '.join(built_in_recipes())} or a TOML file")


def _parse_program(value: Any) -> str:
    """Returns an absolute path, or a bare name, which is later looked up on the PATH."""
    name: str = LOCATION.parse(value)
    return str(PATH.parse(value)) if os.sep in name else name


def _parse_max_vocab(value: Any) -> int:
    cap: int = whole_number(0).parse(value)
    if 0 < cap < MIN_VOCAB:
        raise InvalidValueError(f"at least {MIN_VOCAB}, for the reserved ids, or 0 for no cap")
    return cap


def _default_engine() -> str:
    return NATIVE


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(ReadOptions):
    """The options that say how raw rows become prepared rows.

    The workspace remembers them in `PrepareSettings` and `DailySettings`, except for
    `nvtabular_python`, `refit` and `drop`.
    """

    recipe: str | None = option(
        ValueType(_parse_recipe, "PathLike", "NAME|FILE"),
        "Use this built-in recipe or TOML file. `clickmill recipe` lists the built-in ones.",
        shown_default="default",
        mount=Mount.IF_LOCAL,
    )
    engine: str | None = option(
        one_of(NATIVE, NVTABULAR),
        "Fit and apply the recipe with this engine.",
        shown_default=_default_engine,
    )
    nvtabular_python: str | None = option(
        ValueType(_parse_program, "PathLike", "PATH"),
        "Run NVTabular with this Python interpreter.",
        shown_default="one that clickmill sets up",
        implies=("engine", NVTABULAR),
    )
    min_count: int | None = option(
        whole_number(1),
        "Give a categorical value its own id only if it occurs this often. Rarer values share one.",
        shown_default="the recipe's",
    )
    max_vocab: int | None = option(
        ValueType(_parse_max_vocab, "int", "N", int),
        "Give each categorical column at most this many ids. 0 means no limit.",
        shown_default="the recipe's",
    )
    fit_days: str | None = option(
        DAY_SELECTION,
        "Fit the Transform on these days only, such as 0-22, and apply it to all days.",
        shown_default="the recipe's",
    )
    transform: str | None = option(
        PATH,
        "Apply the Transform in this folder instead of fitting one.",
        metavar="DIR",
        mount=Mount.FOLDER,
    )
    grow: bool | None = option(
        SWITCH,
        "Keep the Transform's ids and normalization, and give the values of new days new ids.",
        negative_flag="--no-grow",
    )
    refit: bool = option(
        SWITCH,
        "Fit the Transform again, even if it has grown or some of its days are retired.",
        default=False,
    )
    keep_last: int | None = option(
        whole_number(0),
        "Retire all days but this many last ones, and free their space. 0 keeps all days.",
        shown_default=0,
    )
    drop: str | None = option(
        DAY_SELECTION, "Retire these days, and free their space. Their raw files are not touched."
    )

    def problems(self) -> Iterator[str]:
        if self.transform:
            for flag in self.given_flags(*FIT_OPTIONS):
                yield (
                    f"--transform applies an earlier fit, so {flag} would have no effect. "
                    "Leave one of them out."
                )
            if self.refit:
                yield "--transform applies an earlier fit, and --refit makes one. Leave one out."
        yield from super().problems()


def backend_use(options: PrepareOptions, layout: "Layout") -> BackendUse:
    """Leaves the GPUs to NVTabular if that is the engine, whether given or remembered."""
    from clickmill.workspace.manifest import load_manifest

    engine = options.engine
    if engine is None:
        engine = load_manifest(layout.manifest).request.options.get("prepare", {}).get("engine")
    return BackendUse.DELEGATED if engine == NVTABULAR else BackendUse.CHOSEN


COMMAND = Command(
    "prepare",
    PrepareOptions,
    backend_use=backend_use,
    task_modules=("clickmill.jobs.scan.tasks", "clickmill.jobs.prepare.tasks"),
    starts_workers_early=True,
)

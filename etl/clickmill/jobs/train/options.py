"""The options of `train`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import msgspec

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, Mount, ValueType, option
from clickmill.jobs.trainers.options import TrainerOptions
from clickmill.jobs.validation import (
    DAY_SELECTION,
    LOCATION,
    NAMES,
    PATH,
    SEED,
    SWITCH,
    comma_separated,
    one_of_loaded,
    real_number,
    whole_number,
)
from clickmill.models.settings import MODEL_NAME, ModelSettings, presets
from clickmill.storage import toml

MAX_SEEDS = 100
WORKSPACE_VECTORS = "graph"
"""This value of --init-embeddings stands for the vectors of the workspace's own graph."""
_SEED_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_SETTINGS = {field.name: field for field in msgspec.structs.fields(ModelSettings)}


def _setting_type(annotation: Any) -> ValueType:
    """Returns the value type of a model setting, which accepts what a settings file would.

    In addition, a number may be text, and a list may be text with commas.
    """
    info = msgspec.inspect.type_info(annotation)
    if isinstance(info, msgspec.inspect.UnionType):
        [info] = [
            member for member in info.types if not isinstance(member, msgspec.inspect.NoneType)
        ]

    def parse(value: Any) -> Any:
        if isinstance(info, msgspec.inspect.VarTupleType):
            value = [item.strip() for item in comma_separated(value).split(",") if item]
        elif getattr(value, "size", None) == 1:  # It is a NumPy scalar.
            value = value.item()
        try:
            return msgspec.convert(value, annotation, strict=False)
        except msgspec.ValidationError:
            raise InvalidValueError(toml.describe_type(info)) from None

    match info:
        case msgspec.inspect.LiteralType(values=choices):
            return ValueType(parse, "str", "|".join(map(str, choices)))
        case msgspec.inspect.VarTupleType():
            return ValueType(parse, "str | Iterable[int]", "LIST")
        case msgspec.inspect.BoolType():
            return ValueType(parse, "bool", "", is_flag=True)
        case msgspec.inspect.IntType():
            return ValueType(parse, "int", "N")
    return ValueType(parse, "float", "X")


def _setting(
    name: str, help_text: str, *, auto_tuned: str | None = None, negative_flag: str | None = None
) -> Any:
    """Declares the option for a field of the model's `Settings`, which has its range and default.

    `auto_tuned` describes the default of a setting that depends on the rows or the architecture.
    """
    field = _SETTINGS[name]
    shown_default = auto_tuned if field.required or field.default is None else field.default
    return option(
        _setting_type(field.type),
        help_text,
        shown_default=shown_default,
        negative_flag=negative_flag,
    )


def _parse_name(value: Any) -> str:
    if not isinstance(value, str) or not MODEL_NAME.fullmatch(value):
        raise InvalidValueError(
            "a letter or digit, then up to 99 of those, dots, hyphens or underscores"
        )
    return value


def _parse_vectors(value: Any) -> str | None:
    if isinstance(value, bool):
        return WORKSPACE_VECTORS if value else None
    return WORKSPACE_VECTORS if value == WORKSPACE_VECTORS else str(PATH.parse(value))


def _parse_split(value: Any) -> str:
    from clickmill.prepared.splits import parse_fractions

    text = comma_separated(value)
    if not parse_fractions(text):
        raise InvalidValueError("two or three shares, such as 0.9,0.1 or 8:1:1")
    return text


def _parse_seeds(value: Any) -> tuple[int, ...]:
    expected = InvalidValueError(f"at most {MAX_SEEDS} numbers or ranges, such as 0-4 or 1,7")
    seeds: list[int] = []
    for item in comma_separated(value).split(","):
        match = _SEED_RANGE.fullmatch(item.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_SEEDS - len(seeds):
            raise expected
        seeds += span
    return tuple(dict.fromkeys(seeds))


@dataclass(frozen=True, kw_only=True)
class TrainOptions(TrainerOptions):
    """The options that say what to train, on which rows, and with what resources.

    A model setting is None unless it is given, because its value may then come from --config,
    --preset or --from.
    """

    model: str | None = _setting("model", "Train this architecture.")

    valid_days: str | None = option(DAY_SELECTION, "Evaluate the model on these days.")
    valid_fraction: float | None = option(
        real_number(lambda share: 0 < share < 1, "a number between 0 and 1"),
        "Evaluate the model on this share of the rows instead, drawn at random.",
        metavar="F",
    )
    split: str | None = option(
        ValueType(_parse_split, "str | Iterable[float]", "8:1:1"),
        "Divide the rows at random instead, in these shares for training, validation and testing.",
    )
    split_seed: int | None = option(
        SEED,
        "Seed the draw of the validation and test rows.",
        shown_default="0, or that of --from",
    )
    valid_rows: int | None = option(
        whole_number(1), "Evaluate on a sample of at most this many of the validation rows."
    )
    train_days: str | None = option(
        DAY_SELECTION,
        "Train on these days.",
        shown_default="all other days but those kept for testing",
    )
    name: str | None = option(
        ValueType(_parse_name, "str", "NAME"),
        "Store the model under this name in models/.",
        shown_default="the architecture",
    )
    from_model: str | None = option(
        LOCATION,
        "Continue training this model, on days that are new to it.",
        metavar="MODEL",
        flag="--from",
        mount=Mount.IF_LOCAL,
    )
    init_embeddings: str | None = option(
        replace(
            PATH, bare_value=WORKSPACE_VECTORS, parse=_parse_vectors, annotation="PathLike | bool"
        ),
        "Start the embeddings from the vectors of `graph train`, or from those in this file.",
        metavar="[FILE]",
        mount=Mount.IF_LOCAL,
    )
    init_columns: tuple[str, ...] = option(
        NAMES,
        "Give those vectors to the values of these columns.",
        default=(),
        shown_default="those of the graph",
    )
    segments: str | None = option(
        LOCATION,
        "Add each row's cluster under this saved clustering as a feature. The model keeps a copy.",
        metavar="NAME",
        mount=Mount.IF_LOCAL,
    )
    exclude: tuple[str, ...] = option(
        NAMES, "Train without these columns. The version is a candidate.", default=()
    )
    negative_rate: float | None = option(
        real_number(lambda share: 0 < share <= 1, "a number above 0, and at most 1"),
        "Train on all clicks and on this share of the other rows. The scores are corrected.",
        metavar="F",
        shown_default=1,
    )
    seeds: tuple[int, ...] = option(
        ValueType(_parse_seeds, "str | int | Iterable[int]", "LIST"),
        "Train once with each of these seeds, such as 0-4. The versions are candidates.",
        default=(),
    )
    candidate: bool = option(
        SWITCH, "Make the version a candidate, and leave the live one as it is.", default=False
    )
    force_live: bool = option(
        SWITCH, "Make the version live without comparing it with the live one.", default=False
    )
    preset: str | None = option(one_of_loaded(presets), "Start from these published settings.")
    config: str | None = option(
        PATH,
        "Read model settings from this TOML file. An option overrides the same setting in it.",
        metavar="FILE",
        mount=Mount.IF_LOCAL,
    )

    embedding_dim: int | None = _setting("embedding_dim", "Use this many floats in each embedding.")
    hidden: tuple[int, ...] | None = _setting("hidden", "Give the MLP layers of these widths.")
    bottom: tuple[int, ...] | None = _setting(
        "bottom", "Pass the dense columns through layers of these widths.", auto_tuned="64 in dlrm"
    )
    cross_layers: int | None = _setting(
        "cross_layers", "Use this many cross layers in dcn and dcnv2."
    )
    cross_rank: int | None = _setting(
        "cross_rank", "Use cross matrices of this rank in dcnv2. 0 means full matrices."
    )
    stacked: bool | None = _setting(
        "stacked",
        "Put the MLP after the cross layers. By default, it runs beside them.",
        negative_flag="--parallel",
    )
    max_table_rows: int | None = _setting(
        "max_table_rows", "Limit each embedding table by taking ids modulo this. 0 means no limit."
    )

    batch_size: int | None = _setting(
        "batch_size",
        "Use this many rows in a step, over all ranks.",
        auto_tuned="chosen from the row count",
    )
    epochs: int | None = _setting(
        "epochs", "Train for at most this many epochs.", auto_tuned="chosen from the row count"
    )
    holdout_rows: int | None = _setting(
        "holdout_rows",
        "Set this many training rows aside to decide when to stop.",
        auto_tuned="a tenth, up to a limit",
    )
    patience: int | None = _setting(
        "patience", "Stop after this many evaluations without an improvement."
    )
    dropout: float | None = _setting("dropout", "Use this dropout rate in the MLP.")
    optimizer: str | None = _setting("optimizer", "Update the dense layers with this optimizer.")
    learning_rate: float | None = _setting(
        "learning_rate", "Use this learning rate for the dense layers."
    )
    embedding_optimizer: str | None = _setting(
        "embedding_optimizer", "Update the embeddings with this optimizer."
    )
    embedding_learning_rate: float | None = _setting(
        "embedding_learning_rate",
        "Use this learning rate for the embeddings.",
        auto_tuned="0.05, or 0.02 in lr and fm",
    )
    embedding_epsilon: float | None = _setting(
        "embedding_epsilon",
        "Use this epsilon in the embeddings' Adagrad.",
        auto_tuned="1 / the batch size",
    )
    embedding_std: float | None = _setting(
        "embedding_std", "Initialize embeddings with this standard deviation. 0 uses DLRM's rule."
    )
    precision: str | None = _setting(
        "precision", "Compute in this precision. auto uses bfloat16 on GPUs that have it."
    )
    seed: int | None = _setting("seed", "Seed the initial weights, the row order and the holdout.")

    @property
    def fractions(self) -> list[Fraction] | None:
        """The shares of a random split's parts, or None if whole days validate."""
        from clickmill.prepared.splits import parse_fractions

        if self.valid_fraction:
            fraction = Fraction(str(self.valid_fraction))  # The text makes 0.1 exactly 1/10.
            return [1 - fraction, fraction]
        return parse_fractions(self.split) if self.split else None

    @property
    def makes_candidates(self) -> bool:
        """Whether the versions stay candidates, however good they are."""
        return not self.force_live and bool(self.candidate or self.seeds or self.exclude)

    def problems(self) -> Iterator[str]:
        if len(self.given_flags("valid_days", "valid_fraction", "split")) != 1:
            yield "Give either --valid-days or --valid-fraction, or else --split."
        if len(self.given_flags("seed", "seeds")) > 1:
            yield "Give either --seed or --seeds."
        if self.force_live and (self.candidate or self.seeds):
            yield "--force-live contradicts --candidate and --seeds. Leave one of them out."
        if self.init_embeddings and self.from_model:
            yield "--from keeps its model's embeddings. Leave out --init-embeddings."
        if self.init_columns and not self.init_embeddings:
            yield "--init-columns is for --init-embeddings. Add that, or leave it out."
        if "" in self.exclude:
            yield "--exclude must be the names of columns, with commas between them."
        yield from super().problems()


COMMAND = Command("train", TrainOptions, backend_use=BackendUse.DELEGATED, uses_process_group=True)

"""The options that several commands share: output, runtime, reading and Slurm.

A command's own options are in `jobs/<command>/options.py`, in a class that inherits from these.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from clickmill.jobs.declaration import InvalidValueError, Mount, Options, ValueType, option
from clickmill.jobs.validation import (
    LOCATION,
    NAMES,
    PATH,
    SIZE,
    SWITCH,
    TEXT,
    comma_separated,
    one_of,
    whole_number,
)
from clickmill.runtime.settings import JOIN_SECONDS, RuntimeSettings
from clickmill.runtime.trust import ALL_NETWORKS, UCX_UNTRUSTED_MESSAGE

if TYPE_CHECKING:
    from distributed import Client

PathLike = str | os.PathLike[str]

AUTO = "auto"
MAX_PART_ROWS = 1 << 26
CRITEO_SCHEMA = "criteo"
BUILT_IN_SCHEMAS = CRITEO_SCHEMA, "avazu"

# These repeat the names in clickmill.backends, because importing that package loads NumPy.
_CPU, _GPU = "cpu", "gpu"


def _parse_gpus(value: Any) -> int | tuple[str, ...]:
    """Returns a number of GPUs, or their ids. A trailing comma makes one number an id."""
    text = comma_separated(value)
    is_scalar = isinstance(value, str) or not isinstance(value, Iterable)
    if re.fullmatch("[1-9][0-9]{0,3}", text) and isinstance(value, str | int):
        return int(text)
    ids = tuple(gpu.strip() for gpu in text.removesuffix(",").split(","))
    are_ids = all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", gpu) for gpu in ids)
    if not are_ids or len(set(ids)) < len(ids) or (text == "0" and is_scalar):
        raise InvalidValueError('a number of GPUs, or a list of their ids, such as "0,2" or "0,"')
    return ids


def _parse_schema(value: Any) -> str:
    """Returns the name of a built-in schema, or the absolute path of a schema file."""
    if isinstance(value, str) and value in BUILT_IN_SCHEMAS:
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        path: str = PATH.parse(value)
        if path.endswith(".toml") or os.path.isfile(path):
            return path
    raise InvalidValueError(f"{', '.join(BUILT_IN_SCHEMAS)} or a TOML file")


def _parse_transports(value: Any) -> tuple[str, ...]:
    from clickmill.runtime.settings import UCX_TRANSPORTS

    names = tuple(name.strip() for name in comma_separated(value).split(","))
    if not set(names) <= set(UCX_TRANSPORTS):
        raise InvalidValueError(f"a list of {', '.join(UCX_TRANSPORTS)}")
    return names


@dataclass(frozen=True, kw_only=True)
class QuietOptions(Options):
    """The option of every command that reports its progress."""

    quiet: bool = option(SWITCH, "Print only warnings and errors.", default=False)


@dataclass(frozen=True, kw_only=True)
class BackendOptions(QuietOptions):
    """The options that choose between the CPU and GPUs."""

    backend: str | None = option(
        one_of(AUTO, _CPU, _GPU),
        "Choose whether to compute on the CPU or GPUs.",
        shown_default=AUTO,
    )
    gpus: int | tuple[str, ...] | None = option(
        ValueType(_parse_gpus, "int | str | Iterable[int | str]", "N|LIST"),
        "Use this many GPUs, or those with these ids, such as 0,2.",
        shown_default="all allocated GPUs",
    )

    @property
    def requires_gpu(self) -> bool:
        """Whether the caller asked for the GPU backend, or for something that only it has."""
        return self.backend == _GPU

    def gpu_flags(self) -> list[str]:
        """Returns the given flags that only make sense on a GPU."""
        return self.given_flags("gpus")

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.backend == _CPU:
            for flag in self.gpu_flags():
                yield f"{flag} needs a GPU, and --backend is cpu."

    def with_implied_values(self) -> Self:
        return self.with_values(backend=_GPU) if self.gpu_flags() else self


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(BackendOptions):
    """The options that say where a command's tasks run, and with what resources."""

    workers: int | None = option(
        whole_number(1),
        "Start this many worker processes.",
        shown_default="none, and one thread for each allocated core",
    )
    memory_limit: int | None = option(
        SIZE,
        "Limit the memory that all processes on this node use together.",
        shown_default="80% of the allocated memory",
    )
    scheduler: str | None = option(
        LOCATION,
        "Run on the Dask cluster with this scheduler address or scheduler file.",
        metavar="ADDRESS_OR_FILE",
    )
    device_memory_limit: int | None = option(
        SIZE, "Limit the memory that is used on each GPU.", shown_default="80% of its free memory"
    )
    rmm_pool_size: int | None = option(
        SIZE,
        "Start each GPU's RMM memory pool at this size.",
        shown_default="a quarter of its memory",
    )
    ucx: tuple[str, ...] = option(
        ValueType(_parse_transports, "str | Iterable[str]", "auto|nvlink|infiniband"),
        "Connect the GPU workers by UCX, with these transports. This needs --trusted-network all.",
        default=(),
    )
    trusted_network: str | None = option(
        TEXT,
        "Declare that you trust every user of this network. Training and cuML need such a network "
        "to run on several nodes.",
        metavar="INTERFACE|all",
    )

    def gpu_flags(self) -> list[str]:
        return super().gpu_flags() + self.given_flags("rmm_pool_size", "ucx", "device_memory_limit")

    def problems(self) -> Iterator[str]:
        if self.scheduler:
            for flag in self.given_flags("gpus", "rmm_pool_size", "ucx"):
                yield (
                    f"{flag} is for workers that clickmill starts, and --scheduler names others. "
                    "Leave one of them out."
                )
        if self.ucx and self.trusted_network != ALL_NETWORKS:
            yield UCX_UNTRUSTED_MESSAGE
        yield from super().problems()

    def runtime_settings(self, client: "Client | None" = None) -> RuntimeSettings:
        """Returns these options as the runtime takes them. `backend` is None unless given."""
        return RuntimeSettings(
            client=client,
            scheduler=self.scheduler,
            workers=self.workers,
            memory_limit=self.memory_limit,
            backend=self.backend,
            gpus=self.gpus,
            device_memory_limit=self.device_memory_limit,
            rmm_pool_size=self.rmm_pool_size,
            ucx=self.ucx,
            trusted_network=self.trusted_network,
        )


@dataclass(frozen=True, kw_only=True)
class ScratchOptions(RuntimeOptions):
    """The options of a command that writes temporary files."""

    scratch_dir: str | None = option(
        PATH,
        "Write temporary files to this folder.",
        metavar="DIR",
        shown_default="in the workspace",
        mount=Mount.FOLDER,
    )


@dataclass(frozen=True, kw_only=True)
class SchemaOptions(Options):
    """The options that say which columns the raw days have."""

    schema: str | None = option(
        ValueType(_parse_schema, "PathLike", "NAME|FILE"),
        f"Read the logs by this TOML file, or by a built-in schema: {', '.join(BUILT_IN_SCHEMAS)}.",
        shown_default=CRITEO_SCHEMA,
        mount=Mount.IF_LOCAL,
    )
    label: tuple[str, ...] | None = option(
        NAMES,
        "Infer a schema in which this column is the label, or these columns, and keep it.",
        metavar="NAME",
    )

    def problems(self) -> Iterator[str]:
        if self.schema and self.label:
            yield "--label infers a schema, and --schema names one. Leave one of them out."
        yield from super().problems()


@dataclass(frozen=True, kw_only=True)
class ReadOptions(SchemaOptions, ScratchOptions):
    """The options of a command that reads raw days into a workspace."""

    replace: bool = option(
        SWITCH, "Drop every day from the workspace that the inputs do not name.", default=False
    )
    bad_rows: str | None = option(
        one_of("stop", "skip"),
        "Choose whether a malformed row stops the command, or is set aside and skipped.",
        shown_default="stop",
    )
    pad_short_rows: bool | None = option(
        SWITCH,
        "Accept a row with too few cells, and treat its last cells as missing.",
        negative_flag="--no-pad-short-rows",
    )
    part_rows: int | None = option(
        whole_number(1, MAX_PART_ROWS),
        "Put at most this many rows in a part, which is what one task processes.",
        shown_default="chosen to fit the memory",
    )


@dataclass(frozen=True, kw_only=True)
class SlurmOptions(Options):
    """The options that run a command on the nodes of an srun step. Python has none of them."""

    slurm: bool = option(SWITCH, "Run as one rank of the current srun step.", default=False)
    interface: str | None = option(
        TEXT, "Connect the nodes over this network interface, such as ib0.", metavar="NAME"
    )
    join_timeout: int | None = option(
        whole_number(1),
        "Wait this long for all nodes to join.",
        metavar="SECONDS",
        shown_default=JOIN_SECONDS,
    )


@dataclass(frozen=True, kw_only=True)
class SlurmClusterOptions(SlurmOptions):
    """The Slurm options of a command whose ranks form a Dask cluster."""

    dedicated_head: bool = option(
        SWITCH, "Start no workers on the scheduler's node.", default=False
    )
    dedicated_client: bool = option(
        SWITCH, "Reserve the second node for the client.", default=False
    )

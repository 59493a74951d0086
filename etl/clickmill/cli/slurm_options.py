"""The options of `clickmill slurm script` and `clickmill slurm submit`."""

from collections.abc import Iterator
from dataclasses import dataclass

from clickmill.jobs.declaration import Options, ValueType, option, same_as
from clickmill.jobs.options import RuntimeOptions, SlurmClusterOptions
from clickmill.jobs.validation import SWITCH, one_of, whole_number

_VERBATIM = ValueType(str, "str", "NAME")
"""Text that goes to Slurm or to the container runtime, which check it themselves."""
_LINES = ValueType(tuple, "Iterable[str]", "LINE", is_repeated=True)


@dataclass(frozen=True, kw_only=True)
class ForwardedOptions(Options):
    """The options that reach the submitted job as environment variables."""

    interface: str | None = same_as(SlurmClusterOptions, "interface")
    dedicated_head: bool = same_as(SlurmClusterOptions, "dedicated_head")
    dedicated_client: bool = same_as(SlurmClusterOptions, "dedicated_client")
    join_timeout: int | None = same_as(SlurmClusterOptions, "join_timeout")
    ucx: tuple[str, ...] = same_as(RuntimeOptions, "ucx")
    trusted_network: str | None = same_as(RuntimeOptions, "trusted_network")


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ForwardedOptions):
    """The options that shape a batch script."""

    nodes: int = option(whole_number(1), "Request this many nodes.", default=1)
    gpus_per_node: str | None = option(
        _VERBATIM, "Request these GPUs on each node, such as 8 or a100:8.", metavar="[TYPE:]N"
    )
    cpus_per_node: int | None = option(
        whole_number(1), "Request this many cores on each node.", shown_default="whole nodes"
    )
    mem: str | None = option(
        _VERBATIM,
        "Request this much memory on each node, such as 64G.",
        metavar="SIZE",
        shown_default="the site's",
    )
    partition: str | None = option(_VERBATIM, "Submit to this partition.")
    account: str | None = option(_VERBATIM, "Charge this account.")
    time: str | None = option(_VERBATIM, "Set this time limit, such as 4:00:00.", metavar="TIME")
    requeue: bool = option(
        SWITCH, "Queue the job again at its time limit, so that it continues.", default=False
    )
    container: str | None = option(
        _VERBATIM, "Run every rank in this container image.", metavar="IMAGE"
    )
    container_runtime: str | None = option(
        one_of("apptainer", "pyxis"),
        "Start the container with this runtime.",
        shown_default="apptainer for a .sif, a folder or a URL, and otherwise pyxis",
    )
    mount: tuple[str, ...] = option(
        _LINES,
        "Mount this folder in the container too. This can be repeated.",
        metavar="DIR",
        default=(),
    )
    setup: tuple[str, ...] = option(
        _LINES,
        "Run this shell line first, such as 'module load cuda'. This can be repeated.",
        default=(),
    )
    sbatch: tuple[str, ...] = option(
        _LINES,
        "Add or replace an #SBATCH line, as in --sbatch=--qos=high. This can be repeated.",
        default=(),
    )
    drop_sbatch: tuple[str, ...] = option(
        _LINES,
        "Leave out an #SBATCH line, such as exclusive. This can be repeated.",
        metavar="NAME",
        default=(),
    )

    def problems(self) -> Iterator[str]:
        if not self.container and (self.mount or self.container_runtime):
            yield "--mount and --container-runtime are for --container. Name an image."
        yield from super().problems()


@dataclass(frozen=True, kw_only=True)
class SubmitOptions(BatchOptions):
    """The options of `submit`."""

    wait: bool = option(
        SWITCH, "Follow the job's log, and exit with the job's status.", default=False
    )

"""Defines how a command describes itself, so that the same code can run any command.

A command is a folder `jobs/<name>/` with these modules:

- options.py holds its options and `COMMAND`, which says what it needs. It is quick to import.
- job.py holds `execute(invocation)`, and also `plan(invocation)` if the command has --dry-run.
- result.py holds what `execute` returns.
"""

import enum
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from clickmill.errors import UsageError
from clickmill.jobs.declaration import Options
from clickmill.jobs.options import PathLike, RuntimeOptions, SlurmClusterOptions, SlurmOptions

if TYPE_CHECKING:
    from distributed import Client

    from clickmill.jobs.plan import Plan
    from clickmill.runtime.ranks.coordinator import Nodes
    from clickmill.workspace.layout import Layout

CommandOptions = TypeVar("CommandOptions", bound=Options)
OtherOptions = TypeVar("OtherOptions", bound=Options)


class BackendUse(enum.Enum):
    """How a command's tasks use the backend that the options ask for."""

    CHOSEN = enum.auto()
    """The tasks run on the CPU or on GPUs, as --backend says."""
    CPU_ONLY = enum.auto()
    """The tasks run on the CPU. --backend gpu still fails on a machine without a usable GPU."""
    DELEGATED = enum.auto()
    """The tasks run on the CPU, and the command leaves the GPUs to processes that it starts."""


@dataclass(frozen=True)
class Command(Generic[CommandOptions]):
    """A command's name, its options, and what it needs from the framework."""

    name: str
    """The name of the command and of its folder."""
    options_type: type[CommandOptions]
    backend_use: "BackendUse | Callable[[CommandOptions, Layout], BackendUse]" = BackendUse.CHOSEN
    """How the tasks use the backend, or a function that decides it from options and workspace."""
    read_only: bool = False
    """Whether the command only reads the workspace, and so needs no lease and leaves no record."""
    uses_process_group: bool = False
    """Whether the ranks of a Slurm step form a process group instead of a Dask cluster."""
    task_modules: tuple[str, ...] = ()
    """The modules with the command's tasks. Workers are forked after these have been imported."""
    starts_workers_early: bool = False
    """Whether the command line starts any worker processes while it imports the job."""
    needs_processes: bool = False
    """Whether the tasks need worker processes even without --workers, and cannot share threads."""

    @property
    def slurm_options_type(self) -> type[SlurmOptions] | None:
        """The command's Slurm options, or None if it has no work to spread over nodes."""
        if self.uses_process_group:
            return SlurmOptions
        if issubclass(self.options_type, RuntimeOptions):
            return SlurmClusterOptions
        return None

    def load_execute(self) -> Callable[["Invocation[CommandOptions]"], Any]:
        """Imports the command's job.py, and returns its `execute`."""
        execute: Callable[..., Any] = import_module(f"{__package__}.{self.name}.job").execute
        return execute

    def load_plan(self) -> Callable[["Invocation[CommandOptions]"], "Plan"]:
        """Imports the command's job.py, and returns its `plan`."""
        plan: Callable[..., Plan] = import_module(f"{__package__}.{self.name}.job").plan
        return plan

    def bind(self, arguments: Mapping[str, Any]) -> "Invocation[CommandOptions]":
        """Validates the arguments of a function in api.py, and returns them as an invocation.

        `arguments` is that function's `locals()`. Its entry "unknown" holds the keywords that the
        function's signature does not have.
        """
        values = dict(arguments)
        inputs = values.pop("inputs", None)
        base_dir = values.pop("base_dir")
        client = values.pop("client", None)
        unknown = values.pop("unknown")
        given = {name: value for name, value in values.items() if value is not None}
        options = self.options_type.parse(given | unknown)
        return Invocation(self, options, base_dir, _input_names(inputs), client)


@dataclass(frozen=True)
class Invocation(Generic[CommandOptions]):
    """One call of a command, with everything that its job needs to start."""

    command: Command[CommandOptions]
    options: CommandOptions
    base_dir: PathLike
    """The workspace's folder, as the caller wrote it."""
    inputs: tuple[str, ...] = ()
    """The files, folders, globs and URLs that the caller named."""
    client: "Client | None" = None
    """The Dask client to run tasks on, from a Python caller or a Slurm step."""
    nodes: "Nodes | None" = None
    """The nodes of a Slurm step, for a command that uses a process group."""

    def for_command(
        self, command: Command[OtherOptions], **values: Any
    ) -> "Invocation[OtherOptions]":
        """Returns a call of another command on the same workspace and inputs.

        It inherits the options that both commands have. `values` adds to those or overrides them.
        """
        shared = self.options.select(command.options_type).given_values()
        options = command.options_type.parse(shared | values)
        return Invocation(command, options, self.base_dir, self.inputs, self.client, self.nodes)


def load_command(name: str) -> Command[Any]:
    """Imports the options.py of the command with this name, and returns its `COMMAND`."""
    command: Command[Any] = import_module(f"{__package__}.{name}.options").COMMAND
    return command


def _input_names(inputs: Any) -> tuple[str, ...]:
    is_list = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes)
    paths = inputs if is_list else [inputs]
    try:
        return tuple(os.fsdecode(path) for path in paths if path is not None)
    except TypeError:
        raise UsageError(f"inputs must be a path or a list of paths, not {inputs!r}.") from None

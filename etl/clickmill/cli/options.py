"""The options that only the command line has. A job's own are in `jobs/<command>/options.py`."""

from dataclasses import dataclass

from clickmill.jobs.declaration import Options, ValueType, option
from clickmill.jobs.validation import SWITCH

# `open_session` checks the workspace's path, for Python callers too.
_FOLDER = ValueType(str, "PathLike", "DIR")
_WORKSPACE_HELP = "Use this folder as the workspace."


@dataclass(frozen=True, kw_only=True)
class WorkspaceOptions(Options):
    """The option that names the workspace."""

    base_dir: str = option(_FOLDER, _WORKSPACE_HELP, default=".")


@dataclass(frozen=True, kw_only=True)
class DemoWorkspaceOptions(WorkspaceOptions):
    """The same option with another default, which keeps synthetic days apart from real ones."""

    base_dir: str = option(_FOLDER, _WORKSPACE_HELP, default="clickmill-demo")


@dataclass(frozen=True, kw_only=True)
class JsonOptions(Options):
    """The option of a command that returns a result."""

    json: bool = option(SWITCH, "Print the result as JSON on stdout.", default=False)


@dataclass(frozen=True, kw_only=True)
class DryRunOptions(Options):
    """The option of a command whose job.py has a `plan`."""

    dry_run: bool = option(
        SWITCH, "Print what the job would need, and write nothing.", default=False
    )


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    """The option of a command that computes statistics."""

    check: bool = option(
        SWITCH,
        "Exit with status 3 if the newest day crosses one of the limits of the statistics.",
        default=False,
    )

"""The options that commands share. Their values are checked by the API, for every caller alike."""

from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


SLURM_OPTIONS = "interface", "dedicated_head", "dedicated_client", "join_timeout"


def variable(name: str) -> str:
    return f"CLICKMILL_{name.upper()}"


class _Lines(click.types.StringParamType):
    """In a variable, the values of a repeated option stand one on each line."""

    envvar_list_splitter = "\n"


def option(
    flag: str, text: str, metavar: str | None = None, *, repeated: bool = False, **settings: Any
) -> Decorator:
    name = flag.split("/")[0].lstrip("-").replace("-", "_")
    argument = settings.pop("argument", name)
    settings = ({"multiple": True, "type": _Lines()} if repeated else {"default": None}) | settings
    return click.option(
        flag, argument, help=text, metavar=metavar, envvar=variable(name), **settings
    )


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


padding = option(
    "--pad-short-rows/--no-pad-short-rows", "Take a short row's last cells as missing."
)
reading = together(
    option("--bad-rows", "Stop at a bad row, or set it aside.  [default: stop]", "stop|skip"),
    padding,
)

inputs = together(
    click.argument("inputs", nargs=-1, metavar="[INPUT]..."),
    option("--replace", "Drop every day that INPUT does not name.", is_flag=True),
    reading,
    option("--part-rows", "Most rows in a part.  [default: to suit the memory]", "N", type=int),
)

downloading = together(
    option("--days", "The days to download, such as 0-3.", "DAYS"),
    option("--source", "A mirror of day_N.gz files.  [default: the Hugging Face Hub]", "URL"),
    option("--max-parts", "Take only so many parts of each day.", "N", type=int),
    option("--revision", "The Hub's commit or branch.  [default: as before, or main]", "NAME"),
)

preparing = together(
    option("--recipe", "See `clickmill recipe`.  [default: default]", "NAME|FILE"),
    option("--engine", "Who fits and applies it.  [default: native]", "native|nvtabular"),
    option("--nvtabular-python", "An interpreter with NVTabular.  [default: build one]", "PATH"),
    option("--min-count", "Rarer categories share an id.  [default: the recipe's]", "N", type=int),
    option(
        "--max-vocab",
        "Most ids in a column, or 0 for no cap.  [default: the recipe's]",
        "N",
        type=int,
    ),
    option(
        "--fit-days",
        "Fit on these days, such as 0-22, and apply to all.  [default: the recipe's]",
        "DAYS",
    ),
    option("--transform", "Apply this earlier fit instead of fitting.", "DIR"),
)

describing = together(
    option("--embedding-budget", "Name the --min-count that fits this, such as 8GB.", "SIZE"),
    option("--embedding-dim", "Floats in an embedding.  [default: 128]", "N", type=int),
    option("--check", "Exit with 3 if the newest day crosses a limit below.", is_flag=True),
    option("--min-day-share", "Rows, to the other days' median.  [default: 0.5]", "X", type=float),
    option("--max-click-change", "Relative, of the click rate.  [default: 0.25]", "X", type=float),
    option("--max-null-change", "Of a column's missing share.  [default: 0.1]", "X", type=float),
    option("--max-psi", "A column's drift.  [default: 0.25]", "X", type=float),
    option("--max-unseen", "A column's share of new values.  [default: 0.9]", "X", type=float),
)

clustering = together(
    option("--algorithm", "How rows are clustered.  [default: kmeans]", "kmeans|dbscan"),
    option("--solver", "The clustering code, on GPUs.  [default: auto]", "auto|native|cuml"),
    option("-k", "Clusters, or several to compare, as in 4,8 or 2-20.  [default: 8]", "N|LIST"),
    option("--n-init", "Starts to try, or 0 for up to 12.  [default: 0]", "N", type=int),
    option("--centers", "Take the centers of this kmeans.json, and fit nothing.", "FILE"),
    option("--seed", "Seed of the start, or the sample.  [default: 100]", "N", type=int),
    option("--max-iter", "Most passes over all rows.  [default: 300]", "N", type=int),
    option("--tol", "Convergence, as in scikit-learn.  [default: 1e-4]", "X", type=float),
    option("--eps", "DBSCAN's radius, or 0 to have it chosen.  [default: 0]", "X", type=float),
    option("--min-samples", "Rows within eps of a core point.  [default: 5]", "N", type=int),
    option("--sample", "Most rows for exact DBSCAN.  [default: 200000]", "N", type=int),
    option("--columns", "Dense columns to use, such as I1,I2.  [default: all]", "LIST"),
    option("--labels/--no-labels", "Write each row's cluster.  [default: no-labels]"),
)

dry_run = option("--dry-run", "Print what the job would need, and write nothing.", is_flag=True)

scratch = option("--scratch-dir", "Folder for temporary files.  [default: in the workspace]", "DIR")
working = together(scratch, dry_run)

exporting = together(
    option("--format", "Whose files.", "torchrec|dlrm|merlin|hugectr|parquet|csv|triton"),
    option("--model", "For triton: NAME or NAME/VERSION.", "MODEL"),
    option("--out", "A new or empty folder, or that of an earlier export.", "DIR"),
    option("--split", "How rows are divided.  [default: the format's]", "none|day|halves|8:1:1"),
    option("--valid-days", "The days that validate.  [default: the last]", "DAYS"),
    option("--shuffle", "Shuffle the training rows, across all days.", is_flag=True),
    option("--seed", "Of the shuffle, and of a split by shares.  [default: 0]", "N", type=int),
    option("--shards", "Files of equal rows.  [default: one for 10 million]", "N", type=int),
)


backend = together(
    option("--backend", "Where kernels run.  [default: auto]", "auto|cpu|gpu"),
    option("--gpus", "How many GPUs, or which, as in 0,2.  [default: all granted]", "N|LIST"),
)

quiet = option("--quiet", "Print only warnings and errors.", is_flag=True)
printing = together(option("--json", "Print the result as JSON on stdout.", is_flag=True), quiet)


def workspace(default: str = ".") -> Decorator:
    return option("--base-dir", "The workspace.", "DIR", default=default, show_default=True)


joining = together(
    option("--interface", "The nodes' common network, such as ib0.", "NAME"),
    option(
        "--trusted-network",
        "A network whose users you all trust. Training and cuML need one between nodes.",
        "INTERFACE|all",
    ),
    option(
        "--join-timeout",
        "How long the nodes have to join.  [default: 300]",
        "SECONDS",
        type=click.IntRange(min=1),
    ),
)
roles = together(
    joining,
    option("--dedicated-head", "Start no worker on the scheduler's node.", is_flag=True),
    option("--dedicated-client", "Give the client the second node to itself.", is_flag=True),
)
ucx = option(
    "--ucx", "Connect GPU workers by UCX. Needs --trusted-network all.", "auto|nvlink|infiniband"
)
in_slurm = option("--slurm", "Take a role in the current srun step.", is_flag=True)


def common(base_dir: str = ".", slurm: Decorator = in_slurm) -> Decorator:
    return together(
        workspace(base_dir),
        option(
            "--workers", "Worker processes.  [default: one for each granted core]", "N", type=int
        ),
        option("--memory-limit", "For this node's processes.  [default: 80% of granted]", "SIZE"),
        option("--scheduler", "Use this Dask scheduler.", "ADDRESS_OR_FILE"),
        backend,
        option("--device-memory-limit", "For each GPU.  [default: 80% of its free memory]", "SIZE"),
        option("--rmm-pool-size", "First size of each GPU's pool.  [default: a quarter]", "SIZE"),
        ucx,
        slurm,
        roles,
        printing,
    )

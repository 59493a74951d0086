"""The options of `cluster`, and the settings in which a workspace remembers them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from clickmill.errors import UsageError, WorkspaceError
from clickmill.jobs.cluster.columns import ALL_COLUMNS, match_columns
from clickmill.jobs.command import Command
from clickmill.jobs.declaration import InvalidValueError, Mount, ValueType, option
from clickmill.jobs.options import AUTO, ScratchOptions
from clickmill.jobs.validation import (
    NAMES,
    NON_NEGATIVE,
    PATH,
    SEED,
    SWITCH,
    comma_separated,
    one_of,
    real_number,
    whole_number,
)
from clickmill.runtime import trust
from clickmill.runtime.settings import RuntimeSettings

if TYPE_CHECKING:
    from distributed import Client

KMEANS, DBSCAN = "kmeans", "dbscan"
ZERO, FLAG = "zero", "flag"
CLUSTER_SETTINGS = "cluster"
"""The name under which the workspace remembers the `ClusterSettings` of the default clusterings."""
KMEANS_FIT_OPTIONS = "columns", "missing", "k", "max_iter", "n_init", "seed", "tol"
"""The options that only affect how KMeans finds its centers."""
MAX_FITS = 100
"""The largest number of values that -k may list."""
MAX_STARTS = 1000
MAX_EPS = 1e100
MAX_NAME_LENGTH = 100

_OPTIONS_OF_ALGORITHM = {
    KMEANS: ("centers", "k", "max_iter", "n_init", "tol"),
    DBSCAN: ("eps", "min_samples", "sample"),
}


@dataclass(frozen=True)
class ClusterSettings:
    """The current options of KMeans, and those that DBSCAN shares. This is a stored format."""

    k: int = 8
    seed: int = 100
    max_iter: int = 300
    tol: float = 1e-4
    columns: Sequence[str] = ()
    """The columns to cluster. `cluster_settings` fills in the default ones if none were chosen."""
    labels: bool = False
    algorithm: str = KMEANS
    n_init: int = 0
    """The number of starts, or 0 to choose it from k."""
    sweep: Sequence[int] = ()
    """Every value of k, if there are several."""
    centers: str = ""
    """The file that --centers named, or an empty string to fit centers."""
    saved: dict[str, Any] | None = None
    """What that file held when it was named. A later command may replace the file itself."""
    missing: str = ZERO

    @property
    def all_k(self) -> Sequence[int]:
        """The values of k to fit, whether there is one or there are several."""
        return self.sweep or (self.k,)


@dataclass(frozen=True)
class DbscanSettings:
    """The current options that only DBSCAN has. The fields are a stored format."""

    eps: float = 0
    """The radius of a neighborhood, or 0 to choose it from the rows."""
    min_samples: int = 5
    sample: int = 200_000


def _parse_cluster_counts(value: Any) -> int | tuple[int, ...]:
    """Returns one value of k, or several in ascending order."""
    expected = "a whole number of at least 1, a list such as 4,8,16 or a range such as 2-20"
    ranges = []
    for item in comma_separated(value).split(","):
        match = re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,9}))? *", item)
        if not match:
            raise InvalidValueError(expected)
        first = int(match[1])
        last = int(match[2] or match[1])
        if not 1 <= first <= last:
            raise InvalidValueError(expected)
        ranges.append(range(first, last + 1))
    if sum(map(len, ranges)) > MAX_FITS:
        raise InvalidValueError(f"at most {MAX_FITS} numbers")
    counts = sorted({k for span in ranges for k in span})
    return tuple(counts) if len(counts) > 1 else counts[0]


def _parse_name(value: Any) -> str:
    """Returns the name of a clustering, which becomes part of file names."""
    name = value.lower() if isinstance(value, str) else ""
    if not re.fullmatch(r"\w[\w-]{0,49}", name) or name.endswith(("-labels", "-model")):
        raise InvalidValueError(
            "up to 50 letters, digits, hyphens and underscores that do not end in -labels or -model"
        )
    return name


def _parse_renames(value: Any) -> tuple[tuple[int, str], ...]:
    """Returns the id and the new name of each cluster that is renamed."""
    expected = f"ID=NAME, with a name of up to {MAX_NAME_LENGTH} characters on one line"
    if isinstance(value, Mapping):
        value = [f"{cluster}={name or ''}" for cluster, name in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    renames = []
    for item in items:
        text = "=".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        match = re.fullmatch(r" *([0-9]{1,9}) *=(.*)", text)
        if not match or not match[2].isprintable() or len(match[2]) > MAX_NAME_LENGTH:
            raise InvalidValueError(expected)
        renames.append((int(match[1]), match[2].strip()))
    return tuple(renames)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(ScratchOptions):
    """The options of KMeans and DBSCAN.

    The workspace remembers all of them for each clustering, but `name`, `rename` and `solver`.
    """

    name: str | None = option(
        ValueType(_parse_name, "str", "NAME"),
        "Save the clustering as clusters/NAME.json, beside the others, with settings of its own.",
        shown_default="kmeans or dbscan",
    )
    algorithm: str | None = option(
        one_of(KMEANS, DBSCAN),
        "Cluster the rows with this algorithm.",
        shown_default=ClusterSettings.algorithm,
    )
    solver: str = option(
        one_of(AUTO, "native", "cuml"),
        "Choose between clickmill's own kernels and cuML, on GPUs.",
        default=AUTO,
    )
    k: int | tuple[int, ...] | None = option(
        ValueType(_parse_cluster_counts, "int | str | Iterable[int]", "N|LIST"),
        "Find this many clusters with KMeans, or compare several counts, such as 4,8 or 2-20.",
        flag="-k",
        shown_default=ClusterSettings.k,
    )
    n_init: int | None = option(
        whole_number(0, MAX_STARTS),
        "Start KMeans this many times, and keep the best fit. 0 chooses up to 12 starts.",
        shown_default=ClusterSettings.n_init,
    )
    centers: str | None = option(
        PATH,
        "Use the centers of this saved clustering instead of fitting any.",
        metavar="FILE",
        mount=Mount.IF_LOCAL,
    )
    seed: int | None = option(
        SEED,
        "Seed the starts of KMeans, or the sample of DBSCAN.",
        shown_default=ClusterSettings.seed,
    )
    max_iter: int | None = option(
        whole_number(1),
        "Stop KMeans after this many passes over all rows.",
        shown_default=ClusterSettings.max_iter,
    )
    tol: float | None = option(
        NON_NEGATIVE,
        "Stop KMeans at this convergence tolerance, which is defined as in scikit-learn.",
        shown_default=ClusterSettings.tol,
    )
    eps: float | None = option(
        real_number(lambda eps: 0 <= eps < MAX_EPS, "a distance, or 0 to have one chosen"),
        "Use this radius for DBSCAN. 0 chooses one from the rows.",
        shown_default=DbscanSettings.eps,
    )
    min_samples: int | None = option(
        whole_number(1),
        "Make a row a core point of DBSCAN if this many rows are within --eps of it.",
        shown_default=DbscanSettings.min_samples,
    )
    sample: int | None = option(
        whole_number(1),
        "Fit DBSCAN on at most this many rows. The sample then labels any other rows.",
        shown_default=DbscanSettings.sample,
    )
    columns: tuple[str, ...] | None = option(
        NAMES,
        "Cluster by these numeric columns and categories, such as I1,I6,C6. `all` stands for the "
        "numeric columns, or for the categories if there are none.",
        shown_default=ALL_COLUMNS,
    )
    missing: str | None = option(
        one_of(ZERO, FLAG),
        "Take missing numbers as the recipe filled them, or as the mean plus a flag.",
        shown_default=ClusterSettings.missing,
    )
    rename: tuple[tuple[int, str], ...] | None = option(
        ValueType(_parse_renames, "Mapping[int, str] | Iterable[str]", "ID=NAME", is_repeated=True),
        "Give a cluster a name, which later fits keep. An empty name removes it.",
    )
    labels: bool | None = option(
        SWITCH,
        "Write the cluster of each row.",
        negative_flag="--no-labels",
        shown_default=ClusterSettings.labels,
    )

    def gpu_flags(self) -> list[str]:
        flags = super().gpu_flags()
        if self.solver == "cuml":
            flags.append("--solver cuml")
        return flags

    def problems(self) -> Iterator[str]:
        if self.centers:
            for flag in self.given_flags(*KMEANS_FIT_OPTIONS):
                yield (
                    f"--centers takes an earlier fit, so {flag} would have no effect. "
                    "Leave one of them out."
                )
        if self.name in (KMEANS, DBSCAN) and self.algorithm not in (None, self.name):
            yield f"The name {self.name} is kept for that algorithm. Choose another --name."
        yield from super().problems()

    def check_algorithm(self, current: str) -> None:
        """Refuses the options of the other algorithm.

        This is not among `problems`, because the algorithm may be one that the workspace remembers.
        """
        for algorithm, names in _OPTIONS_OF_ALGORITHM.items():
            flags = self.given_flags(*names)
            if flags and algorithm != current:
                raise UsageError(
                    f"{flags[0]} is for --algorithm {algorithm}, and the current algorithm is "
                    f"{current}.\nAdd --algorithm {algorithm}, or leave out {flags[0]}."
                )

    def check_several_nodes(self) -> None:
        if self.solver == "cuml" and self.algorithm != DBSCAN:
            trust.require_trusted_network(trust.CUML, self.trusted_network)

    def check_workspace(self, base_dir: str) -> None:
        super().check_workspace(base_dir)
        if self.columns is None or {"schema", "label", "transform"}.intersection(self.given):
            return  # With those options of `run`, the workspace may get another schema.
        from clickmill.workspace.layout import Layout
        from clickmill.workspace.manifest import load_manifest

        try:
            manifest = load_manifest(Layout.from_base_dir(base_dir).manifest)
        except (OSError, WorkspaceError):
            return  # The job may be able to read it, on its own node or in its own container.
        match_columns(self.columns, manifest.schema)

    def runtime_settings(self, client: "Client | None" = None) -> RuntimeSettings:
        solver = self.solver if "solver" in self.given else None
        return replace(super().runtime_settings(client), solver=solver)


COMMAND = Command(
    "cluster",
    ClusterOptions,
    task_modules=("clickmill.jobs.cluster.tasks",),
    starts_workers_early=True,
)

"""Names the files and folders of a workspace. The constants are paths relative to its root."""

import os
from dataclasses import dataclass
from pathlib import Path

from clickmill.storage.documents import digest
from clickmill.storage.remote.urls import Location

RAW = "crit_orig"
"""The folder of raw days, which is searched for input without being named."""
PARQUET = "crit_parquet"
"""The folder of prepared rows."""
UNLABELLED_PARQUET = "crit_parquet_unlabelled"
"""The folder of prepared rows from days that have no label column."""
TRANSFORM = "transform"
STATS = "stats.json"
CLUSTERS = "clusters"
MODELS = "models"
GRAPH = "graph"
RUNS = "runs"
STATE = ".clickmill"
"""The hidden folder for clickmill's own state, such as the manifest, the lease and the counts."""
REFIT = f"{STATE}/refit"
"""The folder of the copy that `train` keeps. This is also its name among the manifest's results."""
RESIDUALS = f"{STATE}/residuals"
"""The folder that holds, for each prepared file, the raw numbers that its recipe has lost."""
STATS_CACHE = f"{STATE}/described.json"
"""The cached statistics, from which stats.json can be rebuilt with other thresholds."""
SEGMENT_DRIFT = f"{STATE}/segment-drift.json"
"""Each day's shares of the clusters, as `stats` last found them."""
REPORT = "report.html"
SCHEMA = "schema.toml"
"""The schema that --label inferred, for the user to edit."""

# Users may have a folder of that name too, so only these paths in it are clickmill's.
_IN_GRAPH = "arrays", "graph.json", "partition.json", "embeddings.parquet", "metrics.json"

OUTPUTS = (
    PARQUET,
    UNLABELLED_PARQUET,
    TRANSFORM,
    STATS,
    REPORT,
    CLUSTERS,
    MODELS,
    RUNS,
    SCHEMA,
    *(f"{GRAPH}/{name}" for name in _IN_GRAPH),
)
"""The results that clickmill writes. A search for input files skips them."""


@dataclass(frozen=True)
class Layout:
    """The paths of one workspace. Creating it does not touch the disk."""

    root: Path

    @classmethod
    def from_base_dir(cls, base_dir: str | os.PathLike[str]) -> "Layout":
        """Returns the layout for a folder that may be relative or start with "~"."""
        return cls(Path(os.path.abspath(os.path.expanduser(base_dir))))

    @property
    def state(self) -> Path:
        """Returns the hidden folder that holds clickmill's own state."""
        return self.root / STATE

    @property
    def manifest(self) -> Path:
        """Returns the file that records the workspace's days, options and results."""
        return self.state / "manifest.json"

    @property
    def counts(self) -> Path:
        """Returns the folder that holds the value counts of all days."""
        return self.state / "counts"

    @property
    def side_tables(self) -> Path:
        """Returns the folder that holds the copies of the side tables that the schema joins."""
        return self.state / "tables"

    def scratch(self, scratch_dir: str | None) -> Path:
        """Returns the folder for temporary files, which is under `scratch_dir` if that is given."""
        if scratch_dir is None:
            return self.state / "scratch"
        # Several workspaces may share `scratch_dir`, so each gets its own folder in it.
        return Path(scratch_dir, f"clickmill-{digest(str(self.root.resolve()))}")

    def stored_path(self, path: Location) -> str:
        """Returns the path as the manifest and the journal store it.

        A path inside the workspace becomes relative to it, so that the workspace can be moved.
        """
        return str(path).removeprefix(f"{self.root}{os.sep}")

"""Where things are in a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path

from clickmill.storage.documents import digest
from clickmill.storage.remote.urls import Location

RAW = "crit_orig"
PARQUET = "crit_parquet"
UNLABELLED_PARQUET = "crit_parquet_unlabelled"
TRANSFORM = "transform"
STATS = "stats.json"
CLUSTERS = "clusters"
KMEANS = f"{CLUSTERS}/kmeans.json"
KMEANS_LABELS = f"{CLUSTERS}/kmeans-labels"
DBSCAN = f"{CLUSTERS}/dbscan.json"
DBSCAN_LABELS = f"{CLUSTERS}/dbscan-labels"
MODELS = "models"
RUNS = "runs"
STATE = ".clickmill"
DESCRIBED = f"{STATE}/described.json"
REPORT = "report.html"

OUTPUTS = PARQUET, UNLABELLED_PARQUET, TRANSFORM, STATS, REPORT, CLUSTERS, MODELS, RUNS


@dataclass(frozen=True)
class Layout:
    root: Path

    @classmethod
    def at(cls, base_dir: str | os.PathLike[str]) -> "Layout":
        return cls(Path(os.path.abspath(os.path.expanduser(base_dir))))

    @property
    def state(self) -> Path:
        return self.root / STATE

    @property
    def manifest(self) -> Path:
        return self.state / "manifest.json"

    @property
    def counts(self) -> Path:
        return self.state / "counts"

    def scratch(self, scratch_dir: str | None) -> Path:
        if scratch_dir is None:
            return self.state / "scratch"
        # A folder of this workspace's own, since others may share `scratch_dir`.
        return Path(scratch_dir, f"clickmill-{digest(str(self.root.resolve()))}")

    def stored(self, path: Location) -> str:
        """Paths inside the workspace are kept relative to it, so that it can move."""
        return str(path).removeprefix(f"{self.root}{os.sep}")

"""This module reads a saved clustering from clusters/NAME.json.

Version 2 of that file has the clustering's space and schema. Version 1 has only the mean and the
deviation of each column, from which the space of a KMeans fit with the default steps is rebuilt.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from clickmill.criteo import CRITEO
from clickmill.errors import WorkspaceError
from clickmill.log_schema import LogSchema
from clickmill.schema import Schema
from clickmill.storage import documents
from clickmill.storage.files import FileFingerprint, find_intact_files
from clickmill.transform.rules import Dense
from clickmill.transform.segments.model import CORES_FILE, Labeller, SegmentModel
from clickmill.transform.segments.space import ClusterSpace, NumberAxis

FORMAT = 2
"""The newest version of a clustering's JSON document."""
MODEL_SUFFIX = "-model"
"""NAME plus this suffix names the folder with a clustering's core points and side tables."""
_REMEDY = "Name a JSON file in the clusters/ folder of a workspace, or a copy of it."


class _Profile(msgspec.Struct):
    cluster: int
    name: str | None = None


class _Document(msgspec.Struct, kw_only=True):
    """The fields of the document that the model is made from."""

    format: int
    columns: list[str]
    sizes: list[int]
    name: str = ""
    centers: list[list[float]] | None = None
    eps: float | None = None
    profiles: list[_Profile] = []
    space: ClusterSpace | None = None
    schema: Schema = CRITEO
    files: dict[str, FileFingerprint] = {}
    day_keys: dict[str, str] = {}
    scales: list[list[float | None]] | None = None
    steps: str | None = None


@dataclass(frozen=True)
class SavedClustering:
    """A clustering as it is stored."""

    path: Path
    model: SegmentModel
    schema: Schema
    """The schema of the raw rows. For a user's log, it has only the features that are needed."""
    folder: Path
    """The folder of `files`."""
    files: dict[str, FileFingerprint] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """The names that the user has given to clusters, by id."""
    day_keys: dict[str, str] = field(default_factory=dict)
    """The content key of each day that it was fitted on, by name."""

    @cached_property
    def key(self) -> str:
        """Returns a digest of everything that the labels depend on."""
        contents = {name: (file.size, file.checksum) for name, file in self.files.items()}
        return documents.digest(self.model, self.schema, contents)

    def check_files(self) -> None:
        """Raises a WorkspaceError unless the core points and the side tables are intact."""
        files = {self.folder / name: fingerprint for name, fingerprint in self.files.items()}
        if damaged := files.keys() - find_intact_files(files).keys():
            raise WorkspaceError(
                f"{min(damaged)} is missing or damaged.\nCopy the folder {self.folder.name} "
                f"together with {self.path.name}, or run `clickmill cluster` again."
            )

    def check_takes_raw_rows(self) -> None:
        """Raises a WorkspaceError if it is not known how raw rows become this model's rows."""
        for axis in self.model.space.numbers:
            if axis.rules is None:
                raise WorkspaceError(
                    f"{self.path} was fitted on Parquet from another tool, so it is not known how "
                    "to normalize raw rows for it.\nLabel such rows with `clickmill cluster "
                    "--centers FILE --labels`, or prepare the raw logs and cluster those."
                )
            if axis.rules.type == "category":
                raise WorkspaceError(
                    f"{self.path} was fitted on the ids that its recipe gave {axis.name}, and does "
                    "not hold their vocabulary.\nPrepare the rows with a recipe that keeps numbers "
                    "as numbers, and cluster them again."
                )

    def suits(self, schema: Schema) -> bool:
        """Returns whether rows with this schema have the clustered columns, read alike."""
        own_log = self.schema.log
        if not own_log or not schema.log:
            return schema == self.schema
        columns = self.model.space.columns

        def definition(log: LogSchema) -> tuple[object, ...]:
            kept = log.with_features(columns, with_carried=False)
            types = [
                each for each in log.types if any(each.column in c.reads for c in kept.columns)
            ]
            joins = [
                join
                for join in log.joins
                if any(set(join.on) <= set(c.inputs) for c in kept.columns)
            ]
            return kept.columns, types, joins, log.file

        return self.model.fits(schema) and definition(own_log) == definition(schema.log)

    def labeller(self) -> Labeller:
        """Loads the model."""
        return Labeller(self.model, self.folder)


def read_clustering(path: Path) -> SavedClustering:
    """Reads and validates a clustering's document. It does not check its other files."""
    if not path.is_file():
        raise WorkspaceError(f"There is no file {path}.\n{_REMEDY}")
    document = documents.decode(
        path.read_bytes(), _Document, newest=FORMAT, path=path, remedy=_REMEDY
    )
    space = document.space or _space_of_version_1(document, path)
    model = SegmentModel(
        space=space, cluster_count=len(document.sizes), centers=document.centers, eps=document.eps
    )
    schema = document.schema
    file_names = {*(schema.log.table_files if schema.log else ())}
    if model.centers is None:
        file_names.add(CORES_FILE)
    if not model.fits(schema) or document.files.keys() != {Path(name).name for name in file_names}:
        raise WorkspaceError(f"{path} is damaged: its model does not fit its columns.\n{_REMEDY}")
    names = {profile.cluster: profile.name for profile in document.profiles if profile.name}
    folder = path.with_name(path.stem + MODEL_SUFFIX)
    if not folder.is_dir():  # Only the document may have been renamed.
        folder = path.parent / Path(document.name + MODEL_SUFFIX).name
    return SavedClustering(path, model, schema, folder, document.files, names, document.day_keys)


def _space_of_version_1(document: _Document, path: Path) -> ClusterSpace:
    if document.centers is None or document.steps:
        lacks = "its core points" if document.centers is None else "the steps of its recipe"
        raise WorkspaceError(
            f"{path} has format version 1, which does not hold {lacks}, so it cannot label new "
            "rows.\nDelete it, and run `clickmill cluster` again."
        )
    if not document.scales:
        return ClusterSpace(
            numbers=[NumberAxis(name=name, rules=None) for name in document.columns]
        )
    numbers = [
        NumberAxis(
            name=name, rules=Dense(), learned=dict(zip(("mean", "std"), scale, strict=False))
        )
        for name, scale in zip(document.columns, document.scales, strict=False)
    ]
    return ClusterSpace(numbers=numbers)

"""Stages and commits what both algorithms write: a JSON document, its files, and any labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from clickmill.errors import UsageError, WorkspaceError
from clickmill.jobs.cluster.options import ClusterOptions, ClusterSettings
from clickmill.jobs.cluster.profiles import MAX_PROFILES, ClusterDescription
from clickmill.jobs.cluster.result import Segment
from clickmill.jobs.cluster.source import RowSource
from clickmill.jobs.cluster.space import missing_note
from clickmill.jobs.session import Session
from clickmill.prepared.days import DAY_RESULT
from clickmill.prepared.table import ParquetTable
from clickmill.schema import Schema
from clickmill.storage.documents import read_json
from clickmill.storage.files import FileFingerprint, copy_file
from clickmill.transform.segments.space import ClusterSpace
from clickmill.transform.segments.stored import FORMAT, MODEL_SUFFIX
from clickmill.units import format_names
from clickmill.workspace.clusterings import clustering_files, document_name, labels_name
from clickmill.workspace.details import ClusterDetails, DayDetails
from clickmill.workspace.layout import CLUSTERS, UNLABELLED_PARQUET
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory

StagedFiles = dict[str, tuple[Path, FileFingerprint]]


@dataclass(frozen=True)
class ClusterOutputs:
    """The results of the clustering with one name."""

    session: Session[ClusterOptions]
    table: ParquetTable
    settings: ClusterSettings
    name: str

    @property
    def document(self) -> str:
        """Returns the name of the result that has the JSON document."""
        return document_name(self.name)

    @property
    def labels(self) -> str:
        """Returns the name of the result that has the labels."""
        return labels_name(self.name)

    @property
    def path(self) -> Path:
        """Returns the path of the JSON document."""
        return self.session.layout.root / self.document

    def only_renames(self) -> bool:
        """Returns whether the command only names clusters, which must never fit new ones.

        It then raises a WorkspaceError if there are no clusters to name.
        """
        options = self.session.options
        fit_options = vars(ClusterOptions)["__annotations__"].keys() - {"name", "rename"}
        if type(options) is not ClusterOptions or not options.rename:
            return False
        if options.given_flags(*fit_options):
            return False
        if not self.session.workspace.is_intact(self.document):
            names = format_names(list(clustering_files(self.session.workspace.manifest)))
            raise WorkspaceError(
                f"There are no clusters to rename: {self.path} is missing or changed.\n"
                + (f"Choose from {names} with --name, or run" if names else "Run")
                + " `clickmill cluster` first."
            )
        return True

    def stage_document(
        self,
        work_dir: WorkDirectory,
        key: str,
        source: RowSource,
        space: ClusterSpace,
        fields: Mapping[str, Any],
        description: ClusterDescription,
        model_files: StagedFiles | None = None,
    ) -> StagedOutput:
        """Stages the document, in which `fields` are those that only this algorithm has."""
        table = self.table
        schema = table.schema
        model_files = dict(model_files or {})
        if schema.log:
            schema = Schema.from_log(schema.log.with_features(space.columns))
            model_files |= self._copy_side_tables(work_dir, schema)
        document = {
            "format": FORMAT,
            "name": self.name,
            "algorithm": self.settings.algorithm,
            "synthetic": table.synthetic,
            "rows": table.rows,
            "seed": self.settings.seed,
            "columns": space.columns,
            "missing": "flag" if any(axis.present for axis in space.numbers) else "zero",
            "missing_note": missing_note(space),
            **fields,
            **msgspec.structs.asdict(description),
            "day_keys": {name: day.key for name, day in sorted(source.days.items())},
            "space": space,
            "schema": schema,
            "files": {
                name: FileFingerprint(file.size, file.checksum)
                for name, (_, file) in model_files.items()
            },
        }
        new_files = work_dir.stage_document(self.document, document)
        new_files |= {
            f"{self._model_folder}/{name}": staged for name, staged in model_files.items()
        }
        return StagedOutput(key, self._details(), new_files=new_files)

    def stage_labels(
        self, key: str, staging_folder: Path, fingerprints: Sequence[FileFingerprint | None]
    ) -> StagedOutput:
        """Stages one file for each of the table's, with the same name and in the same order."""
        new_files = {}
        for file, fingerprint in zip(self.table.files, fingerprints, strict=True):
            assert fingerprint is not None
            new_files[f"{self.labels}/{file.name}"] = staging_folder / file.name, fingerprint
        return StagedOutput(key, self._details(), new_files=new_files)

    def commit(self, work_dir: WorkDirectory, outputs: Mapping[str, StagedOutput]) -> None:
        """Applies --rename, and commits. It deletes earlier labels if they are turned off."""
        workspace = self.session.workspace
        changes: dict[str, StagedOutput | None] = dict(outputs)
        if self.session.options.rename:
            changes[self.document] = self._renamed(work_dir, outputs.get(self.document))
        if not self.settings.labels and self.labels in workspace.manifest.results:
            changes[self.labels] = None
        if changes:
            workspace.commit(changes, [self.labels, self._model_folder])

    def warn_of_unlabelled_days(self) -> None:
        """Says which prepared days were not clustered, and how to give them their clusters."""
        days = [
            name.removeprefix(DAY_RESULT)
            for name, result in self.session.workspace.manifest.results.items()
            if name.startswith(DAY_RESULT)
            and DayDetails.from_result(result).folder == UNLABELLED_PARQUET
        ]
        if days:
            self.session.progress.warn(
                f"The clusters leave out {format_names(days)}, in {UNLABELLED_PARQUET}/. "
                f"`clickmill assign INPUT --clusters {self.name} --out FILE` labels any rows."
            )

    def result_fields(self, document: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields that the results of both algorithms have."""
        root = self.session.layout.root
        if document["format"] < FORMAT:
            self.session.progress.warn(
                f"{self.document} is from an earlier release, so it has no profiles in raw units "
                "and no drift check. To get those, delete it and run this command again."
            )
        return {
            "name": self.name,
            "rows": document["rows"],
            "columns": tuple(document["columns"]),
            "missing": document.get("missing", "zero"),
            "missing_note": document.get("missing_note", ""),
            "segments": tuple(
                msgspec.convert(profile, Segment) for profile in document.get("profiles", ())
            ),
            "path": self.path,
            "labels": root / self.labels
            if self.labels in self.session.workspace.manifest.results
            else None,
            "synthetic": self.table.synthetic,
        }

    @property
    def _model_folder(self) -> str:
        return f"{CLUSTERS}/{self.name}{MODEL_SUFFIX}"

    def _details(self) -> dict[str, Any]:
        return ClusterDetails(scales=self.table.scales, dense_rows=self.table.key).to_dict()

    def _copy_side_tables(self, work_dir: WorkDirectory, schema: Schema) -> StagedFiles:
        assert schema.log
        copies = {}
        for name in schema.log.table_files:
            path = work_dir.staging_dir / name
            copies[name] = path, copy_file(self.session.layout.side_tables / name, path)
        return copies

    def _renamed(self, work_dir: WorkDirectory, staged: StagedOutput | None) -> StagedOutput:
        """Returns the staged or the committed document, with the names that --rename gives."""
        if staged is None:
            result = self.session.workspace.manifest.results[self.document]
            staged = StagedOutput(result.key, result.details, dict(result.files))
        path, _ = staged.new_files.get(self.document, (self.path, None))
        document = read_json(path)
        profiles = {profile["cluster"]: profile for profile in document["profiles"]}
        for cluster, name in self.session.options.rename or ():
            if cluster not in profiles:
                raise UsageError(
                    f"--rename names cluster {cluster}, and {self.document} has no profile with "
                    f"that id.\nIt has {len(document['sizes']):,} clusters, numbered from 0, "
                    f"of which the {MAX_PROFILES} largest have a profile."
                )
            profiles[cluster]["name"] = name or None
        staged.new_files |= work_dir.stage_document(self.document, document)
        return staged

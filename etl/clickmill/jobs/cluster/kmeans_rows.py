"""Loads the rows of a KMeans fit into the workers, and labels them there."""

import time
from pathlib import Path
from typing import Any

from clickmill.arrays import Array
from clickmill.clustering.lloyd import ShardedRows
from clickmill.clustering.shards import Shard, shrinking_spans
from clickmill.jobs.cluster import tasks
from clickmill.jobs.cluster.groups import file_groups, runs_on_cpu_threads
from clickmill.jobs.cluster.space_reader import SpaceReader
from clickmill.jobs.cluster.tallies import ClusterTotals, FileTally, add_tallies, tally_shard
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable, TableFile


class LoadedRows:
    """The table's rows in the memory of the workers, or in their scratch files."""

    def __init__(
        self,
        session: Session,
        table: ParquetTable,
        reader: SpaceReader,
        scratch_folder: Path | None,
    ) -> None:
        """Loads each group of files into a worker."""
        runtime = self._runtime = session.runtime
        self._table = table
        self._files: list[list[TableFile]] = file_groups(runtime, table)
        self.sizes = [sum(file.rows for file in files) for files in self._files]
        started = time.monotonic()
        with session.progress.stage("load", self.sizes) as stage:
            stage.note = "to scratch files" if scratch_folder else ""
            self.futures: list[Any] = [
                runtime.submit(tasks.load_shard, files, reader, scratch_folder)
                for files in self._files
            ]
            for index, future in enumerate(self.futures):
                future.add_done_callback(
                    lambda _, index=index: stage.update(index, self.sizes[index], 1)
                )
            shards = self.futures
            if runs_on_cpu_threads(runtime):
                chunks = [chunk for shard in runtime.gather(shards) for chunk in shard.chunks]
                spans = shrinking_spans(len(chunks), runtime.capacity().slots)
                shards = [Shard(chunks[span]) for span in spans]
            space = reader.space
            self.rows = ShardedRows(runtime, shards, space.coordinate_names, space.layout)
        self.seconds = time.monotonic() - started

    def label(
        self, centers: Array, label_folder: Path | None = None, scratch_folder: Path | None = None
    ) -> tuple[ClusterTotals, list[FileTally]]:
        """Assigns every row to its nearest center. The folders are as for `tally_shard`."""
        futures = [
            self._runtime.submit(tally_shard, shard, files, centers, label_folder, scratch_folder)
            for shard, files in zip(self.futures, self._files, strict=True)
        ]
        by_file = [tally for tallies in self._runtime.gather(futures) for tally in tallies]
        return add_tallies(self._table, [each.tally for each in by_file], len(centers)), by_file

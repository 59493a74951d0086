"""Numbers a graph's nodes and sorts its edges with DuckDB, and writes its arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.errors import DataError
from clickmill.graphs import stored
from clickmill.graphs.lists import array_writer, list_files, write_lists
from clickmill.jobs.graph_build.copies import Copies, Explainer, task_result
from clickmill.jobs.graph_build.database import Database, open_database
from clickmill.workspace.journal import TaskResult

MAX_CLASSES = 100_000
MAX_FRACTIONS = 200
"""A column with more distinct fractions than this holds measurements, and not categories."""

_NAMED_NODES = """
    SELECT key, key AS node, NULL::VARCHAR AS "column", NULL::VARCHAR AS class, key AS row
    FROM (SELECT source AS key FROM edges UNION SELECT target FROM edges)"""
_NODES_OF_TWO_KINDS = f"""
    SELECT key, key[2:] AS node, $kinds[key[1]::INTEGER] AS "column", class, row
    FROM ({_NAMED_NODES})"""
_LINKED_NODES = """
    WITH linked AS (
        FROM edges WHERE source <> target
        AND source IN (SELECT key FROM listed) AND target IN (SELECT key FROM listed))
    FROM listed WHERE key IN (SELECT source FROM linked UNION SELECT target FROM linked)"""
_FIRST_NODES = "FROM listed WHERE row IN (SELECT min(row) FROM listed GROUP BY key)"
_FIRST_REPEAT = """
    SELECT node, first_row, row
    FROM listed JOIN (SELECT key, min(row) AS first_row FROM listed GROUP BY key) USING (key)
    WHERE row > first_row ORDER BY row LIMIT 1"""
_CLASSES = """
    CREATE TABLE classes AS SELECT class, row_number() OVER (ORDER BY class) - 1 AS number
    FROM (SELECT DISTINCT class FROM nodes WHERE class IS NOT NULL)"""
_LAST_COLUMN_START = """
    SELECT coalesce(max(first_id), 0)
    FROM (SELECT min(id) AS first_id FROM nodes GROUP BY "column")"""
# These are separate statements, since DuckDB needs much more memory to run them as one.
_PAIRS = """
    CREATE TABLE joined AS
    SELECT least(s.id, t.id) AS low, greatest(s.id, t.id) AS high, weight, clicks
    FROM edges JOIN numbers s ON source = s.key JOIN numbers t ON target = t.key;
    CREATE TABLE pairs AS
    SELECT low, high, sum(weight)::FLOAT AS weight FROM joined
    WHERE low <> high GROUP BY low, high"""
_ROW_COUNTS = """
    SELECT (SELECT coalesce(sum(clicks), 0) FROM edges) - coalesce(sum(clicks), 0),
        coalesce(sum(clicks) FILTER (low = high), 0), (SELECT count(*) FROM pairs)
    FROM joined"""
_FIRST_UNKNOWN = """
    SELECT key::VARCHAR, row
    FROM (SELECT source AS key, row FROM edges UNION ALL SELECT target, row FROM edges)
    ANTI JOIN numbers USING (key) ORDER BY row, key LIMIT 1"""
_SORTED_EDGES = """
    FROM (SELECT low, high, weight FROM pairs UNION ALL SELECT high, low, weight FROM pairs)
    ORDER BY low, high"""
_NODE_FEATURES = """
    CREATE TABLE node_features AS
    SELECT DISTINCT id, field, word FROM features JOIN nodes USING (row)"""
_WORDS = """
    CREATE TABLE words AS SELECT *, row_number() OVER (ORDER BY field, word) - 1 AS feature
    FROM (SELECT DISTINCT field, word FROM node_features)"""
_FRACTIONS = f"""
    SELECT field FROM words WHERE regexp_full_match(word, '-?[0-9]*[.][0-9]+([eE][-+]?[0-9]+)?')
    GROUP BY field HAVING count(*) > {MAX_FRACTIONS} ORDER BY field LIMIT 1"""
_SORTED_FEATURES = """
    SELECT id, feature, (1 / sqrt(count))::FLOAT
    FROM node_features JOIN words USING (field, word)
    JOIN (SELECT id, count(*) AS count FROM node_features GROUP BY id) USING (id)
    ORDER BY id, feature"""


@dataclass(frozen=True)
class Numbering:
    """The work of turning a graph's copies into its arrays, in two tasks."""

    copies: Copies
    explainer: Explainer
    scratch: Path
    folder: Path
    """The folder in which the graph is staged."""
    memory: int
    """The bytes that DuckDB may use."""
    threads: int

    def write_nodes(self) -> TaskResult:
        """Writes the nodes' names, classes and features, and their numbers for `write_edges`."""
        with self._database() as database:
            skipped_rows = self._number_nodes(database)
            [node_count] = database.first("SELECT count(*) FROM nodes")
            _check_count(node_count, stored.MAX_NODES, "nodes")
            database.export("SELECT key, id FROM nodes", self._numbers)
            names = self.folder / stored.NODES_FILE
            database.export('SELECT node, "column" FROM nodes ORDER BY id', names)
            details = {
                "nodes": node_count,
                "skipped_rows": skipped_rows,
                "classes": self._write_classes(database),
                "features": self._write_features(database, node_count),
                "first_target": database.first(_LAST_COLUMN_START)[0],
            }
        features = list_files(self.folder / stored.FEATURES_FOLDER)
        files = [self._numbers, names, self.folder / stored.CLASSES_FILE, *features]
        return task_result(files, details)

    def write_edges(self, node_count: int) -> TaskResult:
        """Writes each node's neighbours, and the weights of those edges."""
        folder = self.folder / stored.EDGES_FOLDER
        with self._database() as database:
            database.add_view("numbers", [self._numbers])
            database.run(_PAIRS)
            skipped_rows, self_loops, edge_count = database.first(_ROW_COUNTS)
            database.run("DROP TABLE joined")
            if skipped_rows and (
                error := self.explainer.unknown_node(*database.first(_FIRST_UNKNOWN))
            ):
                raise error
            write_lists(folder, node_count, database.entries(_SORTED_EDGES))
        details = {"edges": edge_count, "self_loops": self_loops, "skipped_rows": skipped_rows}
        return task_result(list_files(folder), details)

    @property
    def _numbers(self) -> Path:
        return self.scratch / "numbers.parquet"

    def _number_nodes(self, database: Database) -> int:
        """Creates the table `nodes`, and returns the number of repeats that it leaves out."""
        kinds = list(self.copies.kinds)
        nodes, repeats = _NODES_OF_TWO_KINDS if kinds else _NAMED_NODES, 0
        if self.copies.nodes:
            database.add_view("listed", self.copies.nodes)
            nodes = "FROM listed" if self.copies.keeps_unlinked_nodes else _LINKED_NODES
            [repeats] = database.first("SELECT count(*) - count(DISTINCT key) FROM listed")
        if repeats:
            if error := self.explainer.repeated_node(*database.first(_FIRST_REPEAT)):
                raise error
            nodes = _FIRST_NODES
        number = "(row_number() OVER (ORDER BY row) - 1)::UINTEGER"
        database.run(
            f"CREATE TABLE nodes AS SELECT *, {number} AS id FROM ({nodes})",
            {"kinds": kinds} if kinds else None,
        )
        return int(repeats)

    def _write_classes(self, database: Database) -> list[str]:
        database.run(_CLASSES)
        [count] = database.first("SELECT count(*) FROM classes")
        _check_count(count, MAX_CLASSES, "classes, which are the last column of --nodes")
        numbers = (
            f"SELECT coalesce(number, {stored.NO_CLASS}) "
            "FROM nodes LEFT JOIN classes USING (class) ORDER BY id"
        )
        with array_writer(self.folder / stored.CLASSES_FILE, np.int32) as append:
            for batch in database.batches(numbers):
                append(batch[0].to_numpy())
        batches = database.batches("SELECT class FROM classes ORDER BY number")
        return [name for batch in batches for name in batch[0].to_pylist()]

    def _write_features(self, database: Database, node_count: int) -> int:
        folder = self.folder / stored.FEATURES_FOLDER
        if not self.copies.features:
            write_lists(folder, node_count, iter(()))
            return 0
        database.add_view("features", self.copies.features)
        database.run(_NODE_FEATURES)
        database.run(_WORDS)
        if found := database.first(_FRACTIONS):
            raise DataError(
                f"{self.explainer.feature_name(*found)} has over {MAX_FRACTIONS} different "
                "fractions, and features must be words, categories or flags.\n"
                "Round those numbers or replace them with flags, or remove the column."
            )
        [count] = database.first("SELECT count(*) FROM words")
        _check_count(count, stored.MAX_NODES, "distinct features")
        write_lists(folder, node_count, database.entries(_SORTED_FEATURES))
        return int(count)

    @contextmanager
    def _database(self) -> Iterator[Database]:
        with open_database(self.scratch / "spill", self.memory, self.threads) as database:
            database.add_view("edges", self.copies.edges)
            yield database


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise DataError(f"The graph has {count:,} {what}.\nIt can have at most {limit:,}.")

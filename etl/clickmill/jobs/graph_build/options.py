"""The options of `graph build`."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, Mount, ValueType, option, same_as
from clickmill.jobs.options import QuietOptions, ScratchOptions
from clickmill.jobs.validation import DAY_SELECTION, LOCATION, NAMES, SIZE, one_of, whole_number

MAX_PARTS = 4096


def _parse_encoding(value: Any) -> str:
    try:
        "".encode(value)
    except (LookupError, TypeError):
        raise InvalidValueError("the name of an encoding, such as latin-1") from None
    return codecs.lookup(value).name


@dataclass(frozen=True, kw_only=True)
class GraphBuildOptions(QuietOptions):
    """The options that say where the graph comes from, and how it is divided."""

    edges: str | None = option(
        LOCATION,
        "Read the edges from this file or folder: two nodes in each row, and perhaps a weight.",
        metavar="FILE",
        mount=Mount.IF_LOCAL,
    )
    nodes: str | None = option(
        LOCATION,
        "Read the nodes from this file or folder: an id, any features, and last a class.",
        metavar="FILE",
        shown_default="those that the edges name",
        mount=Mount.IF_LOCAL,
    )
    edge_columns: tuple[str, ...] = option(
        NAMES,
        "Take the edges' two nodes, and any weight, from these columns.",
        metavar="SOURCE,TARGET[,WEIGHT]",
        default=(),
        shown_default="found by their names",
    )
    from_columns: tuple[str, ...] = option(
        NAMES,
        "Instead, join the values of these two category columns in each clicked row.",
        metavar="USER,ITEM",
        default=(),
    )
    days: str | None = option(
        DAY_SELECTION,
        "Take the clicks of these days.",
        shown_default="those that the transform was fitted on",
    )
    parts: int | None = option(
        whole_number(1, MAX_PARTS),
        "Divide the nodes into this many parts, one for each trainer, with METIS.",
        shown_default="as before, or 1",
    )
    bad_rows: str | None = option(
        one_of("stop", "skip"),
        "Choose whether a ragged line, a repeated node or an edge to an unknown node stops the "
        "command, or is skipped.",
        shown_default="stop",
    )
    encoding: str | None = option(
        ValueType(_parse_encoding, "str", "NAME"),
        "Read text files in this encoding.",
        shown_default="UTF-8",
    )
    memory_limit: int | None = option(
        SIZE,
        "Limit the memory that the command uses.",
        shown_default="2 GB, or more if the nodes need it",
    )
    scratch_dir: str | None = same_as(ScratchOptions, "scratch_dir")

    def problems(self) -> Iterator[str]:
        if self.from_columns:
            for flag in self.given_flags("edges", "nodes", "edge_columns", "bad_rows", "encoding"):
                yield f"{flag} is for a graph from files. Leave out it or --from-columns."
            if len(set(self.from_columns) - {""}) != 2 or len(self.from_columns) != 2:
                yield "--from-columns must be two different columns, such as user,item."
        elif self.days is not None:
            yield "--days is for --from-columns. Add that, or leave it out."
        elif not self.edges and (self.nodes or "parts" not in self.given):
            yield "Give either --edges or --from-columns."
        if (
            self.edge_columns
            and not 2 <= len(set(self.edge_columns)) == len(self.edge_columns) <= 3
        ):
            yield "--edge-columns must be two or three different columns."
        yield from super().problems()


COMMAND = Command("graph_build", GraphBuildOptions, backend_use=BackendUse.CPU_ONLY)

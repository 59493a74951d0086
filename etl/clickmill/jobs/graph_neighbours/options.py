"""The options of `graph neighbours`."""

from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import QuietOptions
from clickmill.jobs.validation import TEXT, whole_number


@dataclass(frozen=True, kw_only=True)
class GraphNeighboursOptions(QuietOptions):
    """The options that say which nodes to list."""

    top: int = option(whole_number(1, 100_000), "List this many nodes.", default=10)
    column: str | None = option(
        TEXT,
        "In a graph from two columns, list values of this one.",
        metavar="NAME",
        shown_default="the node's own",
    )


COMMAND = Command(
    "graph_neighbours", GraphNeighboursOptions, backend_use=BackendUse.CPU_ONLY, read_only=True
)

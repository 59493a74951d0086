"""The options of `graph train`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from clickmill.errors import UsageError
from clickmill.graphs.settings import CLASSIFY, FEATURES, IDS, LINK, GraphSettings
from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import InvalidValueError, ValueType, option
from clickmill.jobs.trainers.options import TrainerOptions
from clickmill.jobs.validation import SEED, comma_separated, one_of, real_number, whole_number

MAX_HOPS = 4
MAX_FAN_OUT = 1000
_RATE = real_number(lambda rate: 0 <= rate <= 1000, "a number from 0 to 1000")


def _parse_fan_out(value: Any) -> tuple[int, ...]:
    items = [item.strip() for item in comma_separated(value).split(",")]
    are_valid = (
        item.isascii() and item.isdigit() and 0 < int(item[:9]) <= MAX_FAN_OUT for item in items
    )
    if len(items) > MAX_HOPS or not all(are_valid):
        raise InvalidValueError(f"up to {MAX_HOPS} numbers from 1 to {MAX_FAN_OUT}, such as 15,10")
    return tuple(map(int, items))


def _setting(name: str, value_type: ValueType, help_text: str) -> Any:
    """Declares the option for a field of `GraphSettings`, which has its default."""
    return option(value_type, help_text, shown_default=getattr(GraphSettings, name))


@dataclass(frozen=True, kw_only=True)
class GraphTrainOptions(TrainerOptions):
    """The options that say what to learn on the graph, and with what resources."""

    task: str = option(
        one_of(CLASSIFY, LINK), "Learn the nodes' classes, or which have edges.", required=True
    )
    valid_fraction: float = option(
        real_number(lambda share: 0 < share < 1, "a number between 0 and 1"),
        "Evaluate on this share of the classified nodes or of the edges, drawn at random.",
        metavar="F",
        default=0.1,
    )
    embed: str | None = option(
        one_of(FEATURES, IDS),
        "Start from embeddings of the nodes' features, or from one for each node.",
        shown_default="features, if there are any",
    )
    embedding_dim: int | None = _setting(
        "embedding_dim", whole_number(1, 1024), "Use this many floats in each vector."
    )
    fan_out: tuple[int, ...] | None = _setting(
        "fan_out",
        ValueType(_parse_fan_out, "str | int | Iterable[int]", "LIST"),
        "Draw at most this many neighbours of a node at each hop. Each hop is a layer.",
    )
    batch_size: int | None = option(
        whole_number(1, 1 << 16),
        "Use this many nodes or edges in a step, over all trainers that share it.",
        shown_default="chosen from their number",
    )
    epochs: int | None = option(
        whole_number(1, 100_000),
        "Train for at most this many epochs.",
        shown_default="chosen from the graph's size",
    )
    patience: int | None = _setting(
        "patience", whole_number(1), "Stop after this many evaluations without an improvement."
    )
    dropout: float | None = _setting(
        "dropout",
        real_number(lambda rate: 0 <= rate <= 0.95, "a number from 0 to 0.95"),
        "Use this dropout rate before each layer.",
    )
    learning_rate: float | None = _setting(
        "learning_rate", _RATE, "Use this learning rate for the layers, with Adam."
    )
    embedding_learning_rate: float | None = _setting(
        "embedding_learning_rate", _RATE, "Use this learning rate for the embeddings, with Adagrad."
    )
    seed: int | None = _setting("seed", SEED, "Seed the split, the initial weights and all draws.")

    @property
    def needs_dask_cluster(self) -> bool:
        return True

    def problems(self) -> Iterator[str]:
        if not self.uses_servers and (self.workers or 1) > 1:
            yield "Several trainers of a graph need --strategy hybrid or ps. Add one of those."
        yield from super().problems()

    def check_several_nodes(self) -> None:
        if not self.uses_servers:
            raise UsageError("Several nodes need --strategy hybrid or ps. Add one of those.")
        super().check_several_nodes()


COMMAND = Command(
    "graph_train", GraphTrainOptions, backend_use=BackendUse.DELEGATED, uses_process_group=True
)

"""The options of `clickmill.dataset`, which has no counterpart on the command line."""

from collections.abc import Iterator
from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import Options, option
from clickmill.jobs.validation import DAY_SELECTION, SEED, SWITCH, whole_number


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    """The options that say which rows a dataset yields, and in what order."""

    days: str | None = option(
        DAY_SELECTION, "Read these days.", shown_default="all days but those kept for testing"
    )
    batch_size: int = option(whole_number(1), "Yield this many rows in a batch.", default=2048)
    shuffle: bool = option(SWITCH, "Shuffle the rows.", default=True)
    seed: int = option(SEED, "Seed the shuffle.", default=0)
    rank: int | None = option(
        whole_number(0), "Yield only this rank's rows. This needs world_size."
    )
    world_size: int | None = option(
        whole_number(1), "Divide the rows among this many ranks. This needs rank."
    )

    def problems(self) -> Iterator[str]:
        if ("rank" in self.given) != ("world_size" in self.given):
            yield "Give both rank and world_size, with rank below world_size."
        elif self.rank is not None and self.world_size and self.rank >= self.world_size:
            yield f"Give a rank below world_size, which is {self.world_size}."
        yield from super().problems()


COMMAND = Command("dataset", DatasetOptions, BackendUse.CPU_ONLY, read_only=True)

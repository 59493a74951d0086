"""`clickmill.dataset`: the prepared rows for a training loop of the user's own."""

from typing import TYPE_CHECKING

from clickmill.errors import UsageError, require_extra
from clickmill.jobs.session import Session
from clickmill.jobs.table import find_prepared
from clickmill.jobs.train_rows import require_labels, rows_of
from clickmill.models.loading import Share
from clickmill.models.shape import Inputs
from clickmill.sources.names import select_days

if TYPE_CHECKING:
    from clickmill.models.dataset import ClickDataset

BATCH_SIZE = 2048


def open_dataset(session: Session) -> "ClickDataset":
    require_extra("train", "torch")
    from clickmill.models.dataset import ClickDataset

    prepared, options = find_prepared(session), session.options
    require_labels(prepared)
    days = list(prepared.table.rows_by_day)
    [rows] = rows_of(
        prepared.table, select_days(options["days"], days) if "days" in options else days
    )
    share = None
    if options.keys() & {"rank", "world_size"}:
        share = Share(options.get("rank", -1), options.get("world_size", 0))
        if not 0 <= share.index < share.count:
            raise UsageError("Give both rank and world_size, with rank below world_size.")
    seed = options.get("seed", 0) if options.get("shuffle", True) else None
    return ClickDataset(
        rows, Inputs.of(prepared.fit), options.get("batch_size", BATCH_SIZE), seed, share
    )

"""What the workers of `predict` run."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import DataError
from clickmill.models.scoring import Scorer
from clickmill.models.stored import CARD, Model
from clickmill.remote.urls import Place
from clickmill.runtime.tasks import report
from clickmill.schema import CRITEO, Array, Block
from clickmill.sources.parquet import BATCH_ROWS, open_parquet
from clickmill.sources.reading import ReadSettings, StretchReader
from clickmill.sources.stretches import Stretch
from clickmill.storage.arrow import numbers_array, values_of
from clickmill.storage.files import replacing, stamp_of, times_of
from clickmill.workspace.ledger import Receipt

LEAST_JUDGED_ROWS, LOW_IDS = 100, 1000
SCORES = pa.schema([pa.field("score", pa.float32(), nullable=False)])


def score_raw(folder: Path, stretch: Stretch, reading: ReadSettings, piece: Path) -> Receipt:
    scorer, reader = _scorer(folder), StretchReader(stretch, reading)
    model = scorer.model

    def scores() -> Iterator[Array]:
        with closing(reader.read()) as items:
            for block in (item for item in items if isinstance(item, Block)):
                if _holds_ids(block):
                    raise DataError(
                        f"{stretch.file} seems to be prepared already: its categories are small "
                        "numbers, not hashes.\nGive the raw logs, or files as `prepare` wrote them."
                    )
                yield scorer(*model.shape.inputs.matrices(model.encoder.encode(block)))
                report(reader.position.lines, reader.done)

    rows = _write(piece, scores())
    return Receipt({piece: stamp_of(piece)}, {"rows": rows, "rejected": reader.position.rejected})


def score_prepared(folder: Path, path: Place, piece: Path) -> Receipt:
    scorer = _scorer(folder)
    inputs = scorer.model.shape.inputs

    def scores() -> Iterator[Array]:
        columns = [*inputs.dense, *inputs.sparse]
        with open_parquet(path) as file:
            types = {field.name: field.type for field in file.schema_arrow}
            if wrong := [
                c.name for c in columns if types.get(c.name) != pa.from_numpy_dtype(c.dtype)
            ]:
                raise DataError(
                    f"{path}, column {wrong[0]}: it is not as `prepare` wrote it.\n"
                    "Give the raw logs."
                )
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                dense, sparse = inputs.matrices(
                    {c.name: values_of(batch[c.name], c.dtype) for c in columns}
                )
                if problem := inputs.id_problem(sparse):
                    raise DataError(f"{path}, {problem[1]}.\nGive the raw logs.")
                yield scorer(dense, sparse)

    rows = _write(piece, scores())
    report(rows, 1)
    return Receipt({piece: stamp_of(piece)}, {"rows": rows, "rejected": 0})


def _holds_ids(block: Block) -> bool:
    """Tools that copy Parquet drop the metadata that would tell."""
    categories = block.keys[len(CRITEO.dense) :]
    is_complete = len(block) >= LEAST_JUDGED_ROWS and not block.missing.any()
    return bool(
        is_complete and (categories.min(axis=1) < LOW_IDS).all() and categories.max() < 1 << 31
    )


def _scorer(folder: Path) -> Scorer:
    return _loaded(folder, times_of((folder / CARD).stat()))


@lru_cache(maxsize=1)
def _loaded(folder: Path, times: tuple[int, int]) -> Scorer:
    """A worker may outlive a version, and see another take its place."""
    return Scorer(Model(folder))


def _write(path: Path, scores: Iterable[Array]) -> int:
    rows = 0
    with replacing(path) as draft, pq.ParquetWriter(draft, SCORES, use_dictionary=False) as writer:
        for some in scores:
            writer.write_table(pa.Table.from_arrays([numbers_array(some)], schema=SCORES))
            rows += len(some)
    return rows

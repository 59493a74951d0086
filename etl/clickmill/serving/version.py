"""A model version that is loaded, checked and warm. A batch is scored by just one."""

import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Block
from clickmill.errors import ResourceError
from clickmill.models.onnx_graph import by_onnx
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.serving.batching import Batcher, Outcome
from clickmill.serving.copies import Copies
from clickmill.serving.encoding import LineEncoder
from clickmill.serving.inputs import Prepared, Rows
from clickmill.serving.metrics import ModelFigures
from clickmill.serving.protocol import Refusal
from clickmill.serving.settings import ServeSettings

WARM_ROWS = 8
STORE_SECONDS = 2


class Shared:
    """What all versions in a process use."""

    def __init__(self, settings: ServeSettings, copies: Path) -> None:
        self.copies = Copies(copies)
        self.settings, self.progress, self.store = settings, Progress(quiet=settings.quiet), None
        if settings.store:
            from clickmill.serving.store import Store

            self.store = Store(settings.store, STORE_SECONDS)
        self.lanes = settings.threads * (2 if self.store else 1)  # Some then wait for the store.
        self.pool = ThreadPoolExecutor(self.lanes)


class Version:
    def __init__(self, folder: Path, shared: Shared, figures: ModelFigures) -> None:
        self.name, self.number, self._figures = folder.parent.name, folder.name, figures
        model, store, self._progress, self.cache = (
            Model(folder),
            shared.store,
            shared.progress,
            None,
        )
        if store:  # First, since a version may wait long for `publish`.
            from clickmill.serving.cache import CachedEmbeddings, require_published

            require_published(model, store)
        self.model = model = shared.copies.open(model, with_embeddings=not store)
        if store:
            self.cache = CachedEmbeddings(model, store, shared.settings.cache_size, shared.progress)
        self.inputs, self._encode = model.shape.inputs, LineEncoder(model)
        self._forward = by_onnx(model)
        self._rare_columns, self._least_rare, self._rare_ids = _rare_ranges(model)
        self._warm()
        self.batcher = Batcher(shared.pool, shared.lanes, may_block=bool(store))

    def score(self, requests: Sequence[Rows]) -> list[Outcome]:
        """One outcome for each request. No request's fault shows in another's."""
        try:
            return self._outcomes(requests)
        except Exception as error:
            self._progress.warn(f"The scoring failed in {self.name}.\n{traceback.format_exc()}")
            return [Refusal(500, f"The scoring failed ({error!r}).")] * len(requests)

    def _outcomes(self, requests: Sequence[Rows]) -> list[Outcome]:
        rows, spans = self._joined(requests)
        try:
            scores = self._scores(rows, self._figures)
        except ResourceError as error:
            needy = getattr(error, "needy", np.ones(len(rows), np.bool_))
            refusal = Refusal(503, str(error))
            return [
                refusal if needy[at].any() else self.score([request])[0]
                for request, at in zip(requests, spans, strict=True)
            ]
        is_unseen = (rows.sparse - self._least_rare).view(np.uint32) < self._rare_ids
        self._figures.note_batch(len(scores), self._rare_columns, is_unseen.sum(axis=0))
        return [scores[at] for at in spans]

    def _joined(self, requests: Sequence[Rows]) -> tuple[Prepared, list[slice]]:
        """All lines are encoded together, and come first."""
        blocks = [rows for rows in requests if isinstance(rows, Block)]
        parts = [self._encode(Block.joined(blocks))] if blocks else []
        parts += [rows for rows in requests if isinstance(rows, Prepared)]
        starts, spans = [0, len(parts[0]) if blocks else 0], []
        for rows in requests:
            start = starts[kind := isinstance(rows, Prepared)]
            starts[kind] = stop = start + len(rows)
            spans.append(slice(start, stop))
        return Prepared.joined(parts), spans

    def _scores(self, rows: Prepared, figures: ModelFigures) -> Array:
        if not len(rows):
            return np.empty(0, np.float32)
        places = self.model.shape.rows_of(rows.sparse)
        if self.cache:
            embedded, is_missed = self.cache.take(places)
            figures.note_cache(is_missed.size, int(np.count_nonzero(is_missed)))
        else:
            embedded = self.model.look_up(places)
        return self._forward(rows.dense.copy(), embedded)  # A copy is aligned, and in C's order.

    def _warm(self) -> None:
        """With the first ids, which are the commonest, and with a line."""
        block = Block.empty(self.inputs.schema, WARM_ROWS, labelled=False)
        block.keys[:], block.missing[:] = 0, True
        sparse = np.minimum(np.arange(WARM_ROWS)[:, None], self.inputs.limits - 1)
        try:
            scores = self._scores(Prepared(self._encode(block).dense, sparse), ModelFigures())
        except ResourceError:
            raise
        except Exception as error:  # ONNX Runtime's have no other base.
            raise self.model.damaged(f"it does not run ({error})") from None
        if not np.isfinite(scores).all():
            raise self.model.damaged("its scores are not numbers")


def _rare_ranges(model: Model) -> tuple[tuple[str, ...], Array, Array]:
    """Each column's first id for rare values, and how many there are. A shared id tells nothing."""
    names, ranges = [], []
    for column in model.shape.inputs.sparse:
        rules, vocabulary = (
            model.fit.rules.categorical[column.name],
            model.fit.categorical.get(column.name),
        )
        is_told = vocabulary and rules.rare != rules.first_id
        names.append(column.name if is_told else "")
        ranges.append(
            (rules.rare_id(vocabulary.values), rules.rare_buckets)
            if vocabulary and is_told
            else (0, 0)
        )
    least, counts = np.array(ranges, np.int32).T
    return tuple(names), least.copy(), counts.astype(np.uint32)

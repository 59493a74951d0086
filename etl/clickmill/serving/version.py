"""A model version that is loaded, checked and warm. A batch is scored by just one."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clickmill.errors import ResourceError
from clickmill.models.graph import by_onnx
from clickmill.models.scoring import BATCH_ROWS
from clickmill.models.stored import Model
from clickmill.schema import Array, Block
from clickmill.serving.batching import Batcher, Outcome
from clickmill.serving.encoding import LineEncoder
from clickmill.serving.inputs import Prepared, Rows, size_of
from clickmill.serving.metrics import ModelFigures
from clickmill.serving.protocol import Refusal
from clickmill.serving.settings import ServeSettings

if TYPE_CHECKING:
    from clickmill.serving.store import Store

WARM_ROWS = 8


class Version:
    def __init__(
        self, folder: Path, settings: ServeSettings, store: "Store | None", figures: ModelFigures
    ) -> None:
        self.name, self.number, self._figures = folder.parent.name, folder.name, figures
        self.model = model = Model(folder).check(with_embeddings=store is None)
        self.inputs, self._encode = model.shape.inputs, LineEncoder(model)
        self._forward = by_onnx(model, settings.threads)
        self.cache = None
        if store:
            from clickmill.serving.cache import CachedEmbeddings

            self.cache = CachedEmbeddings(model, store, settings.cache_size)
        self._rare_columns, self._least_rare, self._rare_ids = _rare_ranges(model)
        self._warm()
        self.batcher = Batcher(may_block=store is not None)

    def score(self, requests: Sequence[Rows]) -> list[Outcome]:
        """One outcome for each request. No request's fault shows in another's."""
        dense, sparse, spans = self._joined(requests)
        try:
            scores = self._scores(dense, sparse, self._figures)
        except ResourceError as error:
            needy = getattr(error, "needy", np.ones(len(sparse), np.bool_))
            refusal = Refusal(503, str(error))
            return [
                refusal if needy[at].any() else self.score([rows])[0]
                for rows, at in zip(requests, spans, strict=True)
            ]
        unseen = np.count_nonzero(
            (sparse - self._least_rare).view(np.uint32) < self._rare_ids, axis=0
        )
        self._figures.note_batch(len(scores), self._rare_columns, unseen)
        if np.isfinite(scores).all():
            return [scores[at] for at in spans]
        too_large = Refusal(400, "dense: a value is so large that the model gives no score.")
        return [scores[at] if np.isfinite(scores[at]).all() else too_large for at in spans]

    def _joined(self, requests: Sequence[Rows]) -> tuple[Array, Array, list[slice]]:
        """All lines are encoded together, and come first."""
        blocks = [rows for rows in requests if isinstance(rows, Block)]
        parts = [self._encode(Block.joined(blocks))] if blocks else []
        parts += [rows for rows in requests if isinstance(rows, Prepared)]
        starts, spans = [0, sum(map(len, blocks))], []
        for rows in requests:
            start = starts[isinstance(rows, Prepared)]
            starts[isinstance(rows, Prepared)] = stop = start + size_of(rows)
            spans.append(slice(start, stop))
        dense, sparse = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        return dense, sparse, spans

    def _scores(self, dense: Array, sparse: Array, figures: ModelFigures) -> Array:
        rows, scores = self.model.shape.rows_of(sparse), np.empty(len(sparse), np.float32)
        if self.cache:
            embedded, is_missed = self.cache.take(rows)
            figures.note_cache(is_missed.size, int(np.count_nonzero(is_missed)))
        for first in range(0, len(scores), BATCH_ROWS):
            some = slice(first, first + BATCH_ROWS)
            vectors = embedded[some] if self.cache else self.model.look_up(rows[some])
            scores[some] = self._forward(np.require(dense[some], requirements=["C", "A"]), vectors)
        return scores

    def _warm(self) -> None:
        """With the first ids, which are the commonest, and with a line."""
        block = Block.empty(1, labelled=False)
        block.keys[:], block.missing[:] = 0, True
        dense, _ = self._encode(block)
        sparse = np.minimum(np.arange(WARM_ROWS)[:, None], self.inputs.limits - 1)
        try:
            scores = self._scores(np.repeat(dense, WARM_ROWS, axis=0), sparse, ModelFigures())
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

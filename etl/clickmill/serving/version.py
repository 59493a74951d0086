"""This module loads one model version for serving, and scores batches of requests with it."""

import asyncio
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Block
from clickmill.errors import ResourceError
from clickmill.models.onnx_graph import onnx_forward
from clickmill.models.stored import Model
from clickmill.runtime.progress import Progress
from clickmill.serving.batching import Batcher, Outcome
from clickmill.serving.copies import VersionCopies
from clickmill.serving.encoding import block_encoder
from clickmill.serving.inputs import InputMatrices, RequestRows
from clickmill.serving.metrics import ModelMetrics
from clickmill.serving.protocol import HttpError, Tensor
from clickmill.serving.raw_columns import BYTES, raw_column_names, read_raw_columns
from clickmill.serving.settings import ServeSettings

WARM_UP_ROWS = 8
STORE_TIMEOUT_SECONDS = 2


class WorkerContext:
    """The resources that all versions in one worker process share."""

    def __init__(self, settings: ServeSettings, copies_folder: Path) -> None:
        self.settings = settings
        self.copies = VersionCopies(copies_folder)
        self.progress = Progress(quiet=settings.quiet)
        self.store = None
        self.concurrency = settings.threads
        """This many batches can be scored at once."""
        if settings.store:
            from clickmill.serving.store import Store

            self.store = Store(settings.store, STORE_TIMEOUT_SECONDS)
            self.concurrency *= 2  # Some threads are then waiting for Redis instead of computing.
        self.pool = ThreadPoolExecutor(self.concurrency)


class LoadedVersion:
    """A model version that has been copied, verified and warmed up. No batch mixes versions."""

    def __init__(self, folder: Path, context: WorkerContext, metrics: ModelMetrics) -> None:
        self.name = folder.parent.name
        self.number = folder.name
        self._metrics = metrics
        self._progress = context.progress
        self._pool = context.pool
        original = Model(folder)
        store = context.store
        if store:  # This comes before the copy, because a version may wait long for `publish`.
            from clickmill.serving.cache import CachedEmbeddings, require_published

            require_published(original, store)
        self.model = model = context.copies.open(original, with_embeddings=not store)
        self.cache = None
        if store:
            self.cache = CachedEmbeddings(model, store, context.settings.cache_size, self._progress)
        self.inputs = model.shape.inputs
        self._encode = block_encoder(model)
        self._forward = onnx_forward(model)
        self._unseen = _UnseenCounter(model)
        self._warm_up()
        self.batcher = Batcher(context.pool, context.concurrency, may_block=bool(store))

    async def read_raw_columns(self, tensors: Sequence[Tensor], max_rows: int) -> RequestRows:
        """Prepares raw columns on the pool, since that takes too long for the event loop."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._pool, read_raw_columns, tensors, self.model, max_rows
        )

    def score(self, requests: Sequence[RequestRows]) -> list[Outcome]:
        """Scores requests as one batch, and returns the scores or the error of each.

        Bad values in one request do not affect the others.
        """
        try:
            return self._score_batch(requests)
        except Exception as error:
            self._progress.warn(f"Scoring failed in {self.name}.\n{traceback.format_exc()}")
            return [HttpError(500, f"Scoring failed ({error!r}).")] * len(requests)

    def _score_batch(self, requests: Sequence[RequestRows]) -> list[Outcome]:
        rows, slices = self._concatenate(requests)
        try:
            scores = self._score_rows(rows, self._metrics)
        except ResourceError as error:
            # The store is down. Requests that the cache can answer are scored again, one by one.
            needs_store = getattr(error, "needs_store", np.ones(len(rows), np.bool_))
            outcomes: list[Outcome] = []
            for request, request_rows in zip(requests, slices, strict=True):
                if needs_store[request_rows].any():
                    outcomes.append(HttpError(503, str(error)))
                else:
                    outcomes += self.score([request])
            return outcomes
        self._metrics.record_batch(len(scores), self._unseen.columns, self._unseen.count(rows))
        return [scores[request_rows] for request_rows in slices]

    def _concatenate(self, requests: Sequence[RequestRows]) -> tuple[InputMatrices, list[slice]]:
        """Returns the rows of all requests as one batch, and each request's slice of that batch.

        The requests with raw lines come first, because they are encoded together in one call.
        """
        blocks = [rows for rows in requests if isinstance(rows, Block)]
        chunks = [rows for rows in requests if isinstance(rows, InputMatrices)]
        next_line_row = 0
        next_tensor_row = 0
        if blocks:
            encoded = self._encode(Block.concatenate(blocks))
            chunks.insert(0, encoded)
            next_tensor_row = len(encoded)
        slices = []
        for rows in requests:
            row_count = len(rows)
            if isinstance(rows, Block):
                slices.append(slice(next_line_row, next_line_row + row_count))
                next_line_row += row_count
            else:
                slices.append(slice(next_tensor_row, next_tensor_row + row_count))
                next_tensor_row += row_count
        return InputMatrices.joined(chunks), slices

    def _score_rows(self, rows: InputMatrices, metrics: ModelMetrics) -> Array:
        if not len(rows):
            return np.empty(0, np.float32)
        matrix_rows = self.model.shape.rows_in_matrix(rows.sparse)
        if self.cache:
            embedded, is_miss = self.cache.look_up(matrix_rows)
            metrics.record_cache_lookups(is_miss.size, int(np.count_nonzero(is_miss)))
        else:
            embedded = self.model.look_up(matrix_rows)
        embedded = self.inputs.pool(embedded, rows.sparse)
        return self._forward(rows.dense.copy(), embedded)  # The copy is aligned and C-contiguous.

    def _warm_up(self) -> None:
        """Encodes empty rows and scores the most frequent ids, and raises if that fails."""
        id_counts = self.inputs.id_counts[self.inputs.slot_columns]
        first_ids = np.minimum(np.arange(WARM_UP_ROWS)[:, None], id_counts - 1)
        try:
            rows = InputMatrices(self._encode_empty_rows(), first_ids)
            scores = self._score_rows(rows, ModelMetrics())  # These metrics are not reported.
        except ResourceError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise self.model.damaged_error(f"it does not run ({error})") from None
        if not np.isfinite(scores).all():
            raise self.model.damaged_error("its scores are not finite")

    def _encode_empty_rows(self) -> Array:
        """Returns dense inputs, and on the way loads the kernels and tables that requests need."""
        schema = self.inputs.schema
        if not schema.log:
            block = Block.empty(schema, WARM_UP_ROWS, labelled=False)
            block.keys[:] = 0
            block.missing[:] = True
            return self._encode(block).dense
        for cell in "", "1":
            tensors = [Tensor(name, [1], BYTES, data=[cell]) for name in raw_column_names(schema)]
            with suppress(HttpError):  # The schema may not allow such a cell.
                read_raw_columns(tensors, self.model, 1)
        return np.zeros((WARM_UP_ROWS, len(self.inputs.dense)), np.float32)


class _UnseenCounter:
    """A counter of the ids that stand for rare and unseen values, in each categorical column.

    Such ids mean nothing in a column without a vocabulary, or one in which a frequent value shares
    the rare id. That column gets an empty name, so the metrics leave it out, as they do lists.
    """

    def __init__(self, model: Model) -> None:
        columns = model.shape.inputs.sparse
        names = [""] * len(columns)
        self._first_rare_ids = np.zeros(len(columns), np.int32)
        self._rare_id_counts = np.zeros(len(columns), np.uint32)
        for index, column in enumerate(columns):
            rules = model.transform_metadata.rules.categorical.get(column.name)
            vocabulary = model.transform_metadata.categorical.get(column.name)
            if rules and vocabulary and not column.max_items and rules.rare != rules.first_id:
                names[index] = column.name
                self._first_rare_ids[index] = rules.rare_id(vocabulary.values)
                self._rare_id_counts[index] = rules.rare_buckets
        self.columns = tuple(names)
        self._first_slots: Array | slice = slice(None)
        if model.shape.inputs.has_lists:
            self._first_slots = np.cumsum([0, *model.shape.inputs.slot_counts[:-1]])

    def count(self, rows: InputMatrices) -> Array:
        """Returns the number of rare and unseen ids in each column."""
        # As unsigned, an id below the range wraps to a huge offset, so one comparison is enough.
        offsets = (rows.sparse[:, self._first_slots] - self._first_rare_ids).view(np.uint32)
        counts: Array = (offsets < self._rare_id_counts).sum(axis=0)
        return counts

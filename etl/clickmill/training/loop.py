"""This module is the training loop of a rank: steps, evaluation, early stopping and checkpoints."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from clickmill.arrays import Array
from clickmill.backends import CPU, GPU
from clickmill.models.stored import Model
from clickmill.runtime.ranks.rank import Channel, RankConfig
from clickmill.training import cuda_graph
from clickmill.training.device_loader import TensorBatch, device_batches
from clickmill.training.graphed_trainer import GraphedTrainer
from clickmill.training.loader import EpochPartition, host_batches
from clickmill.training.metrics import COARSE_BINS, FINE_BINS, MetricHistogram
from clickmill.training.plan import Checkpoint, read_plan
from clickmill.training.repeated_rows import holdout_masks
from clickmill.training.row_selection import RowSelection
from clickmill.training.schedule import Schedule, batch_rows_per_rank
from clickmill.training.trainer import Trainer

SYNC_STEPS = 10
"""Ranks agree this often on whether to save or stop. On a GPU, that waits for all queued work."""
GRAPH_SYNC_STEPS = 100
"""A CUDA graph's steps are so short that syncing more often would leave the GPU idle too much."""

ALL_ROWS = slice(None)
MaskedBatch = tuple[TensorBatch, Array | slice]
"""A batch with the rows of it that count toward the metrics: a boolean mask, or `ALL_ROWS`."""


class TrainingLoop:
    """One rank's loop over the training plan in `config.folder`.

    With several ranks, the process group must exist already. Every rank keeps its own copy of the
    training state. The copies agree because each decision is made from values summed over all
    ranks, and only rank 0 writes the state to disk.
    """

    def __init__(self, config: RankConfig, channel: Channel) -> None:
        self._channel = channel
        self._folder = Path(config.folder)
        self._backend = config.backend
        self._device = torch.device("cpu" if config.gpu is None else f"cuda:{config.gpu}")
        self._rank = config.rank
        self._world_size = config.world_size
        self._partition = EpochPartition(config.rank, config.world_size)
        self._plan = read_plan(self._folder)
        self._settings = self._plan.shape.settings
        self._schedule = Schedule(self._plan, self._folder, self._world_size, channel.log)
        self._state = self._schedule.state

        self._batch_rows = batch_rows_per_rank(self._settings, self._world_size)
        self._trainer = self._create_trainer()
        is_graphed = isinstance(self._trainer, GraphedTrainer)
        self._sync_steps = GRAPH_SYNC_STEPS if is_graphed else SYNC_STEPS
        self._holdout = self._load_holdout()
        self._rows_since_sync = 0

    def run(self) -> bool:
        """Trains and validates the model, resuming from the last checkpoint if there is one.

        Returns False if it saved a checkpoint and stopped early because it was asked to.
        """
        if not self._schedule.is_trained and not self._train():
            return False
        self._keep_best_weights()
        self._calibrate()
        self._validate()
        return True

    def _train(self) -> bool:
        """Takes training steps until the run is done. Returns False if it was asked to stop."""
        state = self._state
        self._load_initial_weights()
        self._schedule.begin()
        self._report_progress()  # From here on, the parent applies the shorter heartbeat timeout.
        self._steps_started_at = time.monotonic()
        while not self._schedule.is_done:
            epoch, first_step = divmod(state.step, self._schedule.steps_per_epoch)
            seed = (self._settings.seed, epoch)
            with closing(self._batches(self._plan.training, seed, first_step)) as epoch_batches:
                for batch in epoch_batches:
                    self._trainer.train_step(batch, state.step)
                    self._rows_since_sync += len(batch.labels)
                    state.step += 1
                    if self._schedule.is_evaluation_due or state.step % self._sync_steps == 0:
                        stop_requested = self._sync()
                        if stop_requested and not self._schedule.is_done:
                            return False
                    if self._schedule.is_done:
                        break
        return True

    def _create_trainer(self) -> Trainer:
        """Returns a trainer that uses a CUDA graph if it can, and tells the user if it cannot."""
        shape = self._plan.shape
        negative_rate = self._plan.training.negative_rate
        if self._backend == GPU:
            if self._world_size > 1:
                self._channel.log("With several ranks, steps run eagerly, not as a CUDA graph.")
            elif cuda_graph.is_disabled():
                self._channel.log(f"{cuda_graph.ENABLE_VARIABLE} is 0, so steps run eagerly.")
            else:
                graph_rows = min(self._batch_rows, self._plan.training.row_count)
                return GraphedTrainer(
                    shape, self._device, self._batch_rows, graph_rows, negative_rate
                )
        return Trainer(
            shape, self._device, self._batch_rows, self._backend, negative_rate=negative_rate
        )

    def _load_holdout(self) -> list[MaskedBatch]:
        """Loads this rank's holdout rows onto the device, masking those that training repeats."""
        plan = self._plan
        inputs = plan.shape.inputs
        holdout = list(host_batches(plan.holdout, inputs, self._batch_rows, self._partition))
        masks: Sequence[Array | slice] = holdout_masks(plan, holdout) or [ALL_ROWS] * len(holdout)
        return [
            (TensorBatch.from_numpy(batch, self._device), mask)
            for batch, mask in zip(holdout, masks, strict=True)
        ]

    def _load_initial_weights(self) -> None:
        """Takes the weights from the last checkpoint, from the `--from` model, or at random."""
        if self._state.latest:
            self._trainer.load(self._state.latest.folder(self._folder), with_optimizer=True)
        elif parent := self._plan.open_parent():
            self._trainer.load_parent(parent)
            if self._rank == 0:  # The model may have been overwritten since the job was planned.
                Model(parent.folder).check()
        else:
            self._trainer.initialize(self._plan.click_rate)
            self._trainer.load_given_rows(self._folder)

    def _sync(self) -> bool:
        """Sums the loss over the ranks, and then evaluates and saves a checkpoint if either is due.

        Returns whether any rank has been asked to stop.
        """
        state, schedule = self._state, self._schedule
        is_save_due = schedule.is_checkpoint_due
        own_loss = self._trainer.pop_loss()
        # One all-reduce carries the two flags as well. Their sums count the ranks that set them.
        own_values = [own_loss, self._rows_since_sync, is_save_due, self._channel.stop_requested]
        sums = self._trainer.all_reduce(np.array(own_values))
        loss, row_count, ranks_due_to_save, ranks_asked_to_stop = sums.tolist()
        stop_requested = bool(ranks_asked_to_stop)
        self._rows_since_sync = 0
        if not schedule.add_steps(loss, int(row_count), time.monotonic() - self._steps_started_at):
            return stop_requested

        is_best = False
        if schedule.is_evaluation_due:
            rate = self._plan.holdout_negative_rate
            is_best = schedule.add_evaluation(
                self._score(self._holdout, COARSE_BINS, rate, weighted=True).metrics()
            )
        if self._schedule.is_done:
            if is_best:
                state.best = None  # `_keep_best_weights` then saves the weights that are in memory.
        elif is_best or ranks_due_to_save or stop_requested:
            self._save_checkpoint(is_best=is_best)
        self._report_progress()
        self._steps_started_at = time.monotonic()
        return stop_requested

    def _report_progress(self) -> None:
        self._channel.report_progress(*self._schedule.progress())

    def _save_checkpoint(self, *, is_best: bool) -> None:
        """Saves a checkpoint to resume from."""
        with self._schedule.saving():
            self._state.latest = self._write_checkpoint(with_optimizer=True)
            if is_best:
                self._state.best = self._state.latest
            self._commit_state()

    def _write_checkpoint(self, *, with_optimizer: bool, is_calibrated: bool = False) -> Checkpoint:
        """Writes the current weights to a new folder, which counts only after `_commit_state`."""
        checkpoint = Checkpoint(self._state.samples, files={}, is_calibrated=is_calibrated)
        files = self._trainer.save(checkpoint.folder(self._folder), with_optimizer=with_optimizer)
        return replace(checkpoint, files=files)

    def _commit_state(self) -> None:
        """Writes the training state, and deletes the checkpoints that it no longer refers to."""
        if self._rank == 0:
            self._schedule.commit()
        # This is a barrier: no rank may begin the next checkpoint while rank 0 deletes folders.
        self._trainer.all_reduce(np.zeros(1))

    def _keep_best_weights(self) -> None:
        """Leaves the best weights both in memory and on disk, and drops every other checkpoint."""
        state = self._state
        if state.best:
            self._trainer.load(state.best.folder(self._folder), with_optimizer=False)
        else:
            state.best = self._write_checkpoint(with_optimizer=False)
        state.latest = None
        self._commit_state()

    def _calibrate(self) -> None:
        """Sets the bias so that the mean score is the click rate, if unclicked rows were dropped.

        The loss corrects for the dropped rows only on average. The bias that the last steps leave
        can still be several percent off.
        """
        state = self._state
        assert state.best
        if not self._plan.calibration or state.best.is_calibrated:
            return
        batches = (
            (batch, ALL_ROWS) for rows in self._plan.calibration for batch in self._batches(rows)
        )
        histogram = self._score(batches, FINE_BINS, weighted=True)
        self._trainer.shift_bias(histogram.calibrating_shift(self._plan.click_rate))
        state.best = self._write_checkpoint(with_optimizer=False, is_calibrated=True)
        self._commit_state()

    def _validate(self) -> None:
        """Scores the validation rows, and stores the final metrics in the training state."""
        rows, _, _ = self._schedule.progress()
        self._channel.report_progress(rows, 1, "validating")
        validation = ((batch, ALL_ROWS) for batch in self._batches(self._plan.validation))
        self._state.uses_bfloat16 = self._trainer.uses_bfloat16
        metrics = self._score(validation, FINE_BINS, weighted=False).final_metrics()
        self._schedule.finish(metrics, self._world_size)
        self._commit_state()

    def _batches(
        self, rows: RowSelection, seed: Sequence[int] | None = None, first_step: int = 0
    ) -> Generator[TensorBatch, None, None]:
        """Yields this rank's batches of `rows` from the backend's loader. A seed shuffles them."""
        inputs = self._plan.shape.inputs
        if self._backend == CPU:
            arrays = host_batches(rows, inputs, self._batch_rows, self._partition, seed, first_step)
            with closing(arrays):
                for batch in arrays:
                    yield TensorBatch.from_numpy(batch, self._device)
        else:
            yield from device_batches(
                self._device, rows, inputs, self._batch_rows, self._partition, seed, first_step
            )

    def _score(
        self,
        masked_batches: Iterable[MaskedBatch],
        bin_count: int,
        negative_rate: float = 1,
        *,
        weighted: bool,
    ) -> MetricHistogram:
        """Scores this rank's batches, and returns the histogram summed over all ranks."""
        histogram = MetricHistogram(bin_count)
        for batch, mask in masked_batches:
            logits = self._trainer.predict_logits(batch)
            labels = batch.labels.cpu().numpy()
            weights = None
            if weighted and batch.weights is not None:
                weights = batch.weights.cpu().numpy()[mask]
            histogram.add(logits[mask], labels[mask], weights, negative_rate)
        histogram.sums = self._trainer.all_reduce(histogram.sums)
        return histogram

"""This module is the training loop of a rank: steps, evaluation, early stopping and checkpoints."""

import math
import shutil
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from clickmill.arrays import Array
from clickmill.backends import CPU, GPU
from clickmill.errors import DataError
from clickmill.models.stored import Model
from clickmill.runtime.ranks.rank import Channel, RankConfig
from clickmill.training import cuda_graph
from clickmill.training.device_loader import TensorBatch, device_batches
from clickmill.training.graphed_trainer import GraphedTrainer
from clickmill.training.loader import CHUNK_ROWS, EpochPartition, host_batches, window_divisor
from clickmill.training.metrics import COARSE_BINS, FINE_BINS, MetricHistogram
from clickmill.training.plan import Checkpoint, read_plan, read_state, write_state
from clickmill.training.repeated_rows import MAX_SEARCHED_ROWS, unseen_row_masks
from clickmill.training.row_selection import RowSelection
from clickmill.training.trainer import Trainer

SYNC_STEPS = 10
"""Ranks agree this often on whether to save or stop. On a GPU, that waits for all queued work."""
GRAPH_SYNC_STEPS = 100
"""A CUDA graph's steps are so short that syncing more often would leave the GPU idle too much."""
STEPS_PER_EVALUATION = 500
"""The holdout is scored about this often, within the two limits below."""
MIN_EVALUATIONS_PER_EPOCH = 4
MAX_EVALUATIONS_PER_EPOCH = 20
MIN_RELATIVE_IMPROVEMENT = 0.0005
"""The log loss must fall by more than this fraction to restart early stopping's patience."""
CHECKPOINT_INTERVAL_FACTOR = 30
"""Checkpoints are this many times as far apart as one takes to save, so they cost about 3%."""
MIN_CHECKPOINT_SECONDS = 3
MAX_CHECKPOINT_SECONDS = 1800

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
        self._state = read_state(self._folder)

        self._batch_rows = self._batch_rows_per_rank(self._world_size)
        self._steps_per_epoch = self._plan.training.step_count(self._batch_rows, self._world_size)
        self._max_steps = self._steps_per_epoch * (self._settings.epochs or 1)
        self._trainer = self._create_trainer()
        is_graphed = isinstance(self._trainer, GraphedTrainer)
        self._sync_steps = GRAPH_SYNC_STEPS if is_graphed else SYNC_STEPS
        self._holdout = self._load_holdout()
        self._checkpoint_interval = self._plan.checkpoint_seconds or MIN_CHECKPOINT_SECONDS

        self._rows_since_sync = 0
        self._loss_since_evaluation = 0.0
        self._rows_since_evaluation = 0
        self._samples_at_start = self._state.samples

    def run(self) -> bool:
        """Trains and validates the model, resuming from the last checkpoint if there is one.

        Returns False if it saved a checkpoint and stopped early because it was asked to.
        """
        is_trained = self._state.best is not None and self._state.latest is None
        if not is_trained and not self._train():
            return False
        self._keep_best_weights()
        self._calibrate()
        self._validate()
        return True

    def _train(self) -> bool:
        """Takes training steps until the run is done. Returns False if it was asked to stop."""
        state = self._state
        self._load_initial_weights()
        state.ranks = self._world_size
        self._step_at_start = state.step
        self._report_progress()  # From here on, the parent applies the shorter heartbeat timeout.
        self._last_saved_at = time.monotonic()
        self._steps_started_at = time.monotonic()
        while not self._is_done:
            epoch, first_step = divmod(state.step, self._steps_per_epoch)
            seed = (self._settings.seed, epoch)
            with closing(self._batches(self._plan.training, seed, first_step)) as epoch_batches:
                for batch in epoch_batches:
                    self._trainer.train_step(batch, state.step)
                    self._rows_since_sync += len(batch.labels)
                    state.step += 1
                    if self._is_evaluation_due or state.step % self._sync_steps == 0:
                        stop_requested = self._sync()
                        if stop_requested and not self._is_done:
                            return False
                    if self._is_done:
                        break
        return True

    def _batch_rows_per_rank(self, world_size: int) -> int:
        return math.ceil((self._settings.batch_size or 1) / world_size)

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
        if plan.stops_early and plan.training.row_count <= MAX_SEARCHED_ROWS:
            chunk_rows = CHUNK_ROWS // window_divisor(inputs)
            masks = unseen_row_masks(
                holdout, host_batches(plan.training, inputs, chunk_rows, EpochPartition())
            )
            return [
                (TensorBatch.from_numpy(batch, self._device), mask)
                for batch, mask in zip(holdout, masks, strict=True)
            ]
        return [(TensorBatch.from_numpy(batch, self._device), ALL_ROWS) for batch in holdout]

    @property
    def _is_done(self) -> bool:
        """Returns whether all epochs have run, or early stopping has run out of patience."""
        return self._state.step >= self._max_steps or self._state.stale >= self._settings.patience

    @property
    def _epoch(self) -> float:
        """Returns the number of epochs completed, with the fraction of the current one."""
        return self._state.step / self._steps_per_epoch

    @property
    def _is_evaluation_due(self) -> bool:
        """Returns whether the last step completed one of the epoch's equal evaluation intervals."""
        per_epoch = self._steps_per_epoch // STEPS_PER_EVALUATION
        per_epoch = min(max(MIN_EVALUATIONS_PER_EPOCH, per_epoch), MAX_EVALUATIONS_PER_EPOCH)
        intervals_now = self._state.step * per_epoch // self._steps_per_epoch
        intervals_before = (self._state.step - 1) * per_epoch // self._steps_per_epoch
        return intervals_now > intervals_before

    def _load_initial_weights(self) -> None:
        """Takes the weights from the last checkpoint, from the `--from` model, or at random."""
        if self._state.latest:
            self._resume(self._state.latest)
        elif self._plan.parent:
            parent_folder = Path(self._plan.parent)
            self._trainer.load_parent(Model(parent_folder))
            if self._rank == 0:  # The model may have been overwritten since the job was planned.
                Model(parent_folder).check()
        else:
            self._trainer.initialize(self._plan.click_rate)

    def _resume(self, checkpoint: Checkpoint) -> None:
        state = self._state
        self._trainer.load(checkpoint.folder(self._folder), with_optimizer=True)
        if state.ranks != self._world_size:
            # The rows are now divided differently, so the position within the epoch is lost.
            old_batch_rows = self._batch_rows_per_rank(state.ranks)
            old_steps_per_epoch = self._plan.training.step_count(old_batch_rows, state.ranks)
            state.step = state.step // old_steps_per_epoch * self._steps_per_epoch
            self._channel.log("The number of ranks has changed, so the current epoch starts again.")
        self._channel.log(
            f"Resuming from the checkpoint, at step {state.step:,} of {self._max_steps:,}."
        )

    def _sync(self) -> bool:
        """Sums the loss over the ranks, and then evaluates and saves a checkpoint if either is due.

        Returns whether any rank has been asked to stop.
        """
        state = self._state
        is_save_due = time.monotonic() - self._last_saved_at > self._checkpoint_interval
        own_loss = self._trainer.pop_loss()
        # One all-reduce carries the two flags as well. Their sums count the ranks that set them.
        own_values = [own_loss, self._rows_since_sync, is_save_due, self._channel.stop_requested]
        sums = self._trainer.all_reduce(np.array(own_values))
        loss, row_count, ranks_due_to_save, ranks_asked_to_stop = sums.tolist()
        stop_requested = bool(ranks_asked_to_stop)
        if not math.isfinite(loss):
            self._end_after_divergence()
            return stop_requested
        self._rows_since_sync = 0
        self._loss_since_evaluation += loss
        self._rows_since_evaluation += int(row_count)
        state.samples += int(row_count)
        state.seconds += time.monotonic() - self._steps_started_at

        is_best = False
        if self._is_evaluation_due:
            is_best = self._evaluate()
        if self._is_done:
            if is_best:
                state.best = None  # `_keep_best_weights` then saves the weights that are in memory.
        elif is_best or ranks_due_to_save or stop_requested:
            self._save_checkpoint(is_best=is_best)
        self._report_progress()
        self._steps_started_at = time.monotonic()
        return stop_requested

    def _report_progress(self) -> None:
        """Reports the progress since this process started.

        Leaving out the work before a resume keeps the displayed speed and remaining time right.
        """
        state = self._state
        planned_steps = max(1, self._max_steps - self._step_at_start)
        fraction_done = (state.step - self._step_at_start) / planned_steps
        status = f"epoch {self._epoch:.2f}"
        if state.curve:
            status += f", log loss {state.curve[-1]['log_loss']:.4f}"
        self._channel.report_progress(state.samples - self._samples_at_start, fraction_done, status)

    def _evaluate(self) -> bool:
        """Scores the holdout, extends the learning curve and updates early stopping.

        Returns whether the current weights are the best so far. No weights count as the best until
        the first epoch has ended, so that the model has seen every row.
        """
        state = self._state
        # Without a holdout, these are validation rows, of which none was dropped.
        negative_rate = self._plan.training.negative_rate if self._plan.stops_early else 1
        histogram = self._score(self._holdout, COARSE_BINS, negative_rate, weighted=True)
        metrics = histogram.metrics()
        loss: float = metrics["log_loss"]
        if not math.isfinite(loss):
            self._end_after_divergence()
            return False
        state.curve.append(
            {
                "epoch": self._epoch,
                "samples": state.samples,
                "train_log_loss": self._loss_since_evaluation / self._rows_since_evaluation,
                "log_loss": loss,
                "auc": metrics["auc"],
            }
        )
        self._loss_since_evaluation = 0.0
        self._rows_since_evaluation = 0
        if not self._plan.stops_early or state.step < self._steps_per_epoch:
            return False
        best_loss = math.inf if state.best_loss is None else state.best_loss
        if loss < best_loss * (1 - MIN_RELATIVE_IMPROVEMENT):
            state.stale = 0
        else:
            state.stale += 1
        is_best = loss < best_loss
        if is_best:
            state.best_loss = loss
            state.best_epoch = self._epoch
        return is_best

    def _end_after_divergence(self) -> None:
        """Ends training with the best weights so far, or raises an error if there are none."""
        state = self._state
        if not state.best:
            raise _divergence_error(state.step)
        self._channel.log(
            f"Training has diverged by step {state.step:,}, so it ends with the best weights from "
            "before that."
        )
        state.stale = self._settings.patience  # This makes `_is_done` true.

    def _save_checkpoint(self, *, is_best: bool) -> None:
        """Saves a checkpoint to resume from, and decides how long to wait for the next."""
        started_at = time.monotonic()
        self._state.latest = self._write_checkpoint(with_optimizer=True)
        if is_best:
            self._state.best = self._state.latest
        self._commit_state()
        self._last_saved_at = time.monotonic()
        if not self._plan.checkpoint_seconds:
            interval = CHECKPOINT_INTERVAL_FACTOR * (self._last_saved_at - started_at)
            interval = max(MIN_CHECKPOINT_SECONDS, interval)
            self._checkpoint_interval = min(interval, MAX_CHECKPOINT_SECONDS)

    def _write_checkpoint(self, *, with_optimizer: bool, is_calibrated: bool = False) -> Checkpoint:
        """Writes the current weights to a new folder, which counts only after `_commit_state`."""
        checkpoint = Checkpoint(self._state.samples, files={}, is_calibrated=is_calibrated)
        files = self._trainer.save(checkpoint.folder(self._folder), with_optimizer=with_optimizer)
        return replace(checkpoint, files=files)

    def _commit_state(self) -> None:
        """Writes the training state, and deletes the checkpoints that it no longer refers to."""
        if self._rank == 0:
            write_state(self._folder, self._state)
            in_use = {checkpoint.folder(self._folder) for checkpoint in self._state.checkpoints}
            for folder in set(self._folder.glob(f"{Checkpoint.FOLDER_PREFIX}*")) - in_use:
                shutil.rmtree(folder, ignore_errors=True)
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
        state = self._state
        self._channel.report_progress(state.samples - self._samples_at_start, 1, "validating")
        validation = ((batch, ALL_ROWS) for batch in self._batches(self._plan.validation))
        histogram = self._score(validation, FINE_BINS, weighted=False)
        if not np.isfinite(histogram.sums).all():
            raise _divergence_error(state.step)
        state.metrics = histogram.metrics() | {
            "reliability": histogram.reliability(),
            "epochs": self._epoch,
            "best_epoch": state.best_epoch or self._epoch,
            "samples_per_second": state.samples / state.seconds,
            "training_seconds": state.seconds,
            "ranks": self._world_size,
            "precision": "bfloat16" if self._trainer.uses_bfloat16 else "float32",
            "curve": state.curve,
        }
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
        """Scores this rank's batches, and returns the histogram summed over all ranks.

        An unclicked row also counts for those that `negative_rate` has dropped.
        """
        histogram = MetricHistogram(bin_count)
        for batch, mask in masked_batches:
            logits = self._trainer.predict_logits(batch)
            labels = batch.labels.cpu().numpy()
            weights = None
            if weighted and batch.weights is not None:
                weights = batch.weights.cpu().numpy()[mask]
            if negative_rate < 1:
                factors = np.where(labels[mask] == 1, 1, 1 / negative_rate)
                weights = factors if weights is None else weights * factors
            histogram.add(logits[mask], labels[mask], weights)
        histogram.sums = self._trainer.all_reduce(histogram.sums)
        return histogram


def _divergence_error(step: int) -> DataError:
    return DataError(
        f"Training has diverged: by step {step:,}, the loss is NaN or infinite.\n"
        "Lower --learning-rate and --embedding-learning-rate."
    )

"""The training loop that each rank runs: steps, evaluations, early stopping and checkpoints."""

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
from clickmill.runtime.ranks.rank import Link
from clickmill.training import cuda_graph
from clickmill.training.device_loader import TensorBatch, device_batches
from clickmill.training.graphed_trainer import GraphedTrainer
from clickmill.training.loader import CHUNK_ROWS, Rows, Share, batches
from clickmill.training.metrics import COARSE_BINS, FINE_BINS, Tally
from clickmill.training.plan import Course, Snapshot, read_state, write_state
from clickmill.training.repeated_rows import MAX_SEARCHED_ROWS, unrepeated
from clickmill.training.trainer import Trainer

CONFER_STEPS = 10
"""Ranks agree this often on whether to save or stop. On a GPU, that waits for all queued work."""
GRAPH_CONFER_STEPS = 100
"""A graph's steps are so short that the GPU would otherwise stand idle too often."""
MIN_EVALUATIONS, MAX_EVALUATIONS, STEPS_PER_EVALUATION = 4, 20, 500
"""In an epoch."""
CLEAR_GAIN = 0.0005
"""Of the log loss, relative."""
FIRST_CHECKPOINT_SECONDS, SAVE_INTERVALS, MAX_CHECKPOINT_SECONDS = 3, 30, 1800
"""Checkpoints are thirty times as far apart as one takes, so they cost about 3%."""


class Training:
    def __init__(
        self,
        course: Course,
        folder: Path,
        device: torch.device,
        backend: str,
        share: Share,
        link: Link,
    ) -> None:
        self._course, self._folder, self._share, self._link = course, folder, share, link
        self._device, self._backend = device, backend
        self._settings, self._state = course.shape.settings, read_state(folder)
        self._batch_rows = -(-(self._settings.batch_size or 1) // share.count)
        self._epoch_steps = course.training.steps(self._batch_rows, share.count)
        self._last_step = self._epoch_steps * (self._settings.epochs or 1)
        self._trainer = self._new_trainer()
        is_graphed = isinstance(self._trainer, GraphedTrainer)
        self._confer_steps = GRAPH_CONFER_STEPS if is_graphed else CONFER_STEPS
        holdout = list(batches(course.holdout, course.shape.inputs, self._batch_rows, share))
        is_searched = course.stops_early and course.training.total <= MAX_SEARCHED_ROWS
        all_rows = batches(course.training, course.shape.inputs, CHUNK_ROWS, Share())
        masks = unrepeated(holdout, all_rows if is_searched else [])
        self._holdout = [
            (TensorBatch.of(batch, device), mask)
            for batch, mask in zip(holdout, masks, strict=True)
        ]
        self._rows, self._curve_sums = 0, np.zeros(2)
        self._interval = course.checkpoint_seconds or FIRST_CHECKPOINT_SECONDS
        self._first_samples = self._state.samples

    def run(self) -> bool:
        """False if it was asked to stop."""
        state, course = self._state, self._course
        if state.best and not state.latest:  # Only the validation is left.
            self._finish()
            return True
        self._begin()
        self._report()  # From here on, a short silence means that this rank is lost.
        self._saved_at = self._timed_from = time.monotonic()
        while not self._is_over:
            epoch, first = divmod(state.step, self._epoch_steps)
            seed = self._settings.seed, epoch
            with closing(self._batches(course.training, seed, first)) as stream:
                for batch in stream:
                    self._trainer.learn(batch, state.step)
                    self._rows, state.step = self._rows + len(batch.labels), state.step + 1
                    if (
                        self._is_time_to_evaluate or state.step % self._confer_steps == 0
                    ) and not self._confer():
                        return False
                    if self._is_over:
                        break
        self._finish()
        return True

    def _new_trainer(self) -> Trainer:
        shape, rows = self._course.shape, self._batch_rows
        if self._backend == GPU:
            if self._share.count > 1:
                self._link.say("With several ranks, steps run eagerly, not as a CUDA graph.")
            elif cuda_graph.is_switched_off():
                self._link.say(f"{cuda_graph.SWITCH} is 0, so steps run eagerly.")
            else:
                graph_rows = min(rows, self._course.training.total)
                return GraphedTrainer(shape, self._device, rows, graph_rows)
        return Trainer(shape, self._device, rows, self._backend)

    @property
    def _is_over(self) -> bool:
        return self._state.step >= self._last_step or self._state.stale >= self._settings.patience

    @property
    def _is_time_to_evaluate(self) -> bool:
        count = min(
            max(MIN_EVALUATIONS, self._epoch_steps // STEPS_PER_EVALUATION), MAX_EVALUATIONS
        )
        return self._state.step * count % self._epoch_steps < count

    def _begin(self) -> None:
        state, course = self._state, self._course
        if state.latest:
            self._trainer.load(state.latest.folder(self._folder), with_optimizer=True)
            if state.ranks != self._share.count:  # Each rank's share of the rows is another now.
                before = -(-(self._settings.batch_size or 1) // state.ranks)
                state.step = (
                    state.step // course.training.steps(before, state.ranks) * self._epoch_steps
                )
                self._link.say("The number of ranks has changed, so this epoch's rows start again.")
            self._link.say(
                f"Resuming from the checkpoint, at step {state.step:,} of {self._last_step:,}."
            )
        elif course.parent:
            self._trainer.load(Path(course.parent), with_optimizer=False)
            if self._share.index == 0:  # It may have been written over since the job was planned.
                Model(Path(course.parent)).check()
        else:
            self._trainer.start(course.click_rate)
        state.ranks, self._first_step = self._share.count, state.step

    def _confer(self) -> bool:
        state, is_due = self._state, time.monotonic() - self._saved_at > self._interval
        mine = np.array([self._trainer.take_loss(), self._rows, is_due, self._link.is_stopping])
        loss, rows, due, stopping = self._trainer.total(mine).tolist()
        if not math.isfinite(loss):
            return self._give_up()
        self._curve_sums += loss, rows
        self._rows, state.samples = 0, state.samples + int(rows)
        state.seconds += time.monotonic() - self._timed_from
        is_best = self._is_time_to_evaluate and self._evaluate()
        if (is_best or due or stopping) and not self._is_over:
            self._save(is_best=is_best)
        elif is_best:
            state.best = None  # The weights in memory are the best, and are saved next.
        self._report()
        self._timed_from = time.monotonic()
        return self._is_over or not stopping

    def _report(self) -> None:
        """Of this run alone, so that its speed and the time left are right after a resume."""
        state, steps = self._state, max(1, self._last_step - self._first_step)
        share = (state.step - self._first_step) / steps
        self._link.progress(state.samples - self._first_samples, share, self._note)

    @property
    def _note(self) -> str:
        loss = f", log loss {self._state.curve[-1]['log_loss']:.4f}" if self._state.curve else ""
        return f"epoch {self._state.step / self._epoch_steps:.2f}{loss}"

    def _evaluate(self) -> bool:
        """Whether these weights are the best so far. Each row is seen once before any count."""
        state, found = self._state, self._tally(self._holdout, COARSE_BINS).figures()
        if not math.isfinite(found["log_loss"]):
            return not self._give_up()
        point = {"epoch": state.step / self._epoch_steps, "samples": state.samples}
        point["train_log_loss"] = float(self._curve_sums[0] / self._curve_sums[1])
        state.curve.append(point | {"log_loss": found["log_loss"], "auc": found["auc"]})
        self._curve_sums[:] = 0
        if not self._course.stops_early or state.step < self._epoch_steps:
            return False
        loss, before = found["log_loss"], math.inf if state.best_loss is None else state.best_loss
        state.stale = 0 if loss < before * (1 - CLEAR_GAIN) else state.stale + 1
        if loss < before:
            state.best_loss, state.best_epoch = loss, state.step / self._epoch_steps
        return bool(loss < before)

    def _give_up(self) -> bool:
        """Training ends with the best weights so far, if there are any."""
        state = self._state
        if not state.best:
            raise _diverged(state.step)
        self._link.say(
            f"Training has diverged by step {state.step:,}, and ends with earlier weights."
        )
        state.stale = self._settings.patience
        return True

    def _save(self, *, is_best: bool) -> None:
        began, state = time.monotonic(), self._state
        state.latest = self._snapshot(with_optimizer=True)
        state.best = state.latest if is_best else state.best
        self._commit()
        self._saved_at = time.monotonic()
        suited = max(FIRST_CHECKPOINT_SECONDS, SAVE_INTERVALS * (self._saved_at - began))
        self._interval = self._course.checkpoint_seconds or min(suited, MAX_CHECKPOINT_SECONDS)

    def _snapshot(self, *, with_optimizer: bool) -> Snapshot:
        snapshot = Snapshot(self._state.samples, {})
        files = self._trainer.save(snapshot.folder(self._folder), with_optimizer=with_optimizer)
        return replace(snapshot, files=files)

    def _commit(self) -> None:
        if self._share.index == 0:
            write_state(self._folder, self._state)
            in_use = {each.folder(self._folder) for each in self._state.snapshots}
            for folder in {*self._folder.glob(f"{Snapshot.PREFIX}*")} - in_use:
                shutil.rmtree(folder, ignore_errors=True)
        self._trainer.total(np.zeros(1))  # No rank begins the next snapshot while old ones go.

    def _finish(self) -> None:
        state = self._state
        if state.best:
            self._trainer.load(state.best.folder(self._folder), with_optimizer=False)
        else:
            state.best = self._snapshot(with_optimizer=False)
        state.latest = None
        self._commit()
        self._link.progress(state.samples - self._first_samples, 1, "validating")
        tally = self._tally(
            ((b, slice(None)) for b in self._batches(self._course.validation)), FINE_BINS
        )
        if not np.isfinite(tally.sums).all():
            raise _diverged(state.step)
        state.metrics = tally.figures() | {
            "reliability": tally.reliability(),
            "epochs": state.step / self._epoch_steps,
            "best_epoch": state.best_epoch or state.step / self._epoch_steps,
            "samples_per_second": state.samples / state.seconds,
            "training_seconds": state.seconds,
            "ranks": self._share.count,
            "precision": "bfloat16" if self._trainer.is_mixed else "float32",
            "curve": state.curve,
        }
        self._commit()

    def _batches(
        self, rows: Rows, seed: Sequence[int] | None = None, first_step: int = 0
    ) -> Generator[TensorBatch, None, None]:
        reading = rows, self._course.shape.inputs, self._batch_rows, self._share, seed, first_step
        if self._backend == CPU:
            with closing(batches(*reading)) as stream:
                yield from (TensorBatch.of(batch, self._device) for batch in stream)
        else:
            yield from device_batches(self._device, *reading)

    def _tally(self, stream: Iterable[tuple[TensorBatch, Array | slice]], bins: int) -> Tally:
        tally = Tally(bins)
        for batch, judged in stream:
            tally.add(self._trainer.score(batch)[judged], batch.labels.cpu().numpy()[judged])
        tally.sums = self._trainer.total(tally.sums)
        return tally


def _diverged(step: int) -> DataError:
    return DataError(
        f"Training has diverged: by step {step:,}, the loss is no longer a number.\n"
        "Lower --learning-rate and --embedding-learning-rate."
    )

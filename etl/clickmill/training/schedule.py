"""This module decides when a run evaluates, saves and stops, whatever its strategy is."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clickmill.errors import DataError
from clickmill.training.any_plan import AnyPlan, AnySettings
from clickmill.training.plan import Checkpoint, read_state, write_state

STEPS_PER_EVALUATION = 500
"""The holdout is scored about this often, within the plan's minimum and the maximum below."""
MAX_EVALUATIONS_PER_EPOCH = 20
MIN_RELATIVE_IMPROVEMENT = 0.0005
"""The log loss must fall by more than this fraction to restart early stopping's patience."""
CHECKPOINT_INTERVAL_FACTOR = 30
"""Checkpoints are this many times as far apart as one takes to save, so they cost about 3%."""
MIN_CHECKPOINT_SECONDS = 3
MAX_CHECKPOINT_SECONDS = 1800


def batch_rows_per_rank(settings: AnySettings, world_size: int) -> int:
    """Returns the rows that each of the processes that share a step takes."""
    return math.ceil((settings.batch_size or 1) / world_size)


class Schedule:
    """The state of the run in a folder, and the rules by which it changes."""

    def __init__(
        self, plan: AnyPlan, folder: Path, world_size: int, log: Callable[[str], None]
    ) -> None:
        """Reads the state. `world_size` is the number of processes that share each step."""
        self._plan = plan
        self._folder = folder
        self._world_size = world_size
        self._log = log
        self._settings = plan.shape.settings
        self.state = read_state(folder)
        self.steps_per_epoch = self._count_steps(world_size)
        self._max_steps = self.steps_per_epoch * (self._settings.epochs or 1)
        self._checkpoint_interval = plan.checkpoint_seconds or MIN_CHECKPOINT_SECONDS
        self._last_saved_at = time.monotonic()
        self._step_at_start = self.state.step
        self._samples_at_start = self.state.samples
        self._loss_since_evaluation = 0.0
        self._rows_since_evaluation = 0

    @property
    def is_trained(self) -> bool:
        """Returns whether an earlier process has taken the last step, and kept the best weights."""
        return self.state.best is not None and self.state.latest is None

    @property
    def is_done(self) -> bool:
        """Returns whether all epochs have run, or early stopping has run out of patience."""
        return self.state.step >= self._max_steps or self.state.stale >= self._settings.patience

    @property
    def epoch(self) -> float:
        """Returns the number of epochs completed, with the fraction of the current one."""
        return self.state.step / self.steps_per_epoch

    @property
    def is_evaluation_due(self) -> bool:
        """Returns whether the last step completed one of the epoch's equal evaluation intervals."""
        return self._intervals_before(self.state.step) > self._intervals_before(self.state.step - 1)

    @property
    def next_evaluation_step(self) -> int:
        """Returns the next number of steps at which an evaluation is due."""
        intervals = self._intervals_before(self.state.step) + 1
        return -(-intervals * self.steps_per_epoch // self._evaluations_per_epoch)

    @property
    def is_checkpoint_due(self) -> bool:
        """Returns whether the interval since the last checkpoint has passed."""
        return time.monotonic() - self._last_saved_at > self._checkpoint_interval

    def begin(self) -> None:
        """Marks the start of this process's steps, once the weights are loaded."""
        state = self.state
        if state.latest:
            if state.ranks != self._world_size:
                # The rows are now divided differently, so the position within the epoch is lost.
                state.step = state.step // self._count_steps(state.ranks) * self.steps_per_epoch
                self._log("The number of ranks has changed, so the current epoch starts again.")
            self._log(
                f"Resuming from the checkpoint, at step {state.step:,} of {self._max_steps:,}."
            )
        state.ranks = self._world_size
        self._step_at_start = state.step
        self._last_saved_at = time.monotonic()

    def progress(self, uncounted_rows: int = 0) -> tuple[int, float, str]:
        """Returns the rows, the fraction done and a status, since this process started.

        Leaving out the work before a resume keeps the displayed speed and remaining time right.
        """
        state = self.state
        planned_steps = max(1, self._max_steps - self._step_at_start)
        status = f"epoch {self.epoch:.2f}"
        if state.curve:
            status += f", log loss {state.curve[-1]['log_loss']:.4f}"
        rows = state.samples + uncounted_rows - self._samples_at_start
        return rows, (state.step - self._step_at_start) / planned_steps, status

    def add_steps(self, loss: float, row_count: int, seconds: float) -> bool:
        """Counts some steps' rows and their summed loss. Returns False if training has diverged."""
        if not math.isfinite(loss):
            self._end_after_divergence()
            return False
        self._loss_since_evaluation += loss
        self._rows_since_evaluation += row_count
        self.state.samples += row_count
        self.state.seconds += seconds
        return True

    def add_evaluation(self, metrics: dict[str, Any]) -> bool:
        """Extends the learning curve and updates early stopping.

        Returns whether the current weights are the best so far. No weights count as the best until
        the first epoch has ended, so that the model has seen every row.
        """
        state = self.state
        loss: float = metrics["log_loss"]
        if not math.isfinite(loss):
            self._end_after_divergence()
            return False
        state.curve.append(
            {
                "epoch": self.epoch,
                "samples": state.samples,
                "train_log_loss": self._loss_since_evaluation / self._rows_since_evaluation,
                "log_loss": loss,
            }
            | {name: metrics[name] for name in ("auc", "accuracy") if name in metrics}
        )
        self._loss_since_evaluation = 0.0
        self._rows_since_evaluation = 0
        if not self._plan.stops_early or state.step < self.steps_per_epoch:
            return False
        best_loss = math.inf if state.best_loss is None else state.best_loss
        if loss < best_loss * (1 - MIN_RELATIVE_IMPROVEMENT):
            state.stale = 0
        else:
            state.stale += 1
        is_best = loss < best_loss
        if is_best:
            state.best_loss = loss
            state.best_epoch = self.epoch
        return is_best

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Times a checkpoint, and decides from that how long to wait for the next."""
        started_at = time.monotonic()
        yield
        self._last_saved_at = time.monotonic()
        if not self._plan.checkpoint_seconds:
            interval = CHECKPOINT_INTERVAL_FACTOR * (self._last_saved_at - started_at)
            interval = max(MIN_CHECKPOINT_SECONDS, interval)
            self._checkpoint_interval = min(interval, MAX_CHECKPOINT_SECONDS)

    def commit(self) -> None:
        """Writes the state, and deletes the checkpoints that it no longer refers to."""
        write_state(self._folder, self.state)
        in_use = {checkpoint.folder(self._folder) for checkpoint in self.state.checkpoints}
        for folder in set(self._folder.glob(f"{Checkpoint.FOLDER_PREFIX}*")) - in_use:
            shutil.rmtree(folder, ignore_errors=True)

    def finish(self, validation: dict[str, Any], rank_count: int) -> None:
        """Puts the final metrics in the state, which still has to be committed."""
        state = self.state
        if not math.isfinite(validation["log_loss"]):
            raise _divergence_error(state.step)
        state.metrics = validation | {
            "epochs": self.epoch,
            "best_epoch": state.best_epoch or self.epoch,
            "samples_per_second": state.samples / state.seconds,
            "training_seconds": state.seconds,
            "ranks": rank_count,
            "precision": "bfloat16" if state.uses_bfloat16 else "float32",
            "curve": state.curve,
        }

    @property
    def _evaluations_per_epoch(self) -> int:
        count = self.steps_per_epoch // STEPS_PER_EVALUATION
        return min(max(self._plan.min_evaluations_per_epoch, count), MAX_EVALUATIONS_PER_EPOCH)

    def _intervals_before(self, step: int) -> int:
        return step * self._evaluations_per_epoch // self.steps_per_epoch

    def _count_steps(self, world_size: int) -> int:
        batch_rows = batch_rows_per_rank(self._settings, world_size)
        return self._plan.step_count(batch_rows, world_size)

    def _end_after_divergence(self) -> None:
        """Ends training with the best weights so far, or raises an error if there are none."""
        state = self.state
        if not state.best:
            raise _divergence_error(state.step)
        self._log(
            f"Training has diverged by step {state.step:,}, so it ends with the best weights from "
            "before that."
        )
        state.stale = self._settings.patience  # This makes `is_done` true.


def _divergence_error(step: int) -> DataError:
    return DataError(
        f"Training has diverged: by step {step:,}, the loss is NaN or infinite.\n"
        "Lower --learning-rate and --embedding-learning-rate."
    )

"""This module directs a run with parameter servers, from the job's own process.

Training goes in *rounds*. A round ends where the holdout is to be scored, or sooner if a checkpoint
is due. At its end, every step before `state.step` has been taken and every gradient has been
applied, so the servers hold a consistent model.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import ResourceError
from clickmill.models.stored import Model
from clickmill.runtime.members.launchers import Launcher
from clickmill.runtime.members.roster import Roster
from clickmill.runtime.progress import Progress, Stage
from clickmill.storage.files import FileFingerprint, concat_fingerprints
from clickmill.training.loader import EpochPartition, host_batches
from clickmill.training.metrics import COARSE_BINS, FINE_BINS, MetricHistogram
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.placement import set_aside_count
from clickmill.training.parameter_servers.settings import ServerSettings
from clickmill.training.parameter_servers.team import Team, TeamLostError
from clickmill.training.plan import Checkpoint, read_plan, read_state
from clickmill.training.repeated_rows import holdout_masks
from clickmill.training.row_selection import RowSelection
from clickmill.training.schedule import Schedule

MEMBER_MODULE = "clickmill.training.parameter_servers.program"
MAX_LEASE_STEPS = 200
"""A trainer pushes all its gradients when a lease ends. A lost one repeats at most these steps."""
LOCK_STEP_LEASE_STEPS = 20
"""In lock step, a lease only decides how soon progress is shown and a checkpoint can be taken."""
MAX_SCORED_ROWS = 4_000_000
"""A lease on scoring has at most this many rows."""
MAX_RESTARTS = 5
"""The run ends if the team is lost more often than this between two checkpoints."""
_NO_MASK = np.empty(0, np.bool_)


def train_with_servers(
    launcher: Launcher, settings: ServerSettings, folder: Path, logs: Path, progress: Progress
) -> None:
    """Completes the plan in `folder`. After a loss, it starts again from the last checkpoint."""
    # A restart waits for a lost server's worker, because no other one has memory for its rows.
    site_count = min(settings.server_count, set_aside_count(launcher.sites()))
    roster = Roster(launcher, MEMBER_MODULE, messages.ToCoordinator, logs)
    restarts, checkpoint_step = 0, read_state(folder).step
    with closing(roster), progress.stage("train", [1]) as stage:
        while True:
            try:
                with ExitStack() as stack:
                    team = Team(roster, launcher, settings, folder, progress.info, site_count)
                    team.start(stack)
                    Coordinator(team, settings, folder, progress, stage).run()
                stage.note = ""
                return
            except TeamLostError as error:
                roster.dismiss_all()
                step = read_state(folder).step
                restarts, checkpoint_step = (restarts if step == checkpoint_step else 0) + 1, step
                if restarts > MAX_RESTARTS:
                    raise ResourceError(
                        f"{error} That has happened {restarts} times without progress.\n"
                        "The same command resumes from the last checkpoint."
                    ) from None
                progress.warn(f"{error} Training goes on from the last checkpoint.")


class Coordinator:
    """The training loop of one team."""

    def __init__(
        self, team: Team, settings: ServerSettings, folder: Path, progress: Progress, stage: Stage
    ) -> None:
        self._team = team
        self._settings = settings
        self._folder = folder
        self._stage = stage
        self._plan = read_plan(folder)
        self._schedule = Schedule(self._plan, folder, team.world_size, progress.info)
        self._state = self._schedule.state
        self._round_started_at = time.monotonic()

    def run(self) -> None:
        """Trains and validates the model, as `TrainingLoop.run` does."""
        state, plan = self._state, self._plan
        if not self._schedule.is_trained:
            self._load(state.latest, with_optimizer=True)
            if plan.parent and not state.latest:  # It may have been overwritten since the planning.
                Model(Path(plan.parent)).check()
            self._schedule.begin()
            while not self._schedule.is_done:
                self._train_round()
        if state.best:
            self._load(state.best, with_optimizer=False)
        else:
            state.best = self._save(Checkpoint(state.samples, {}), with_optimizer=False)
        state.latest = None
        self._schedule.commit()
        calibration = plan.calibration
        if not calibration and self._settings.has_cache and plan.stops_early:
            # Trainers with caches make the same corrections to frequent rows, which adds a bias.
            calibration = [plan.holdout]
        if calibration and not state.best.is_calibrated:
            histogram = self._score(calibration, FINE_BINS, weighted=True)
            shift = messages.ShiftBias(histogram.calibrating_shift(plan.click_rate))
            self._team.ask([*self._team.servers, *self._team.dense_holders], shift)
            calibrated = Checkpoint(state.samples, {}, is_calibrated=True)
            state.best = self._save(calibrated, with_optimizer=False)
            self._schedule.commit()
        self._stage.note = "validating"
        histogram = self._score([plan.validation], FINE_BINS, weighted=False)
        self._schedule.finish(histogram, max(1, len(self._team.trainers)))
        assert state.metrics
        state.metrics |= {
            "strategy": self._settings.strategy,
            "servers": self._settings.server_count,
            "embedding_bytes": state.embedding_bytes,
            "cache_hit_rate": state.cache_hits / max(1, state.look_ups),
        }
        self._schedule.commit()

    def _train_round(self) -> None:
        schedule, state = self._schedule, self._state
        loss = 0.0
        row_count = 0
        for answer in self._run_leases(self._round_leases()):
            loss += answer.loss
            row_count += answer.rows
            state.uses_bfloat16 = answer.uses_bfloat16
            self._count_traffic(answer.traffic)
            rows, fraction_done, self._stage.note = schedule.progress(row_count)
            self._stage.update(0, rows, fraction_done)
        if not schedule.add_steps(loss, row_count, time.monotonic() - self._round_started_at):
            return
        is_best = False
        if schedule.is_evaluation_due:
            histogram = self._score(
                [self._plan.holdout],
                COARSE_BINS,
                schedule.holdout_negative_rate,
                self._holdout_mask,
            )
            is_best = schedule.add_evaluation(histogram)
        if schedule.is_done:
            if is_best:
                state.best = None  # The weights that the servers hold are then saved.
        elif is_best or schedule.is_checkpoint_due:
            with schedule.saving():
                state.latest = self._save(Checkpoint(state.samples, {}), with_optimizer=True)
                state.best = state.latest if is_best else state.best
                schedule.commit()

    def _run_leases(self, leases: Iterator[messages.Train]) -> Iterator[messages.Trained]:
        if self._settings.is_lock_step:
            for lease in leases:
                yield from self._team.ask(self._team.trainers, lease)
        else:
            yield from (answer for _, answer in self._team.share(leases))

    def _round_leases(self) -> Iterator[messages.Train]:
        """Yields the leases up to the next evaluation or checkpoint, and advances `state.step`.

        The clock starts with the first, so it leaves out the wait for the first trainer.
        """
        schedule, state = self._schedule, self._state
        self._round_started_at = time.monotonic()
        round_end = schedule.next_evaluation_step
        lease_steps = LOCK_STEP_LEASE_STEPS
        if not self._settings.is_lock_step:
            trainer_count = max(1, len(self._team.trainers))
            leases_each = math.ceil((round_end - state.step) / (trainer_count * MAX_LEASE_STEPS))
            lease_steps = math.ceil((round_end - state.step) / (trainer_count * leases_each))
        for number in itertools.count(1):
            start, state.step = state.step, min(state.step + lease_steps, round_end)
            is_whole_turn = self._settings.is_lock_step or number >= len(self._team.trainers)
            is_last = state.step == round_end or (is_whole_turn and schedule.is_checkpoint_due)
            flushes = is_last or not self._settings.is_lock_step
            yield messages.Train(start, state.step, flushes)
            if is_last:
                return

    @cached_property
    def _holdout_mask(self) -> Array:
        plan = self._plan
        rows = plan.holdout.row_count
        holdout = host_batches(plan.holdout, plan.shape.inputs, rows, EpochPartition())
        masks = holdout_masks(plan, holdout)
        return np.concatenate(masks) if masks else _NO_MASK

    def _score(
        self,
        selections: Sequence[RowSelection],
        bin_count: int,
        negative_rate: float = 1,
        mask: Array = _NO_MASK,
        *,
        weighted: bool = True,
    ) -> MetricHistogram:
        """Divides the rows among the trainers, and returns the histogram of all."""

        def leases() -> Iterator[messages.Score]:
            for rows in selections:
                total = rows.row_count
                size = min(math.ceil(total / max(1, len(self._team.trainers))), MAX_SCORED_ROWS)
                for start in range(0, total, size):
                    share, counted = rows.between(start, start + size), mask[start : start + size]
                    yield messages.Score(share, bin_count, weighted, negative_rate, counted)

        histogram = MetricHistogram(bin_count)
        for _, answer in self._team.share(leases()):
            histogram.sums[:, answer.bins] += answer.sums
            self._count_traffic(answer.traffic)
        return histogram

    def _count_traffic(self, traffic: messages.Traffic) -> None:
        self._state.embedding_bytes += traffic.embedding_bytes
        self._state.cache_hits += traffic.cache_hits
        self._state.look_ups += traffic.look_ups

    def _load(self, checkpoint: Checkpoint | None, *, with_optimizer: bool) -> None:
        folder = str(checkpoint.folder(self._folder)) if checkpoint else None
        holders = [*self._team.servers, *self._team.dense_holders]
        self._team.ask(holders, messages.Load(folder, with_optimizer))

    def _save(self, checkpoint: Checkpoint, *, with_optimizer: bool) -> Checkpoint:
        """Has each server write its rows, and returns the checkpoint with its fingerprints."""
        folder = checkpoint.folder(self._folder)
        folder.mkdir(exist_ok=True)
        writers = [*self._team.servers, *self._team.dense_holders[:1]]
        answers = self._team.ask(writers, messages.Save(str(folder), with_optimizer))
        files = {name: file for answer in answers for name, file in answer.files.items()}
        for name in answers[0].sections:
            sections = np.concatenate([each.sections[name] for each in answers if each.sections])
            in_order = (FileFingerprint(*row[1:]) for row in sorted(sections.tolist()))
            files[name] = reduce(concat_fingerprints, in_order)
        return replace(checkpoint, files=files)

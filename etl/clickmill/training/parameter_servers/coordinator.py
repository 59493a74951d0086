"""This module directs a run with parameter servers, from the job's own process.

Training goes in *rounds*. A round ends where the holdout is to be scored, or sooner if a checkpoint
is due. At its end, every step before `state.step` has been taken and every gradient has been
applied, so the servers hold a consistent model.
"""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from clickmill.arrays import Array
from clickmill.errors import ResourceError, WorkspaceError
from clickmill.runtime.members.launchers import Launcher
from clickmill.runtime.members.member import Message
from clickmill.runtime.members.roster import Roster
from clickmill.runtime.members.sites import Site
from clickmill.runtime.progress import Progress, Stage
from clickmill.storage.files import FileFingerprint, concat_fingerprints
from clickmill.training.any_plan import AnyPlan, read_any_plan
from clickmill.training.parameter_servers import messages
from clickmill.training.parameter_servers.placement import set_aside_count
from clickmill.training.parameter_servers.settings import ServerSettings
from clickmill.training.parameter_servers.team import Team, TeamLostError
from clickmill.training.plan import Checkpoint, damaged_files, read_state
from clickmill.training.schedule import Schedule

MEMBER_MODULE = "clickmill.training.parameter_servers.program"
MAX_LEASE_STEPS = 200
"""A trainer pushes all its gradients when a lease ends. A lost one repeats at most these steps."""
LOCK_STEP_LEASE_STEPS = 20
"""In lock step, a lease only decides how soon progress is shown and a checkpoint can be taken."""
MAX_RESTARTS = 5
"""The run ends if the team is lost more often than this between two checkpoints."""

Plan = TypeVar("Plan", bound=AnyPlan)


def train_with_servers(
    coordinator_type: type["Coordinator[Any]"],
    launcher: Launcher,
    settings: ServerSettings,
    folder: Path,
    logs: Path,
    progress: Progress,
    fits_in_memory: Callable[[Sequence[Site]], bool],
) -> None:
    """Completes the plan in `folder`. After a loss, it starts again from the last checkpoint.

    A restart waits for a lost server's worker, unless the other such workers can hold its rows.
    """
    site_count = min(settings.server_count, set_aside_count(launcher.sites()))

    def has_server_room(sites: Sequence[Site]) -> bool:
        count = set_aside_count(sites)
        return count >= site_count or (count > 0 and fits_in_memory(sites))

    roster = Roster(launcher, MEMBER_MODULE, messages.ToCoordinator, logs)
    plan = read_any_plan(folder)
    restarts, checkpoint_step = 0, read_state(folder).step
    with closing(roster), progress.stage("train", [1]) as stage:
        while True:
            try:
                with ExitStack() as stack:
                    team = Team(roster, launcher, settings, folder, progress.info, has_server_room)
                    team.start(stack)
                    coordinator_type(team, settings, plan, folder, progress, stage).run()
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
                if damaged := damaged_files(folder):
                    raise WorkspaceError(
                        f"{error} The last checkpoint's {damaged[0]} is missing or damaged.\n"
                        "The same command trains from the start."
                    ) from None
                progress.warn(f"{error} Training goes on from the last checkpoint.")


class Coordinator(ABC, Generic[Plan]):
    """The training loop of one team. A subclass says how its kind of model is scored."""

    def __init__(
        self,
        team: Team,
        settings: ServerSettings,
        plan: Plan,
        folder: Path,
        progress: Progress,
        stage: Stage,
    ) -> None:
        self._team = team
        self._settings = settings
        self._folder = folder
        self._stage = stage
        self._plan = plan
        self._schedule = Schedule(self._plan, folder, team.world_size, progress.info)
        self._state = self._schedule.state
        self._round_started_at = time.monotonic()

    def run(self) -> None:
        """Trains and validates the model, as `TrainingLoop.run` does."""
        state = self._state
        if not self._schedule.is_trained:
            self._load(state.latest, with_optimizer=True)
            self._schedule.begin()
            while not self._schedule.is_done:
                self._train_round()
        if state.best:
            self._load(state.best, with_optimizer=False)
        else:
            state.best = self._save(Checkpoint(state.samples, {}), with_optimizer=False)
        state.latest = None
        self._schedule.commit()
        self._stage.note = "validating"
        self._schedule.finish(self._finish(), max(1, len(self._team.trainers)))
        assert state.metrics
        if self._settings.server_count:
            state.metrics |= {
                "strategy": self._settings.strategy,
                "servers": self._settings.server_count,
                "embedding_bytes": state.embedding_bytes,
                "cache_hit_rate": state.cache_hits / max(1, state.look_ups),
            }
        self._schedule.commit()

    @abstractmethod
    def _score_holdout(self) -> dict[str, Any]:
        """Returns the holdout's metrics under the current weights."""

    @abstractmethod
    def _finish(self) -> dict[str, Any]:
        """Does the last work with the best weights, and returns the validation metrics."""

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
            is_best = schedule.add_evaluation(self._score_holdout())
        if schedule.is_done:
            if is_best:
                state.best = None  # The weights that the servers hold are then saved.
        elif is_best or schedule.is_checkpoint_due:
            with schedule.saving():
                state.latest = self._save(Checkpoint(state.samples, {}), with_optimizer=True)
                state.best = state.latest if is_best else state.best
                schedule.commit()

    def _run_leases(self, groups: Iterator[list[messages.Train]]) -> Iterator[messages.Trained]:
        if self._settings.is_lock_step:
            for [lease] in groups:
                yield from self._team.ask(self._team.trainers, lease)
        else:
            yield from (answer for _, answer in self._team.share(groups))

    def _round_leases(self) -> Iterator[list[messages.Train]]:
        """Yields the leases up to the next evaluation or checkpoint, and advances `state.step`.

        They come in groups, with a lease for each part. The clock starts with the first group, so
        it leaves out the wait for the first trainer.
        """
        schedule, state = self._schedule, self._state
        self._round_started_at = time.monotonic()
        round_end = schedule.next_evaluation_step
        lease_steps, part_count = LOCK_STEP_LEASE_STEPS, 1
        if not self._settings.is_lock_step:
            part_count = self._plan.part_count
            group_count = math.ceil(max(1, len(self._team.trainers)) / part_count)
            steps = round_end - state.step
            turn_count = math.ceil(steps / (group_count * part_count * MAX_LEASE_STEPS))
            lease_steps = math.ceil(steps / (group_count * turn_count))
        for number in itertools.count(1):
            start, state.step = state.step, min(state.step + lease_steps, round_end)
            lease_count = number * part_count
            is_whole_turn = self._settings.is_lock_step or lease_count >= len(self._team.trainers)
            is_last = state.step == round_end or (is_whole_turn and schedule.is_checkpoint_due)
            flushes = is_last or not self._settings.is_lock_step
            yield [
                messages.Train(
                    first,
                    state.step,
                    flushes,
                    first % schedule.steps_per_epoch % part_count,
                    part_count,
                )
                for first in range(start, min(start + part_count, state.step))
            ]
            if is_last:
                return

    def _share_scoring(self, leases: Iterable[Message], sums: Array | None = None) -> None:
        """Hands out leases that change no weight, and adds the answers' sums to `sums`."""
        for _, answer in self._team.share([lease] for lease in leases):
            if sums is not None:
                sums[:, answer.bins] += answer.sums
            self._count_traffic(answer.traffic)

    def _divide(self, count: int, max_size: int) -> list[tuple[int, int]]:
        """Cuts `range(count)` into a range for each trainer, or into more if those are too long."""
        size = max(1, min(math.ceil(count / max(1, len(self._team.trainers))), max_size))
        return [(start, min(start + size, count)) for start in range(0, count, size)]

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

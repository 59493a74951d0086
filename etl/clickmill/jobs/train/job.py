"""`train`: plans a run, has ranks carry it out, and publishes the model."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from clickmill.arrays import KEY_SPACE
from clickmill.backends import GPU
from clickmill.errors import ResourceError, WorkspaceError, require_extra
from clickmill.jobs.command import Invocation
from clickmill.jobs.holdout.overlap import refuse_overlap
from clickmill.jobs.holdout.refit import FittedRows, Refit, fits_on_validation
from clickmill.jobs.holdout.split import PreparedDays, table_of_days
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.prepared_rows import find_prepared
from clickmill.jobs.requirements import bytes_in, check_disk
from clickmill.jobs.session import Session
from clickmill.jobs.train.from_model import check_validation_is_new, learned_days
from clickmill.jobs.train.options import TrainOptions
from clickmill.jobs.train.result import TrainResult
from clickmill.jobs.train.row_order import count_clicks, gathered_copy, shuffled_copy
from clickmill.jobs.train.rows import divide, hold_out, require_labels, rows_of, sample_of
from clickmill.jobs.train.settings import given_settings, suited_settings
from clickmill.models import stored
from clickmill.models.publishing import publish_version
from clickmill.models.settings import MAX_HOLDOUT_ROWS, SHAPE_SETTINGS
from clickmill.models.shape import ModelInputs, ModelShape
from clickmill.models.stored import EMBEDDINGS_FILE, NETWORK_FILE, Model, ModelMetadata
from clickmill.models.versions import find_model
from clickmill.runtime.backend_choice import ON_HOST_NOTE
from clickmill.runtime.ranks.coordinator import Nodes, ProcessGroup
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.storage import documents
from clickmill.storage.files import find_intact_files, write_file
from clickmill.storage.tensors import FLOAT32_BYTES
from clickmill.training.loader import Rows
from clickmill.training.plan import (
    HOLDOUT_FILE,
    PLAN_FILE,
    STATE_FILE,
    TrainingPlan,
    TrainingState,
    read_state,
)
from clickmill.transform.metadata import check_files
from clickmill.units import format_bytes, format_count, format_names
from clickmill.workspace.layout import MODELS, TRANSFORM
from clickmill.workspace.work_directory import WorkDirectory

RANK_MODULE = "clickmill.training.rank"
RANK_BYTES = 500_000_000
"""torch, and the loader's windows."""
GPU_LOADER_BYTES = 600_000_000
"""A rank on the GPU backend also has two pinned windows, and decodes on several threads."""
MLPERF_PRESETS = "mlperf-dlrm", "mlperf-dcnv2"
"""MLPerf validates on the first half of a day, so with these, --valid-rows takes the first rows."""
_SMALLER = "lower --embedding-dim or --max-table-rows, or prepare with a higher --min-count"


def execute(invocation: Invocation[TrainOptions]) -> TrainResult:
    """Trains a model, and publishes a new version. Training has no use for a Dask client."""
    with open_session(replace(invocation, client=None)) as session:
        return Training(session).run(invocation.nodes or Nodes())


@dataclass(frozen=True)
class _RunRows:
    """The rows of a run, under the Transform that it really uses."""

    fitted: FittedRows
    shape: ModelShape
    training: Rows
    """These include the holdout."""
    validation: Rows
    transform_saw_validation: bool

    @property
    def learned_rows(self) -> int:
        return self.training.total - (self.shape.settings.holdout_rows or 0)


class Training:
    """Plans a run. Whatever can be refused without reading rows is refused here."""

    def __init__(self, session: Session[TrainOptions]) -> None:
        require_extra("train", "torch")
        self._session, options = session, session.options
        self._models = session.layout.root / MODELS
        self._prepared = find_prepared(session)
        require_labels(self._prepared)
        self._parent = self._find_parent()
        # This refuses a recipe that gives no ids.
        ModelInputs.from_transform(
            self._parent.transform_metadata if self._parent else self._prepared.fit
        )
        settings = given_settings(options, self._parent)
        self._suited = [
            n
            for n, v in msgspec.structs.asdict(settings).items()
            if v is None and n not in SHAPE_SETTINGS
        ]
        self._known = PreparedDays(session.workspace, self._prepared)
        self._seen = learned_days(self._parent, self._known) if self._parent else set()
        table = self._prepared.table
        self._division, self._valid_days = divide(table, options, self._seen, settings.seed)
        self._known.refuse_copies(self._division)
        self._parents_fit_saw_validation = self._check_parent(settings.seed)
        draw, days = self._division.draw, self._division.train_days
        rows = draw.sizes[0] if draw else table_of_days(table, days).rows
        self._settings = suited_settings(settings, rows)
        inherited = self._parent and self._parent.folder.parent
        is_ours = inherited and inherited.parent == self._models
        self._name = options.name or (inherited.name if inherited and is_ours else settings.model)

    def run(self, nodes: Nodes) -> TrainResult:
        session = self._session
        session.workspace.check_folders([f"{MODELS}/{self._name}"])
        self._mention_days()
        with session.job("train") as work_dir, _on_threads(session) as local:
            gang = ProcessGroup(session.options.select(RuntimeOptions).runtime_settings(), nodes)
            backend = gang.node_resources[0].backend
            given = self._parent.folder / TRANSFORM if self._parent else None
            refit = Refit(local, self._prepared, self._known, self._division, given)
            rows = self._provide_rows(local, refit)
            key = self._key(rows)
            folder = session.layout.state / "training" / f"{self._name}-{key}"
            if not self._checked_state(folder).metrics:
                self._check_room(rows.shape, gang, folder)
                course = self._course(local, work_dir, rows, folder)
                self._announce(course, gang)
                write_file(folder / PLAN_FILE, [documents.encode(course)])
                gang.run(RANK_MODULE, folder, session.run_folder, session.progress, "train")
                if len(gang.node_resources) > 1 and not self._checked_state(folder).metrics:
                    raise WorkspaceError(
                        "The weights that several nodes wrote to one file do not read back.\n"
                        "Put the workspace on a filesystem that allows that, such as Lustre."
                    )
            for sentence in _fallbacks(gang):
                session.fall_back(sentence)
            session.workspace.check_lease()
            version, metrics = self._publish(rows, folder, backend)
            refit.keep()
            refit.clear("train")
        for other in folder.parent.glob(f"{self._name}-{'?' * len(key)}/{STATE_FILE}"):
            session.progress.info(
                f"{other.parent} holds another unfinished run, until you delete it."
            )
        names = "auc", "log_loss", "calibration", "best_epoch", "samples_per_second", "ranks"
        return TrainResult(
            **{
                name: getattr(metrics, name)
                for name in (*names, "transform_saw_validation", "synthetic")
            },
            rows=metrics.train_rows,
            days=tuple(self._division.train_days),
            valid_rows=metrics.rows,
            model=self._settings.model,
            name=self._name,
            version=int(version.name),
            path=version,
            backend=backend,
            fallbacks=session.fallbacks["train"],
            reused=False,
            seconds=session.seconds["train"],
        )

    def _find_parent(self) -> Model | None:
        if self._session.options.from_model is None:
            return None
        parent = find_model(self._models, self._session.options.from_model).check()
        check_files(
            parent.folder / TRANSFORM,
            parent.transform_metadata,
            list(parent.transform_metadata.files),
        )
        return parent

    def _check_parent(self, seed: int) -> bool:
        """Returns whether the continued model's Transform saw the validation rows, as it may."""
        if not self._parent:
            return False
        return check_validation_is_new(
            self._parent,
            self._known,
            self._valid_days,
            self._session.options.valid_fraction,
            seed,
            may_be_fitted=fits_on_validation(
                self._session.workspace, self._parent.transform_metadata
            ),
        )

    def _mention_days(self) -> None:
        division, say = self._division, self._session.progress.info
        tests = [day for day in division.held_out_days if day not in self._valid_days]
        if tests and self._session.options.train_days is None:
            say(f"{format_names(tests)}: kept for testing. Only --train-days trains on such a day.")
        if {*division.train_days} <= self._seen:
            say("No training day is new to the model, so it learns from the same ones again.")

    def _provide_rows(self, local: Session, refit: Refit) -> _RunRows:
        """Settles the Transform, and with it the files to read and the model's shape."""
        division, options = self._division, self._session.options
        if refit.is_needed:
            local.runtime.capacity(max(file.rows for file in self._prepared.table.files))
        trained = {*division.train_days, *self._seen}
        refuse_overlap(local, self._prepared, self._known, trained, self._valid_days)
        fitted = refit.provide("train")
        saw_validation = self._parents_fit_saw_validation
        if not self._parent and not refit.is_needed:
            saw_validation = not {*refit.seen_days}.isdisjoint(self._valid_days)
        table = fitted.prepared.table
        if division.draw:
            training, validation = rows_of(table, division.train_days, division.draw)
        else:
            [training] = rows_of(table, division.train_days)
            [validation] = rows_of(table, self._valid_days)
        count = options.valid_rows or validation.total
        if options.preset in MLPERF_PRESETS:
            validation = validation.between(0, count)
        else:
            validation = sample_of(validation, count, self._settings.seed)
        shape = ModelShape(ModelInputs.from_transform(fitted.prepared.fit), self._settings)
        return _RunRows(fitted, shape, training, validation, saw_validation)

    def _course(
        self, local: Session, work_dir: WorkDirectory, rows: _RunRows, folder: Path
    ) -> TrainingPlan:
        prepared, seed, draw = rows.fitted.prepared, self._settings.seed, self._division.draw
        table, training = table_of_days(prepared.table, self._division.train_days), rows.training
        counts = count_clicks(local, table, draw)
        if counts.needs_shuffling:
            key = self._key(rows)
            training = shuffled_copy(local, work_dir, key, table, prepared.columns, draw, seed)
        training, holdout = hold_out(training, self._settings.holdout_rows or 0, seed)
        curve = holdout if holdout.total else sample_of(rows.validation, MAX_HOLDOUT_ROWS, seed)
        return TrainingPlan(
            shape=rows.shape,
            training=training,
            holdout=gathered_copy(local, curve, prepared.columns, folder / HOLDOUT_FILE),
            stops_early=bool(holdout.total),
            validation=rows.validation,
            click_rate=(int(counts.clicks.sum()) + 1) / (int(counts.rows.sum()) + 2),
            parent=str(self._parent.folder) if self._parent else None,
            checkpoint_seconds=self._session.options.checkpoint_seconds,
        )

    def _key(self, rows: _RunRows) -> str:
        """Returns a digest of all that a checkpoint depends on, wherever the workspace lies."""
        parent, day_keys = self._parent and self._parent.identity, rows.fitted.prepared.day_keys
        days = [day_keys[day] for day in (*self._division.train_days, *self._valid_days)]
        totals = [rows.learned_rows, rows.validation.total]
        return documents.digest(self._settings, days, totals, parent)

    def _checked_state(self, folder: Path) -> TrainingState:
        state = read_state(folder)
        file_fingerprints = {
            snapshot.folder(folder) / name: file_fingerprint
            for snapshot in state.checkpoints
            for name, file_fingerprint in snapshot.files.items()
        }
        if damaged := file_fingerprints.keys() - find_intact_files(file_fingerprints).keys():
            self._session.progress.warn(
                f"{min(damaged)} is gone or damaged, so training starts anew."
            )
            shutil.rmtree(folder)
            return TrainingState()
        return state

    def _check_room(self, shape: ModelShape, gang: ProcessGroup, folder: Path) -> None:
        first = 0
        row_bytes = (
            FLOAT32_BYTES * shape.width * (1 + (shape.settings.embedding_optimizer == "adagrad"))
        )
        owners = list(
            zip(shape.table_ranks(gang.world_size), shape.table_rows.tolist(), strict=True)
        )
        for offer in gang.node_resources:
            rows = sum(rows for rank, rows in owners if 0 <= rank - first < offer.rank_count)
            rank_bytes = RANK_BYTES + (GPU_LOADER_BYTES if offer.backend == GPU else 0)
            needed = offer.rank_count * rank_bytes + rows * row_bytes * (not offer.gpus)
            limit, first = (
                min(offer.memory, self._session.options.memory_limit or offer.memory),
                first + offer.rank_count,
            )
            if needed > limit or shape.matrix_shape[0] >= KEY_SPACE:
                raise ResourceError(
                    f"With {rows:,} embedding rows, {offer.node} would need "
                    f"{format_bytes(needed)} of memory, and the limit is {format_bytes(limit)}.\n"
                    f"Use more nodes or memory, {_SMALLER}."
                )
        # The best weights, the last checkpoint, and the one that is being written.
        needed = (2 + bool(shape.settings.holdout_rows)) * shape.matrix_shape[0] * row_bytes
        check_disk(
            "train", folder, needed - bytes_in(folder), f"Make room for checkpoints, or {_SMALLER}."
        )

    def _announce(self, course: TrainingPlan, gang: ProcessGroup) -> None:
        settings, held = self._settings, self._settings.holdout_rows
        has_gpus = bool(gang.node_resources[0].gpus)
        self._session.progress.info(
            f"{settings.model}: {course.shape.matrix_shape[0]:,} embedding rows, batches of "
            f"{settings.batch_size:,}, at most {format_count(settings.epochs or 0, 'epoch')}, "
            f"{format_count(gang.world_size, 'rank')} on the {'GPU' if has_gpus else 'CPU'}\n"
            f"{course.training.total:,} rows train, "
            f"{f'{held:,} decide when to stop, ' * bool(held)}"
            f"and {course.validation.total:,} validate"
        )

    def _publish(
        self, rows: _RunRows, folder: Path, backend: str
    ) -> tuple[Path, stored.TrainingMetrics]:
        state, fit, division = read_state(folder), rows.fitted.prepared.fit, self._division
        assert state.best
        assert state.metrics
        synthetic = self._prepared.table.synthetic
        metrics = stored.TrainingMetrics(
            **state.metrics,
            curve_rows="holdout" if self._settings.holdout_rows else "validation",
            model=self._settings.model,
            backend=backend,
            train_rows=rows.learned_rows,
            train_days=division.train_days,
            valid_days=self._valid_days,
            valid_fraction=self._session.options.valid_fraction,
            transform_saw_validation=rows.transform_saw_validation,
            model_saw_validation=False,
            synthetic=synthetic,
        )
        files = {name: state.best.files[name] for name in (NETWORK_FILE, EMBEDDINGS_FILE)}
        contents = {name: day.key for name, day in self._known.counted.items()}
        days = {contents.get(name, name): name for name in division.train_days}
        card = ModelMetadata(
            stored.FORMAT,
            self._settings,
            fit.fingerprint,
            self._suited,
            (self._parent.metadata.days if self._parent else {}) | days,
            synthetic,
            files,
        )
        transform = rows.fitted.transform, fit
        version = publish_version(
            self._models / self._name, card, state.best.folder(folder), transform, metrics
        )
        shutil.rmtree(folder)
        with suppress(OSError):  # Another unfinished run is in it.
            folder.parent.rmdir()
        return version, metrics


@contextmanager
def _on_threads(session: Session[TrainOptions]) -> Iterator[Session]:
    """Yields a session whose tasks run in this process. `--workers` and `--gpus` are the ranks'."""
    settings = RuntimeSettings(memory_limit=session.options.memory_limit)
    with closing(Runtime(settings, session.progress)) as runtime:
        runtime.prefer_threads()
        yield Session(session.workspace, runtime, session.progress, session.options)


def _fallbacks(gang: ProcessGroup) -> Iterator[str]:
    if gang.node_resources[0].backend != GPU:
        return
    if not gang.node_resources[0].gpus:
        yield ON_HOST_NOTE
    if gang.world_size > 1:
        yield "With several ranks, the training step ran without a CUDA graph."

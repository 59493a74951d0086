"""`train`: plans a run, has ranks carry it out, and publishes the model."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from clickmill.backends import GPU
from clickmill.errors import DataError, ResourceError, UsageError, WorkspaceError, require_extra
from clickmill.jobs.planning import bytes_in, check_disk
from clickmill.jobs.results import TrainResult
from clickmill.jobs.session import Session
from clickmill.jobs.table import find_prepared
from clickmill.jobs.train_rows import divide, hold_out, require_labels
from clickmill.models import stored
from clickmill.models.course import COURSE, STATE, Course, State, read_state
from clickmill.models.publishing import publish_version
from clickmill.models.settings import MOST_HOLDOUT_ROWS, SIZES, Settings, parse_settings, presets
from clickmill.models.shape import Inputs, Shape
from clickmill.models.stored import EMBEDDINGS, NETWORK, Card, Model
from clickmill.models.versions import find_model
from clickmill.runtime.choice import ON_HOST_NOTE
from clickmill.runtime.gang.leading import Gang, Nodes
from clickmill.runtime.settings import RuntimeSettings
from clickmill.schema import KEY_SPACE
from clickmill.storage import documents, toml
from clickmill.storage.files import intact, write_file
from clickmill.storage.tensors import CELL_BYTES
from clickmill.units import format_bytes, format_count, format_names
from clickmill.workspace.layout import MODELS, TRANSFORM

RANK_MODULE = "clickmill.models.rank"
RANK_BYTES = 500_000_000
"""torch, and the loader's windows."""
GPU_LOADER_BYTES = 600_000_000
"""A rank on the GPU backend also has two pinned windows, and decodes on several threads."""
_SMALLER = "lower --embedding-dim or --max-table-rows, or prepare with a higher --min-count"


class Training:
    def __init__(self, session: Session) -> None:
        require_extra("train", "torch")
        self._session, options = session, session.options
        self._models = session.layout.root / MODELS
        self._prepared = find_prepared(session)
        require_labels(self._prepared)
        inputs, self._parent = Inputs.of(self._prepared.fit), self._find_parent()
        settings = _settings(options, self._parent)
        self._suited = [
            n for n, v in msgspec.structs.asdict(settings).items() if v is None and n not in SIZES
        ]
        self._learned = self._parent.card.days if self._parent else {}
        self._contents = {day.name: day.key for day in session.workspace.manifest.counted}
        self._seen = [name for name, key in self._contents.items() if key in self._learned]
        self._division = divide(self._prepared.table, options, self._seen, settings.seed)
        self._shape = Shape(inputs, settings.suited_to(self._division.training.total))
        inherited = self._parent and self._parent.folder.parent
        is_ours = inherited and inherited.parent == self._models
        self._name = options.get("name") or (
            inherited.name if inherited and is_ours else settings.model
        )

    def run(self, nodes: Nodes) -> TrainResult:
        session, course = self._session, self._course()
        session.workspace.check_folders([f"{MODELS}/{self._name}"])
        for caution in self._cautions():
            session.progress.warn(caution)
        folder = session.layout.state / "training" / f"{self._name}-{self._key(course)}"
        with session.job("train"):
            gang = Gang(RuntimeSettings.of(session.options), nodes)
            backend = gang.offers[0].backend
            if not self._checked_state(folder).metrics:
                self._check_room(gang, folder)
                self._announce(course, gang)
                write_file(folder / COURSE, [documents.encode(course)])
                gang.run(RANK_MODULE, folder, session.run_folder, session.progress, "train")
                if len(gang.offers) > 1 and not self._checked_state(folder).metrics:
                    raise WorkspaceError(
                        "The weights that several nodes wrote to one file do not read back.\n"
                        "Put the workspace on a filesystem that allows that, such as Lustre."
                    )
            for sentence in _fallbacks(gang):
                session.fall_back(sentence)
            session.workspace.check_lease()
            version, metrics = self._publish(course, folder, backend)
        for other in folder.parent.glob(f"{self._name}-{'?' * len(self._key(course))}/{STATE}"):
            session.progress.say(
                f"{other.parent} holds another unfinished run, until you delete it."
            )
        names = "auc", "log_loss", "calibration", "best_epoch", "samples_per_second", "ranks"
        return TrainResult(
            **{
                name: getattr(metrics, name)
                for name in (*names, "transform_saw_validation", "synthetic")
            },
            rows=course.training.total,
            days=tuple(self._division.train_days),
            valid_rows=metrics.rows,
            model=self._shape.settings.model,
            name=self._name,
            version=int(version.name),
            path=version,
            backend=backend,
            fallbacks=session.fallbacks["train"],
            reused=False,
            seconds=session.seconds["train"],
        )

    def _find_parent(self) -> Model | None:
        if "from_model" not in self._session.options:
            return None
        parent = find_model(self._models, self._session.options["from_model"]).check()
        if parent.card.transform != self._prepared.fit.fingerprint:
            raise DataError(
                f"The rows were prepared by another fit than the model in {parent.folder}, so "
                f"their ids mean other values.\nRun `clickmill prepare --transform "
                f"{parent.folder / TRANSFORM}` first."
            )
        return parent

    def _course(self) -> Course:
        division, days = self._division, self._session.workspace.manifest.counted
        training, holdout = hold_out(division.training, self._shape.settings.holdout_rows or 0)
        counted = [day for day in days if day.name in division.train_days]
        return Course(
            shape=self._shape,
            training=training,
            holdout=holdout if holdout.total else division.validation.between(0, MOST_HOLDOUT_ROWS),
            stops_early=bool(holdout.total),
            validation=division.validation,
            click_rate=(sum(d.clicks for d in counted) + 1) / (sum(d.rows for d in counted) + 2),
            parent=str(self._parent.folder) if self._parent else None,
            checkpoint_seconds=self._session.options.get("checkpoint_seconds"),
        )

    def _key(self, course: Course) -> str:
        """Of all that a checkpoint depends on, wherever the workspace lies."""
        division, parent = self._division, self._parent and self._parent.identity
        days = [
            self._prepared.day_keys[day] for day in (*division.train_days, *division.valid_days)
        ]
        totals = [rows.total for rows in (course.training, course.validation)]
        return documents.digest(self._shape.settings, days, totals, parent)

    def _checked_state(self, folder: Path) -> State:
        state = read_state(folder)
        stamps = {
            snapshot.folder(folder) / name: stamp
            for snapshot in state.snapshots
            for name, stamp in snapshot.files.items()
        }
        if damaged := stamps.keys() - intact(stamps).keys():
            self._session.progress.warn(
                f"{min(damaged)} is gone or damaged, so training starts anew."
            )
            shutil.rmtree(folder)
            return State()
        return state

    def _check_room(self, gang: Gang, folder: Path) -> None:
        shape, first = self._shape, 0
        row_bytes = (
            CELL_BYTES * shape.width * (1 + (shape.settings.embedding_optimizer == "adagrad"))
        )
        owners = list(zip(shape.owners(gang.size), shape.table_rows.tolist(), strict=True))
        for offer in gang.offers:
            rows = sum(rows for rank, rows in owners if 0 <= rank - first < offer.members)
            rank_bytes = RANK_BYTES + (GPU_LOADER_BYTES if offer.backend == GPU else 0)
            needed = offer.members * rank_bytes + rows * row_bytes * (not offer.gpus)
            limit, first = (
                min(offer.memory, self._session.options.get("memory_limit", offer.memory)),
                first + offer.members,
            )
            if needed > limit or shape.matrix[0] >= KEY_SPACE:
                raise ResourceError(
                    f"With {rows:,} embedding rows, {offer.node} would need "
                    f"{format_bytes(needed)} of memory, and the limit is {format_bytes(limit)}.\n"
                    f"Use more nodes or memory, {_SMALLER}."
                )
        # The best weights, the last checkpoint, and the one that is being written.
        needed = (2 + bool(shape.settings.holdout_rows)) * shape.matrix[0] * row_bytes
        check_disk(
            "train", folder, needed - bytes_in(folder), f"Make room for checkpoints, or {_SMALLER}."
        )

    def _announce(self, course: Course, gang: Gang) -> None:
        settings, held = self._shape.settings, self._shape.settings.holdout_rows
        has_gpus = bool(gang.offers[0].gpus)
        self._session.progress.say(
            f"{settings.model}: {self._shape.matrix[0]:,} embedding rows, batches of "
            f"{settings.batch_size:,}, at most {format_count(settings.epochs or 0, 'epoch')}, "
            f"{format_count(gang.size, 'rank')} on the {'GPU' if has_gpus else 'CPU'}\n"
            f"{course.training.total:,} rows train, "
            f"{f'{held:,} decide when to stop, ' * bool(held)}"
            f"and {course.validation.total:,} validate"
        )

    @property
    def _fitted_on_validation(self) -> list[str]:
        return [day for day in self._division.valid_days if day in self._prepared.fit.fit_days]

    def _cautions(self) -> Iterator[str]:
        division, is_drawn = self._division, "valid_fraction" in self._session.options
        if self._fitted_on_validation:
            yield (
                "The Transform was fitted on the validation rows too "
                f"({format_names(self._fitted_on_validation)}), so the metrics may flatter the "
                f"model a little.{' `prepare --fit-days` avoids that.' * (not is_drawn)}"
            )
        if known := [day for day in division.valid_days if day in self._seen]:
            yield f"The model has learned from {format_names(known)}, so the metrics flatter it."
        if self._seen and {*division.train_days} <= {*self._seen}:
            yield "No training day is new to the model, so it learns from the same ones again."

    def _publish(self, course: Course, folder: Path, backend: str) -> tuple[Path, stored.Metrics]:
        state, fit, division = read_state(folder), self._prepared.fit, self._division
        assert state.best
        assert state.metrics
        synthetic = self._prepared.table.synthetic
        metrics = stored.Metrics(
            **state.metrics,
            curve_rows="holdout" if course.stops_early else "validation",
            model=self._shape.settings.model,
            backend=backend,
            train_rows=course.training.total,
            train_days=division.train_days,
            valid_days=division.valid_days,
            valid_fraction=self._session.options.get("valid_fraction"),
            transform_saw_validation=bool(self._fitted_on_validation),
            model_saw_validation=bool({*self._seen} & {*division.valid_days}),
            synthetic=synthetic,
        )
        files = {name: state.best.files[name] for name in (NETWORK, EMBEDDINGS)}
        days = self._learned | {
            self._contents.get(name, name): name for name in division.train_days
        }
        card = Card(
            stored.FORMAT,
            self._shape.settings,
            fit.fingerprint,
            self._suited,
            days,
            synthetic,
            files,
        )
        transform = self._session.layout.root / TRANSFORM, fit
        version = publish_version(
            self._models / self._name, card, state.best.folder(folder), transform, metrics
        )
        shutil.rmtree(folder)
        with suppress(OSError):  # Another unfinished run is in it.
            folder.parent.rmdir()
        return version, metrics


def _fallbacks(gang: Gang) -> Iterator[str]:
    if gang.offers[0].backend != GPU:
        return
    if not gang.offers[0].gpus:
        yield ON_HOST_NOTE
    if gang.size > 1:
        yield "With several ranks, the training step ran without a CUDA graph."


def _settings(options: Mapping[str, Any], parent: Model | None) -> Settings:
    """Flags stand above a file, a file above a preset, and that above the model to continue."""
    values: dict[str, Any] = {}
    if "preset" in options:
        values |= parse_settings(presets()[options["preset"]], options["preset"])
    if "config" in options:
        values |= parse_settings(toml.read_text(Path(options["config"])), options["config"])
    values |= {name: options[name] for name in Settings.__struct_fields__ if name in options}
    if parent is None:
        if "model" not in values:
            raise UsageError("--model is needed: lr, fm, wdl, deepfm, dcn, dcnv2 or dlrm.")
        return Settings(**values)
    before = parent.card.settings
    for name in SIZES:
        if values.get(name, getattr(before, name)) != getattr(before, name):
            raise UsageError(
                f"--from continues a model whose {name} is {getattr(before, name)}, and that "
                "cannot change.\nLeave it out, or train a new model."
            )
    return msgspec.structs.replace(before, **dict.fromkeys(parent.card.suited) | values)

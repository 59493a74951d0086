"""`models` lists each model's versions with their states and scores, after deleting any old ones.

It does not take the workspace's lease, so training can go on.
"""

import time
from dataclasses import replace
from pathlib import Path

from clickmill.errors import ClickmillError, translate_os_errors
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import workspace_root
from clickmill.jobs.list_models.options import ListModelsOptions
from clickmill.jobs.list_models.pruning import prune
from clickmill.jobs.list_models.result import ListModelsResult, ModelVersion
from clickmill.jobs.requirements import bytes_in
from clickmill.models import versions
from clickmill.models.states import read_states
from clickmill.models.stored import Model, read_metrics
from clickmill.runtime.progress import Progress
from clickmill.workspace.layout import MODELS


def execute(invocation: Invocation[ListModelsOptions]) -> ListModelsResult:
    """Applies --keep to each model, and describes the versions that are left."""
    options = invocation.options
    with translate_os_errors():
        started_at = time.monotonic()
        progress = Progress(quiet=options.quiet)
        models_folder = workspace_root(invocation.base_dir) / MODELS
        names = versions.list_models(models_folder)
        if options.model is not None:
            if options.model not in names:
                raise versions.unknown_model_error(models_folder, options.model)
            names = [options.model]

        deleted: dict[str, int] = {}
        listed = {}
        for name in names:
            if options.keep is not None:
                sizes = prune(models_folder / name, options.keep)
                deleted |= {f"{name}/{number}": size for number, size in sizes.items()}
            states = read_states(models_folder / name)
            for number in states.existing:
                folder = models_folder / name / str(number)
                listed[f"{name}/{number}"] = _describe(folder, states.state_of(number), progress)
        return ListModelsResult(
            models=listed,
            deleted=tuple(deleted),
            freed_bytes=sum(deleted.values()),
            reused=False,
            seconds=time.monotonic() - started_at,
        )


def _describe(folder: Path, state: str, progress: Progress) -> ModelVersion:
    version = ModelVersion(
        name=folder.parent.name,
        version=int(folder.name),
        state=state,
        path=folder,
        bytes=bytes_in(folder),
    )
    try:
        metadata, metrics = Model(folder).metadata, read_metrics(folder)
    except (ClickmillError, OSError) as error:
        progress.warn(str(error).replace("\n", " "))
        return version
    return replace(
        version,
        model=metrics.model,
        seed=metadata.settings.seed,
        excluded=metadata.excluded,
        auc=metrics.auc,
        log_loss=metrics.log_loss,
        calibration=metrics.calibration,
        valid_rows=metrics.rows,
        train_days=tuple(metrics.train_days),
        valid_days=tuple(metrics.valid_days),
        held_back=metrics.gate is not None and not metrics.gate.passed,
        comparison=metrics.gate.summary if metrics.gate else None,
    )

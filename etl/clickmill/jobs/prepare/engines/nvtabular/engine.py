"""`prepare --engine nvtabular`: NVTabular fits and applies the recipe to the rows that we read."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from clickmill.backends import CPU, GPU
from clickmill.backends.gpu.environment import VISIBLE_DEVICES
from clickmill.errors import DataError, ResourceError
from clickmill.jobs.prepare.engines.nvtabular import environment, tasks
from clickmill.jobs.prepare.engines.nvtabular.process import Script
from clickmill.jobs.prepare.options import PrepareOptions
from clickmill.jobs.scan.count import Part, Stager
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session, Step
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.backend_choice import check_gpus_visible
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.storage.files import fingerprint_file
from clickmill.transform.metadata import TransformMetadata
from clickmill.transform.steps import Learned
from clickmill.transform.vocabulary import vocabulary_files
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

STD_MARGIN = 0.01


class Nvtabular:
    def __init__(
        self, session: Session[PrepareOptions], work_dir: WorkDirectory, stager: Stager
    ) -> None:
        self._session, self._work_dir, self._stager = session, work_dir, stager
        self._folder = work_dir.scratch / "nvtabular"
        self._schema = session.workspace.manifest.schema
        self._script: Script | None = None
        self.backend = CPU

    def announce(self, *, has_work: bool) -> None:
        """An environment that does not work, or has no GPU, must not show after the reading."""
        progress, wants_gpu = self._session.progress, self._session.options.backend == GPU
        if has_work or wants_gpu:
            self.start()
        (progress.warn if wants_gpu else progress.info)(
            "The engine is NVTabular, so clickmill's own steps in this command run on the CPU."
        )

    def start(self) -> Script:
        if self._script:
            return self._script
        session, options, runtime = self._session, self._session.options, self._session.runtime
        log, gpus = session.run_folder / "nvtabular.log", options.gpus
        python, variables = options.nvtabular_python, dict(os.environ)
        check_gpus_visible(gpus)
        if not python and options.backend == GPU:
            raise _no_gpu("the environment that clickmill builds for it is for the CPU")
        if not python:
            python = str(environment.built_python(log, session.progress.info))
            variables = environment.own_variables()
        variables |= {VISIBLE_DEVICES: ",".join(gpus)} if isinstance(gpus, tuple) else {}
        self._folder.mkdir(parents=True, exist_ok=True)
        script = self._script = Script(python, variables, self._folder, log)
        script.order(
            dense=self._schema.dense,
            backend=options.backend,
            gpus=gpus if isinstance(gpus, int) else None,
            workers=runtime.capacity().slots if runtime.is_local else allocated_cores(),
            memory_limit=runtime.memory_limit,
            scratch="dask",
        )
        found = script.answer()
        self.backend = GPU if found["on_gpu"] else CPU
        if options.backend == GPU and self.backend != GPU:
            raise _no_gpu(f"NVTabular finds no GPU or no cuDF under {python}")
        session.progress.info(f"NVTabular {found['version']} runs on the {self.backend.upper()}.")
        return script

    def close(self) -> None:
        if self._script:
            self._script.close()

    def fit(self, sources: Sequence[DayState], min_count: int, key: str) -> tuple[Any, Path]:
        """NVTabular's means and deviations, and the folder of its categories."""
        journal, step = self._work_dir.journal, digest("nvtabular", key)
        if not (task_result := journal.finished_results([step]).get(step)):
            parts = self._raw_parts(
                [
                    (source, (split, part))
                    for source in sources
                    for split, sizes in enumerate(source.counted.parts)
                    for part in range(len(sizes))
                ]
            )
            script, folder = self.start(), self._emptied("fit")
            days = [source.counted for source in sources]
            # Categorify cannot fit a column that has no value at all.
            filled = [c for c in self._schema.categorical if any(d.nulls[c] < d.rows for d in days)]
            with self._session.progress.stage("NVTabular's fit", []):
                script.order(
                    order="fit", parts=parts, min_count=min_count, folder=folder, categorical=filled
                )
                moments = script.answer()
            files = (self._folder / folder).rglob("*.parquet")
            task_result = TaskResult({path: fingerprint_file(path) for path in files}, moments)
            journal.record(step, task_result)
        return task_result.details, self._folder / "fit"

    def write(
        self,
        description: TransformMetadata,
        transform: Path,
        metadata: Mapping[str, str],
        outputs: Sequence[tuple[DayState, Part, Path]],
    ) -> Iterator[tuple[int, TaskResult]]:
        """Each output's index and receipt, as they are finished."""
        if not outputs:
            return
        parts, script = self._raw_parts([output[:2] for output in outputs]), self.start()
        rows = [source.counted.parts[split][part] for source, (split, part), _ in outputs]
        for folder in {path.parent for *_, path in outputs}:
            folder.mkdir(parents=True, exist_ok=True)
        with self._session.progress.stage("NVTabular's transform", rows) as stage:
            for labelled in dict.fromkeys(source.labelled for source, *_ in outputs):
                chosen = [at for at, output in enumerate(outputs) if output[0].labelled == labelled]
                script.order(
                    **self._applying(description, transform, labelled=labelled),
                    parts=[parts[index] for index in chosen],
                    outputs=[outputs[index][2] for index in chosen],
                    metadata=metadata,
                )
                for _ in chosen:
                    index = chosen[script.answer()["written"]]
                    stage.update(index, rows[index], 1)
                    yield (
                        index,
                        TaskResult({outputs[index][2]: fingerprint_file(outputs[index][2])}),
                    )
                    parts[index].unlink()

    def _applying(
        self, fit: TransformMetadata, transform: Path, *, labelled: bool
    ) -> dict[str, Any]:
        names = self._schema.fields(labelled=labelled)
        return {
            "order": "apply",
            "folder": self._emptied(f"apply-{labelled}".lower()),
            "label": self._schema.label,
            "columns": [
                (name, "float32" if name in self._schema.dense else "int32") for name in names
            ],
            "means": {name: scale["mean"] for name, scale in fit.dense.items()},
            "stds": {name: scale["std"] or 0 for name, scale in fit.dense.items()},
            "vocabularies": {
                name: transform / vocabulary_files(name)[0] for name in fit.categorical
            },
        }

    def _emptied(self, name: str) -> str:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        (self._folder / name).mkdir()
        return name

    def _raw_parts(self, wanted: Sequence[tuple[DayState, Part]]) -> list[Path]:
        keys = [digest("raw", s.day.name, s.counted.key, s.counted.parts, p) for s, p in wanted]
        paths = [self._folder / f"{key}.parquet" for key in keys]
        done = self._work_dir.journal.finished_results(keys)
        pending = [index for index, key in enumerate(keys) if key not in done]
        staged = self._stager.staged([wanted[index] for index in pending])
        steps = [
            Step(keys[index], Task(partial(tasks.write_raw_part, part, paths[index], self._schema)))
            for index, part in zip(pending, staged, strict=True)
        ]
        self._session.perform(
            self._work_dir.journal, "convert", steps, lambda at, _: staged[at].unlink(True)
        )
        return paths


def _no_gpu(why: str) -> ResourceError:
    return ResourceError(
        f"The GPU backend was asked for, the engine is NVTabular, and {why}.\nName the Python of a "
        "Merlin container with --nvtabular-python, or use --backend cpu or --engine native."
    )


def checked_scale(column: str, moments: Any, exact: Learned) -> Learned:
    """NVTabular takes logarithms and sums in float32, so it finds a spread where there is none."""
    mean, std = moments["means"][column], moments["stds"][column]
    if not exact["std"]:
        return exact
    if not math.isclose(std or 0, exact["std"], rel_tol=STD_MARGIN):
        raise DataError(
            f"Column {column} is too nearly constant for NVTabular's float32: it finds a deviation "
            f"of {std or 0:.3g}, and the exact one is {exact['std']:.3g}.\nUse --engine native."
        )
    return {"mean": mean, "std": std}

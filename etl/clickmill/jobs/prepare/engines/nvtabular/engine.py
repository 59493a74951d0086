"""Implements `Engine` with NVTabular, which works on the rows that clickmill has read."""

import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from clickmill.backends import CPU, GPU
from clickmill.backends.gpu.environment import VISIBLE_DEVICES
from clickmill.errors import DataError, ResourceError, UsageError
from clickmill.jobs.prepare.engines.base import Engine, FitRequest, PendingFile
from clickmill.jobs.prepare.engines.nvtabular import environment, tasks
from clickmill.jobs.prepare.engines.nvtabular.exchange import categories_file
from clickmill.jobs.prepare.engines.nvtabular.process import ScriptProcess
from clickmill.jobs.prepare.options import NVTABULAR, PrepareOptions
from clickmill.jobs.prepare.tasks import FittedColumn, fit_column
from clickmill.jobs.scan.count import Stager
from clickmill.jobs.scan.day_state import DayPart
from clickmill.jobs.scan.staging import ParquetTarget
from clickmill.jobs.session import Session, Step
from clickmill.runtime.allocation import allocated_cores
from clickmill.runtime.backend_choice import check_gpus_visible
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.storage.documents import digest
from clickmill.storage.files import fingerprint_file
from clickmill.transform.recipe import DEFAULT
from clickmill.transform.steps import Learned
from clickmill.transform.vocabulary import vocabulary_files
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

EXTRA_SCRATCH_BYTES_PER_CELL = 0.25
"""How much larger NVTabular's input files are than the staged parts that they replace."""
STD_TOLERANCE = 0.01
"""The largest relative error that is accepted in a standard deviation from NVTabular."""
FIT_FOLDER = "fit"
"""The folder, within the engine's scratch folder, in which Categorify leaves its files."""


@dataclass(frozen=True)
class _Moments:
    """What NVTabular's Normalize found. The task journal stores it under these field names."""

    means: dict[str, float]
    stds: dict[str, float | None]
    """The standard deviation of each dense column, which is None for a single row."""


class NvtabularEngine(Engine):
    """The engine behind --engine nvtabular. It sends commands to script.py in a child process."""

    cache_key_tags = (NVTABULAR,)

    def __init__(
        self, session: Session[PrepareOptions], work_dir: WorkDirectory, stager: Stager
    ) -> None:
        super().__init__(session, work_dir, stager)
        self._folder = work_dir.scratch / "nvtabular"
        self._schema = session.workspace.manifest.schema
        self._script: ScriptProcess | None = None
        self._backend = CPU

    @classmethod
    def check_schema(cls, schema: Schema) -> None:
        if schema.log:
            raise UsageError(
                "--engine nvtabular prepares only Criteo's logs.\nUse --engine native."
            )

    @classmethod
    def check_recipe(cls, name: str) -> None:
        if name != DEFAULT:
            raise UsageError(
                "--engine nvtabular knows only the default recipe, and the current recipe is "
                f"{name}.\nUse --engine native, or --recipe default."
            )

    @classmethod
    def extra_scratch_bytes(cls, schema: Schema, row_count: int) -> int:
        return schema.row_bytes(EXTRA_SCRATCH_BYTES_PER_CELL) * row_count

    @property
    def backend(self) -> str:
        return self._backend

    def start(self, *, has_work: bool) -> None:
        gpu_was_requested = self.session.options.backend == GPU
        if has_work or gpu_was_requested:
            self._running_script()
        message = (
            "The engine is NVTabular, so clickmill's own steps in this command run on the CPU."
        )
        if gpu_was_requested:
            self.session.progress.warn(message)
        else:
            self.session.progress.info(message)

    def close(self) -> None:
        if self._script:
            self._script.close()

    def fit(self, request: FitRequest) -> TaskResult:
        """Fits with NVTabular, and converts what it found into clickmill's format.

        The dense columns are also fitted to the exact counts, as a check on NVTabular's figures.
        """
        moments = self._fit_workflow(request)
        calls = {}
        for fit in request.columns:
            if fit.categorical:
                categories = categories_file(self._folder / FIT_FOLDER, fit.column)
                calls[fit.column] = partial(tasks.import_vocabulary, categories, fit, request.rows)
            else:
                calls[fit.column] = partial(fit_column, fit)
        task_result = self._run_column_tasks(request, calls)

        details = dict(task_result.details)
        for column in (fit.column for fit in request.columns if fit.dense):
            exact = FittedColumn.from_json(details[column])
            learned = _checked_scale(column, moments, exact.learned)
            details[column] = replace(exact, learned=learned).to_json()
        return replace(task_result, details=details)

    def write(self, files: Mapping[str, PendingFile]) -> dict[str, TaskResult]:
        if not files:
            return {}
        keys = list(files)
        pending = list(files.values())
        input_paths = self._convert_parts([file.part for file in pending])
        script = self._running_script()
        for folder in {file.staged_path.parent for file in pending}:
            folder.mkdir(parents=True, exist_ok=True)

        task_results = {}
        row_counts = [file.part.rows for file in pending]
        with self.session.progress.stage("NVTabular's transform", row_counts) as stage:
            for index in self._apply_workflow(script, pending, input_paths):
                stage.update(index, row_counts[index], 1)
                path = pending[index].staged_path
                task_result = TaskResult({path: fingerprint_file(path)})
                self.session.workspace.check_lease()
                self.work_dir.journal.record(keys[index], task_result)
                self.session.workspace.start_flushing([path])
                task_results[keys[index]] = task_result
                input_paths[index].unlink()
        return task_results

    def _running_script(self) -> ScriptProcess:
        """Returns the script's process. The first call starts it, and learns its backend."""
        if self._script:
            return self._script
        options = self.session.options
        runtime = self.session.runtime
        log_path = self.session.run_folder / "nvtabular.log"
        python, variables = self._choose_interpreter(log_path)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._script = ScriptProcess(python, variables, self._folder, log_path)
        self._script.send(
            dense=self._schema.dense,
            backend=options.backend,
            gpus=options.gpus if isinstance(options.gpus, int) else None,
            workers=runtime.capacity().slots if runtime.is_local else allocated_cores(),
            memory_limit=runtime.memory_limit,
            scratch="dask",
        )
        reply = self._script.receive()
        self._backend = GPU if reply["on_gpu"] else CPU
        if options.backend == GPU and self._backend != GPU:
            raise _no_gpu_error(f"NVTabular finds no GPU or no cuDF under {python}")
        self.session.progress.info(
            f"NVTabular {reply['version']} runs on the {self._backend.upper()}."
        )
        return self._script

    def _choose_interpreter(self, log_path: Path) -> tuple[str, dict[str, str]]:
        """Returns the Python to run the script with, and its environment variables."""
        options = self.session.options
        check_gpus_visible(options.gpus)
        if options.nvtabular_python:
            python = options.nvtabular_python
            variables = dict(os.environ)
        elif options.backend == GPU:
            raise _no_gpu_error("the environment that clickmill builds for it is for the CPU")
        else:
            python = str(environment.built_python(log_path, self.session.progress.info))
            variables = environment.isolated_variables()
        if isinstance(options.gpus, tuple):
            variables[VISIBLE_DEVICES] = ",".join(options.gpus)
        return python, variables

    def _fit_workflow(self, request: FitRequest) -> _Moments:
        """Runs NVTabular's fit, unless an earlier run did. The categories go to `FIT_FOLDER`."""
        journal = self.work_dir.journal
        key = digest("nvtabular", request.key)
        if finished := journal.finished_results([key]):
            return msgspec.convert(finished[key].details, _Moments)

        input_paths = self._convert_parts([part for state in request.days for part in state.parts])
        script = self._running_script()
        self._make_empty_folder(FIT_FOLDER)
        days = [state.counted for state in request.days]
        # Categorify cannot fit a column that has no value at all.
        columns_with_values = [
            column
            for column in self._schema.categorical
            if any(day.nulls[column] < day.rows for day in days)
        ]
        with self.session.progress.stage("NVTabular's fit", []):
            script.send(
                command="fit",
                parts=input_paths,
                min_count=request.min_count,
                folder=FIT_FOLDER,
                categorical=columns_with_values,
            )
            moments = msgspec.convert(script.receive(), _Moments)
        paths = (self._folder / FIT_FOLDER).rglob("*.parquet")
        files = {path: fingerprint_file(path) for path in paths}
        journal.record(key, TaskResult(files, asdict(moments)))
        return moments

    def _apply_workflow(
        self, script: ScriptProcess, files: Sequence[PendingFile], input_paths: Sequence[Path]
    ) -> Iterator[int]:
        """Has NVTabular write the files, and yields the index of each as soon as it is finished."""
        # A workflow has fixed columns, so parts with and without labels need one each.
        for labelled in dict.fromkeys(file.part.state.labelled for file in files):
            indices = [i for i, file in enumerate(files) if file.part.state.labelled == labelled]
            folder = f"apply-{labelled}".lower()
            self._make_empty_folder(folder)
            script.send(
                command="apply",
                folder=folder,
                parts=[input_paths[index] for index in indices],
                outputs=[files[index].staged_path for index in indices],
                **self._describe_target(files[indices[0]].target, labelled=labelled),
            )
            for _ in indices:
                yield indices[script.receive()["written"]]

    def _describe_target(self, target: ParquetTarget, *, labelled: bool) -> dict[str, Any]:
        """Returns the fields of an "apply" message that describe the transform and the output."""
        transform = target.transform
        return {
            "label": self._schema.label,
            "columns": [
                (name, "float32" if name in self._schema.dense else "int32")
                for name in self._schema.fields(labelled=labelled)
            ],
            "means": {name: scale["mean"] for name, scale in transform.dense.items()},
            "stds": {name: scale["std"] or 0 for name, scale in transform.dense.items()},
            "vocabularies": {
                name: target.transform_folder / vocabulary_files(name)[0]
                for name in transform.categorical
            },
            "metadata": target.file_metadata,
        }

    def _convert_parts(self, parts: Sequence[DayPart]) -> list[Path]:
        """Returns a Parquet file of each part's raw values, which replaces its staged file."""
        journal = self.work_dir.journal
        keys = [_input_file_key(part) for part in parts]
        paths = [self._folder / f"{key}.parquet" for key in keys]
        finished = journal.finished_results(keys)
        pending = [index for index, key in enumerate(keys) if key not in finished]
        staged_paths = self.stager.ensure_staged([parts[index] for index in pending])
        steps = []
        for index, staged_path in zip(pending, staged_paths, strict=True):
            call = partial(tasks.write_raw_part, staged_path, paths[index], self._schema)
            steps.append(Step(keys[index], Task(call)))

        def delete_staged_part(step_index: int, _: TaskResult) -> None:
            staged_paths[step_index].unlink(missing_ok=True)

        self.session.perform(journal, "convert", steps, delete_staged_part)
        return paths

    def _make_empty_folder(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        (self._folder / name).mkdir()


def _input_file_key(part: DayPart) -> str:
    day = part.state.counted
    position = part.split_index, part.part_index
    return digest("raw", part.state.day.name, day.key, day.parts, position)


def _checked_scale(column: str, moments: _Moments, exact: Learned) -> Learned:
    """Returns NVTabular's mean and standard deviation, after comparing them with the exact ones.

    NVTabular takes logarithms and sums in float32, so it finds a spread even in a constant column.
    Such a column gets the exact values instead.
    """
    if not exact["std"]:
        return exact
    std = moments.stds[column] or 0
    if not math.isclose(std, exact["std"], rel_tol=STD_TOLERANCE):
        raise DataError(
            f"Column {column} is too nearly constant for NVTabular's float32: it finds a deviation "
            f"of {std:.3g}, and the exact one is {exact['std']:.3g}.\nUse --engine native."
        )
    return {"mean": moments.means[column], "std": std}


def _no_gpu_error(reason: str) -> ResourceError:
    return ResourceError(
        f"The GPU backend was asked for, but the engine is NVTabular, and {reason}.\nName the "
        "Python of a Merlin container with --nvtabular-python, or use --backend cpu or "
        "--engine native."
    )

"""Defines the task that writes one synthetic file."""

from pathlib import Path

from clickmill.jobs.synth.files import SyntheticFile, write_synthetic
from clickmill.jobs.tasks import begin_activity
from clickmill.runtime.tasks import report_progress
from clickmill.workspace.journal import TaskResult


def synthesize(file: SyntheticFile, path: Path) -> TaskResult:
    """Draws the file's rows and writes them to `path`, reporting its progress as it goes."""
    begin_activity("synth")
    return TaskResult({path: write_synthetic(file, path, report_progress)})

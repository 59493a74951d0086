"""Runs `schema`: finds the log's files, and infers a schema. It writes nothing."""

from clickmill.errors import UsageError, translate_os_errors
from clickmill.jobs.command import Invocation
from clickmill.jobs.infer_schema.options import InferSchemaOptions
from clickmill.jobs.infer_schema.result import SchemaResult
from clickmill.jobs.lifecycle import workspace_root
from clickmill.runtime.progress import Progress
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.logs.inference.schema_text import infer_schema
from clickmill.workspace.layout import OUTPUTS
from clickmill.workspace.manifest import Manifest


def execute(invocation: Invocation[InferSchemaOptions]) -> SchemaResult:
    """Returns the likeliest schema of the inputs, and warns of whatever needs a decision."""
    if not invocation.inputs:
        raise UsageError("There is no log to infer a schema from. Name one as INPUT.")
    root = workspace_root(invocation.base_dir)
    with translate_os_errors():
        finder = DayFinder(Manifest().schema, [root / name for name in OUTPUTS])
        files = [file for day in finder.find_in_order(invocation.inputs) for file in day.raw_files]
        inferred = infer_schema(files, invocation.options.label or ())
    progress = Progress(quiet=invocation.options.quiet)
    for message in *inferred.warnings, *inferred.ambiguities:
        progress.warn(message)
    return SchemaResult(
        text=inferred.text,
        ambiguities=tuple(inferred.ambiguities),
        warnings=tuple(inferred.warnings),
    )

"""`export --format triton`: a model repository, for sites that run Triton itself."""

from pathlib import Path

from clickmill.errors import require_extra
from clickmill.jobs.destination import Destination
from clickmill.jobs.export.options import ExportOptions
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.requirements import check_disk
from clickmill.jobs.session import Session
from clickmill.models.settings import MODEL_NAME
from clickmill.models.stored import EMBEDDINGS_FILE, Model
from clickmill.models.versions import VERSION_NAME, find_model
from clickmill.storage.documents import digest
from clickmill.storage.files import write_file
from clickmill.units import format_bytes
from clickmill.workspace.layout import MODELS

FORMAT = 1
MAX_BATCH_ROWS = 10_000
MAX_GPU_CELLS = 2**31 - 1
"""In many releases, ONNX Runtime's Gather on a GPU overflows beyond this many values."""

_CONFIG = """\
name: "{name}"
platform: "onnxruntime_onnx"
max_batch_size: {rows}
dynamic_batching {{}}
input [
{inputs}
]
output [
  {{ name: "score" data_type: TYPE_FP32 dims: [1] reshape {{ shape: [] }} }}
]
"""
_ON_THE_CPU = "instance_group [{ kind: KIND_CPU }]\n"


def run_triton_export(session: Session[ExportOptions]) -> ExportResult:
    require_extra("serve", "onnx")
    from clickmill.models.onnx_graph import graph_with_embeddings

    assert session.options.model is not None
    model = find_model(session.layout.root / MODELS, session.options.model).check()
    name, version = _named(model)
    destination = Destination(session.workspace, session.options.out, "export")
    names = (
        f"{name}/config.pbtxt",
        f"{name}/{version}/model.onnx",
        f"{name}/{version}/{EMBEDDINGS_FILE}",
    )
    is_too_large = model.embeddings.size > MAX_GPU_CELLS
    # Without an instance group, Triton puts the whole matrix on each GPU.
    placement = [_ON_THE_CPU] if is_too_large else []
    key = digest(FORMAT, model.identity, names, *placement)
    reused = session.workspace.current_result(destination.result, key) is not None
    destination.check_free(names)
    with session.job("export"):
        if not reused:
            drafts = [destination.drafts(key) / Path(each).name for each in names]
            check_disk(
                "export", drafts[0], model.embeddings.nbytes, "Make room, or name another disk."
            )
            file_fingerprints = [
                write_file(drafts[0], map(str.encode, [_config(model, name), *placement])),
                write_file(drafts[1], [graph_with_embeddings(model).SerializeToString()]),
                model.copy_file(EMBEDDINGS_FILE, drafts[2]),
            ]
            model.check_unchanged()
            destination.publish(
                key, dict(zip(names, zip(drafts, file_fingerprints, strict=True), strict=True))
            )
        destination.clear()
    if is_too_large:
        session.progress.info(
            f"config.pbtxt keeps the model on the CPU: its {format_bytes(model.embeddings.nbytes)} "
            "of embeddings are more than some releases of Triton can index on a GPU."
        )
    return ExportResult(
        rows=model.shape.matrix_shape[0],
        days=(),
        format="triton",
        recipe=model.transform_metadata.recipe,
        folder=destination.folder,
        files=tuple(destination.folder / each for each in names),
        split="none",
        split_rows={},
        shuffle=False,
        seed=0,
        synthetic=model.metadata.synthetic,
        reused=reused,
        seconds=session.seconds["export"],
    )


def _named(model: Model) -> tuple[str, str]:
    """A version that was copied elsewhere has neither."""
    name, version = model.folder.parent.name, model.folder.name
    is_named = MODEL_NAME.fullmatch(name) and VERSION_NAME.fullmatch(version)
    return (name, version) if is_named else (model.metadata.settings.model, "1")


def _config(model: Model, name: str) -> str:
    inputs = model.shape.inputs
    kinds = ("dense", "FP32", len(inputs.dense)), ("sparse", "INT32", len(inputs.sparse))
    lines = [
        f'  {{ name: "{n}" data_type: TYPE_{kind} dims: [{size}] }}'
        for n, kind, size in kinds
        if size
    ]
    return _CONFIG.format(name=name, rows=MAX_BATCH_ROWS, inputs=",\n".join(lines))

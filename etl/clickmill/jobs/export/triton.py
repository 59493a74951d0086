"""Runs `export --format triton`, which writes a model repository for a Triton server."""

from pathlib import Path

from clickmill.errors import DataError, require_extra
from clickmill.jobs.destination import Destination
from clickmill.jobs.export.files import StagedFiles
from clickmill.jobs.export.options import TRITON, ExportOptions
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.export.row_export import JOB_NAME
from clickmill.jobs.requirements import check_disk
from clickmill.jobs.session import Session
from clickmill.models.settings import MODEL_NAME
from clickmill.models.states import VERSION_NAME
from clickmill.models.stored import EMBEDDINGS_FILE, Model
from clickmill.models.versions import find_model
from clickmill.prepared import splits
from clickmill.storage.documents import digest
from clickmill.storage.files import write_file
from clickmill.units import format_bytes
from clickmill.workspace.layout import MODELS

FORMAT = 1
MAX_BATCH_ROWS = 10_000
MAX_GPU_CELLS = 2**31 - 1
"""In many releases, ONNX Runtime's Gather on a GPU overflows beyond this many values."""

_CONFIG_TEMPLATE = """\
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
_CPU_INSTANCE_GROUP = "instance_group [{ kind: KIND_CPU }]\n"
"""Without an instance group, Triton puts the whole embedding matrix on each GPU."""


def export_model(session: Session[ExportOptions]) -> ExportResult:
    """Writes the model's configuration, ONNX graph and embeddings, unless they are up to date."""
    require_extra("serve", "onnx")
    assert session.options.model is not None
    model = find_model(session.layout.root / MODELS, session.options.model).check()
    if lists := list(model.transform_metadata.schema.lists):
        raise DataError(
            f"The format {TRITON} has a fixed layout with one id for each column, and the column "
            f"{lists[0]} holds lists.\nUse `clickmill serve`, which speaks the same protocol."
        )
    destination = Destination(session.workspace, session.options.out, JOB_NAME)
    file_names = _file_names(model)
    if _is_too_large_for_gpu(model):
        key = digest(FORMAT, model.identity, file_names, _CPU_INSTANCE_GROUP)
    else:
        key = digest(FORMAT, model.identity, file_names)
    is_up_to_date = session.workspace.current_result(destination.result, key) is not None

    destination.check_free(file_names)
    with session.job(JOB_NAME):
        if not is_up_to_date:
            destination.commit(key, _stage_repository(model, destination.staging_folder(key)))
        destination.clear()

    if _is_too_large_for_gpu(model):
        session.progress.info(
            f"config.pbtxt keeps the model on the CPU: its {format_bytes(model.embeddings.nbytes)} "
            "of embeddings are more than some releases of Triton can index on a GPU."
        )
    return ExportResult(
        rows=model.shape.matrix_shape[0],
        days=(),
        format=TRITON,
        recipe=model.transform_metadata.recipe,
        folder=destination.folder,
        files=tuple(destination.folder / name for name in file_names),
        split=splits.NONE,
        split_rows={},
        shuffle=False,
        seed=0,
        synthetic=model.metadata.synthetic,
        reused=is_up_to_date,
        seconds=session.seconds[JOB_NAME],
    )


def _stage_repository(model: Model, staging_dir: Path) -> StagedFiles:
    from clickmill.models.onnx_graph import graph_with_embeddings

    config_name, graph_name, embeddings_name = _file_names(model)
    config_path = staging_dir / Path(config_name).name
    graph_path = staging_dir / Path(graph_name).name
    embeddings_path = staging_dir / EMBEDDINGS_FILE
    check_disk(JOB_NAME, staging_dir, model.embeddings.nbytes, "Make room, or name another disk.")

    graph = graph_with_embeddings(model).SerializeToString()
    staged = {
        config_name: (config_path, write_file(config_path, [_config_text(model).encode()])),
        graph_name: (graph_path, write_file(graph_path, [graph])),
        embeddings_name: (embeddings_path, model.copy_file(EMBEDDINGS_FILE, embeddings_path)),
    }
    model.check_unchanged()
    return staged


def _file_names(model: Model) -> tuple[str, str, str]:
    """Returns the paths of the configuration, the graph and the embeddings in the repository."""
    name, version = _name_and_version(model)
    return (
        f"{name}/config.pbtxt",
        f"{name}/{version}/model.onnx",
        f"{name}/{version}/{EMBEDDINGS_FILE}",
    )


def _name_and_version(model: Model) -> tuple[str, str]:
    """Takes both from the model's path. A copy elsewhere becomes version 1 of its network."""
    name = model.folder.parent.name
    version = model.folder.name
    if MODEL_NAME.fullmatch(name) and VERSION_NAME.fullmatch(version):
        return name, version
    return model.metadata.settings.model, "1"


def _is_too_large_for_gpu(model: Model) -> bool:
    return model.embeddings.size > MAX_GPU_CELLS


def _config_text(model: Model) -> str:
    inputs = model.shape.inputs
    tensors = [("dense", "FP32", len(inputs.dense)), ("sparse", "INT32", len(inputs.sparse))]
    input_lines = [
        f'  {{ name: "{tensor}" data_type: TYPE_{data_type} dims: [{width}] }}'
        for tensor, data_type, width in tensors
        if width
    ]
    name, _ = _name_and_version(model)
    text = _CONFIG_TEMPLATE.format(name=name, rows=MAX_BATCH_ROWS, inputs=",\n".join(input_lines))
    if _is_too_large_for_gpu(model):
        text += _CPU_INSTANCE_GROUP
    return text

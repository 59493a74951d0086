"""Our calls into RAPIDS match the real libraries, as far as can be checked without a GPU."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import clickmill

PACKAGE = Path(clickmill.__file__).parent
GPU = PACKAGE / "backends/gpu"
PEERS = Path(__file__).parents[3] / "benchmarks/peers/gpu.py"
LIBRARIES = "cudf", "cuml", "cupy", "cupyx", "dask_cuda", "dask_cudf", "pylibcudf", "rmm"


def imported(tree):
    """Returns the real object behind each name that a module imports from one of the libraries."""
    names = {"xp": importlib.import_module("cupy")}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = getattr(node, "module", alias.name)
            if module.partition(".")[0] in LIBRARIES:
                found = importlib.import_module(module)
                is_member = isinstance(node, ast.ImportFrom)
                names[alias.asname or alias.name] = (
                    getattr(found, alias.name) if is_member else found
                )
    return names


def check_calls(source):
    """Returns the dotted names that were called. Raises for a name or argument that is wrong."""
    tree, called = ast.parse(source), []
    names = imported(tree)

    def resolve(node):
        root, *path = re.sub(r"^[\w.]+\.xp\b", "xp", ast.unparse(node)).split(".")
        if root in names and all(map(str.isidentifier, path)):
            return reduce(getattr, path, names[root])
        return None

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            called.append(ast.unparse(node.func))
            try:
                signature = inspect.signature(function)
            except ValueError:  # A compiled function may have no signature.
                continue
            keywords = {each.arg: None for each in node.keywords if each.arg}
            signature.bind(*node.args, **keywords)
    return called


def test_extras_resolved_to_the_supported_release():
    subprocess.check_call([sys.executable, "-m", "pip", "check"])
    for name in "cudf", "cuml":
        assert importlib.import_module(name).__version__.startswith("26.10")
    assert version("dask-cuda").startswith("26.10")
    from clickmill.backends.gpu import backend, cudf_parquet, environment

    assert set(environment.libraries()) == {"cuDF", "cuML", "Dask-CUDA", "RMM", "UCX"}
    assert backend.cudf_decoder() is cudf_parquet.decode


def test_every_call_fits_its_real_signature():
    files = [*GPU.glob("*.py"), PACKAGE / "runtime/cuda_workers.py", PEERS]
    called = {name for path in files for name in check_calls(path.read_text())}
    assert {"xp.argsort", "plc.io.parquet.read_parquet", "KMeans", "initialize"} <= called
    assert {
        "cupy.RawModule",
        "cupy.cuda.runtime.memcpyAsync",
        "cupy.cuda.alloc_pinned_memory",
    } <= called
    assert {"LocalCUDACluster", "dask_cudf.read_parquet"} <= called


@pytest.mark.parametrize(
    "planted",
    [
        "xp.flatnonzeros(a)",
        "xp.cumsum(a, type=int)",
        "self.device.xp.stack(a, axes=0)",
        "import cupy; cupy.cuda.using_allocator(a, b)",
        "import pylibcudf as plc; plc.unary.is_null(a, streams=s)",
        "import pylibcudf as plc; plc.TypeId.UINT33",
    ],
)
def test_wrong_call_would_be_found(planted):
    with pytest.raises((AttributeError, TypeError)):
        check_calls(planted)


def test_methods_of_device_arrays_exist_in_cupy():
    import cupy

    source = "".join(path.read_text() for path in GPU.glob("*.py"))
    used = set(re.findall(r"(?<!np)(?<!xp)\.(\w+)\b", source)) & set(dir(np.ndarray))
    assert {"astype", "nbytes", "reshape", "view"} <= used
    assert used - {"ctypes"} <= set(dir(cupy.ndarray))
    assert cupy.ndarray.__weakrefoffset__  # The budget learns of freed arrays by weak references.
    assert {"__cuda_stream__", "__enter__", "ptr", "synchronize"} <= set(dir(cupy.cuda.Stream.null))
    assert {"free_all_blocks", "malloc"} <= set(dir(cupy.cuda.MemoryPool()))
    assert hasattr(cupy.RawModule, "get_function")
    assert hasattr(cupy.cuda.Device, "use")
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_cupys_own_compiler_builds_the_kernels():
    """This calls the compiler behind `RawModule`, and names the architecture as no driver can."""
    from cupy.cuda import compiler

    from clickmill.backends.gpu.source import kmeans_source, prepare_source

    for source in prepare_source(), kmeans_source(13):
        program = compiler._NVRTCProgram(source, "kernels.cu", method="cubin")
        binary, _ = program.compile(("-ftz=true", "-arch=sm_90"))
        assert binary.startswith(b"\x7fELF")


def test_real_cupy_without_a_driver_is_a_plain_finding():
    from clickmill.backends.gpu import cuda_device, probe

    assert not inspect.isabstract(cuda_device.CudaDevice)
    found = probe.examine(with_trial=False)
    assert found.gpus or "NVIDIA driver" in found.problem


def test_methods_of_cudfs_objects_fit_its_type_stubs(tmp_path):
    """Builders and columns exist only on a GPU, so mypy follows them instead."""

    def errors(*options):
        command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, *options]
        found = subprocess.run([*command, module], capture_output=True, text=True).stdout
        return [
            line for line in found.splitlines() if "cudf_parquet.py" in line and "error" in line
        ]

    module, planted = GPU / "cudf_parquet.py", tmp_path / "planted.py"
    assert errors() == []
    source = module.read_text().replace("set_column_names", "set_names")
    planted.write_text(source.replace("set_row_groups([list(groups)])", "set_row_groups([1])"))
    assert len(errors("--shadow-file", module, planted)) == 2


def test_cuml_accepts_the_options_of_a_batch():
    """cuML's Dask estimator accepts any keyword, but the plain one that it wraps does not."""
    import cuml
    from distributed import Client

    from clickmill.backends.gpu import cuml_kmeans

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=0, processes=False, protocol="tcp://", **local) as client:
        model = cuml_kmeans.estimator(client, np.zeros((3, 2)), 7)
    plain = cuml.KMeans(**model.kwargs)
    assert (plain.n_clusters, plain.max_iter, plain.n_init) == (3, 7, 1)
    inspect.signature(model.fit).bind("table")
    assert hasattr(cuml.KMeans, "cluster_centers_")
    assert (
        "self.n_iter_ ="
        in Path(cuml.__file__).with_name("cluster").joinpath("kmeans.pyx").read_text()
    )
    with pytest.raises(TypeError):
        cuml.KMeans(**model.kwargs, max_iters=7)


def test_cuml_accepts_the_options_of_dbscan():
    from clickmill.backends.gpu import cuml_dbscan

    model = cuml_dbscan.estimator(0.5, 7, 80 * 10**9)
    assert model.get_params()["calc_core_sample_indices"]
    inspect.signature(model.fit).bind("rows", sample_weight="weights")
    assert {"core_sample_indices_", "labels_"} <= set(dir(type(model)))


def test_cuml_accepts_the_array_that_we_stack():
    from cuml.dask.common.dask_arr_utils import validate_dask_array
    from cuml.dask.common.input_utils import DistributedDataHandler
    from distributed import Client

    from clickmill.runtime.dask_arrays import array_from_futures

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(
        n_workers=2, processes=False, protocol="tcp://", set_as_default=False, **local
    ) as client:
        chunks = [client.submit(np.ones, (rows, 4), np.float32) for rows in (3, 1000, 9)]
        table = array_from_futures(chunks, [3, 1000, 9], 4, np.empty((0, 0), np.float32))
        validate_dask_array(table)
        with client.as_current():
            handler = DistributedDataHandler.create(table, client=client)
        assert sum(total for _, total in handler._worker_sizes.values()) == 1012

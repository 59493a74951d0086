"""The public functions. Their keywords are the command line's options, with underscores.

None always means "not given". A workspace remembers its days and its data options, so such an
option then keeps its last value. Any other option takes its default.

Each function validates its arguments, and calls `execute` in `jobs/<command>/job.py`. It imports
only that job, because loading all of them would add a fifth of a second to every call.

`**unknown: Never` lets a type checker flag a misspelt keyword, and lets the call itself raise a
`UsageError` that lists the keywords that exist.
"""

# `format`, `input` and `slice` are the names of options.
# ruff: noqa: A002

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Never, get_args

from clickmill.errors import UsageError
from clickmill.jobs.assign.result import AssignResult
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.command import load_command
from clickmill.jobs.decompress.result import DecompressResult
from clickmill.jobs.doctor.result import DoctorResult
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.evaluate.result import EvaluateResult
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.graph_build.result import GraphBuildResult
from clickmill.jobs.graph_neighbours.result import GraphNeighboursResult
from clickmill.jobs.graph_train.result import GraphTrainResult
from clickmill.jobs.infer_schema.result import SchemaResult
from clickmill.jobs.list_models.result import ListModelsResult
from clickmill.jobs.options import PathLike
from clickmill.jobs.plan import Plan
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.promote.result import PromoteResult
from clickmill.jobs.publish.result import PublishResult
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.stats.result import StatsResult
from clickmill.jobs.synth.result import SynthResult
from clickmill.jobs.train.result import TrainResult

if TYPE_CHECKING:
    from distributed import Client

    from clickmill.training.dataset import ClickDataset

Inputs = PathLike | Iterable[PathLike] | None
PlannedCommand = Literal["run", "download", "prepare", "stats", "cluster"]


def download(
    days: str | int | Iterable[int],
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    source: PathLike | None = None,
    max_parts: int | None = None,
    revision: str | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> DownloadResult:
    """Downloads days into crit_orig/, from the Hugging Face Hub or from a mirror.

    Files that are already there are kept, and an interrupted download continues.

    Args:
        days: Download these days, such as 0-3.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        source: Download day_N.gz files from this mirror. Default: the Hugging Face Hub.
        max_parts: Download at most this many of each day's files from the Hub.
        revision: Download this commit or branch from the Hub. Default: the one used before, or
            main.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The days, their folder, and the number of bytes that were downloaded.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: The source lacks a day, or a file does not verify.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("download").bind(locals())
    from clickmill.jobs.download.job import execute

    return execute(invocation)


def decompress(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    keep: bool | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> DecompressResult:
    """Unpacks the archives and compressed files in crit_orig/, and deletes them unless `keep`.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        keep: Keep each archive beside its unpacked files.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The unpacked files and their total size.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An archive is damaged.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("decompress").bind(locals())
    from clickmill.jobs.decompress.job import execute

    return execute(invocation)


def prepare(
    inputs: Inputs = None,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    recipe: PathLike | None = None,
    engine: str | None = None,
    nvtabular_python: PathLike | None = None,
    min_count: int | None = None,
    max_vocab: int | None = None,
    fit_days: str | int | Iterable[str | int] | None = None,
    transform: PathLike | None = None,
    grow: bool | None = None,
    refit: bool | None = None,
    keep_last: int | None = None,
    drop: str | int | Iterable[str | int] | None = None,
    replace: bool | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    part_rows: int | None = None,
    schema: PathLike | None = None,
    label: str | Sequence[str] | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> PrepareResult:
    """Turns the workspace's days, and those in `inputs`, into normalized Parquet.

    It counts every value, fits a Transform on the counts, and writes the transformed rows to
    crit_parquet/. Work that is already up to date is not repeated.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        recipe: Use this built-in recipe or TOML file. `clickmill recipe` lists the built-in ones.
            Default: default.
        engine: Fit and apply the recipe with this engine. Choices: native, nvtabular. Default:
            native.
        nvtabular_python: Run NVTabular with this Python interpreter. Default: one that clickmill
            sets up.
        min_count: Give a categorical value its own id only if it occurs this often. Rarer values
            share one. Default: the recipe's.
        max_vocab: Give each categorical column at most this many ids. 0 means no limit. Default:
            the recipe's.
        fit_days: Fit the Transform on these days only, such as 0-22, and apply it to all days.
            Default: the recipe's.
        transform: Apply the Transform in this folder instead of fitting one.
        grow: Keep the Transform's ids and normalization, and give the values of new days new ids.
        refit: Fit the Transform again, even if it has grown or some of its days are retired.
        keep_last: Retire all days but this many last ones, and free their space. 0 keeps all days.
            Default: 0.
        drop: Retire these days, and free their space. Their raw files are not touched.
        replace: Drop every day from the workspace that the inputs do not name.
        bad_rows: Choose whether a malformed row stops the command, or is set aside and skipped.
            Choices: stop, skip. Default: stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        part_rows: Put at most this many rows in a part, which is what one task processes. Default:
            chosen to fit the memory.
        schema: Read the logs by this TOML file, or by a built-in schema: criteo, avazu. Default:
            criteo.
        label: Infer a schema in which this column is the label, or these columns, and keep it.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The paths of the Parquet files and of the Transform, and the settings that were used.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("prepare").bind(locals())
    from clickmill.jobs.prepare.job import execute

    return execute(invocation)


def stats(
    inputs: Inputs = None,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    embedding_budget: int | str | None = None,
    embedding_dim: int | None = None,
    min_day_share: float | None = None,
    max_click_change: float | None = None,
    max_null_change: float | None = None,
    max_psi: float | None = None,
    max_unseen: float | None = None,
    replace: bool | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    part_rows: int | None = None,
    schema: PathLike | None = None,
    label: str | Sequence[str] | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> StatsResult:
    """Writes exact statistics of the raw values to stats.json.

    They cover the workspace's days and those in `inputs`.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        embedding_budget: Report the lowest --min-count whose embeddings fit in this size, such as
            8GB.
        embedding_dim: Assume this many floats in each embedding. Default: 128.
        min_day_share: Report a day whose rows are fewer than this share of the other days' median.
            Default: 0.5.
        max_click_change: Report a day whose click rate differs from the earlier days' by over this
            share of it. Default: 0.25.
        max_null_change: Report a column whose share of missing values changes by more than this.
            Default: 0.1.
        max_psi: Report a column or clustering whose population stability index is above this.
            Default: 0.25.
        max_unseen: Report a column in which over this share of the filled cells has a value that is
            new. Default: 0.9.
        replace: Drop every day from the workspace that the inputs do not name.
        bad_rows: Choose whether a malformed row stops the command, or is set aside and skipped.
            Choices: stop, skip. Default: stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        part_rows: Put at most this many rows in a part, which is what one task processes. Default:
            chosen to fit the memory.
        schema: Read the logs by this TOML file, or by a built-in schema: criteo, avazu. Default:
            criteo.
        label: Infer a schema in which this column is the label, or these columns, and keep it.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The path of stats.json, and the findings that stand out in it.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("stats").bind(locals())
    from clickmill.jobs.stats.job import execute

    return execute(invocation)


def cluster(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    name: str | None = None,
    algorithm: str | None = None,
    solver: str | None = None,
    k: int | str | Iterable[int] | None = None,
    n_init: int | None = None,
    centers: PathLike | None = None,
    seed: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    sample: int | None = None,
    columns: str | Sequence[str] | None = None,
    missing: str | None = None,
    rename: Mapping[int, str] | Iterable[str] | None = None,
    labels: bool | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> ClusterResult | DbscanResult:
    """Clusters all prepared rows by their dense columns, and writes the result to clusters/.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        name: Save the clustering as clusters/NAME.json, beside the others, with settings of its
            own. Default: kmeans or dbscan.
        algorithm: Cluster the rows with this algorithm. Choices: kmeans, dbscan. Default: kmeans.
        solver: Choose between clickmill's own kernels and cuML, on GPUs. Choices: auto, native,
            cuml. Default: auto.
        k: Find this many clusters with KMeans, or compare several counts, such as 4,8 or 2-20.
            Default: 8.
        n_init: Start KMeans this many times, and keep the best fit. 0 chooses up to 12 starts.
            Default: 0.
        centers: Use the centers of this saved clustering instead of fitting any.
        seed: Seed the starts of KMeans, or the sample of DBSCAN. Default: 100.
        max_iter: Stop KMeans after this many passes over all rows. Default: 300.
        tol: Stop KMeans at this convergence tolerance, which is defined as in scikit-learn.
            Default: 0.0001.
        eps: Use this radius for DBSCAN. 0 chooses one from the rows. Default: 0.
        min_samples: Make a row a core point of DBSCAN if this many rows are within `eps` of it.
            Default: 5.
        sample: Fit DBSCAN on at most this many rows. The sample then labels any other rows.
            Default: 200000.
        columns: Cluster by these numeric columns and categories, such as I1,I6,C6. `all` stands for
            the numeric columns, or for the categories if there are none. Default: all.
        missing: Take missing numbers as the recipe filled them, or as the mean plus a flag.
            Choices: zero, flag. Default: zero.
        rename: Give a cluster a name, which later fits keep. An empty name removes it.
        labels: Write the cluster of each row.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The clusters' sizes and the paths of the result. The type depends on the algorithm.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: The prepared rows are missing or damaged, or do not suit the options.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("cluster").bind(locals())
    from clickmill.jobs.cluster.job import execute

    return execute(invocation)


def assign(
    inputs: Inputs,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    clusters: PathLike | None = None,
    out: PathLike | None = None,
    keep: str | Sequence[str] | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> AssignResult:
    """Gives each raw row of `inputs` its cluster, and writes those to the file `out`.

    The rows need no label, and do not become days of the workspace.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        clusters: Use the clustering with this name, or in this JSON file. Default: the only one, or
            else kmeans.
        out: Write this Parquet or CSV file, with a column `cluster` in the order of the input rows.
            This is required.
        keep: Copy these columns of the input to the output, beside any ids.
        bad_rows: Choose whether a malformed row stops the command, or gets a null cluster. Default:
            stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The path of the file, and the number of rows.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The clustering is missing or damaged, or `out` cannot be written.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("assign").bind(locals())
    from clickmill.jobs.assign.job import execute

    return execute(invocation)


def report(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> ReportResult:
    """Brings the statistics up to date, and writes them to report.html with any clusters.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The path of report.html.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("report").bind(locals())
    from clickmill.jobs.report.job import execute

    return execute(invocation)


def export(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    format: str | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    split: str | Iterable[float] | None = None,
    valid_days: str | int | Iterable[str | int] | None = None,
    segments: PathLike | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    split_seed: int | None = None,
    shards: int | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> ExportResult:
    """Writes the prepared rows to the folder `out`, in the format that another trainer reads.

    With `format="triton"`, it writes a model repository for Triton instead.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        format: Write this output format. Choices: torchrec, dlrm, merlin, hugectr, parquet, csv,
            triton. This is required.
        model: Export this model, as NAME or NAME/VERSION. This is only for `format` triton.
        out: Write to this folder, which must be new, empty, or that of an earlier export. This is
            required.
        split: Split the rows into training, validation and test sets in this way. Default: the
            format's.
        valid_days: Use these days for validation. Default: the last day.
        segments: Add the column `segment`, with each row's cluster under this saved clustering.
        shuffle: Shuffle the training rows across all days.
        seed: Seed the shuffle. Default: 0.
        split_seed: Seed a split by shares. Default: --seed.
        shards: Write each set as this many files with equal numbers of rows. Default: one for every
            10 million rows.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The files that were written, and the number of rows in each set.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: The prepared rows are missing or damaged, or do not suit the options.
        WorkspaceError: The workspace cannot be used, or `out` holds files of someone else's.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("export").bind(locals())
    from clickmill.jobs.export.job import execute

    return execute(invocation)


def train(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    model: str | None = None,
    valid_days: str | int | Iterable[str | int] | None = None,
    valid_fraction: float | None = None,
    split: str | Iterable[float] | None = None,
    split_seed: int | None = None,
    valid_rows: int | None = None,
    train_days: str | int | Iterable[str | int] | None = None,
    name: str | None = None,
    from_model: PathLike | None = None,
    init_embeddings: PathLike | bool | None = None,
    init_columns: str | Sequence[str] | None = None,
    segments: PathLike | None = None,
    exclude: str | Sequence[str] | None = None,
    negative_rate: float | None = None,
    seeds: str | int | Iterable[int] | None = None,
    candidate: bool | None = None,
    force_live: bool | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    embedding_dim: int | None = None,
    hidden: str | Iterable[int] | None = None,
    bottom: str | Iterable[int] | None = None,
    cross_layers: int | None = None,
    cross_rank: int | None = None,
    stacked: bool | None = None,
    max_table_rows: int | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    holdout_rows: int | None = None,
    patience: int | None = None,
    dropout: float | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    embedding_optimizer: str | None = None,
    embedding_learning_rate: float | None = None,
    embedding_epsilon: float | None = None,
    embedding_std: float | None = None,
    precision: str | None = None,
    seed: int | None = None,
    checkpoint_seconds: float | None = None,
    strategy: str | None = None,
    servers: int | None = None,
    cache: str | None = None,
    cache_size: int | str | None = None,
    staleness: int | None = None,
    bound: int | None = None,
    bsp: bool | None = None,
    scheduler: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> TrainResult:
    """Trains a model on the prepared days, and publishes it as a new version in models/.

    Either `valid_days` or `valid_fraction` is required. An interrupted run continues from its last
    checkpoint. Training does not use Dask, so it ignores `client`.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        model: Train this architecture. Choices: dcn, dcnv2, deepfm, dlrm, fm, lr, wdl.
        valid_days: Evaluate the model on these days.
        valid_fraction: Evaluate the model on this share of the rows instead, drawn at random.
        split: Divide the rows at random instead, in these shares for training, validation and
            testing.
        split_seed: Seed the draw of the validation and test rows. Default: 0, or that of --from.
        valid_rows: Evaluate on a sample of at most this many of the validation rows.
        train_days: Train on these days. Default: all other days but those kept for testing.
        name: Store the model under this name in models/. Default: the architecture.
        from_model: Continue training this model, on days that are new to it.
        init_embeddings: Start the embeddings from the vectors of `graph train`, or from those in
            this file.
        init_columns: Give those vectors to the values of these columns. Default: those of the
            graph.
        segments: Add each row's cluster under this saved clustering as a feature. The model keeps a
            copy.
        exclude: Train without these columns. The version is a candidate.
        negative_rate: Train on all clicks and on this share of the other rows. The scores are
            corrected. Default: 1.
        seeds: Train once with each of these seeds, such as 0-4. The versions are candidates.
        candidate: Make the version a candidate, and leave the live one as it is.
        force_live: Make the version live without comparing it with the live one.
        preset: Start from these published settings. Choices: bars, mlperf-dcnv2, mlperf-dlrm.
        config: Read model settings from this TOML file. An option overrides the same setting in it.
        embedding_dim: Use this many floats in each embedding. Default: 16.
        hidden: Give the MLP layers of these widths. Default: 256,128.
        bottom: Pass the dense columns through layers of these widths. Default: 64 in dlrm.
        cross_layers: Use this many cross layers in dcn and dcnv2. Default: 2.
        cross_rank: Use cross matrices of this rank in dcnv2. 0 means full matrices. Default: 64.
        stacked: Put the MLP after the cross layers. By default, it runs beside them.
        max_table_rows: Limit each embedding table by taking ids modulo this. 0 means no limit.
            Default: 0.
        batch_size: Use this many rows in a step, over all ranks. Default: chosen from the row
            count.
        epochs: Train for at most this many epochs. Default: chosen from the row count.
        holdout_rows: Set this many training rows aside to decide when to stop. Default: a tenth, up
            to a limit.
        patience: Stop after this many evaluations without an improvement. Default: 6.
        dropout: Use this dropout rate in the MLP. Default: 0.1.
        optimizer: Update the dense layers with this optimizer. Choices: adagrad, adam, sgd.
            Default: adam.
        learning_rate: Use this learning rate for the dense layers. Default: 0.0015.
        embedding_optimizer: Update the embeddings with this optimizer. Choices: adagrad, sgd.
            Default: adagrad.
        embedding_learning_rate: Use this learning rate for the embeddings. Default: 0.05, or 0.02
            in lr and fm.
        embedding_epsilon: Use this epsilon in the embeddings' Adagrad. Default: 1 / the batch size.
        embedding_std: Initialize embeddings with this standard deviation. 0 uses DLRM's rule.
            Default: 0.01.
        precision: Compute in this precision. auto uses bfloat16 on GPUs that have it. Choices:
            auto, bfloat16, float32. Default: auto.
        seed: Seed the initial weights, the row order and the holdout. Default: 0.
        checkpoint_seconds: Write a checkpoint at this interval. Default: chosen to cost 3% of the
            time.
        strategy: Keep the embeddings on the ranks, or on parameter servers. With ps, the dense
            layers are on a server too, and trainers may come and go. Choices: allreduce, hybrid,
            ps. Default: allreduce.
        servers: Divide the embedding rows among this many servers. Default: one for each node.
        cache: Cache embedding rows in each trainer, and evict them by this rule. Choices: none,
            lru, lfu, lfuopt. Default: lfuopt.
        cache_size: Give each trainer's cache this much memory. It always holds two batches.
            Default: 250 MB.
        staleness: Use a cached row only while it is at most this many updates behind or ahead.
            Default: 100.
        bound: Set `staleness` under HET's name.
        bsp: Make the servers wait for all trainers in each step.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        workers: Start this many ranks or trainers on each node. With `scheduler`, wait for this
            many. Default: 1, or one for each GPU.
        memory_limit: Refuse a model that needs more memory than this on a node, or with servers in
            a process.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The new version's path, state and validation metrics. A version that is held back raises no
        error, so read `held_back`.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: The prepared rows are missing or damaged, or do not suit the options.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: The `train` extra is not installed, or the model does not fit.
    """
    invocation = load_command("train").bind(locals())
    from clickmill.jobs.train.job import execute

    return execute(invocation)


def evaluate(
    models: Inputs,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    days: str | int | Iterable[str | int] | None = None,
    input: PathLike | Iterable[PathLike] | None = None,
    part: str | None = None,
    group_by: str | None = None,
    slice: str | None = None,
    out: PathLike | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> EvaluateResult:
    """Scores model versions on the same labelled rows, and compares them.

    Args:
        models: Evaluate these, each as NAME, NAME/VERSION, NAME/FIRST-LAST, NAME/* or a folder.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        days: Evaluate on these prepared days.
        input: Evaluate on the labelled rows in this file, folder, glob or URL. Repeat it for
            several.
        part: Evaluate on this part of the split that the models share. Choices: valid, test.
        group_by: Also give the AUC within the rows that share a value of this column.
        slice: Also give the figures for each value of this column, or each of these clusters.
        out: Write the means and deviations over seeds to this Markdown (.md) or CSV file.
        bad_rows: Choose whether a malformed row of `input` stops the command, or is left out.
            Choices: stop, skip. Default: stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        Each version's metrics with their intervals, their differences, and their means over seeds.

    Raises:
        UsageError: An option is unknown or invalid, or there is no such model or column.
        DataError: The rows are missing, damaged or without labels, or a model cannot read them.
        WorkspaceError: A version or the prepared rows are damaged, or `out` cannot be written.
        ResourceError: Neither the `train` nor the `serve` extra is installed, or the disk is full.
    """
    arguments = dict(locals())
    arguments["inputs"] = arguments.pop("models")
    invocation = load_command("evaluate").bind(arguments)
    from clickmill.jobs.evaluate.job import execute

    return execute(invocation)


def promote(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    model: PathLike | None = None,
    if_better_on: str | int | Iterable[str | int] | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> PromoteResult:
    """Makes a version of a model the live one. Running servers follow.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        model: Make this version the live one. This is required.
        if_better_on: Promote it only if it beats the live version on these prepared days, and
            otherwise exit with status 3.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The version that is live now. One that is held back raises no error, so read `held_back`.

    Raises:
        UsageError: An option is unknown or invalid, or there is no such version.
        DataError: The version has learned from the days of `if_better_on`, or cannot read them.
        WorkspaceError: The version is damaged, or models/ cannot be written.
    """
    invocation = load_command("promote").bind(locals())
    from clickmill.jobs.promote.job import execute

    return execute(invocation)


def list_models(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    model: str | None = None,
    keep: int | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> ListModelsResult:
    """Lists the versions in models/, as `clickmill models` does. With `keep`, it deletes old ones.

    Args:
        base_dir: Use this folder as the workspace.
        model: Take only the model with this name. Default: all models.
        keep: Delete all but this many of each model's newest versions. The live one and the one
            that a rollback returns to always stay.
        quiet: Print only warnings and errors.

    Returns:
        The versions that are left, with their states and scores, and those that were deleted.

    Raises:
        UsageError: An option is unknown or invalid, or there is no such model.
        WorkspaceError: The record of a model's states is damaged, or models/ cannot be written.
    """
    invocation = load_command("list_models").bind(locals())
    from clickmill.jobs.list_models.job import execute

    return execute(invocation)


def predict(
    inputs: Inputs,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    model: PathLike | None = None,
    out: PathLike | None = None,
    keep: str | Sequence[str] | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> PredictResult:
    """Scores the rows of `inputs` with a model, and writes the scores to the file `out`.

    The inputs do not become days of the workspace.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        model: Score with this model, as NAME, NAME/VERSION, or the folder of a version. This is
            required.
        out: Write this Parquet or CSV file, with a column `score` in the order of the input rows.
            This is required.
        keep: Copy these columns of the input to the output, beside any ids.
        bad_rows: Choose whether a malformed row stops the command, or gets a null score. Default:
            stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The path of the scores, and the number of rows.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The model is missing or damaged, or `out` cannot be written.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("predict").bind(locals())
    from clickmill.jobs.predict.job import execute

    return execute(invocation)


def dataset(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    days: str | int | Iterable[str | int] | None = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    **unknown: Never,
) -> "ClickDataset":
    """Opens the prepared rows for a training loop of your own.

    Args:
        base_dir: Use this folder as the workspace.
        days: Read these days. Default: all days but those kept for testing.
        batch_size: Yield this many rows in a batch. Default: 2048.
        shuffle: Shuffle the rows. Default: True.
        seed: Seed the shuffle. Default: 0.
        rank: Yield only this rank's rows. This needs world_size.
        world_size: Divide the rows among this many ranks. This needs rank.

    Returns:
        A PyTorch `IterableDataset` of `(dense, sparse, labels)` batches.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: The prepared rows are missing or damaged, or do not suit the options.
        WorkspaceError: The workspace cannot be read.
        ResourceError: The `train` extra is not installed, or there is no room for a shuffled copy.
    """
    invocation = load_command("dataset").bind(locals())
    from clickmill.jobs.dataset.job import execute

    return execute(invocation)


def serve(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    host: str | None = None,
    port: int | None = None,
    grpc_port: int | None = None,
    workers: int | None = None,
    token: str | None = None,
    token_file: PathLike | None = None,
    no_auth: bool | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    labelled: bool | None = None,
    scratch_dir: PathLike | None = None,
    store: str | None = None,
    cache_size: int | str | None = None,
    max_body: int | str | None = None,
    max_rows: int | None = None,
    max_queue: int | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> None:
    """Serves every model in models/ over the Open Inference Protocol, until SIGTERM or SIGINT.

    Args:
        base_dir: Use this folder as the workspace.
        host: Listen on this address. Default: 127.0.0.1.
        port: Listen on this port. 0 takes any free port. Default: 8000.
        grpc_port: Also serve gRPC, on this port. 0 takes any free port.
        workers: Start this many server processes. Default: one for every four cores.
        token: Require this bearer token in requests. Other users can read a command line, so prefer
            CLICKMILL_TOKEN or `token_file`.
        token_file: Read the token from this file.
        no_auth: Serve other machines without requiring a token.
        tls_cert: Serve over TLS with this certificate.
        tls_key: Read the private key from this file, if the certificate's file lacks it.
        labelled: Choose whether raw lines start with a label, for requests that do not say.
        scratch_dir: Keep copies of the models in use in this folder. Default: $TMPDIR or /var/tmp.
        store: Read the embeddings from this Redis or Redis Cluster.
        cache_size: Cache this much of the store's embeddings, for each model version in each
            worker. Default: 256 MB.
        max_body: Refuse a request whose body is larger than this once it is decompressed. Default:
            8.0 MB.
        max_rows: Refuse a request with more rows than this. Default: 10000.
        max_queue: Let each worker hold at most this many requests. Default: 256.
        quiet: Print only warnings and errors.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        WorkspaceError: The workspace does not exist or cannot be read.
        ResourceError: The `serve` extra is not installed, or the server cannot start.
    """
    invocation = load_command("serve").bind(locals())
    from clickmill.jobs.serve.job import execute

    execute(invocation)


def publish(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    store: str | None = None,
    model: PathLike | None = None,
    remove: bool | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> PublishResult:
    """Loads the embeddings of a model into Redis, where `serve` can read them.

    Args:
        base_dir: Use this folder as the workspace.
        store: Load the embeddings into this Redis or Redis Cluster. This is required.
        model: Publish this model, as NAME or NAME/VERSION. Default: the newest version of each
            model.
        remove: Remove that version from the store instead.
        quiet: Print only warnings and errors.

    Returns:
        The model versions, and the number of their embeddings.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        WorkspaceError: The model is missing or damaged.
        ResourceError: The `serve` extra is not installed, or the store cannot be used.
    """
    invocation = load_command("publish").bind(locals())
    from clickmill.jobs.publish.job import execute

    return execute(invocation)


def rollback(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    model: str | None = None,
    to: int | None = None,
    store: str | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> RollbackResult:
    """Makes an earlier version of a model the one in use. Running servers follow.

    Args:
        base_dir: Use this folder as the workspace.
        model: Roll back the model with this name. This is required.
        to: Go to this version, which may be one that was rolled back before. Default: the previous
            version.
        store: Accept only a version whose embeddings are in this Redis or Redis Cluster.
        quiet: Print only warnings and errors.

    Returns:
        The version that is now in use, and the newer versions that no longer are.

    Raises:
        UsageError: An option is unknown or invalid, or there is no earlier version.
        WorkspaceError: The model or the version is missing or damaged, or is not in the store.
    """
    invocation = load_command("rollback").bind(locals())
    from clickmill.jobs.rollback.job import execute

    return execute(invocation)


def run(
    inputs: Inputs = None,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    days: str | int | Iterable[int] | None = None,
    source: PathLike | None = None,
    max_parts: int | None = None,
    revision: str | None = None,
    recipe: PathLike | None = None,
    engine: str | None = None,
    nvtabular_python: PathLike | None = None,
    min_count: int | None = None,
    max_vocab: int | None = None,
    fit_days: str | int | Iterable[str | int] | None = None,
    transform: PathLike | None = None,
    grow: bool | None = None,
    refit: bool | None = None,
    keep_last: int | None = None,
    drop: str | int | Iterable[str | int] | None = None,
    embedding_budget: int | str | None = None,
    embedding_dim: int | None = None,
    min_day_share: float | None = None,
    max_click_change: float | None = None,
    max_null_change: float | None = None,
    max_psi: float | None = None,
    max_unseen: float | None = None,
    replace: bool | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    part_rows: int | None = None,
    schema: PathLike | None = None,
    label: str | Sequence[str] | None = None,
    name: str | None = None,
    algorithm: str | None = None,
    solver: str | None = None,
    k: int | str | Iterable[int] | None = None,
    n_init: int | None = None,
    centers: PathLike | None = None,
    seed: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    sample: int | None = None,
    columns: str | Sequence[str] | None = None,
    missing: str | None = None,
    rename: Mapping[int, str] | Iterable[str] | None = None,
    labels: bool | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> RunResult:
    """Does whatever is not done yet of `download`, `prepare`, `stats`, `cluster` and `report`.

    It downloads only if `days` is given. If one of the jobs fails, the earlier results stay.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        days: Download these days, such as 0-3.
        source: Download day_N.gz files from this mirror. Default: the Hugging Face Hub.
        max_parts: Download at most this many of each day's files from the Hub.
        revision: Download this commit or branch from the Hub. Default: the one used before, or
            main.
        recipe: Use this built-in recipe or TOML file. `clickmill recipe` lists the built-in ones.
            Default: default.
        engine: Fit and apply the recipe with this engine. Choices: native, nvtabular. Default:
            native.
        nvtabular_python: Run NVTabular with this Python interpreter. Default: one that clickmill
            sets up.
        min_count: Give a categorical value its own id only if it occurs this often. Rarer values
            share one. Default: the recipe's.
        max_vocab: Give each categorical column at most this many ids. 0 means no limit. Default:
            the recipe's.
        fit_days: Fit the Transform on these days only, such as 0-22, and apply it to all days.
            Default: the recipe's.
        transform: Apply the Transform in this folder instead of fitting one.
        grow: Keep the Transform's ids and normalization, and give the values of new days new ids.
        refit: Fit the Transform again, even if it has grown or some of its days are retired.
        keep_last: Retire all days but this many last ones, and free their space. 0 keeps all days.
            Default: 0.
        drop: Retire these days, and free their space. Their raw files are not touched.
        embedding_budget: Report the lowest `min_count` whose embeddings fit in this size, such as
            8GB.
        embedding_dim: Assume this many floats in each embedding. Default: 128.
        min_day_share: Report a day whose rows are fewer than this share of the other days' median.
            Default: 0.5.
        max_click_change: Report a day whose click rate differs from the earlier days' by over this
            share of it. Default: 0.25.
        max_null_change: Report a column whose share of missing values changes by more than this.
            Default: 0.1.
        max_psi: Report a column or clustering whose population stability index is above this.
            Default: 0.25.
        max_unseen: Report a column in which over this share of the filled cells has a value that is
            new. Default: 0.9.
        replace: Drop every day from the workspace that the inputs do not name.
        bad_rows: Choose whether a malformed row stops the command, or is set aside and skipped.
            Choices: stop, skip. Default: stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        part_rows: Put at most this many rows in a part, which is what one task processes. Default:
            chosen to fit the memory.
        schema: Read the logs by this TOML file, or by a built-in schema: criteo, avazu. Default:
            criteo.
        label: Infer a schema in which this column is the label, or these columns, and keep it.
        name: Save the clustering as clusters/NAME.json, beside the others, with settings of its
            own. Default: kmeans or dbscan.
        algorithm: Cluster the rows with this algorithm. Choices: kmeans, dbscan. Default: kmeans.
        solver: Choose between clickmill's own kernels and cuML, on GPUs. Choices: auto, native,
            cuml. Default: auto.
        k: Find this many clusters with KMeans, or compare several counts, such as 4,8 or 2-20.
            Default: 8.
        n_init: Start KMeans this many times, and keep the best fit. 0 chooses up to 12 starts.
            Default: 0.
        centers: Use the centers of this saved clustering instead of fitting any.
        seed: Seed the starts of KMeans, or the sample of DBSCAN. Default: 100.
        max_iter: Stop KMeans after this many passes over all rows. Default: 300.
        tol: Stop KMeans at this convergence tolerance, which is defined as in scikit-learn.
            Default: 0.0001.
        eps: Use this radius for DBSCAN. 0 chooses one from the rows. Default: 0.
        min_samples: Make a row a core point of DBSCAN if this many rows are within `eps` of it.
            Default: 5.
        sample: Fit DBSCAN on at most this many rows. The sample then labels any other rows.
            Default: 200000.
        columns: Cluster by these numeric columns and categories, such as I1,I6,C6. `all` stands for
            the numeric columns, or for the categories if there are none. Default: all.
        missing: Take missing numbers as the recipe filled them, or as the mean plus a flag.
            Choices: zero, flag. Default: zero.
        rename: Give a cluster a name, which later fits keep. An empty name removes it.
        labels: Write the cluster of each row.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The result of each job.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The workspace cannot be read or written, or another command is using it.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("run").bind(locals())
    from clickmill.jobs.run.job import execute

    return execute(invocation)


def plan(
    inputs: Inputs = None,
    *,
    job: PlannedCommand = "run",
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    days: str | int | Iterable[int] | None = None,
    source: PathLike | None = None,
    max_parts: int | None = None,
    revision: str | None = None,
    recipe: PathLike | None = None,
    engine: str | None = None,
    nvtabular_python: PathLike | None = None,
    min_count: int | None = None,
    max_vocab: int | None = None,
    fit_days: str | int | Iterable[str | int] | None = None,
    transform: PathLike | None = None,
    grow: bool | None = None,
    refit: bool | None = None,
    keep_last: int | None = None,
    drop: str | int | Iterable[str | int] | None = None,
    embedding_budget: int | str | None = None,
    embedding_dim: int | None = None,
    min_day_share: float | None = None,
    max_click_change: float | None = None,
    max_null_change: float | None = None,
    max_psi: float | None = None,
    max_unseen: float | None = None,
    replace: bool | None = None,
    bad_rows: str | None = None,
    pad_short_rows: bool | None = None,
    part_rows: int | None = None,
    schema: PathLike | None = None,
    label: str | Sequence[str] | None = None,
    name: str | None = None,
    algorithm: str | None = None,
    solver: str | None = None,
    k: int | str | Iterable[int] | None = None,
    n_init: int | None = None,
    centers: PathLike | None = None,
    seed: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    eps: float | None = None,
    min_samples: int | None = None,
    sample: int | None = None,
    columns: str | Sequence[str] | None = None,
    missing: str | None = None,
    rename: Mapping[int, str] | Iterable[str] | None = None,
    labels: bool | None = None,
    scratch_dir: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> Plan:
    """Estimates what a command would need, and writes nothing. This is `--dry-run`.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        job: Plan this command. Only its own options may be given.
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        days: Download these days, such as 0-3.
        source: Download day_N.gz files from this mirror. Default: the Hugging Face Hub.
        max_parts: Download at most this many of each day's files from the Hub.
        revision: Download this commit or branch from the Hub. Default: the one used before, or
            main.
        recipe: Use this built-in recipe or TOML file. `clickmill recipe` lists the built-in ones.
            Default: default.
        engine: Fit and apply the recipe with this engine. Choices: native, nvtabular. Default:
            native.
        nvtabular_python: Run NVTabular with this Python interpreter. Default: one that clickmill
            sets up.
        min_count: Give a categorical value its own id only if it occurs this often. Rarer values
            share one. Default: the recipe's.
        max_vocab: Give each categorical column at most this many ids. 0 means no limit. Default:
            the recipe's.
        fit_days: Fit the Transform on these days only, such as 0-22, and apply it to all days.
            Default: the recipe's.
        transform: Apply the Transform in this folder instead of fitting one.
        grow: Keep the Transform's ids and normalization, and give the values of new days new ids.
        refit: Fit the Transform again, even if it has grown or some of its days are retired.
        keep_last: Retire all days but this many last ones, and free their space. 0 keeps all days.
            Default: 0.
        drop: Retire these days, and free their space. Their raw files are not touched.
        embedding_budget: Report the lowest `min_count` whose embeddings fit in this size, such as
            8GB.
        embedding_dim: Assume this many floats in each embedding. Default: 128.
        min_day_share: Report a day whose rows are fewer than this share of the other days' median.
            Default: 0.5.
        max_click_change: Report a day whose click rate differs from the earlier days' by over this
            share of it. Default: 0.25.
        max_null_change: Report a column whose share of missing values changes by more than this.
            Default: 0.1.
        max_psi: Report a column or clustering whose population stability index is above this.
            Default: 0.25.
        max_unseen: Report a column in which over this share of the filled cells has a value that is
            new. Default: 0.9.
        replace: Drop every day from the workspace that the inputs do not name.
        bad_rows: Choose whether a malformed row stops the command, or is set aside and skipped.
            Choices: stop, skip. Default: stop.
        pad_short_rows: Accept a row with too few cells, and treat its last cells as missing.
        part_rows: Put at most this many rows in a part, which is what one task processes. Default:
            chosen to fit the memory.
        schema: Read the logs by this TOML file, or by a built-in schema: criteo, avazu. Default:
            criteo.
        label: Infer a schema in which this column is the label, or these columns, and keep it.
        name: Save the clustering as clusters/NAME.json, beside the others, with settings of its
            own. Default: kmeans or dbscan.
        algorithm: Cluster the rows with this algorithm. Choices: kmeans, dbscan. Default: kmeans.
        solver: Choose between clickmill's own kernels and cuML, on GPUs. Choices: auto, native,
            cuml. Default: auto.
        k: Find this many clusters with KMeans, or compare several counts, such as 4,8 or 2-20.
            Default: 8.
        n_init: Start KMeans this many times, and keep the best fit. 0 chooses up to 12 starts.
            Default: 0.
        centers: Use the centers of this saved clustering instead of fitting any.
        seed: Seed the starts of KMeans, or the sample of DBSCAN. Default: 100.
        max_iter: Stop KMeans after this many passes over all rows. Default: 300.
        tol: Stop KMeans at this convergence tolerance, which is defined as in scikit-learn.
            Default: 0.0001.
        eps: Use this radius for DBSCAN. 0 chooses one from the rows. Default: 0.
        min_samples: Make a row a core point of DBSCAN if this many rows are within `eps` of it.
            Default: 5.
        sample: Fit DBSCAN on at most this many rows. The sample then labels any other rows.
            Default: 200000.
        columns: Cluster by these numeric columns and categories, such as I1,I6,C6. `all` stands for
            the numeric columns, or for the categories if there are none. Default: all.
        missing: Take missing numbers as the recipe filled them, or as the mean plus a flag.
            Choices: zero, flag. Default: zero.
        rename: Give a cluster a name, which later fits keep. An empty name removes it.
        labels: Write the cluster of each row.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The work that is left for each day, and the memory and disk space that it would take.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        DataError: An input is missing, damaged or not a click log.
        WorkspaceError: The workspace cannot be read.
        ResourceError: The command would not fit in memory or on disk.
    """
    arguments = dict(locals())
    del arguments["job"]
    if job not in get_args(PlannedCommand):
        raise UsageError(f"job must be one of {', '.join(get_args(PlannedCommand))}, not {job!r}.")
    command = load_command(job)
    invocation = command.bind(arguments)
    return command.load_plan()(invocation)


def synth(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    days: str | int | Iterable[int] | None = None,
    rows: int | None = None,
    format: str | None = None,
    seed: int | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: PathLike | None = None,
    device_memory_limit: int | str | None = None,
    rmm_pool_size: int | str | None = None,
    ucx: str | Iterable[str] | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> SynthResult:
    """Writes synthetic days to crit_orig/, shaped like the Criteo Terabyte logs.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        days: Write the days with these numbers. Default: 0-1.
        rows: Write this many rows in each day. Default: 1000000.
        format: Store the days in this file format. Choices: text, gzip, parquet. Default: text.
        seed: Seed the generator. The same seed gives the same rows. Default: 0.
        workers: Start this many worker processes. Default: none, and one thread for each allocated
            core.
        memory_limit: Limit the memory that all processes on this node use together. Default: 80% of
            the allocated memory.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        device_memory_limit: Limit the memory that is used on each GPU. Default: 80% of its free
            memory.
        rmm_pool_size: Start each GPU's RMM memory pool at this size. Default: a quarter of its
            memory.
        ucx: Connect the GPU workers by UCX, with these transports. This needs `trusted_network`
            all.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The days, their folder, and their total number of rows.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
        WorkspaceError: The workspace cannot be used, or holds days that `synth` did not write.
        ResourceError: There is not enough memory or disk space, or the workers cannot run.
    """
    invocation = load_command("synth").bind(locals())
    from clickmill.jobs.synth.job import execute

    return execute(invocation)


def graph_build(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    edges: PathLike | None = None,
    nodes: PathLike | None = None,
    edge_columns: str | Sequence[str] | None = None,
    from_columns: str | Sequence[str] | None = None,
    days: str | int | Iterable[str | int] | None = None,
    parts: int | None = None,
    bad_rows: str | None = None,
    encoding: str | None = None,
    memory_limit: int | str | None = None,
    scratch_dir: PathLike | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> GraphBuildResult:
    """Stores a graph in graph/, from files of edges and nodes or from two columns of the log.

    Args:
        base_dir: Use this folder as the workspace.
        edges: Read the edges from this file or folder: two nodes in each row, and perhaps a weight.
        nodes: Read the nodes from this file or folder: an id, any features, and last a class.
            Default: those that the edges name.
        edge_columns: Take the edges' two nodes, and any weight, from these columns. Default: found
            by their names.
        from_columns: Instead, join the values of these two category columns in each clicked row.
        days: Take the clicks of these days. Default: those that the transform was fitted on.
        parts: Divide the nodes into this many parts, one for each trainer, with METIS. Default: as
            before, or 1.
        bad_rows: Choose whether a ragged line, a repeated node or an edge to an unknown node stops
            the command, or is skipped. Choices: stop, skip. Default: stop.
        encoding: Read text files in this encoding. Default: UTF-8.
        memory_limit: Limit the memory that the command uses. Default: 2 GB, or more if the nodes
            need it.
        scratch_dir: Write temporary files to this folder. Default: in the workspace.
        quiet: Print only warnings and errors.

    Returns:
        The graph's size, and the edges that its partition cuts.

    Raises:
        UsageError: An option is unknown or invalid.
        DataError: A line is ragged, a node is repeated, or an edge names an unknown node.
        ResourceError: The memory or the disk space is not enough.
    """
    invocation = load_command("graph_build").bind(locals())
    from clickmill.jobs.graph_build.job import execute

    return execute(invocation)


def graph_neighbours(
    node: str | int,
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    top: int | None = None,
    column: str | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> GraphNeighboursResult:
    """Lists the nodes whose vectors are nearest to that of one node.

    Args:
        node: List the neighbours of this node, as VALUE or COLUMN=VALUE.
        base_dir: Use this folder as the workspace.
        top: List this many nodes. Default: 10.
        column: In a graph from two columns, list values of this one. Default: the node's own.
        quiet: Print only warnings and errors.

    Returns:
        The nearest nodes, with their similarities.

    Raises:
        UsageError: An option is unknown or invalid.
        WorkspaceError: The workspace has no vectors.
    """
    arguments = {name: value for name, value in locals().items() if name != "node"}
    invocation = load_command("graph_neighbours").bind(arguments | {"inputs": str(node)})
    from clickmill.jobs.graph_neighbours.job import execute

    return execute(invocation)


def graph_train(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    task: str | None = None,
    valid_fraction: float | None = None,
    embed: str | None = None,
    embedding_dim: int | None = None,
    fan_out: str | int | Iterable[int] | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    dropout: float | None = None,
    learning_rate: float | None = None,
    embedding_learning_rate: float | None = None,
    seed: int | None = None,
    checkpoint_seconds: float | None = None,
    strategy: str | None = None,
    servers: int | None = None,
    cache: str | None = None,
    cache_size: int | str | None = None,
    staleness: int | None = None,
    bound: int | None = None,
    bsp: bool | None = None,
    scheduler: PathLike | None = None,
    workers: int | None = None,
    memory_limit: int | str | None = None,
    trusted_network: str | None = None,
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> GraphTrainResult:
    """Trains GraphSAGE on the workspace's graph, and writes graph/embeddings.parquet.

    Args:
        base_dir: Use this folder as the workspace.
        client: Run on this Dask client's cluster instead of starting workers.
        task: Learn the nodes' classes, or which have edges. Choices: classify, link. This is
            required.
        valid_fraction: Evaluate on this share of the classified nodes or of the edges, drawn at
            random. Default: 0.1.
        embed: Start from embeddings of the nodes' features, or from one for each node. Choices:
            features, ids. Default: features, if there are any.
        embedding_dim: Use this many floats in each vector. Default: 64.
        fan_out: Draw at most this many neighbours of a node at each hop. Each hop is a layer.
            Default: 10,10.
        batch_size: Use this many nodes or edges in a step, over all trainers that share it.
            Default: chosen from their number.
        epochs: Train for at most this many epochs. Default: chosen from the graph's size.
        patience: Stop after this many evaluations without an improvement. Default: 10.
        dropout: Use this dropout rate before each layer. Default: 0.5.
        learning_rate: Use this learning rate for the layers, with Adam. Default: 0.003.
        embedding_learning_rate: Use this learning rate for the embeddings, with Adagrad. Default:
            0.05.
        seed: Seed the split, the initial weights and all draws. Default: 0.
        checkpoint_seconds: Write a checkpoint at this interval. Default: chosen to cost 3% of the
            time.
        strategy: Keep the embeddings on the ranks, or on parameter servers. With ps, the dense
            layers are on a server too, and trainers may come and go. Choices: allreduce, hybrid,
            ps. Default: allreduce.
        servers: Divide the embedding rows among this many servers. Default: one for each node.
        cache: Cache embedding rows in each trainer, and evict them by this rule. Choices: none,
            lru, lfu, lfuopt. Default: lfuopt.
        cache_size: Give each trainer's cache this much memory. It always holds two batches.
            Default: 250 MB.
        staleness: Use a cached row only while it is at most this many updates behind or ahead.
            Default: 100.
        bound: Set `staleness` under HET's name.
        bsp: Make the servers wait for all trainers in each step.
        scheduler: Run on the Dask cluster with this scheduler address or scheduler file.
        workers: Start this many ranks or trainers on each node. With `scheduler`, wait for this
            many. Default: 1, or one for each GPU.
        memory_limit: Refuse a model that needs more memory than this on a node, or with servers in
            a process.
        trusted_network: Declare that you trust every user of this network. Training and cuML need
            such a network to run on several nodes.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The metrics on the validation nodes or edges, and the path of the vectors.

    Raises:
        UsageError: An option is unknown or invalid.
        WorkspaceError: The workspace has no graph.
        ResourceError: torch is not installed, or the model does not fit in memory.
    """
    invocation = load_command("graph_train").bind(locals())
    from clickmill.jobs.graph_train.job import execute

    return execute(invocation)


def infer_schema(
    inputs: Inputs,
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    label: str | Sequence[str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> SchemaResult:
    """Infers a schema from the first rows of your own log, as `clickmill schema` does.

    Args:
        inputs: Read these files, folders, globs or URLs, of text, archives or Parquet.
        base_dir: Use this folder as the workspace.
        label: Make this column the label, or these columns.
        quiet: Print only warnings and errors.

    Returns:
        The schema as TOML, to edit and to give to `prepare` as `schema`.

    Raises:
        UsageError: An option is unknown or invalid.
        DataError: An input is missing or cannot be read, or lacks the label.
    """
    invocation = load_command("infer_schema").bind(locals())
    from clickmill.jobs.infer_schema.job import execute

    return execute(invocation)


def doctor(
    *,
    base_dir: PathLike = ".",
    # tools/sync_api.py writes the options from here on, and the docstring's Args.
    backend: str | None = None,
    gpus: int | str | Iterable[int | str] | None = None,
    quiet: bool | None = None,
    **unknown: Never,
) -> DoctorResult:
    """Describes this machine, and compares each step on each of its GPUs with the CPU.

    Args:
        base_dir: Use this folder as the workspace.
        backend: Choose whether to compute on the CPU or GPUs. Choices: auto, cpu, gpu. Default:
            auto.
        gpus: Use this many GPUs, or those with these ids, such as 0,2. Default: all allocated GPUs.
        quiet: Print only warnings and errors.

    Returns:
        The machine's resources and library versions, and any differences that were found.

    Raises:
        UsageError: An option is unknown or invalid, or contradicts another.
    """
    invocation = load_command("doctor").bind(locals())
    from clickmill.jobs.doctor.job import execute

    return execute(invocation)

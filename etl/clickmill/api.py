"""The public functions. Their options are the command line's, with underscores for hyphens.

Each imports its own job: loading them all would add a fifth of a second to every command.
"""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Unpack

from clickmill.errors import UsageError, explaining_os_errors
from clickmill.jobs import options as kinds
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.decompress.result import DecompressResult
from clickmill.jobs.doctor.result import DoctorResult
from clickmill.jobs.download.result import DownloadResult
from clickmill.jobs.export.result import ExportResult
from clickmill.jobs.options import PathLike
from clickmill.jobs.plan import Plan
from clickmill.jobs.predict.result import PredictResult
from clickmill.jobs.prepare.result import PrepareResult
from clickmill.jobs.publish.result import PublishResult
from clickmill.jobs.report.result import ReportResult
from clickmill.jobs.rollback.result import RollbackResult
from clickmill.jobs.run.result import RunResult
from clickmill.jobs.session import open_session, root_of
from clickmill.jobs.stats.result import StatsResult
from clickmill.jobs.synth.result import SynthResult
from clickmill.jobs.train.result import TrainResult
from clickmill.jobs.validation import checked

if TYPE_CHECKING:
    from distributed import Client

    from clickmill.training.dataset import ClickDataset

Inputs = PathLike | Iterable[PathLike] | None

_PLANNED = {
    "run": kinds.RunOptions,
    "download": kinds.DownloadOptions,
    "prepare": kinds.PrepareOptions,
    "stats": kinds.StatsOptions,
    "cluster": kinds.ClusterOptions,
}


def download(
    days: str | int | Iterable[int],
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.SourceOptions],
) -> DownloadResult:
    """Fetch days into crit_orig/, from the Hugging Face Hub or from the mirror in `source`."""
    from clickmill.jobs.download.job import Download

    given = checked({**options, "days": days}, kinds.DownloadOptions)
    with open_session("download", base_dir, client, given) as session:
        job = Download(session)
        job.announce()
        return job.run()


def decompress(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.DecompressOptions],
) -> DecompressResult:
    """Unpack the archives in crit_orig/, and remove them unless `keep`."""
    from clickmill.jobs.decompress.job import run_decompress

    given = checked(options, kinds.DecompressOptions)
    with open_session("decompress", base_dir, client, given) as session:
        return run_decompress(session)


def prepare(
    inputs: Inputs = None,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.PrepareOptions],
) -> PrepareResult:
    """Turn the workspace's days, and those in `inputs`, into normalized Parquet and a Transform."""
    from clickmill.jobs.prepare.job import Preparation, mention_outdated
    from clickmill.jobs.scan.day_state import survey
    from clickmill.jobs.scan.inputs import workspace_days

    with open_session(
        "prepare", base_dir, client, checked(options, kinds.PrepareOptions)
    ) as session:
        sources = survey(session, workspace_days(session, _names(inputs)))
        result = Preparation(session, sources).run()
        mention_outdated(session, sources)
        return result


def stats(
    inputs: Inputs = None,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.StatsOptions],
) -> StatsResult:
    """Write exact statistics of the raw values to stats.json."""
    from clickmill.jobs.stats.job import run_stats, stats_sources

    with open_session("stats", base_dir, client, checked(options, kinds.StatsOptions)) as session:
        return run_stats(session, stats_sources(session, _names(inputs)))


def cluster(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.ClusterOptions],
) -> ClusterResult | DbscanResult:
    """Cluster the dense columns of all prepared rows, by KMeans or DBSCAN, into clusters/."""
    from clickmill.jobs.run.job import clustering_job

    with open_session(
        "cluster", base_dir, client, checked(options, kinds.ClusterOptions)
    ) as session:
        return clustering_job(session).run()


def report(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.WorkOptions],
) -> ReportResult:
    """Bring the statistics up to date, and write report.html with them and any clusters."""
    from clickmill.jobs.report.job import run_report
    from clickmill.jobs.stats.job import run_stats, stats_sources

    given = checked(options, kinds.WorkOptions)
    with open_session("report", base_dir, client, given) as session, session.transaction():
        return run_report(session, run_stats(session, stats_sources(session, [])))


def export(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.ExportOptions],
) -> ExportResult:
    """Write the prepared rows to the folder `out`, in the `format` that a trainer reads."""
    from clickmill.jobs.export.job import Export

    given = checked(options, kinds.ExportOptions)
    with open_session("export", base_dir, client, given) as session:
        if given["format"] == kinds.TRITON:
            from clickmill.jobs.export.triton import run_triton_export

            return run_triton_export(session)
        return Export(session).run()


def train(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.TrainOptions],
) -> TrainResult:
    """Train a model on the prepared days, and publish it in models/. It has no use for `client`."""
    from clickmill.jobs.train.job import Training
    from clickmill.runtime.ranks.coordinator import Nodes

    with open_session("train", base_dir, None, checked(options, kinds.TrainOptions)) as session:
        return Training(session).run(Nodes())


def predict(
    inputs: Inputs,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.PredictOptions],
) -> PredictResult:
    """Score the rows of `inputs` with a `model`, into the Parquet file `out`."""
    from clickmill.jobs.predict.job import run_predict

    given = checked(options, kinds.PredictOptions)
    with open_session("predict", base_dir, client, given, read_only=True) as session:
        return run_predict(session, _names(inputs))


def dataset(*, base_dir: PathLike = ".", **options: Unpack[kinds.DatasetOptions]) -> "ClickDataset":
    """The prepared rows as a PyTorch IterableDataset of (dense, sparse, labels) batches."""
    from clickmill.jobs.dataset.job import open_dataset

    given = checked(options, kinds.DatasetOptions)
    with open_session("dataset", base_dir, None, given, read_only=True) as session:
        return open_dataset(session)


def serve(*, base_dir: PathLike = ".", **options: Unpack[kinds.ServeOptions]) -> None:
    """Serve every model in models/, until SIGTERM or SIGINT."""
    from clickmill.jobs.serve.job import run_serve

    with explaining_os_errors():
        run_serve(root_of(base_dir), checked(options, kinds.ServeOptions))


def publish(*, base_dir: PathLike = ".", **options: Unpack[kinds.PublishOptions]) -> PublishResult:
    """Load the embeddings of a `model` into the Redis at `store`."""
    from clickmill.jobs.publish.job import run_publish

    with explaining_os_errors():
        return run_publish(root_of(base_dir), checked(options, kinds.PublishOptions))


def rollback(
    *, base_dir: PathLike = ".", **options: Unpack[kinds.RollbackOptions]
) -> RollbackResult:
    """Make an earlier version of a `model` the one in use."""
    from clickmill.jobs.rollback.job import run_rollback

    with explaining_os_errors():
        return run_rollback(root_of(base_dir), checked(options, kinds.RollbackOptions))


def run(
    inputs: Inputs = None,
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.RunOptions],
) -> RunResult:
    """Do whatever is not done yet of `download` (of `days`) and of every later job."""
    from clickmill.jobs.run.job import run_all

    given = checked(options, kinds.RunOptions)
    with open_session("run", base_dir, client, given) as session, session.transaction():
        return run_all(session, _names(inputs))


def plan(
    inputs: Inputs = None,
    *,
    job: Literal["run", "download", "prepare", "stats", "cluster"] = "run",
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.RunOptions],
) -> Plan:
    """What `job` would need. Nothing is written, and a job that cannot fit raises as it would."""
    from clickmill.jobs.run.job import plan_job

    if job not in _PLANNED:
        raise UsageError(f"job must be one of {', '.join(_PLANNED)}, not {job!r}.")
    given = checked(options, _PLANNED[job])
    with open_session(job, base_dir, client, given, read_only=True) as session:
        return plan_job(session, job, _names(inputs))


def synth(
    *,
    base_dir: PathLike = ".",
    client: "Client | None" = None,
    **options: Unpack[kinds.SynthOptions],
) -> SynthResult:
    """Write synthetic days to crit_orig/. `rows` is the number in each day."""
    from clickmill.jobs.synth.job import run_synth

    with open_session("synth", base_dir, client, checked(options, kinds.SynthOptions)) as session:
        return run_synth(session)


def doctor(*, base_dir: PathLike = ".", **options: Unpack[kinds.DoctorOptions]) -> DoctorResult:
    """Describe this machine, and compare each step on each of its GPUs with the CPU."""
    from clickmill.jobs.doctor.job import run_doctor

    return run_doctor(base_dir, checked(options, kinds.DoctorOptions))


def _names(inputs: Any) -> list[str]:
    several = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes)
    try:
        return [os.fsdecode(each) for each in (inputs if several else [inputs]) if each is not None]
    except TypeError:
        raise UsageError(f"inputs must be a path or a list of paths, not {inputs!r}.") from None

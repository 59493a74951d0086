"""Runs `cluster`: chooses the algorithm, and hands over to its job."""

from clickmill.clustering.lloyd import Solver
from clickmill.errors import DataError
from clickmill.jobs.cluster.columns import default_columns
from clickmill.jobs.cluster.dbscan import DbscanJob
from clickmill.jobs.cluster.kmeans import KMeansJob
from clickmill.jobs.cluster.options import DBSCAN, ClusterOptions
from clickmill.jobs.cluster.result import ClusterResult, DbscanResult
from clickmill.jobs.cluster.settings import cluster_settings
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.plan import Plan
from clickmill.jobs.planning import make_plan
from clickmill.jobs.session import Session
from clickmill.prepared.table import find_table


def execute(
    invocation: Invocation[ClusterOptions], solver: Solver | None = None
) -> ClusterResult | DbscanResult:
    """Clusters the prepared rows, unless the stored clusters are up to date.

    If a `solver` is passed, it runs the iterations of KMeans instead of the one that --solver
    names. Like cuML, it can fit only one k.
    """
    with open_session(invocation) as session:
        return clustering_job(session, solver).run()


def plan(invocation: Invocation[ClusterOptions]) -> Plan:
    """Returns what `cluster` would need, and writes nothing."""
    with open_session(invocation, dry_run=True) as session:
        job = clustering_job(session)
        return make_plan(session, {"cluster": job.needs()}, job.table.rows, job.table.synthetic)


def clustering_job(
    session: Session[ClusterOptions], solver: Solver | None = None
) -> KMeansJob | DbscanJob:
    """Returns the job of the current algorithm, for the rows that are in crit_parquet/ now."""
    if not default_columns(session.workspace.manifest.schema):
        raise DataError(
            "Rows are clustered by numbers and categories, and the schema has only lists.\n"
            "Add a column with one value in each row, and run `clickmill prepare --schema FILE`."
        )
    settings = cluster_settings(session)
    table = find_table(session.workspace)
    name = session.options.name or settings.algorithm
    if settings.algorithm == DBSCAN:
        return DbscanJob(session, table, settings, name)
    return KMeansJob(session, table, settings, name, solver)

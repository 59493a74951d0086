"""A KMeans fit and an export that the release left unfinished resume from their task journals."""

import json
import tarfile

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.released.fixtures import RELEASE
from tests.support import oracle
from tests.support.clients import WatchedClient
from tests.support.commands import last_log


@pytest.fixture
def interrupted(tmp_path):
    """Returns a folder with the workspaces `kmeans` and `export`, as the release left them."""
    with tarfile.open(RELEASE / "interrupted.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_kmeans_resumes_from_the_stored_checkpoint(interrupted, mill):
    base = interrupted / "kmeans"
    journal = (base / ".clickmill/drafts/cluster/ledger.jsonl").read_text()
    [checkpoint] = json.loads(journal.splitlines()[-1])["details"]
    result = mill.cluster(base_dir=base)
    assert "from iteration 1" in last_log(base)

    rows = pd.read_parquet(base / "crit_parquet", columns=oracle.DENSE).to_numpy(float)
    centers = checkpoint["centres"]
    assert result.iterations > 1
    for _ in range(result.iterations - 1):
        labels, _ = oracle.nearest(rows, centers)
        centers = [rows[labels == cluster].mean(axis=0) for cluster in range(len(centers))]
    np.testing.assert_allclose(json.loads(result.path.read_text())["centers"], centers, atol=1e-5)


def test_export_resumes_with_the_chunks_that_were_encoded(interrupted, mill, client):
    def interrupt():
        raise KeyboardInterrupt

    base = interrupted / "export"
    options = {"base_dir": base, "format": "parquet", "out": base / "out"}

    # The staging folder's name depends on the path of `out`, which differed for the release. An
    # export that stops at once shows which name the release's folder must have here.
    [journal] = base.glob(".out*/*/ledger.jsonl")
    released = journal.parent.rename(interrupted / journal.parent.name)
    with WatchedClient(client, interrupt) as interrupting, pytest.raises(KeyboardInterrupt):
        mill.export(client=interrupting, **options)
    [staging] = base.glob(".out*/*/")
    released.rename(staging)

    result = mill.export(**options)
    assert "encode: 1 of 4 steps were done" in last_log(base)
    assert pq.read_table(result.folder).equals(pq.read_table(base / "crit_parquet"))

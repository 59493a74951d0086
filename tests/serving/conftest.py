"""These fixtures train tiny models once, for all serving tests."""

import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

import clickmill
from tests.support import oracle
from tests.support.rows import as_text, make_rows, write, write_text
from tests.support.training import MODELS, TINY, in_this_process, scores_in

FLAGGED = b"""
[dense]
missing_flag = true
[columns]
I2 = { steps = [{ op = "quantiles" }], type = "category" }
I5 = { steps = [{ op = "fill" }], type = "int32", missing_flag = false }
C3 = { rare_buckets = 5 }
"""
VARIANTS = {
    "counts": ("dlrm", {"model": "dlrm", "max_table_rows": 9}),
    "ablated": ("default", {"model": "dcn", "exclude": "I2,C3", "negative_rate": 0.5}),
    "ids-dlrm": ("bars-x4", {"model": "dlrm"}),
    "ids-deepfm": ("bars-x4", {"model": "deepfm"}),
    "stacked": (
        "flagged.toml",
        {"model": "dcnv2", "stacked": True, "cross_rank": 0, "bottom": [4]},
    ),
}


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, client):
    """Returns a workspace with every architecture, some raw lines, and `predict`'s scores of them.

    deepfm has two versions. The scores are keyed by name, and also by name and version.
    """
    for module in "torch", "onnxruntime", "tritonclient", "uvicorn":
        pytest.importorskip(module, reason="needs the train and serve extras, and tritonclient")
    base, rows = tmp_path_factory.mktemp("zoo"), make_rows(600)
    write_text(base / "crit_orig/day_0", rows[:400])
    day, scores = write_text(base / "crit_orig/day_1", rows[400:]), {}
    write(base / "flagged.toml", FLAGGED)
    plain = {name: ("default", {"model": name}) for name in MODELS}
    runs = [
        *VARIANTS.items(),
        *plain.items(),
        ("deepfm", ("default", {"model": "deepfm", "seed": 1})),
    ]
    with pytest.MonkeyPatch.context() as patch, in_this_process():
        patch.chdir(base)
        for name, (recipe, options) in runs:
            clickmill.prepare(recipe=recipe, fit_days=0, min_count=2, client=client)
            trained = clickmill.train(
                name=name, valid_days=1, embedding_std=0.2, force_live=True, **TINY | options
            )
            out = clickmill.predict(day, model=name, out="scores.parquet", client=client).path
            scores[name] = scores[name, str(trained.version)] = scores_in(out)
    lines = as_text(rows[400:]).decode().splitlines()
    return SimpleNamespace(base=base, lines=lines, scores=scores, names=[*VARIANTS, *MODELS])


@pytest.fixture(scope="session")
def prepared(zoo):
    """Returns the dense and sparse matrices of the zoo's lines, under the default recipe."""
    rows = pd.read_parquet(zoo.base / "crit_parquet")[400:]
    return rows[oracle.DENSE].to_numpy(), rows[oracle.CATEGORICAL].to_numpy()


@pytest.fixture
def add_version(zoo, base):
    """Returns a function that copies a version of the zoo's deepfm in as a version of `m`."""

    def add(number, source=1):
        draft = shutil.copytree(zoo.base / f"models/deepfm/{source}", base / "models/m/.draft")
        return draft.rename(draft.with_name(str(number)))

    return add

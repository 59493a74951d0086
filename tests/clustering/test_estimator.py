"""`clickmill.KMeans` works in scikit-learn's tools, and on data frames."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from clickmill import DataError, KMeans, UsageError

RANDOM = np.random.default_rng(0)
ROWS = (RANDOM.normal(size=(4, 3)) * 20)[np.arange(200) % 4] + RANDOM.normal(size=(200, 3))
FRAME = pd.DataFrame(ROWS, index=np.arange(200)[::-1], columns=["price", "age", "visits"])


@pytest.mark.filterwarnings("ignore:Estimator KMeans does not inherit", "ignore:Only . of the")
def test_it_passes_scikit_learns_checks():
    results = estimator_checks.check_estimator(KMeans(n_init=1), on_skip=None)
    # That one check runs only where SCIPY_ARRAY_API was set before SciPy was imported.
    others = [each["status"] for each in results if each["check_name"] != "check_array_api_input"]
    assert set(others) == {"passed"}
    assert len(others) > 40


@pytest.mark.parametrize(
    "check",
    [
        "check_clustering",
        "check_clusterer_compute_labels_predict",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
    ],
)
def test_it_passes_the_checks_that_check_estimator_leaves_out(check):
    getattr(estimator_checks, check)("KMeans", KMeans(2, n_init=1))


def test_grid_search_over_a_pipeline_finds_the_number_of_groups():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 4, 3]}, cv=2).fit(FRAME)
    assert search.best_params_ == {"kmeans__n_clusters": 4}
    assert search.score(FRAME) == pytest.approx(-search.best_estimator_[-1].inertia_)
    assert repr(search.best_estimator_[-1]) == "KMeans(n_clusters=4, random_state=0)"


def test_pipeline_can_ask_for_frames():
    pipeline = make_pipeline(StandardScaler(), KMeans(2)).set_output(transform="pandas")
    distances = sklearn.clone(pipeline).fit_transform(FRAME)
    assert (list(distances), list(distances.index)) == (["kmeans0", "kmeans1"], list(FRAME.index))


@pytest.mark.parametrize("wrap", [np.asarray, lambda rows: da.from_array(rows, (70, 2))])
def test_transform_and_score_are_distances_to_the_centers(wrap):
    model = KMeans(3, random_state=0).fit(ROWS)
    distances = cdist(ROWS + 1, model.cluster_centers_)
    np.testing.assert_allclose(np.asarray(model.transform(wrap(ROWS + 1))), distances)
    assert model.score(wrap(ROWS + 1)) == pytest.approx(-(distances.min(axis=1) ** 2).sum())


@pytest.mark.parametrize(
    "frame",
    [FRAME, FRAME.set_axis(range(3), axis=1), FRAME.astype("Float64")],
    ids=["named", "numbered", "nullable"],
)
def test_columns_of_a_frame_are_matched_by_name(frame):
    model = KMeans(4, random_state=0).fit(frame)
    reordered = frame.iloc[:, [2, 0, 1]]
    np.testing.assert_array_equal(model.predict(reordered), model.labels_)
    np.testing.assert_array_equal(model.transform(reordered), model.transform(ROWS))
    assert model.score(reordered) == pytest.approx(-model.inertia_)
    started = KMeans(4, init=reordered[:4], max_iter=1).fit(frame)
    np.testing.assert_array_equal(started.labels_, np.arange(200) % 4)


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table])
def test_columns_of_polars_and_arrow_are_matched_by_name(kind):
    columns = dict(zip(FRAME, ROWS.T, strict=True))
    model = KMeans(4, random_state=0).fit(kind(columns))
    assert list(model.feature_names_in_) == list(FRAME)
    np.testing.assert_array_equal(model.predict(kind(dict(sorted(columns.items())))), model.labels_)
    assert not hasattr(model.fit(ROWS), "feature_names_in_")


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.rename(columns={"age": "years"}), "X has no column 'age'"),
        (FRAME.assign(id=1), "X has a column 'id' that is not in the fit"),
        (FRAME[["age", "price", "visits", "age"]], "X has a column name twice"),
    ],
)
def test_frame_with_other_columns_is_refused(frame, message):
    with pytest.raises(DataError, match=message):
        KMeans(2, n_init=1).fit(FRAME).predict(frame)


def test_masked_cells_are_not_taken_for_their_hidden_values():
    with pytest.raises(DataError, match="X has masked cells"):
        KMeans(2).fit(np.ma.masked_greater(ROWS, 0))


def test_error_before_a_fit_is_both_ours_and_scikit_learns():
    with pytest.raises(NotFittedError, match="Call fit first") as error:
        KMeans().score(ROWS)
    assert isinstance(error.value, UsageError)


def test_fit_imports_neither_scikit_learn_nor_pandas():
    script = """
import sys, warnings, clickmill
with warnings.catch_warnings(record=True) as caught:
    model = clickmill.KMeans(2).fit([[1], [1]])
print(caught[0].category.__name__, model.transform([[4]]), {"sklearn", "pandas"} & {*sys.modules})
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "UserWarning [[3. 3.]] set()\n"

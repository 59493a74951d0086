"""Clusterings stand side by side, and keep their ids and names when they are fitted again."""

import numpy as np
import pytest

import clickmill
from clickmill import UsageError
from clickmill.jobs.cluster.matching import match_labels
from tests.support.commands import contents, last_log
from tests.support.rows import as_table, write_text
from tests.support.segments import CATEGORIES, document_of, labels_of, planted_rows

ROWS, SEGMENTS = planted_rows(3000)
COLUMNS = ["I1", "I2", *CATEGORIES]


def names_by_segment(result):
    names = {segment.cluster: segment.name for segment in result.segments}
    labels = labels_of(result)[: len(ROWS)]
    return [names[np.bincount(labels[each == SEGMENTS]).argmax()] for each in range(4)]


def test_ids_and_names_survive_new_days_seeds_and_columns(mill, base, tmp_path):
    mill.prepare(write_text(tmp_path / "day_0", ROWS))
    first = labels_of(mill.cluster(k=4, columns=COLUMNS, labels=True))
    ids = [int(np.bincount(first[each == SEGMENTS]).argmax()) for each in range(4)]
    renamed = mill.cluster(rename={ids[0]: "Regulars, mostly", ids[3]: "<New>"})
    assert renamed.reused
    expected = ["Regulars, mostly", None, None, "<New>"]
    assert names_by_segment(renamed) == expected

    later, _ = planted_rows(6000, 1, shares=(0.1, 0.2, 0.3, 0.4))
    mill.prepare(write_text(tmp_path / "day_1", later.assign(I1=later["I1"] * 3)))
    for options in (
        {},
        {"seed": 1},
        {"seed": 2, "columns": CATEGORIES},
        {"columns": COLUMNS, "missing": "flag"},
    ):
        result = mill.cluster(**options)
        assert (labels_of(result)[: len(ROWS)] == first).mean() > 0.99
        assert names_by_segment(result) == expected
    assert clickmill.Clusters.load(result.path).names == {ids[0]: expected[0], ids[3]: expected[3]}

    assert names_by_segment(mill.cluster(rename=[f"{ids[3]}="]))[3] is None
    assert names_by_segment(mill.cluster(columns="I5,I6")) == [None] * 4
    assert "No new cluster matches the earlier 'Regulars, mostly'" in last_log(base)


def test_renaming_alone_never_fits(mill, base, tmp_path):
    mill.prepare(write_text(tmp_path / "day_0", ROWS[:500]))
    fitted = document_of(mill.cluster(name="mine", k=3))
    mill.prepare(write_text(tmp_path / "day_1", ROWS[500:1000]))
    with pytest.raises(clickmill.WorkspaceError, match="Choose from mine with --name"):
        mill.cluster(rename="0=Zero")
    result = mill.cluster(name="mine", rename="0=Zero")
    fitted["profiles"][0]["name"] = "Zero"
    assert (result.rows, document_of(result)) == (500, fitted)

    result.path.write_text(result.path.read_text()[:100])
    mill.cluster(name="mine")
    assert "do not keep the ids or the names of the earlier ones" in last_log(base)


def test_dbscan_keeps_its_ids_when_the_rows_come_in_another_order(mill, tmp_path):
    rows = ROWS.assign(I1=10**SEGMENTS)
    day = write_text(tmp_path / "day_0", rows)
    first = labels_of(mill.run(day, algorithm="dbscan", eps=0.1, columns="I1", labels=True).cluster)
    order = np.argsort(-first, kind="stable")
    write_text(day, rows.iloc[order])
    result = mill.run().cluster
    assert (labels_of(result) == first[order]).all()
    assert (clickmill.Clusters.load(result.path).assign(as_table(rows)) == first).all()


def test_ids_stay_consecutive_and_a_name_needs_most_of_both_clusters():
    earlier = np.repeat([0, 1, 2, 3, -1], [10, 10, 10, 30, 5])
    labels = np.repeat([2, 0, 1, 1], [10, 20, 30, 5])
    numbering = match_labels(earlier, labels, 3, dict(enumerate("abcd")))
    assert numbering.ids.tolist() == [1, 2, 0]
    assert numbering.names == {0: "a", 2: "d"}
    assert numbering.renumber(np.array([-1, 2])).tolist() == [-1, 0]


def test_each_name_has_its_own_files_and_settings(mill, base, tmp_path):
    mill.run(write_text(tmp_path / "day_0", ROWS), k=2)
    default = contents(base, ["clusters/kmeans.json"])
    mill.cluster(name="Devices", k=4, columns=CATEGORIES, labels=True)
    assert len(mill.cluster(name="plain").columns) == 13
    mill.cluster(name="dense", algorithm="dbscan", eps=0.5, columns="I1")
    again = mill.cluster(name="devices")
    assert (again.reused, again.k, again.labels) == (True, 4, base / "clusters/devices-labels")
    assert document_of(again)["settings"]["columns"] == CATEGORIES
    assert (mill.run().cluster.name, contents(base, ["clusters/kmeans.json"])) == (
        "kmeans",
        default,
    )

    before = contents(base)
    for options, message in [
        ({"name": "../up"}, "--name must be"),
        ({"name": "a-labels"}, "--name must be"),
        ({"name": "kmeans", "algorithm": "dbscan"}, "kept for that algorithm"),
        ({"rename": "big"}, "--rename must be ID=NAME"),
        ({"rename": "7=big"}, "has no profile with that id"),
    ]:
        with pytest.raises(UsageError, match=message):
            mill.cluster(**options)
    assert contents(base) == before


def test_saved_centers_bring_their_categories_and_names(mill, base, tmp_path):
    mill.prepare(write_text(tmp_path / "day_0", ROWS), fit_days="0")
    first = mill.cluster(
        name="a", k=4, columns=COLUMNS, missing="flag", rename="1=One", labels=True
    )
    mill.prepare(write_text(tmp_path / "day_1", ROWS[::-1]))
    result = mill.cluster(name="b", centers=first.path, labels=True)
    expected = clickmill.Clusters.load(first.path).assign(as_table(ROWS))
    assert labels_of(result).tolist() == [*expected, *expected[::-1]]
    assert (result.segments[1].name, result.missing) == ("One", "flag")
    assert mill.cluster(name="b").reused

"""`report` claims only what the rows support, and writes its page again when a result changes."""

import json

import numpy as np
import pandas as pd
import pytest

from clickmill.jobs.report.clusterings import describe_clustering
from clickmill.jobs.stats import job as stats_job
from clickmill.jobs.stats.document import Finding
from tests.support.browser import embedded_results
from tests.support.rows import make_rows, write_text


def headlines(result):
    return [headline["text"] for headline in embedded_results(result.path)["headlines"]]


def test_click_rates_that_differ_by_chance_make_no_headline(mill, tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(1000, 30)).round(2)).add_prefix("x")
    rows["clicked"] = (random.random(1000) < 0.3).astype(int)
    rows.to_csv(tmp_path / "log.csv", index=False)
    mill.stats(tmp_path / "log.csv", label="clicked")
    assert headlines(mill.report()) == ["There is only one day, so drift could not be checked."]


def test_findings_of_an_earlier_release_are_replaced(mill, tmp_path, monkeypatch):
    stored = [
        Finding(kind="constant", day=None, columns=["I1"], text="This wording is out of date."),
        Finding(kind="other", day=None, columns=[], text="Only the file has this finding."),
    ]
    monkeypatch.setattr(stats_job, "list_findings", lambda *_: stored)
    mill.stats(write_text(tmp_path / "day_0", make_rows(40).assign(label=0)))
    found = embedded_results(mill.report().path)["findings"]
    assert [finding["kind"] for finding in found] == ["no_clicks", "other"]


def test_page_is_written_again_only_when_a_result_changes(mill, base, tmp_path):
    mill.stats(write_text(tmp_path / "day_0", make_rows(2)))
    assert embedded_results(mill.report().path)["clusterings"] == []
    assert mill.report().reused
    assert not mill.run(k=1).report.reused
    assert mill.run().report.reused

    # Without the cached counts of counts, the planner still has the sizes in stats.json.
    (base / ".clickmill/described.json").unlink()
    (base / "report.html").unlink()
    planned = embedded_results(mill.report().path)["vocabulary"]["by_dim"]
    assert planned == [json.loads((base / "stats.json").read_text())["vocabulary"]]


def test_outdated_clustering_is_marked_and_makes_no_other_headline(mill, tmp_path):
    rows = make_rows(300).assign(I1=np.arange(300) % 2 * 1000, label=np.arange(300) % 2)
    first = mill.run(write_text(tmp_path / "day_0", rows), k=2, columns="I1").report
    assert "In the clustering “kmeans”, the click rate is 100.0% in" in " ".join(headlines(first))
    mill.prepare(write_text(tmp_path / "day_1", make_rows(300, 1)))
    [about] = [text for text in headlines(mill.report()) if "kmeans" in text]
    assert about.endswith("earlier rows. `clickmill cluster --name kmeans` updates it.")


@pytest.mark.parametrize(("sizes", "noise_clicks"), [([60, 30], 5), ([60, 25, 5], None)])
def test_format_1_gives_the_clicks_of_noise_only_if_every_cluster_has_a_profile(
    sizes, noise_clicks
):
    profiles = [
        {"cluster": cluster, "size": size, "clicks": clicks, "days": {}}
        | {"click_rate": clicks / size, "lift": clicks / size / 0.2}
        for cluster, (size, clicks) in enumerate(zip(sizes, [0, 15], strict=False))
    ]
    document = {"rows": 100, "sizes": sizes, "noise": 10, "profiles": profiles, "columns": ["I1"]}
    document |= {"eps": 0.5, "min_samples": 5, "seed": 1, "k_distances": None}
    shown = describe_clustering("dbscan", document, [])
    assert (shown["clicks"], shown["noise"]["clicks"]) == (20, noise_clicks)
    assert [each.value for each in shown["settings"]] == ["dbscan", "I1", "0.5", "5", "1"]


@pytest.mark.slow
@pytest.mark.usefixtures("training")
def test_damaged_model_is_named_and_a_leaked_fit_is_marked(mill, base):
    for number in range(2):
        write_text(base / f"crit_orig/day_{number}", make_rows(300, number))
    mill.prepare(recipe="dlrm")  # Only a benchmark's recipe keeps a fit on the validation rows.
    mill.report()
    damaged, _ = (mill.train(model="lr", valid_days=1, epochs=1) for _ in range(2))
    (damaged.path / "metrics.json").write_text("{}")
    result = mill.report()
    assert not result.reused
    caution, best, *_ = headlines(result)
    assert caution == "The model lr/1 cannot be read, so the report leaves it out."
    assert "the model lr/2" in best
    assert "Its transform was fitted on these rows too" in best

"""A version goes live unless it is clearly worse, and `promote` and `models` manage the rest."""

import json
import shutil

import pytest

import clickmill
from clickmill import DataError, UsageError, WorkspaceError
from clickmill.jobs.train import gate, new_version
from tests.support.commands import clickmill_command
from tests.support.learnable import DAYS, QUICK, USELESS, write_days
from tests.support.rows import write_text
from tests.support.training import flags, in_this_process, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("training")]


@pytest.fixture(scope="module")
def with_live_version(tmp_path_factory):
    pytest.importorskip("torch", reason="needs the train extra")
    base = tmp_path_factory.mktemp("gate")
    write_days(base / "crit_orig")
    clickmill.prepare(base_dir=base, min_count=30, quiet=True)
    with in_this_process():
        clickmill.train(base_dir=base, train_days=0, valid_days=2, **QUICK)
    return base


@pytest.fixture
def base(with_live_version, tmp_path):
    return shutil.copytree(with_live_version, tmp_path / "work")


def states(base):
    return [each.state for each in clickmill.list_models(base_dir=base).models.values()]


def test_a_clearly_worse_version_stays_a_candidate_and_the_status_is_3(base):
    options = {key: value for key, value in USELESS.items() if key != "quiet"}
    done = clickmill_command(
        "train", "--base-dir", base, "--valid-days=2", "--json", *flags(options), status=3
    )
    result = json.loads(done.stdout)
    assert (result["state"], result["held_back"]) == ("candidate", True)
    assert "lr/2 did not go live. It is clearly worse than lr/1 on 400 rows" in done.stderr
    assert clickmill.evaluate("lr", base_dir=base, days=2).models.keys() == {"lr/1"}
    listing = clickmill_command("models", "--base-dir", base).stdout
    assert "candidate (held back)" in listing
    clickmill_command("promote", "--base-dir", base, "--model=lr/2", "--if-better-on=2", status=3)
    assert states(base) == ["live", "candidate"]


def test_a_slightly_worse_version_goes_live_and_flags_override_the_gate(mill, base):
    live = clickmill.list_models(base_dir=base).models["lr/1"]
    results = [
        mill.train(train_days=0, valid_days=2, seed=seed, candidate=True, **QUICK)
        for seed in range(1, 4)
    ]
    worst = max([live.log_loss] + [each.log_loss for each in results])
    assert worst > min(each.log_loss for each in results)
    assert states(base) == ["live", *["candidate"] * 3]
    mill.promote(model=f"lr/{min(results, key=lambda each: each.log_loss).version}")
    again = mill.train(
        from_model="lr", train_days=0, valid_days=2, learning_rate=0, embedding_learning_rate=0
    )
    assert (again.state, again.held_back) == ("live", False)
    forced = mill.train(valid_days=2, force_live=True, **USELESS)
    assert (forced.state, forced.comparison) == ("live", None)


def test_the_gate_leaves_out_the_rows_that_the_live_version_has_learned(mill):
    result = mill.train(valid_fraction=0.5, **USELESS)
    unseen = clickmill.evaluate(result.path, base_dir=result.path.parents[2], part="valid").rows
    compared = json.loads((result.path / "metrics.json").read_text())["gate"]["rows"]
    assert (unseen, result.held_back) == (600, True)
    assert compared == pytest.approx(400, abs=40)
    all_learned = mill.train(valid_days=0, **USELESS)
    assert "lr/1 has learned from 400 of those rows" in all_learned.comparison
    assert all_learned.held_back


def test_a_live_version_that_has_memorized_the_rows_does_not_block_its_equal(mill):
    mill.prepare(min_count=1)
    options = QUICK | {"valid_fraction": 0.2, "name": "big", "holdout_rows": 0}
    mill.train(split_seed=3, **options)
    equal = mill.train(**options)
    assert "big/1 has learned from" in equal.comparison
    assert equal.log_loss > 1.2 * metrics_of(equal.path)["gate"]["live_log_loss"]
    assert not equal.held_back


def test_a_version_that_cannot_be_compared_is_held_back(mill, base):
    mill.prepare(fit_days="0-1", max_vocab=4)
    shutil.rmtree(base / "crit_orig")
    result = mill.train(valid_days=2, **QUICK)
    assert result.held_back
    assert "could not be compared with lr/1. The raw files of day_2 are gone" in result.comparison


def test_a_stop_around_the_gate_loses_no_training_and_adds_no_version(
    mill, base, monkeypatch, capsys
):
    def stop(*_):
        raise KeyboardInterrupt

    options = USELESS | {"valid_days": 2, "quiet": False}
    for module, function in (gate, "judge"), (new_version, "delete_run"):
        with monkeypatch.context() as patch:
            patch.setattr(module, function, stop)
            with pytest.raises(KeyboardInterrupt):
                mill.train(**options)
    result = mill.train(**options)
    assert (result.version, result.held_back, states(base)) == (2, True, ["live", "candidate"])
    assert capsys.readouterr().err.count("rows train") == 1
    assert not (base / ".clickmill/training").exists()


def test_promote_if_better_needs_days_that_are_new_to_the_version(mill, base):
    mill.train(valid_days=2, force_live=True, **USELESS)
    with pytest.raises(DataError, match="lr/1 has learned from day_0"):
        mill.promote(model="lr/1", if_better_on=0)
    result = mill.promote(model="lr/1", if_better_on=2)
    assert (result.live_version, result.previous_version, result.held_back) == (1, 2, False)
    assert mill.promote(model="lr/1").reused
    assert clickmill.rollback(base_dir=base, model="lr").version == 2
    with pytest.raises(UsageError, match="NAME/VERSION"):
        mill.promote(model="lr")
    (base / "models/lr/1/network.safetensors").write_bytes(b"")
    with pytest.raises(WorkspaceError, match="is damaged"):
        mill.promote(model="lr/1")


def test_pruning_spares_the_live_version_and_the_one_to_roll_back_to(mill, base):
    folder = base / "models/lr"
    for number in 2, 3, 4:
        shutil.copytree(folder / "1", folder / str(number))
    (folder / "3/network.safetensors").write_bytes(b"")
    mill.train(valid_days=2, seeds="0-1", **USELESS)
    result = clickmill.list_models(base_dir=base, keep=1)
    assert (result.deleted, list(result.models)) == (
        ("lr/1", "lr/5"),
        ["lr/2", "lr/3", "lr/4", "lr/6"],
    )
    assert clickmill.list_models(base_dir=base, keep=0).deleted == ("lr/6",)
    assert sorted(path.name for path in folder.iterdir()) == ["2", "3", "4", "withdrawn.json"]
    assert clickmill.rollback(base_dir=base, model="lr").version == 2
    write_text(base / "crit_orig/day_2", DAYS[2])
    assert mill.train(valid_days=2, candidate=True, **USELESS).version == 7

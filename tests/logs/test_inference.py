"""An inferred schema fits the log, gives its evidence, and leaves to the user what is ambiguous."""

import tomllib

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError
from tests.support.commands import clickmill_command

ROWS = 2000
RANDOM = np.random.default_rng(0)
TIMES = pd.Series(
    pd.Timestamp("2026-03-01") + pd.to_timedelta(RANDOM.integers(2e6, size=ROWS), "s")
)
LOG = pd.DataFrame(
    {
        "token": [f"{each:016x}" for each in RANDOM.integers(2**62, size=ROWS)],
        "Clicked": RANDOM.integers(2, size=ROWS),
        "a": RANDOM.normal(size=ROWS).round(3),
        "b": RANDOM.normal(40, 12, ROWS).astype(int),
        "c": RANDOM.choice(RANDOM.integers(1000, 9999, 60), ROWS),
        "d": RANDOM.lognormal(8, 1.5, ROWS).astype(int),
        "userId": RANDOM.integers(500, size=ROWS),
        "zip": [f"{each:05}" for each in RANDOM.integers(200, size=ROWS) * 37],
        "gaps": np.where(RANDOM.random(ROWS) < 0.1, "?", RANDOM.random(ROWS).round(2)),
        "country": RANDOM.choice(["NA", "New Zealand", "Côte d'Ivoire, La"], ROWS),
        "seen": [
            "^".join(map(str, RANDOM.integers(50, size=size))) for size in np.arange(ROWS) % 5
        ],
        "when": TIMES,
        "ts": (TIMES - pd.Timestamp(0)) // pd.Timedelta("1ms"),
        "european": TIMES.dt.strftime("%d/%m/%Y %H:%M"),
        "mobile": RANDOM.random(ROWS) < 0.5,
    }
)


def infer(tmp_path, frame, label="clicked", **options):
    frame.to_csv(tmp_path / "log.csv", index=False, **options)
    result = clickmill.infer_schema(tmp_path / "log.csv", label=label)
    return result, tomllib.loads(result.text)


def test_roles_are_told_apart(tmp_path):
    result, schema = infer(tmp_path, LOG)
    columns = schema["columns"]
    by_role = {}
    for name, entry in columns.items():
        by_role.setdefault(entry["role"], []).append(name)
    assert by_role == {
        "id": ["token"],
        "label": ["Clicked"],
        "numeric": ["a", "b", "d", "gaps"],
        "category": ["c", "userId", "zip", "country", "seen", "mobile"],
        "time": ["when", "ts", "european"],
    }
    assert [columns[name]["format"] for name in by_role["time"]] == ["iso", "ms", "%d/%m/%Y %H:%M"]
    assert (columns["seen"]["list"], columns["gaps"]["missing"]) == ("^", ["?"])
    lines = result.text.splitlines()
    assert all(lines[i - 1].startswith("# ") for i, line in enumerate(lines) if "role =" in line)
    assert not result.ambiguities
    assert not result.warnings


def test_other_forms_of_the_log_get_the_same_schema(tmp_path):
    _, expected = infer(tmp_path, LOG)
    assert (
        infer(tmp_path, LOG, sep="\t", encoding="utf-8-sig", lineterminator="\r\n")[1] == expected
    )
    text = (tmp_path / "log.csv").read_bytes()[3:]
    (tmp_path / "log.csv").write_bytes(b"Our clicks\t\t\r\n\r\n" + text)
    assert (
        tomllib.loads(clickmill.infer_schema(tmp_path / "log.csv", label="clicked").text)
        == expected
    )
    LOG.to_parquet(tmp_path / "log.parquet")
    LOG.to_json(tmp_path / "log.jsonl", orient="records", lines=True, date_format="iso")
    for name in "log.parquet", "log.jsonl":
        assert (
            tomllib.loads(clickmill.infer_schema(tmp_path / name, label="clicked").text) == expected
        )
    _, schema = infer(tmp_path, LOG.drop(columns="gaps"), sep=";", decimal=",")
    assert schema["file"] == {"decimal": ","}


def test_run_shows_the_schema_and_keeps_it(tmp_path, base):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    printed = clickmill_command("schema", tmp_path / "log.csv", "--label", "clicked").stdout
    command = clickmill_command(
        "run", tmp_path / "log.csv", "--label", "clicked", "--base-dir", base
    )
    assert 'b = { role = "numeric" }' in command.stderr
    assert (base / "schema.toml").read_text() == printed
    assert pq.read_table(base / "crit_parquet")["token"].to_pylist() == list(LOG["token"])
    for options in {}, {"label": "Clicked"}, {"schema": base / "schema.toml"}:
        assert clickmill.run(base_dir=base, **options).prepare.reused


def test_a_users_own_schema_file_is_not_overwritten(jobs, tmp_path, base):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    base.mkdir()
    (base / "schema.toml").write_text("# mine")
    jobs.stats(tmp_path / "log.csv", label="clicked")
    assert (base / "schema.toml").read_text() == "# mine"
    assert list(base.glob("runs/*/schema.toml"))


@pytest.mark.parametrize(
    ("column", "label", "key"),
    [
        (["01/02/2026", "03/04/2026"], "y", "`format`"),
        (["1,250", "3,500"], "y", 'decimal = ","'),
        (["1", "3", "5"], "x", "`above`"),
        (["view", "click", "buy"], "x", "`positive`"),
    ],
)
def test_an_ambiguous_reading_names_the_key_that_settles_it(jobs, tmp_path, column, label, key):
    frame = pd.DataFrame({"y": [0, 0, 1, 1, 0] * 6, "x": (column * 15)[:30]})
    result, _ = infer(tmp_path, frame, label)
    [message] = result.ambiguities
    assert key in message
    with pytest.raises(DataError, match=r"Edit .*schema.toml, and name it with --schema"):
        jobs.run(tmp_path / "log.csv", label=label)


def test_columns_that_give_the_label_away_are_left_out(tmp_path):
    clicked = LOG["Clicked"]
    noise = RANDOM.random(ROWS)
    frame = LOG[["Clicked", "a", "token"]].assign(
        outcome=clicked.map({0: "left", 1: "stayed"}),
        dwell=clicked * (1 + noise),
        bought=clicked * (noise < 0.2),
        useful=clicked + 2 * noise,
    )
    result, schema = infer(tmp_path, frame)
    assert list(schema["columns"]) == ["Clicked", "a", "token", "useful"]
    assert [warning.split(":")[0] for warning in result.warnings] == [
        f"Column {name}" for name in ("outcome", "dwell", "bought")
    ]
    assert '# dwell = { role = "numeric" }' in result.text


def test_a_file_without_a_header(tmp_path):
    frame = LOG[["b", "country", "Clicked"]].assign(Clicked=LOG["Clicked"].map({0: "lo", 1: "hi"}))
    _, schema = infer(tmp_path, frame, "3", header=False, sep=";")
    assert schema["file"] == {"separator": ";", "names": ["column_1", "column_2", "column_3"]}
    assert {
        *schema["columns"]["column_3"]["positive"],
        *schema["columns"]["column_3"]["negative"],
    } == {"lo", "hi"}
    with pytest.raises(DataError, match='has no column "clicked"'):
        infer(tmp_path, frame, header=False)


def test_names_and_values_cannot_break_out_of_the_toml(tmp_path):
    name = 'x" = 1\n[evil]\x7f'
    frame = pd.DataFrame({"clicked": [0, 1, 1], name: ["a\n[evil]", "a\n[evil]", "b"]})
    _, schema = infer(tmp_path, frame)
    assert schema == {
        "format": 1,
        "columns": {"clicked": {"role": "label"}, name: {"role": "category"}},
    }


@pytest.mark.parametrize(
    ("name", "label", "rows"),
    [
        ("adult.test.gz", "15", 16_281),
        ("avazu_train.csv.gz", "click", 8_087),
        ("frappe.libfm.gz", "1", 20_797),
        ("taobao_ads.csv", "clk", 100),
        ("amazon_din.txt", "5", 100),
        ("ali_ccp.csv", "click,purchase", 100),
        ("wechat_iprec.jsonl", "label,label2", 51),
        ("ebnerd_behaviors.parquet", "is_subscriber", 1_046),
    ],
)
def test_real_logs_run_with_only_a_label(jobs, base, real_data, name, label, rows):
    assert jobs.run(real_data / "own" / name, label=label).rows == rows
    assert len(pq.read_table(base / "crit_parquet")) == rows


def test_the_built_in_avazu_schema_is_what_inference_finds(real_data, tmp_path):
    path = real_data / "own/avazu_train.csv.gz"
    clickmill.prepare(path, schema="avazu", base_dir=tmp_path / "given")
    clickmill.prepare(path, label="click", base_dir=tmp_path / "inferred")
    given, inferred = (
        pq.read_table(tmp_path / name / "crit_parquet") for name in ("given", "inferred")
    )
    assert given.equals(inferred)
    assert given["id"].to_pylist() == list(pd.read_csv(path, dtype=str)["id"])


def test_serial_dates_are_inferred_or_pointed_out(tmp_path):
    days = ((TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).round(5)
    frame = LOG[["Clicked", "a"]].assign(date=days.astype(int), click_time=days, created=days)
    result, schema = infer(tmp_path, frame)
    time = {"role": "time", "format": "spreadsheet"}
    assert schema["columns"]["date"] == time | {"parts": ["weekday"]}
    assert schema["columns"]["click_time"] == time | {"parts": ["hour", "weekday"]}
    assert schema["columns"]["created"] == {"role": "numeric"}
    assert result.text.replace("\n# ", " ").count("may also be a spreadsheet's serial dates") == 1

"""`predict` matches each score to its row, and never damages inputs or earlier scores."""

import gzip
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill.errors import DataError, UsageError, WorkspaceError
from clickmill.jobs.row_output import chunks
from tests.support.clients import WatchedClient
from tests.support.commands import clickmill_command, contents
from tests.support.rows import as_table, make_rows, write, write_parquet
from tests.support.training import scores_in

BAD_ROWS = [0, 1, 15, 16, 17, *range(60, 110), 150, 199]


@pytest.fixture
def predict(zoo, client, tmp_path):
    def run(inputs, **options):
        options = {"model": "lr", "out": tmp_path / "scores.parquet", "client": client} | options
        return clickmill.predict(inputs, base_dir=zoo.base, **options)

    return run


@pytest.fixture
def expected(zoo):
    scores = zoo.scores["lr"].copy()
    scores[BAD_ROWS] = np.nan
    return scores


def damaged_text(lines, *, with_blank_lines=False):
    text = ""
    for at, line in enumerate(lines):
        if at in BAD_ROWS:
            line = [line + "zz", line.rpartition("\t")[0], "7" + line][at % 3]
        blank = ["\n", " \r\n", "\t" * 39 + "\n"][at % 3] if with_blank_lines and at % 7 else ""
        text += f"{line}\n{blank}"
    return text.encode()


@pytest.mark.parametrize(("bad_rows", "part_rows"), [("null", 16), ("skip", 1000)])
def test_a_bad_row_gets_a_null_at_its_own_position(
    zoo, predict, expected, tmp_path, monkeypatch, bad_rows, part_rows
):
    monkeypatch.setattr(chunks, "PART_ROWS", part_rows)
    rows = make_rows(600)[400:].reset_index(drop=True)
    header = "\t".join(rows.columns).encode() + b"\n"
    rows.loc[BAD_ROWS, "C7"] = "xyz"
    spaced, table = damaged_text(zoo.lines, with_blank_lines=True), as_table(rows)
    for part, (first, stop) in enumerate([(0, 60), (60, 110), (110, 200)]):
        write_parquet(tmp_path / f"parts/part-{part + 9}.parquet", table[first:stop])
    inputs = [
        write(tmp_path / "plain", damaged_text(zoo.lines)),
        write(tmp_path / "header", header + spaced),
        write(tmp_path / "packed.gz", gzip.compress(spaced)),
        write_parquet(tmp_path / "groups.parquet", table, row_group_size=70),
        tmp_path / "parts",
    ]
    result = predict(inputs, bad_rows=bad_rows)
    np.testing.assert_allclose(scores_in(result.path), np.tile(expected, 5), 0, 1e-6)
    assert pq.read_table(result.path)["score"].null_count == 5 * len(BAD_ROWS)
    assert (result.rows, result.rejected_rows) == (5 * (200 - len(BAD_ROWS)), 5 * len(BAD_ROWS))


def test_skip_in_the_environment_moves_no_score(zoo, client, expected, tmp_path):
    day, out = write(tmp_path / "day", damaged_text(zoo.lines)), tmp_path / "scores.parquet"
    options = "--model=lr", "--out", out, "--base-dir", zoo.base
    done = clickmill_command(
        "predict",
        day,
        *options,
        f"--scheduler={client.scheduler.address}",
        env={"CLICKMILL_BAD_ROWS": "skip"},
    )
    assert f"a null score for {len(BAD_ROWS)} bad rows" in done.stderr
    np.testing.assert_allclose(scores_in(out), expected, 0, 1e-6)


def test_a_refused_or_failed_run_leaves_inputs_and_earlier_scores(zoo, predict, tmp_path):
    day = shutil.copy(zoo.base / "crit_orig/day_1", tmp_path / "day")
    scores = pq.read_table(out := predict(day).path)
    # pyarrow keeps the metadata by which predict knows its own files.
    rows = as_table(make_rows(200)).append_column("score", scores["score"])
    joined = write_parquet(
        tmp_path / "in/joined.parquet", rows.replace_schema_metadata(scores.schema.metadata)
    )
    (link := tmp_path / "link.parquet").symlink_to(joined)
    among_pieces = write(tmp_path / ".other.parquet.pieces/day", day.read_bytes())
    bad = write(tmp_path / "bad", damaged_text(zoo.lines))
    before = contents(tmp_path, ["."])
    for inputs, options, kind, message in [
        (day, {"out": day}, WorkspaceError, "would replace the input"),
        (joined, {"out": joined}, WorkspaceError, "would replace the input"),
        (joined.parent, {"out": link}, WorkspaceError, "would replace the input"),
        (among_pieces, {"out": tmp_path / "other.parquet"}, WorkspaceError, "would replace"),
        (day, {"out": joined}, WorkspaceError, "is there already"),
        (day, {"model": "unknown"}, UsageError, "no model"),
        ([day, tmp_path / "absent"], {}, DataError, "does not exist"),
        ([day, bad], {}, DataError, "line 1"),
    ]:
        with pytest.raises(kind, match=message):
            predict(inputs, **options)
        assert contents(tmp_path, ["."]).items() >= before.items(), message
    assert out.name in before


def test_prepared_rows_that_were_edited_are_refused(zoo, predict, tmp_path):
    table = pq.read_table(min((zoo.base / "crit_parquet").iterdir()))
    with_null = pa.array([None, *table["I1"].to_pylist()[1:]], pa.float32())
    edited = table.set_column(table.column_names.index("I1"), "I1", with_null)
    with pytest.raises(DataError, match="column I1: it has nulls"):
        predict(write_parquet(tmp_path / "edited.parquet", edited))
    whole_numbers = {n: table[n].cast(pa.int32(), safe=False) for n in table.column_names}
    with pytest.raises(DataError, match="prepared"):
        predict(write_parquet(tmp_path / "one.parquet", pa.table(whole_numbers)[:1]))


def test_no_score_comes_from_a_version_that_is_written_over(zoo, predict, add_version, client):
    embeddings = (version := add_version(1)) / "embeddings.safetensors"
    day, whole = zoo.base / "crit_orig/day_1", embeddings.read_bytes()

    def damage():
        embeddings.write_bytes(whole[:200].ljust(len(whole), b"\0"))

    with (
        WatchedClient(client, before_task=damage) as damaging,
        pytest.raises(WorkspaceError, match="changed while the model was in use"),
    ):
        predict(day, model=version, client=damaging)
    embeddings.write_bytes(whole)
    found = scores_in(predict(day, model=version).path)
    np.testing.assert_allclose(found, zoo.scores["deepfm", "1"], 0, 1e-6)

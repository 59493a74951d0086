"""URLs work as INPUT, from a local web server and from a local S3 server."""

import gzip
import shutil

import pandas as pd
import pytest

from clickmill import DataError
from tests.support import oracle
from tests.support.commands import clickmill_command, wait_until
from tests.support.reading import keys_of, read
from tests.support.rows import as_table, as_text, make_rows, write_hub, write_parquet, zipped
from tests.support.servers import minio

ROWS = make_rows(900)


@pytest.mark.parametrize("honours_range", [True, False])
def test_each_format_is_read_over_http_despite_drops(web, tmp_path, honours_range):
    web.honours_range, text = honours_range, as_text(ROWS)
    parquet = write_parquet(tmp_path / "day", as_table(ROWS), row_group_size=200).read_bytes()
    for content in text, gzip.compress(text), parquet, zipped({"day": text}):
        web.files["/a day"], web.faults["/a day"] = content, ["drop", None, None] * 30
        assert read(f"{web.url}/a%20day", 300) == keys_of(ROWS)


def test_url_is_remembered_without_its_secret_and_a_change_is_noticed(web, mill, base):
    web.files["/day_0.gz"] = gzip.compress(as_text(ROWS))
    url = f"{web.url}/day_0.gz?key=s3cr3t"
    mill.prepare(url)
    web.requests.clear()
    assert mill.prepare().reused
    assert not web.gets()
    web.files["/day_0.gz"] = gzip.compress(as_text(ROWS[:50]))
    mill.prepare(url)
    oracle.assert_workspace(base, ROWS[:50])
    assert not [
        path for path in base.rglob("*.*") if path.is_file() and b"s3cr3t" in path.read_bytes()
    ]
    web.files.clear()
    assert mill.prepare(url).reused
    with pytest.raises(DataError, match=rf"^{web.url}/day_1 answered 404"):
        mill.prepare(f"{web.url}/day_1?key=s3cr3t")
    with pytest.raises(DataError, match=r"nosuch://a/b cannot be read \(Protocol not known"):
        mill.prepare("nosuch://a/b")


def test_change_is_noticed_on_a_server_that_tells_no_version(web, mill):
    web.tells_version = False
    for label in 0, 1:
        web.files["/day_0"] = as_text(ROWS.assign(label=label))
        assert mill.stats(f"{web.url}/day_0").clicks == 900 * label
    assert mill.stats().reused


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
    if not shutil.which("minio"):
        pytest.skip("needs an S3 server: put minio on PATH")
    folder = tmp_path_factory.mktemp("minio")
    with minio(folder) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        store = s3fs.S3FileSystem(skip_instance_cache=True)
        wait_until(lambda: store.mkdirs("bucket", exist_ok=True) or True)
        write_hub(folder / "criteo/data/day=2015-02-15", ROWS[:300], (100, 100))
        store.put(str(folder / "criteo"), "bucket/criteo", recursive=True)
        store.pipe("bucket/criteo/day_1.gz", gzip.compress(as_text(ROWS[300:600])))
        store.pipe({"bucket/criteo/day_2": as_text(ROWS[600:]), "bucket/criteo/README.md": b"x"})
        yield store


@pytest.mark.slow
def test_s3_folder_is_prepared_and_then_remembered(s3, base):
    clickmill_command("prepare", "s3://bucket/criteo/", "--base-dir", base, "--part-rows", 120)
    oracle.assert_workspace(base, ROWS)
    assert "up to date" in clickmill_command("prepare", "--base-dir", base).stdout
    s3.copy("bucket/criteo/day_2", "bucket/criteo/data/day=2015-02-15/part-99999")
    clickmill_command("prepare", "--base-dir", base)
    oracle.assert_workspace(base, pd.concat([ROWS[:300], ROWS[600:], ROWS[300:]]))


@pytest.mark.slow
def test_s3_glob_mirror_and_errors(s3, base, tmp_path):
    shown = clickmill_command("stats", "s3://bucket/criteo/day_*", "--base-dir", tmp_path / "glob")
    assert "600 rows in 2 days: day_1, day_2" in shown.stdout
    clickmill_command("download", "--days", 1, "--source", "s3://bucket/criteo", "--base-dir", base)
    assert (base / "crit_orig/day_1.gz").read_bytes() == s3.cat("bucket/criteo/day_1.gz")
    absent = clickmill_command("stats", "s3://bucket/absent", "--base-dir", base, status=1)
    assert "s3://bucket/absent does not exist" in absent.stderr
    wrong = {"AWS_SECRET_ACCESS_KEY": "another-dummy"}
    denied = clickmill_command(
        "stats", "s3://bucket/criteo", "--base-dir", base, env=wrong, status=1
    )
    assert "Also check the credentials" in denied.stderr

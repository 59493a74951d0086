"""`download` fetches, verifies and resumes files from a local Hub server and from mirrors.

The tests use the real huggingface_hub client.
"""

import contextlib
import gzip
import hashlib
import io
import json
import signal
import zlib
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, ResourceError, UsageError, WorkspaceError
from clickmill.storage.remote import retries
from clickmill.storage.remote.retries import FIRST_PAUSE_SECONDS
from tests.support import oracle
from tests.support.commands import Command, clickmill_command, write_times
from tests.support.rows import as_table, as_text, make_rows, write
from tests.support.servers import REPOSITORY, HubServer

ROWS = make_rows(600)
TOKEN = "hf_dummy0123456789"
GZIP = gzip.compress(as_text(ROWS))


def parquet(rows):
    content = io.BytesIO()
    pq.write_table(as_table(rows), content)
    return content.getvalue()


PARTS = {
    f"data/day=2015-02-{15 + part // 5}/part-{part * 79:05}-x.c000.snappy.parquet": parquet(
        ROWS[part * 100 :][:100]
    )
    for part in range(6)
}
FIRST = next(iter(PARTS.values()))


@pytest.fixture
def hub(web, monkeypatch):
    with contextlib.closing(HubServer(cdn=web)) as server:
        server.commit(PARTS | {"data/day=2015-02-15/_SUCCESS": b"", "README.md": b"x"})
        server.token = TOKEN
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture
def mirror(web):
    web.files |= {"/criteo/day_0.gz": GZIP, "/criteo/day_1.gz": gzip.compress(as_text(ROWS[:9]))}
    return f"{web.url}/criteo/day_{{day}}.gz"


@pytest.fixture
def download(base):
    return lambda days=0, **options: clickmill.download(days, base_dir=base, **options)


def landed(base):
    files = (path for path in base.glob("crit_orig/**/[!.]*") if path.is_file())
    return {f"data/{path.relative_to(base / 'crit_orig')}": path.read_bytes() for path in files}


def assert_nowhere(secret, base, *texts):
    assert not [
        path for path in base.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
    assert secret not in "".join(texts)


@pytest.mark.slow
def test_run_downloads_from_the_hub_and_goes_on(hub, web, base):
    found = clickmill_command("run", "--days", "0-1", "--base-dir", base, "--min-count", 2)
    assert landed(base) == PARTS
    oracle.assert_workspace(base, ROWS, min_count=2)
    assert found.stderr.index(" KB in 6 files") < found.stderr.index("non-commercial")
    assert "day_0 has 500 rows, where Criteo published 195,841,983" in found.stderr
    assert hub.main in found.stdout
    assert_nowhere(TOKEN, base, found.stdout, found.stderr)
    assert len(web.gets()) == 6
    assert not [request for request in web.requests if "authorization" in request.headers]
    hub.requests.clear()
    assert (
        clickmill_command("run", "--days", "0-1", "--base-dir", base).stdout.count("up to date")
        == 5
    )
    assert not hub.requests


def test_download_with_max_parts_is_partial_and_is_completed_at_the_recorded_revision(
    hub, web, download, mill, base
):
    first = download(max_parts=2)
    assert (first.rows, first.partial_days, first.revision) == (200, ("day_0",), hub.main)
    assert mill.stats().partial_days == ("day_0",)
    assert json.loads((base / "stats.json").read_text())["partial_days"] == ["day_0"]
    newer = {next(iter(PARTS)): parquet(ROWS[:7])}
    hub.commit(newer)
    assert download("0-1").revision == first.revision
    assert (landed(base), len(web.gets())) == (PARTS, 6)
    assert (mill.stats().rows, mill.stats().partial_days) == (600, ())
    assert download(revision="main").rows == 7
    assert landed(base).items() > newer.items()
    assert len(landed(base)) == 2


def test_day_stays_whole_until_all_of_a_new_revision_has_arrived(hub, web, download, base):
    download()
    before = landed(base)
    names = [name.replace("-x.", "-y.") for name in list(PARTS)[:3]] + [next(iter(PARTS))]
    newer = {name: parquet(ROWS[: 7 + number]) for number, name in enumerate(names)}
    hub.commit(newer)
    web.faults[hub.blob(newer[names[2]])] = ["garble"] * 2
    with pytest.raises(DataError, match="SHA-256"):
        download(revision="main")
    assert {n: file for n, file in landed(base).items() if ".partial" not in n} == before
    assert download().reused
    assert download(revision="main").rows == 7 + 8 + 9 + 10
    assert landed(base) == newer


def test_rate_limits_drops_and_one_garbled_transfer_are_overcome(hub, web, download, base):
    limited = (429, {"RateLimit": '"api";r=0;t=0'}, b"")
    hub.faults[f"/api/datasets/{REPOSITORY}/revision/main"] = [limited] * 7
    hub.faults[f"/api/datasets/{REPOSITORY}/tree/{hub.main}/data/day=2015-02-16"] = [limited]
    hub.faults[f"/datasets/{REPOSITORY}/resolve/{hub.main}/{next(iter(PARTS))}"] = [limited] * 7
    web.faults[hub.blob(FIRST)] = ["drop", (503, {}, b""), "garble"]
    download("0-1")
    assert landed(base) == PARTS
    ranges = [request.headers.get("range") for request in web.gets(hub.blob(FIRST))]
    assert ranges == [None, *[f"bytes={len(FIRST) * 64 // 100}-"] * 2, None]


def test_part_with_a_wrong_checksum_never_lands(hub, web, download, base):
    web.files[hub.blob(FIRST)] = FIRST[:50] + b"x" + FIRST[51:]
    with pytest.raises(DataError, match=r"http://.*part-00000.* its SHA-256 is"):
        download()
    assert landed(base).items() < PARTS.items() - {next(iter(PARTS.items()))}
    assert len(web.gets(hub.blob(FIRST))) == 2


def test_damaged_download_is_fetched_again_and_a_users_file_is_left(hub, web, download, base):
    ours, theirs, right = (base / "crit_orig" / name[5:] for name in list(PARTS)[:3])
    download(max_parts=1)
    write(ours, FIRST[:-1] + b"x"), write(theirs, b"mine"), write(right, list(PARTS.values())[2])
    with pytest.raises(WorkspaceError, match=r"part-00079.*\n.* clickmill did not write it"):
        download()
    assert theirs.read_bytes() == b"mine"
    theirs.unlink()
    assert download("0-1").rows == 600
    assert landed(base) == PARTS
    assert not web.gets(hub.blob(right.read_bytes()))


def test_token_does_not_follow_a_page_to_another_host(hub, web, download, base):
    link = {"Link": f'<{web.url}/more>; rel="next"'}
    hub.faults[f"/api/datasets/{REPOSITORY}/tree/{hub.main}/data/day=2015-02-16"] = [
        (200, link, b"[]")
    ]
    web.files["/more"] = json.dumps([hub.entry(*list(PARTS.items())[-1])]).encode()
    assert download("day_1").rows == 100
    assert "authorization" not in web.gets("/more")[0].headers


def test_revision_is_not_pinned_until_a_file_has_arrived(hub, download):
    hub.commit({next(iter(PARTS)): FIRST[:-50]})
    with pytest.raises(DataError, match="--revision main takes the newest"):
        download()
    hub.commit(PARTS)
    assert download().rows == 500


def test_hub_failures_name_the_address_and_a_way_out(hub, download, monkeypatch):
    with pytest.raises(DataError, match=r"day%3D2015-02-17 answered 404 .*\n.*--source"):
        download(2)
    with pytest.raises(DataError, match="has no revision gone"):
        download(revision="gone")
    with pytest.raises(UsageError, match="The Hub has days 0-23"):
        download(24)
    hub.faults[f"/api/datasets/{REPOSITORY}/revision/main"] = [(200, {}, b"<html>")]
    with pytest.raises(DataError, match="did not return a list of files"):
        download()
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(DataError, match=r"401 Unauthorized.\nIt may need a token"):
        download()


def test_dry_run_and_a_small_disk_fetch_nothing(hub, web, mill, base):
    plan = mill.plan(days="0-1")
    assert (plan.download_bytes, plan.parts) == (sum(map(len, PARTS.values())), 6)
    assert not base.exists()
    hub.claimed_size = 10**15
    with pytest.raises(ResourceError, match=r"download needs about 5000 TB .* is free"):
        mill.download(0)
    assert not web.requests


def test_workers_of_a_named_scheduler_share_the_download(hub, mill, base, client):
    before = client.run(lambda dask_worker: dask_worker.state.executed_count)
    mill.download("0-1")
    after = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert landed(base) == PARTS
    assert all(after[worker] > before[worker] for worker in before)


def test_deleted_raw_files_are_fetched_again_only_when_needed(hub, web, mill, base):
    mill.run(days=1, k=2)
    [path] = base.glob("crit_orig/day=*/part-*")
    path.unlink()
    assert mill.run(days=1).prepare.reused
    assert len(web.gets()) == 1
    mill.run(days=1, min_count=2)
    oracle.assert_workspace(base, ROWS[500:], min_count=2)


def test_synthetic_days_and_downloads_are_never_mixed(mirror, mill, download):
    mill.synth(days=5, rows=10)
    with pytest.raises(WorkspaceError, match="synthetic day day_5"):
        download(source=mirror)


def test_download_record_of_an_earlier_release_is_trusted(web, mirror, download, base):
    write(base / "crit_orig/day_0.gz", GZIP)
    stamp = {"size": len(GZIP), "checksum": zlib.crc32(GZIP), "times": None}
    files = {"day_0.gz": {"stamp": stamp, "rows": len(ROWS)}}
    record = {"format": 1, "source": mirror, "revision": None, "parts": 1, "files": files}
    write(base / "crit_orig/.day_0.download.json", json.dumps(record).encode())
    result = download(source=mirror)
    assert (result.reused, result.rows) == (True, len(ROWS))
    assert not web.gets("day_0.gz")


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("tells_size", [True, False])
def test_dropped_connection_is_resumed(web, mirror, download, base, honours_range, tells_size):
    web.honours_range, web.tells_size = honours_range, tells_size
    web.faults["/criteo/day_0.gz"] = ["drop"] * (1 if tells_size else 2)
    assert download("0-1", source=mirror).rows == 609
    assert (base / "crit_orig/day_0.gz").read_bytes() == GZIP
    if tells_size:
        assert web.gets("day_0.gz")[1].headers["range"] == f"bytes={len(GZIP) * 64 // 100}-"
    before = write_times(base / "crit_orig")
    assert download("0-1", source=mirror).reused
    assert write_times(base / "crit_orig") == before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_stopped_download_goes_on_where_it_was(web, mirror, base, number):
    content = web.files["/criteo/day_0.gz"] = GZIP * 40
    web.faults["/criteo/day_0.gz"] = ["stall"]
    arguments = "download", "--days", 0, "--source", mirror, "--base-dir", base
    command = Command(*arguments)
    command.await_state(lambda: any(p.stat().st_size > 500_000 for p in base.rglob("*.partial")))
    command.process.send_signal(number)
    command.finish(75 if number == signal.SIGINT else -number)
    assert not list(base.glob("crit_orig/[!.]*"))
    clickmill_command(*arguments)
    assert landed(base) == {"data/day_0.gz": content}
    assert int(web.gets("day_0.gz")[1].headers["range"][6:-1]) > 500_000


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"day_0.gz": GZIP[: len(GZIP) // 10]}, "is cut short.*\n.*at its source is damaged"),
        ({"day_0.gz": GZIP[:-8] + bytes(8)}, "is a corrupt gzip file"),
        ({"day_0.gz": b"<html>Sign in</html>"}, "is not a gzip file. It looks like a web page"),
        ({"day_0.gz": gzip.compress(b"<html>")}, "is not a row of a click log"),
        ({"day_0.gz.sha256": b"0" * 64}, "its SHA-256 is"),
        (
            {"MD5SUMS": b"1" * 32 + b"  day_1.gz\n" + b"0" * 32 + b" *criteo/day_0.gz\n"},
            "not 0{32}",
        ),
    ],
)
def test_bad_file_never_lands(web, mirror, download, base, files, message):
    web.files |= {f"/criteo/{name}": content for name, content in files.items()}
    with pytest.raises(DataError, match=rf"{web.url}/criteo/day_0\.gz.*{message}"):
        download(source=mirror)
    assert not landed(base)
    assert len(web.gets("day_0.gz")) == 2


def test_retries_are_bounded_and_secrets_stay_out(web, mirror, download, base, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    source = mirror.replace("://", "://me:s3cr3t@") + "?key=s3cr3t"
    web.honours_range, web.faults["/criteo/day_0.gz"] = False, ["drop"] * 99
    with pytest.raises(
        ResourceError, match=rf"^{web.url}/criteo/day_0\.gz could not be read"
    ) as error:
        download(source=source)
    assert len(web.gets("day_0.gz")) == 9
    with pytest.raises(DataError, match=r"day_2\.gz answered 404 Not Found.\n.*--source"):
        download(2, source=source)
    download(1, source=source)
    assert {request.query for request in web.requests} == {"key=s3cr3t"}
    assert TOKEN not in str(web.requests)
    assert_nowhere("s3cr3t", base, str(error.value), capsys.readouterr().err)


@pytest.mark.parametrize(
    ("headers", "answers", "seconds"), [({}, 8, 63.75), ({"Retry-After": 10}, 12, 120)]
)
def test_download_outlasts_an_outage(web, mirror, download, monkeypatch, headers, answers, seconds):
    pauses = []
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", FIRST_PAUSE_SECONDS)
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append))
    web.faults["/criteo/day_0.gz"] = [(503, headers, b"")] * answers
    assert download(source=mirror).rows == 600
    assert sum(pauses) == seconds


def test_another_tools_file_is_checked_and_left(web, mirror, download, base):
    path = write(base / "crit_orig/day_0.gz", GZIP[:7000])
    with pytest.raises(WorkspaceError, match=r"day_0\.gz is cut short.*\n.*did not write it"):
        download(source=mirror)
    write(path, GZIP)
    assert download(source=mirror).rows == 600
    assert not web.gets("day_0.gz")


def test_refused_range_is_overcome_and_an_unread_checksum_is_told(web, mirror, download, capsys):
    web.files["/criteo/day_0.gz.sha256"] = b"0" * 64
    web.faults["/criteo/day_0.gz.sha256"] = [(503, {}, b"")] * 9
    web.faults["/criteo/day_0.gz"] = ["drop", (416, {}, b"")]
    assert download(source=mirror).rows == 600
    assert "day_0.gz.sha256 could not be read" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["http://[::1/day", "http://me:s3/cr3t@127.0.0.1/day"])
def test_malformed_url_is_refused_without_its_password(download, base, source):
    with pytest.raises(UsageError, match="is not a valid URL") as error:
        download(source=source)
    assert_nowhere("cr3t", base, str(error.value))


def test_folder_and_file_urls_are_mirrors_too(download, base, tmp_path):
    write(tmp_path / "a b/day_3.gz", GZIP)
    write(tmp_path / "a b/SHA256SUMS", f"{hashlib.sha256(GZIP).hexdigest()}  day_3.gz\n".encode())
    download(3, source=(tmp_path / "a b").as_uri())
    download(4, source=tmp_path / "a b/day_3.gz")
    assert landed(base) == {"data/day_3.gz": GZIP, "data/day_4.gz": GZIP}
    with pytest.raises(UsageError, match=r"Write \{day\}"):
        download("5-6", source=tmp_path / "a b/day_3.gz")

"""An archive of many members is read a few times over, and not once for each member."""

import gzip
import io
import lzma
import random
import tarfile

import pytest

from clickmill import DataError
from clickmill.criteo import CRITEO
from clickmill.sources import archives
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.input_splits import cut_day
from clickmill.sources.reading import ReadSettings, SplitReader
from tests.support.reading import block_rows, keys_of, read
from tests.support.rows import as_text, make_rows, tarred, write, zipped

ROWS = make_rows(60)
TEXT, KEYS = as_text(ROWS), keys_of(ROWS)
LINES = TEXT.splitlines(keepends=True)


def shuffled_days():
    """Returns archive members in a random order, since tar does not sort the files of a folder."""
    numbers = random.Random(0).sample(range(60), 60)
    return {f"hour_{number}": LINES[number] * 3 for number in numbers}


def counting_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or original(*a, **k))
    return calls


@pytest.mark.parametrize(
    "pack",
    [tarred, zipped, lambda m: gzip.compress(tarred(m)), lambda m: lzma.compress(tarred(m))],
    ids=["tar", "zip", "tar.gz", "tar.xz"],
)
def test_each_members_header_is_parsed_only_a_few_times(tmp_path, monkeypatch, pack):
    path = write(tmp_path / "days", pack(shuffled_days()))
    headers = counting_calls(monkeypatch, tarfile.TarInfo, "__init__")
    starts = counting_calls(monkeypatch, archives._OpenArchive, "__init__")
    days = DayFinder(CRITEO).find([str(path)])
    splits = {name: cut_day(day, 100, CRITEO)[0] for name, day in days.items()}
    names = sorted(splits, key=lambda name: splits[name].file.reading_order)
    # A worker takes its tasks nearly in order.
    for name in (name for at in range(0, 60, 3) for name in reversed(names[at : at + 3])):
        [rows] = map(block_rows, SplitReader(splits[name], ReadSettings()).read())
        assert rows == [KEYS[int(name.removeprefix("hour_"))]] * 3
    assert len(headers) <= 4 * 60
    assert len(starts) <= 4


def test_job_takes_a_compressed_tars_members_in_stored_order(mill, tmp_path):
    """A job reports the error of its earliest task, so the error shows which member came first."""
    members = dict(list(shuffled_days().items())[:4])
    names = list(members)
    assert names != sorted(names)
    for first_bad, name in enumerate(names):
        damaged = {later: members[later] + b"1\t2\n" for later in names[first_bad:]}
        path = write(tmp_path / f"{first_bad}.tgz", gzip.compress(tarred(members | damaged)))
        with pytest.raises(DataError, match=rf"{name}\b.*line 4"):
            mill.stats(path)
    assert mill.stats(write(tmp_path / "days.tgz", gzip.compress(tarred(members)))).rows == 12


def test_member_that_was_added_again_replaces_the_earlier_one(tmp_path):
    path = write(tmp_path / "logs.tar", tarred({"logs/part-0": LINES[0]}))
    with tarfile.open(path, "a") as archive:
        entry = tarfile.TarInfo("logs/part-0")
        entry.size = len(TEXT)
        archive.addfile(entry, io.BytesIO(TEXT))
    assert read(path) == KEYS


@pytest.mark.parametrize("pack", [tarred, zipped])
def test_too_many_members_are_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 59)
    with pytest.raises(DataError, match="has more than 59 members"):
        read(write(tmp_path / "days", pack(shuffled_days())))


def test_long_zip_directory_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ZIP_DIRECTORY_BYTES", 1000)
    with pytest.raises(DataError, match="has a list of members that takes more than"):
        read(write(tmp_path / "days", zipped(shuffled_days())))

"""Days are found in the inputs, named, ordered and selected correctly."""

import os

import pytest

from clickmill import DataError, UsageError
from clickmill.criteo import CRITEO
from clickmill.sources.discovery.finder import DayFinder
from clickmill.sources.discovery.names import part_file_name, select_days, sort_day_names
from tests.support.rows import write


def found(root, *inputs):
    days = DayFinder(CRITEO).find([str(root / each) for each in inputs])
    return {name: [path.name for path in days[name].files] for name in sort_day_names(days)}


def test_folders_give_days_in_natural_order_and_pass_over_the_rest(tmp_path):
    data = ["day_10.gz", "day_2.tsv.gz", "train.txt", "data/day=2015-02-16/part-00079-a.parquet"]
    data += [
        "data/day=2015-02-16/part-00015-a.parquet",
        "data/day%3D2015-03-10/part-1",
        "extra/part-0",
    ]
    others = ["README.md", "readme.txt", "MD5SUMS", "day_10.gz.md5", ".hidden", "extra/_SUCCESS"]
    for name in data + others:
        write(tmp_path / name, b"rows")
    (tmp_path / "data/loop").symlink_to(tmp_path)
    assert list(found(tmp_path, ".").items()) == [
        ("day_1", ["part-00015-a.parquet", "part-00079-a.parquet"]),
        ("day_2", ["day_2.tsv.gz"]),
        ("day_10", ["day_10.gz"]),
        ("day_23", ["part-1"]),
        ("extra", ["part-0"]),
        ("train", ["train.txt"]),
    ]
    assert list(found(tmp_path, "day_*")) == ["day_2", "day_10"]
    assert found(tmp_path, "data/*16/part-00079*") == {"day_1": ["part-00079-a.parquet"]}


def test_one_name_twice_is_an_error_except_an_archive_beside_its_copy(tmp_path):
    for name in "a/day_0", "a/day_0.gz", "b/day_0":
        write(tmp_path / name, b"")
    assert found(tmp_path, "a", "a/day_0.gz") == {"day_0": ["day_0"]}
    with pytest.raises(DataError, match=r'a/day_0\.gz and .*b/day_0 would be the day "day_0"'):
        found(tmp_path, "a/day_0.gz", "b")


def test_inputs_that_are_no_files_are_explained(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    problems = {"pipe": "is a pipe", "empty": "contains no data files", "absent*": "does not exist"}
    for name, problem in problems.items():
        with pytest.raises(DataError, match=problem):
            found(tmp_path, name)
    write(tmp_path / "odd" / os.fsdecode(b"caf\xe9"), b"")
    with pytest.raises(DataError, match="is not UTF-8"):
        found(tmp_path, "odd")


def test_file_names_sort_in_day_order_then_part_order():
    days = ["a", "a 0", "a-1", "day", "day_2", "day_10", "_x", "train", "train-2", "über"]
    ordered = sort_day_names(days)
    assert ordered.index("day_2") < ordered.index("day_10")
    names = [part_file_name(day, part) for day in ordered for part in (0, 1, 10)]
    assert names == sorted(set(names))
    assert not any(name.startswith(("_", ".")) for name in names)
    assert part_file_name("day_2", 17) == "day_000002-000017.parquet"


@pytest.mark.parametrize("days", [["day_1", "day_01"], ["d2000000", "d10000000"]])
def test_names_that_cannot_sort_apart_are_refused(days):
    with pytest.raises(DataError, match="Rename"):
        sort_day_names(days)


def test_days_are_picked_by_name_number_and_range():
    names = ["day_0", "day_1", "day_2", "day_10", "other_1", "train"]
    assert select_days("train, 10,0-1", names) == ["day_0", "day_1", "day_10", "train"]
    for selection in "3", "0-3", "2-1", "test", "0,,1", "":
        with pytest.raises(UsageError):
            select_days(selection, names)

"""`decompress` unpacks archives without losing data or making their days look new."""

import gzip
import lzma

import pytest

import clickmill
from clickmill import DataError, WorkspaceError
from tests.support import oracle
from tests.support.commands import clickmill_command, contents, write_times
from tests.support.rows import as_text, make_rows, tarred, write

ROWS = make_rows(600)
TEXT = as_text(ROWS)


def raw_files(base):
    folder = base / "crit_orig"
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_archives_are_unpacked_and_removed_unless_kept(base):
    members = {"readme.txt": b"about", "a/train.txt": TEXT}
    packed = {"day_0.gz": gzip.compress(TEXT) * 30, "day_1.tsv.xz": lzma.compress(TEXT)}
    packed["dac.tar.gz"] = gzip.compress(tarred(members))
    for name, content in packed.items():
        write(base / "crit_orig" / name, content)
    unpacked = {"day_0": TEXT * 30, "day_1.tsv": TEXT, **members}
    assert "4 files unpacked" in clickmill_command("decompress", "--keep", cwd=base).stdout
    assert raw_files(base) == packed | unpacked
    clickmill.decompress(base_dir=base)
    assert raw_files(base) == unpacked
    assert clickmill.decompress(base_dir=base).reused


@pytest.mark.parametrize("keep", [False, True])
def test_unpacked_day_is_not_new_and_is_read_once(mill, base, keep):
    write(base / "crit_orig/day_0.gz", gzip.compress(as_text(ROWS[:400])))
    write(base / "crit_orig/dac.tar.gz", gzip.compress(tarred({"train.txt": as_text(ROWS[400:])})))
    mill.run(part_rows=150)
    before = write_times(base / "crit_parquet")
    mill.decompress(keep=keep)
    result = mill.run(client=None, scheduler="not needed")
    assert (result.rows, write_times(base / "crit_parquet")) == (600, before)
    mill.prepare(min_count=2)
    oracle.assert_workspace(base, ROWS, min_count=2)


def test_copy_that_was_cut_short_is_not_read_instead_of_its_archive(mill, base):
    write(base / "crit_orig/day_0.gz", gzip.compress(TEXT) * 2)
    write(base / "crit_orig/day_0", TEXT + as_text(ROWS[:100]))
    with pytest.raises(DataError, match="they differ in size"):
        mill.stats()
    write(base / "crit_orig/day_0", TEXT * 2)
    assert mill.stats().rows == 1200


def test_folder_behind_a_link_is_left_compressed(base, tmp_path):
    archive = write(tmp_path / "shared/day_0.gz", gzip.compress(TEXT))
    (base / "crit_orig").mkdir(parents=True)
    (base / "crit_orig/shared").symlink_to(archive.parent)
    clickmill.decompress(base_dir=base)
    assert list(archive.parent.iterdir()) == [archive]


def test_day_that_the_user_unpacks_is_not_new_either(mill, base):
    mill.synth(days=0, rows=500, format="gzip")
    mill.run()
    archive, before = base / "crit_orig/day_0.gz", contents(base)
    write(archive.with_suffix(""), gzip.decompress(archive.read_bytes()))
    archive.unlink()
    assert mill.run().prepare.reused
    assert mill.run(base / "crit_orig", base_dir=base / "other").synthetic
    assert contents(base) == before


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"day_0.gz": (gzip.compress(TEXT) * 200)[:-9]}, DataError, "is cut short"),
        ({"day_0.gz": (gzip.compress(TEXT) * 200)[:-8] + bytes(8)}, DataError, "corrupt gzip"),
        ({"day_0.gz": gzip.compress(TEXT), "day_0": TEXT[:-1]}, WorkspaceError, "differs from"),
        ({"day_0.gz": b"<html>"}, DataError, "is not compressed"),
        ({"a.tar": tarred({"../../out": TEXT})}, DataError, "would be written outside"),
        ({"a.gz": gzip.compress(TEXT), "a.xz": lzma.compress(b"x")}, DataError, "^Both "),
    ],
)
def test_nothing_is_lost_or_left_after_a_refusal(base, tmp_path, files, error, message):
    for name, content in files.items():
        write(base / "crit_orig" / name, content)
    with pytest.raises(error, match=message):
        clickmill.decompress(base_dir=base)
    assert raw_files(base) == files
    assert list(tmp_path.iterdir()) == [base]

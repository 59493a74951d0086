"""A crash at any step of a commit leaves readers with the old fit, the new fit or no rows."""

import itertools
import shutil
from pathlib import Path

import pytest

from clickmill import ResourceError
from clickmill.workspace import store
from tests.support.commands import contents
from tests.support.rows import make_rows, write, write_text


class Crash(BaseException):
    pass


def crashing_at(step, monkeypatch):
    """Returns an `apply_commit` that crashes at the rename or removal numbered `step`."""
    steps, apply_commit = itertools.count(), store.apply_commit

    def faulty(method):
        def call(*arguments, **options):
            if next(steps) == step:
                raise Crash
            return method(*arguments, **options)

        return call

    def publish(*arguments):
        with monkeypatch.context() as patch:
            for name in "rename", "replace", "unlink":
                patch.setattr(Path, name, faulty(getattr(Path, name)))
            apply_commit(*arguments)

    return publish


@pytest.mark.slow
def test_readers_find_the_old_fit_the_new_fit_or_no_rows(mill, base, tmp_path, monkeypatch):
    folders = ["crit_parquet", "transform"]
    write_text(base / "crit_orig/day_0", make_rows(200))
    mill.prepare(write_text(tmp_path / "day_1", make_rows(100, 1)), part_rows=100)
    write(base / "crit_parquet/_notes", b"mine")
    old, original = contents(base, folders), shutil.copytree(base, tmp_path / "original")
    change = {"min_count": 2, "replace": True}
    mill.prepare(**change)
    new, states = contents(base, folders), []
    # The 53 files of the Transform are all alike, so most of their steps are left out.
    for step in *range(9), *range(55, 70):
        place = shutil.copytree(original, tmp_path / f"crash-{step}")
        with monkeypatch.context() as patch:
            patch.setattr(store, "apply_commit", crashing_at(step, monkeypatch))
            try:
                mill.prepare(base_dir=place, **change)
                break
            except Crash:
                pass
        found = contents(place, folders)
        states.append("old" if found == old else "hidden")
        assert found == old or not (place / "crit_parquet").exists()
        assert mill.prepare(base_dir=place, client=None, scheduler="not needed").reused
        assert contents(place, folders) == new
    else:
        pytest.fail("the last step was never reached")
    assert set(states) == {"old", "hidden"}


def test_output_folder_may_be_a_link_to_another_filesystem(mill, base, other_filesystem):
    write_text(base / "crit_orig/day_0", make_rows(200))
    (base / "crit_parquet").symlink_to(other_filesystem)
    mill.prepare()
    mill.run(min_count=2)
    assert (base / "crit_parquet").is_symlink()
    assert [path.name for path in other_filesystem.iterdir()] == ["day_000000-000000.parquet"]


def test_staged_outputs_go_to_the_disk_that_the_output_is_linked_to(mill, base, other_filesystem):
    write_text(base / "crit_orig/day_0", make_rows(200))
    (other_filesystem / "rows").mkdir()
    (base / "crit_parquet").symlink_to(other_filesystem / "rows")
    filler = write(
        other_filesystem / "filler", bytes(shutil.disk_usage(other_filesystem).free - 9000)
    )
    with pytest.raises(ResourceError, match=f"on the disk of {other_filesystem}"):
        mill.prepare()
    filler.unlink()
    mill.prepare()
    assert [path.name for path in other_filesystem.rglob("*")] == [
        "rows",
        "day_000000-000000.parquet",
    ]

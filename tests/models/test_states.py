"""The record of candidates and rollbacks says which version is live, whatever else happens."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from clickmill import WorkspaceError
from clickmill.models.states import locked, read_states, write_states


def change(folder, how, number):
    with locked(folder) as states:
        write_states(folder, getattr(states, how)(number))
    return read_states(folder)


@pytest.fixture
def folder(tmp_path):
    for number in 2, 3, 4:
        (tmp_path / str(number)).mkdir()
    return tmp_path


def test_rollback_undoes_the_promotion_of_an_older_candidate(folder):
    assert change(folder, "with_candidate", 3).active == [2, 4]
    record = json.loads((folder / "withdrawn.json").read_text())
    assert (record["format"], record["versions"]) == (1, [3])  # An older server withholds it too.
    assert change(folder, "promoted", 3).active == [2, 4, 3]
    assert json.loads((folder / "withdrawn.json").read_text())["format"] == 2
    states = change(folder, "rolled_back_to", 4)
    assert [states.state_of(each) for each in (2, 3, 4)] == ["earlier", "rolled back", "live"]


def test_a_version_that_is_copied_in_is_live_only_if_it_is_the_newest(folder):
    change(folder, "promoted", 2)
    (folder / "1").mkdir()
    assert read_states(folder).active == [1, 3, 4, 2]
    (folder / "5").mkdir()
    assert read_states(folder).live == 5


def test_the_number_of_a_deleted_version_is_not_used_again(folder):
    change(folder, "with_candidate", 4)
    change(folder, "without", frozenset([4]))
    shutil.rmtree(folder / "4")
    assert read_states(folder).next_number == 5


def test_changes_at_the_same_time_are_all_kept(folder):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: change(folder, "with_candidate", number), range(10, 22)))
    assert read_states(folder).candidates == set(range(10, 22))


def test_a_damaged_record_makes_no_candidate_live(folder):
    (folder / "withdrawn.json").write_text("{")
    with pytest.raises(WorkspaceError, match=r"withdrawn\.json is damaged"):
        read_states(folder)

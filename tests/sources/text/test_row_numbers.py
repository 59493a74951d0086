"""One or two rows without a header are read as labelled only where that is unambiguous."""

import pytest

from clickmill import DataError
from clickmill.criteo import CRITEO
from clickmill.sources.text.dialects import detect_dialect
from clickmill.sources.text.row_numbers import refuse_guessed_labels
from tests.support.reading import read
from tests.support.rows import make_rows, write

# These values rule out a reading with shifted columns.
ROWS = make_rows(20).assign(I13=3, C1="ad98e872")


def text(firsts, separator=",", *, header=False, labelled=False):
    """Returns text whose rows start with `firsts`, followed by a label only if `labelled`."""
    rows = (ROWS if labelled else ROWS.drop(columns="label"))[: len(firsts)].set_axis(firsts)
    return rows.to_csv(sep=separator, header=header, index_label="label").encode()


def check(*contents):
    named = {f"day_{day}": content for day, content in enumerate(contents)}
    dialects = {
        name: detect_dialect(content, name, CRITEO, is_whole=True)
        for name, content in named.items()
    }
    refuse_guessed_labels(dialects, CRITEO)
    return [dialect.rules.labelled for dialect in dialects.values()]


@pytest.mark.parametrize("firsts", [[0], [1], [0, 1], [1, 2], [0, 5], [2, 0, 1]])
def test_first_field_that_may_be_an_index_is_refused(firsts):
    with pytest.raises(DataError, match=r"day_0 has too few rows .* a label or an index\.\n"):
        check(text(firsts))


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("labelled", [False, True])
def test_short_file_beside_a_file_with_an_index_is_refused(separator, labelled):
    with pytest.raises(DataError, match=r"day_1 has too few rows .* an index, as in day_0"):
        check(text(range(20), separator, labelled=labelled), text([0, 1], separator))


def test_tabs_prove_nothing_where_the_integers_are_written_as_floats():
    rows = ROWS[:2].drop(columns="label").assign(I1=[5, None])
    with pytest.raises(DataError, match="day_0 has too few rows"):
        check(rows.to_csv(sep="\t", header=False).encode())


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize(
    "cells",
    [{"I1": 7, "I13": None, "C26": None}, {"I1": 1, "I13": None, "C1": None}],
    ids=["index as I1", "I1 as label"],
)
def test_index_does_not_shift_the_columns_of_a_short_file(separator, cells):
    rows = ROWS[5:7].drop(columns="label").assign(**cells)
    with pytest.raises(DataError, match="day_0 has too few rows to tell whether its first field"):
        detect_dialect(
            rows.to_csv(sep=separator, header=False).encode(), "day_0", CRITEO, is_whole=True
        )


def test_short_last_part_with_an_index_is_refused_with_that_cause(tmp_path):
    write(tmp_path / "0.part", text(range(10)))
    write(tmp_path / "1.part", text([10, 11]))
    with pytest.raises(DataError, match=r"1.part has too few rows .* an index, as in .*0.part"):
        read(tmp_path)


def test_labels_are_read_where_something_shows_that_they_are_labels():
    assert check(text([1, 0])) == check(text([0, 1, 1])) == [True]
    assert check(text([0, 1], header=True)) == check(text([0, 1], "\t")) == [True]
    assert check(text([0, 1]), text([0, 0, 1])) == [True, True]
    assert check(text([0, 1, 2])) == [False]

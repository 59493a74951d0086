"""One or two rows without a header are read as labelled only where that is no guess."""

import pytest

from clickmill import DataError
from clickmill.sources.dialects import recognise
from clickmill.sources.row_numbers import refuse_guessed_labels
from tests.support.rows import make_rows

ROWS = make_rows(20)


def text(firsts, separator=",", *, header=False, labelled=False):
    """Rows that start with these numbers, and have another label only if `labelled`."""
    rows = (ROWS if labelled else ROWS.drop(columns="label"))[: len(firsts)].set_axis(firsts)
    return rows.to_csv(sep=separator, header=header, index_label="label").encode()


def check(*contents):
    named = {f"day_{day}": content for day, content in enumerate(contents)}
    dialects = {name: recognise(content, name, is_whole=True) for name, content in named.items()}
    refuse_guessed_labels(dialects)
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


def test_labels_are_read_where_something_shows_that_they_are_labels():
    assert check(text([1, 0])) == check(text([0, 1, 1])) == [True]
    assert check(text([0, 1], header=True)) == check(text([0, 1], "\t")) == [True]
    assert check(text([0, 1]), text([0, 0, 1])) == [True, True]
    assert check(text([0, 1, 2])) == [False]

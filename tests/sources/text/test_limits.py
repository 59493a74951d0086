"""Text up to each limit is read, and text past it is refused with a clear error."""

import io

import pytest

from clickmill import DataError
from clickmill.backends import host
from clickmill.backends.steps import Position, RejectedLine
from clickmill.criteo import CRITEO
from clickmill.schema import LABEL_ROLE, LineRules
from tests.support.oracle import NAMES
from tests.support.reading import keys_of, read, splits_of
from tests.support.rows import as_text, make_rows, write

ROWS = make_rows(3)
LINES, KEYS = as_text(ROWS).splitlines(), keys_of(ROWS)
HEADER = "\t".join(NAMES).encode()


def with_columns(count):
    others = count - len(NAMES)
    return b"\n".join([HEADER + b"\tx" * others, *(line + b"\t7" * others for line in LINES), b""])


def test_as_many_columns_as_a_spreadsheet_has_are_read(tmp_path):
    path = write(tmp_path / "day", with_columns(16_384))
    assert read(path) == KEYS
    assert splits_of(path)[0].description.endswith("ignoring 16,344 other columns")
    with pytest.raises(DataError, match=r"line 1: .* 16,385 fields, and the limit is 16,384"):
        read(write(path, with_columns(16_385)))


def test_short_rows_under_a_very_wide_header_are_all_padded(tmp_path):
    content = HEADER + b"\tx" * 16_000 + b"\n" + as_text(ROWS) * 100
    assert read(write(tmp_path / "day", content), pad_short_rows=True) == KEYS * 100


def test_cell_may_fill_a_line_of_up_to_64_kb(tmp_path):
    def with_lines_of(size):
        lines = [(line + b"\t").ljust(size, b"x") for line in LINES]
        return write(tmp_path / "day", b"\n".join([HEADER + b"\tnote", *lines, b""]))

    assert read(with_lines_of(65_535)) == KEYS
    with pytest.raises(DataError, match="line 2: the line is over 64 KB"):
        read(with_lines_of(65_536), bad_rows="skip")


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (b"", b"\n", "starts with over 1 MB of blank lines"),
        (b"", b"#\n", "At most 200 lines of comments"),
        (b"Report\n", b"7", "line 2: the line is over 64 KB"),
        (HEADER + b"\n", b"\t", "line 2: the line is over 64 KB"),
    ],
)
def test_endless_start_is_refused_before_any_row_is_read(tmp_path, start, filler, message):
    with pytest.raises(DataError, match=message):
        splits_of(write(tmp_path / "day", start + filler * 1_100_000))


def test_spreadsheets_empty_rows_are_passed_over_within_the_parser():
    content = (as_text(ROWS) + (b"\t" * 39 + b"\r\n") * 20_000) * 2 + b"2\n"
    rules, position = LineRules(b"\t", (LABEL_ROLE, *range(39))), Position()
    items = host().read_text(io.BytesIO(content), CRITEO, rules, 100, position, lambda _: False)
    found = [item.text if isinstance(item, RejectedLine) else len(item) for item in items]
    assert (found, position.lines) == ([b"2", 6], 40_007)

"""Each text dialect gives the same rows as the clean file, or a clear error."""

import bz2
import codecs
import csv
import gzip
import lzma
import re
import tarfile

import pyarrow as pa
import pytest

from clickmill import DataError
from clickmill.criteo import CRITEO
from clickmill.sources.discovery.finder import DayFinder
from tests.support import oracle
from tests.support.oracle import CATEGORICAL, NAMES
from tests.support.reading import keys_of, read, splits_of
from tests.support.rows import (
    HUB_NAMES,
    as_table,
    as_text,
    make_rows,
    tarred,
    with_cell,
    write,
    write_parquet,
    zipped,
)

ROWS = make_rows(300)
TEXT, KEYS = as_text(ROWS), keys_of(ROWS)
ZERO_BASED = {f"I{n + 1}": f"int_{n}" for n in range(13)} | {
    f"C{n + 1}": f"cat_{n}" for n in range(26)
}


def table(rows=ROWS, **options):
    return rows.to_csv(**{"index": False, **options}).encode()


def hashes(change, rows=ROWS):
    return rows.assign(**{name: rows[name].map(change, "ignore") for name in CATEGORICAL})


def floats(rows):
    return rows.astype({name: float for name in rows if name not in CATEGORICAL})


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


SHORT = hashes(lambda cell: f"{int(cell, 16):x}")
FORMS = {
    "comma": lambda rows: table(rows, header=False),
    "semicolon": lambda rows: table(rows, sep=";"),
    "space": lambda rows: table(rows, sep=" ", header=False),
    "space with header": lambda rows: table(rows, sep=" "),
    "control character": lambda rows: table(rows, sep="\x02", header=False),
    "quoted": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "spaces round cells": lambda rows: table(rows).replace(b",", b" , "),
    "CRLF": lambda rows: table(rows, lineterminator="\r\n"),
    "CR": lambda rows: as_text(rows, "\r"),
    "CR CR LF": lambda rows: as_text(rows, "\r\r\n"),
    "byte-order mark": lambda rows: codecs.BOM_UTF8 + as_text(rows),
    "UTF-16": lambda rows: table(rows, lineterminator="\r\n").decode().encode("utf-16"),
    "big-endian UTF-16": lambda rows: f"\ufeff{as_text(rows).decode()}".encode("utf-16-be"),
    "blank lines": lambda rows: b"\n \n" + as_text(rows, "\n\n") + b"\t\n",
    "NUL": lambda rows: as_text(rows).replace(b"\t", b"\0"),
    "padded titles": lambda rows: (
        b"2015-02-15" + b"," * 39 + b"\n# " + table(rows[:0]) + table(rows)
    ),
    "NumPy's header": lambda rows: b"# " + table(rows, sep=" "),
    "titles": lambda rows: b"sep=,\nCriteo, caf\xe9 1,,\n# 300 rows\n\n" * 40 + table(rows),
    "comments without a header": lambda rows: b"# Criteo\n#\n" + as_text(rows),
    "lower-case header": lambda rows: table(rows.rename(columns=str.lower)),
    "upper-case header": lambda rows: table(rows.rename(columns=str.upper), sep="\t"),
    "zero-based header": lambda rows: table(rows.rename(columns=ZERO_BASED | {"label": "click"})),
    "Hub header": lambda rows: table(rows.rename(columns=HUB_NAMES)),
    "numbered header": lambda rows: table(rows.set_axis(range(rows.shape[1]), axis=1)),
    "Spark header": lambda rows: table(
        rows.set_axis([f"_c{n}" for n in range(rows.shape[1])], axis=1)
    ),
    "columns in another order": lambda rows: table(rows[sorted(rows)]),
    "pandas index": lambda rows: table(rows, index=True),
    "index without a header": lambda rows: table(rows, index=True, header=False),
    "shuffled index": lambda rows: table(
        rows.set_axis(rows.index * 7 % 300), index=True, header=False
    ),
    "index and a numbered header": lambda rows: table(
        rows.set_axis(range(rows.shape[1]), axis=1), index=True
    ),
    "Id": lambda rows: table(rows.set_axis(rows.index + 10_000_000), index=True, index_label="Id"),
    "R's row names": lambda rows: table(rows, index=True, index_label=False),
    "separator after each row": lambda rows: as_text(rows, "\t\n"),
    "5.0": lambda rows: table(floats(rows)),
    "5,0": lambda rows: table(floats(rows), sep=";", decimal=","),
    "1.2E+05": lambda rows: table(floats(rows), float_format="%.9E"),
    "1,2E+05": lambda rows: table(floats(rows), float_format="%.9E", sep=";", decimal=","),
    "NumPy's exponents": lambda rows: table(floats(rows), float_format="%.18e", header=False),
    **{
        word: lambda rows, word=word: table(rows, na_rep=word)
        for word in ("NA", "NaN", "null", r"\N")
    },
    "upper-case hex": lambda rows: as_text(hashes(str.upper, rows)),
    "0x": lambda rows: as_text(hashes("0x{}".format, rows)),
    "0x without zeros": lambda rows: as_text(hashes(lambda cell: hex(int(cell, 16)), rows)),
    "dropped zeros": lambda rows: as_text(SHORT[rows.columns]),
    "zstd": lambda rows: zstd(as_text(rows)[:999]) + zstd(as_text(rows)[999:]),
    "bz2": lambda rows: bz2.compress(table(rows)[:999]) + bz2.compress(table(rows)[999:]),
    "xz": lambda rows: lzma.compress(as_text(rows)) + bytes(8),
    "zip": lambda rows: zipped({"a/day.csv": table(rows), "__MACOSX/a/._day.csv": b"x"}),
    "gzip in a zip": lambda rows: zipped({"day.gz": gzip.compress(as_text(rows))}),
    "gzip twice": lambda rows: gzip.compress(gzip.compress(as_text(rows))),
    "tar": lambda rows: tarred({"README": b"x", "./day": as_text(rows)}),
    "parts in a tar.zst": lambda rows: zstd(
        tarred({"d/part-10": as_text(rows[100:]), "d/part-9": table(rows[:100]), "d/_SUCCESS": b""})
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_dialect_gives_the_clean_files_rows(tmp_path, form):
    path = write(tmp_path / "day.parquet", FORMS[form](ROWS))
    assert read(path) == read(path, 7) == KEYS
    unlabelled = ROWS.drop(columns="label")
    assert read(write(path, FORMS[form](unlabelled))) == [row[1:] for row in KEYS]


@pytest.mark.parametrize("title", [b"Weekly report", b"2015-02-15", "\u70b9\u51fb".encode()])
def test_title_does_not_change_how_the_rows_below_it_are_read(tmp_path, title):
    content = title + b"," * 40 + b"\n" + table(index=True, header=False)
    assert read(write(tmp_path / "day", content), bad_rows="skip") == KEYS


def test_numbered_header_tells_that_two_rows_have_an_index(tmp_path):
    rows = ROWS[:2].drop(columns="label").set_axis(range(39), axis=1)
    assert read(write(tmp_path / "day", table(rows, index=True))) == [row[1:] for row in KEYS[:2]]


def test_unlabelled_rows_that_are_sorted_by_their_first_field_are_read(tmp_path):
    rows = ROWS.drop(columns="label").assign(I1=ROWS.index // 100)
    assert read(write(tmp_path / "day", as_text(rows))) == keys_of(rows)


def test_what_was_recognised_is_told(tmp_path):
    content = gzip.compress(table(SHORT, index=True, index_label="Id", sep=";"))
    [split] = splits_of(write(tmp_path / "day", content))
    assert split.description == (
        'gzip, semicolon-separated text, a header, with labels, ignoring "Id", '
        "hashes without leading zeros"
    )


def test_parquet_with_other_names_and_cell_formats(tmp_path):
    rows = SHORT.rename(columns=ZERO_BASED | {"label": "Click"})
    assert read(write_parquet(tmp_path / "day", pa.Table.from_pandas(rows))) == KEYS


def test_kaggles_archive_holds_two_days_and_gives_way_to_unpacked_copies(tmp_path):
    members = {"readme.txt": b"x", "test.txt": TEXT[2:], "train.txt": TEXT}
    archive = write(tmp_path / "dac.tar.gz", gzip.compress(tarred(members)))
    write(tmp_path / "train.txt", TEXT)
    days = DayFinder(CRITEO).find([str(tmp_path)])
    assert {name: str(day) for name, day in days.items()} == {
        "test": f"test.txt in {archive}",
        "train": str(tmp_path / "train.txt"),
    }
    write(tmp_path / "train.txt", TEXT[:-9])
    with pytest.raises(DataError, match='would be the day "train"'):
        DayFinder(CRITEO).find([str(tmp_path)])


def stripped(rows):
    return re.sub(rb"\t+\n", b"\n", as_text(rows))


def test_rows_that_lost_trailing_tabs_need_the_flag(tmp_path):
    for rows in ROWS.assign(C26=ROWS["C26"].mask(ROWS.index >= 0)), ROWS.drop(columns="label"):
        rows = rows.assign(C26=rows["C26"].mask(rows.index % 3 == 1))
        path = write(tmp_path / "day", stripped(rows))
        with pytest.raises(DataError, match=r"line \d, column C2.*\n.*--pad-short-rows"):
            read(path)
        assert read(path, 50, pad_short_rows=True) == keys_of(rows)
        with pytest.raises(DataError, match="ends in the middle of a row"):
            read(write(path, stripped(rows) + TEXT[:12]), pad_short_rows=True)


PREPARED = oracle.prepared(ROWS, min_count=1)
ENDS_IN_A_HASH = SHORT.assign(C26=SHORT["C26"].where(SHORT.index < 299, "12345abc"))
REFUSED = {
    table(PREPARED): r"line 2, column I1: .* is not a 32-bit integer.\nThe data may be prepared",
    as_text(ROWS.assign(**PREPARED[CATEGORICAL])): r"line 1, column C\d+: .*\n.* prepared already",
    as_text(SHORT.assign(C9=PREPARED["C9"])): "column C9: it holds decimal numbers",
    as_text(ROWS.assign(C9=PREPARED["C9"])): "column C9: ",
    as_text(ENDS_IN_A_HASH)[:-3]: 'line 300, column C26: the file ends in "12345a"',
    with_cell(ROWS, 5, "C3", b"abc"): 'line 5, column C3: "abc" .*\nThe file does not seem to drop',
    with_cell(ROWS, 5, "C3", b"1.2E+05"): 'column C3: "1.2E.05" .*\nA spreadsheet may have',
    with_cell(ROWS, 5, "I3", b"1.25E+01"): 'column I3: "1.25E.01" .*\nThe data may be prepared',
    with_cell(ROWS, 5, "I3", b"2.2E+09"): 'column I3: "2.2E.09" .*\nIt is out of range',
    with_cell(ROWS, 5, "I3", b"5,000"): 'column I3: "5,000" .*\nIt may have a thousands separator',
    with_cell(ROWS[:1], 1, "label", b"7"): 'line 1, column label: "7" is not a label',
    with_cell(ROWS, 1, "label", b"#DIV/0!"): 'line 1, column label: "#DIV/0!" is not a label',
    as_text(ROWS.assign(label=2 * ROWS["label"] - 1)): '"-1" is not a label',
    as_text(ROWS.drop(columns="I5")): "may have labels and lack a column",
    as_text(ROWS[:9].drop(columns="I5").assign(label=0)): "may have labels and lack a column",
    as_text(ROWS.fillna({"C3": "0", "C5": "ad98"})): "is not a hex value",
    as_text(SHORT.assign(C2=SHORT["C2"].str[:6])): "is not a hex value",
    table(ROWS[:0].drop(columns="label"))
    + table(ROWS[:2].assign(label=[1, 0]), header=False): "line 2, ",
    table(ROWS.drop(columns="I5")): "line 1, has no column I5",
    table(ROWS.rename(columns={"label": "outcome"})): "no label, but a column 'outcome'",
    table(ROWS.rename(columns={"I2": "i_1"})): "has both I1 and i_1 for I1",
    table(ROWS) * 2: 'line 302, column label: "label" .*\nThis looks like a header',
    TEXT[100:]: r"line 1, column C\d+: the line has \d+ tab-separated fields",
    b"name,age\nAda,36\n": 'line 1: "name,age" is not a row of a click log',
    **{
        content.decode().encode(encoding): "as UTF-16 without a byte-order mark"
        for content in (TEXT, "\u70b9\u51fb\n".encode() + table())
        for encoding in ("utf-16-le", "utf-16-be", "utf-32")
    },
    b"Weekly report" + b"\t" * 39 + b"\n" + TEXT: 'line 1, .*"Weekly report" looks like a title',
    b"Clicks, 2015\n" + table(header=False): 'line 1, .*"Clicks, 2015" looks like a title',
    b"Weekly report\n" + TEXT: "line 1, .*\nIt is not a row of a click log, and may be a title",
    TEXT + b"Total\t300" + b"\t" * 38 + b"\n": "line 301, .* looks like a title",
    as_text(ROWS[:9]) + b"note\n" * 40: "line 10, .*\nIt is not a row of a click log",
    table(ROWS[:0]) + b"-" + b",count" * 39 + b"\n" + table(header=False): "line 2, .* a title",
    table(ROWS.assign(agent="KHTML, like Gecko")): "line 2, .*\nA quoted cell may not hold",
    with_cell(ROWS, 5, "I3", b"1.382"): "column I3: .*\nIf the point separates thousands",
    with_cell(ROWS, 5, "I3", b"(1)"): "column I3: .*\nSave negative numbers with a plain minus",
    b"<!DOCTYPE html>\n": "It is a web page",
    b"x" * 5_000_000: "line 1: the line is over 64 KB",
    bytes(range(256)) * 9: "is not a row of a click log",
    table(ROWS[:0]): "holds no rows",
    gzip.compress(b"PAR1"): "holds a Parquet file",
    zipped({"[Content_Types].xml": b""}): "is a spreadsheet",
    zipped({"day": TEXT})[:-30]: "corrupt zip file, or one that is cut short",
    zipped({"day": TEXT}).replace(b"day", b"dax", 1): "corrupt zip",
    zstd(TEXT)[:-5]: "is cut short: its zstd stream",
    lzma.compress(TEXT)[:-5]: "is cut short: its xz stream",
    bz2.compress(TEXT) + b"X" + bz2.compress(TEXT)[1:]: "corrupt bz2",
    gzip.compress(tarred({"day": TEXT}))[:-9]: "is cut short",
    tarred({"day": TEXT})[:20_000]: "cut short",
    tarred({"a": TEXT, "b": TEXT}).replace(b"b\0\0\0", b"c\0\0\0"): "a member's header is damaged",
    gzip.compress(TEXT, 0).replace(TEXT[5000:5009], b"x" * 9): "corrupt gzip",
}


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_wrong_or_ambiguous_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message) as error:
        read(write(tmp_path / "day_7", content))
    assert str(tmp_path / "day_7") in str(error.value)


def test_tar_with_a_link_or_an_endless_header_is_refused(tmp_path):
    link, long_name = tarfile.TarInfo("day_1"), tarfile.TarInfo("././@LongLink")
    link.type, link.linkname = tarfile.LNKTYPE, "day_0"
    long_name.type, long_name.size = tarfile.GNUTYPE_LONGNAME, 10**9
    for entry, message in (link, "day_1 in .* is a link"), (long_name, "header is too large"):
        content = gzip.compress(entry.tobuf(tarfile.GNU_FORMAT) + tarred({"day_0": TEXT}))
        with pytest.raises(DataError, match=message):
            read(write(tmp_path / "days.tar.gz", content))


def test_own_output_is_refused_as_input(mill, base):
    write(base / "crit_orig/day_0", TEXT)
    with pytest.raises(DataError, match="is prepared already"):
        read(next(mill.prepare().parquet.iterdir()))


def test_parquet_label_under_an_unknown_name_is_not_dropped(tmp_path):
    path = write_parquet(tmp_path / "day", as_table(ROWS).rename_columns({"label": "outcome"}))
    with pytest.raises(DataError, match="a column 'outcome' that might be one"):
        read(path)


@pytest.mark.parametrize(
    ("name", "clean", "rows"),
    [
        ("tb_day0_head1000_comma.csv", "tb_day0_head1000.gz", 1000),
        ("kaggle_train_tiny_id_crlf.csv", "kaggle_train_head10k.tsv", 1999),
        ("kaggle_test_tiny_id_nolabel_crlf.csv", "kaggle_test_head10k_nolabel.tsv", 1999),
    ],
)
def test_real_file_equals_its_clean_twin(real_data, name, clean, rows):
    expected = oracle.read_text(real_data / clean, NAMES["nolabel" in name :])
    assert read(real_data / name) == keys_of(expected[:rows])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kaggle_deepctr200_floats.csv", {"sep": ",", "header": 0}),
        ("kaggle_w261_a.csv", {"sep": ","}),
        ("tb_ctrlB_5rows.csv", {"sep": "\x02"}),
        ("kaggle_paddle_a.tsv", {}),
    ],
)
def test_real_file_equals_what_pandas_reads(real_data, name, options):
    expected = oracle.read_text(real_data / name, **options)
    assert read(real_data / name, pad_short_rows="paddle" in name) == keys_of(expected)


def test_real_damage_is_named(real_data):
    with pytest.raises(DataError, match=r"line \d+, column C\d+: .*\nA spreadsheet may have"):
        read(real_data / "kaggle_dlrover_spreadsheet_damaged.csv")
    with pytest.raises(DataError, match="--pad-short-rows"):
        read(real_data / "kaggle_paddle_a.tsv")

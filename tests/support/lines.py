"""These helpers parse random and damaged lines with the current backend and the plain reader."""

import contextlib
import io
import itertools
import random

from clickmill.backends import backend
from clickmill.backends.steps import Position
from clickmill.criteo import CRITEO
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, LineRules
from clickmill.sources.problems import Rejection
from clickmill.sources.readers.text import parse_text
from clickmill.sources.text.cells import parse_integer
from tests.support import plain_reader
from tests.support.oracle import NAMES
from tests.support.reading import block_rows
from tests.support.rows import as_text, make_rows

ROLES = {"label": LABEL_ROLE, "id": IGNORED_ROLE, "blank": BLANK_ROLE}
ROLES |= {name: role for role, name in enumerate(CRITEO.features)}
ROWS = make_rows(300)
CELLS = [dict(zip(NAMES, line.split(b"\t"), strict=True)) for line in as_text(ROWS).splitlines()]
PIECES = [
    *(b"", b"\t", b",", b" ", b"\n", b"\r", b"\r\n", b"\n\n\n", b'"', b'""', b"\0", b"\xff"),
    *(b"-", b"+", b".", b".0", b"0", b"0x", b"0X", b"9" * 9, b"0" * 30, b"g", b"F", b"NA", b"\\N"),
    *(b"nUlL", b"2147483648", b"\t" * 90, b"," * 3000, b"1\t\n" * 2500, b"1,\n" * 2500),
]
"""The byte strings that `damaged` inserts into text."""


def spelled(cell, name, chance):
    """Returns a random spelling of a cell of the column `name`, using the generator `chance`."""
    if name.startswith("C"):
        forms = [cell.upper(), b"0x" + cell, cell.lstrip(b"0"), b"0X" + cell.lstrip(b"0")]
    else:
        forms = [cell + b".0", cell + b".", b"+" + cell, b"00" + cell, b"%.9E" % int(cell or 0)]
    cell = chance.choice([cell, *(forms if cell else [b"NaN", b"null", b"\\N"])])
    return chance.choice([b"%s", b"%s", b'"%s"', b" %s ", b' "%s "']) % cell


def damaged(content, chance, pieces):
    """Returns `content` with up to 20 random insertions or replacements, and perhaps truncated."""
    for _ in range(chance.choice([0, 1, 2, 20])):
        at = chance.randrange(len(content) + 1)
        piece = chance.choice([*pieces, chance.randbytes(1)])
        content = content[:at] + piece + content[at + chance.choice([0, 1, 1, 9]) :]
    return content[: chance.choice([None, None, -1, -3, chance.randrange(len(content) + 1)])]


def kernel_lines(text, rules, rows):
    """Returns the rows that the backend parses, and the numbers of the lines that it rejects."""
    found, rejected, stream = [], [], io.BytesIO(text)
    for item in parse_text(
        backend(), stream, rules, rows, Position(), str, CRITEO, skip_bad_rows=True
    ):
        if isinstance(item, Rejection):
            rejected.append(item.line)
        else:
            found += block_rows(item)
    return found, rejected


def assert_like_plain_reader(text, separator, names, rows=97, *, short_hashes=False, pad=False):
    """Checks that both parsers agree, and returns the numbers of good and of bad lines."""
    rules = LineRules(separator, tuple(map(ROLES.get, names)), short_hashes, pad)
    lines = list(
        plain_reader.read_lines(text, separator, names, short_hashes=short_hashes, pad=pad)
    )
    good = [[row[name] for name in NAMES if name in row] for _, row in lines if row]
    bad = [number for number, row in lines if not row]
    assert kernel_lines(text, rules, rows) == (good, bad)
    return len(good), len(bad)


def check_every_byte():
    """Compares the parsers on a valid line with each byte value substituted at each position."""
    cells = [b"1", b"1234567", b"-123", b"1234567890", b'"+1.0"', b" NA", *[b""] * 8]
    line = b"\t".join([*cells, b"09afAF5c", b"0xA", b"\\N", *[b""] * 22, b"0" * 8])
    assert assert_like_plain_reader(line, b"\t", NAMES) == (1, 0)
    lines = [
        line[:at] + bytes([byte]) + line[at + 1 :] for at in range(len(line)) for byte in range(256)
    ]
    good, bad = assert_like_plain_reader(b"\n".join(lines), b"\t", NAMES)
    assert 400 < good < bad


def check_exponents():
    """Joins the pieces of a number in every way, and puts each in a dense and in a hex column."""
    signs = b"", b"-", b"+"
    wholes = b"", b"0", b"2", b"120", b"21474836470", b"0" * 20 + b"9" * 20
    fractions = b"", b".", b",", b".5", b",0", b",00", b",000", b".147483647", b".147483648"
    exponents = b"", b"E", b"e+", b"E+00", b"e1", b"E+09", b"E-1", b"e-19", b"E+1.0", b"D1", b"e1e1"
    huge = b"E+" + b"9" * 20, b"E-" + b"9" * 20, b"E" + b"0" * 20 + b"2"
    cells = list(map(b"".join, itertools.product(signs, wholes, fractions, exponents + huge)))
    # `parse_integer` is used to detect a file's format and to explain a bad cell.
    for cell in filter(None, cells):
        expected = None
        with contextlib.suppress(plain_reader.BadCellError):
            expected = plain_reader.cell_key("I", cell, False) - 2**31
        assert parse_integer(cell) == expected, cell
    lines = b"".join(b"1;%s" % cell + b";" * 38 + b"\n" for cell in cells)
    good, bad = assert_like_plain_reader(lines, b";", NAMES)
    assert 300 < good < bad
    lines = b"".join(b"1" + b";" * 39 + cell + b"\n" for cell in cells if b"E+" in cell)
    assert assert_like_plain_reader(lines, b";", NAMES, short_hashes=True)[0] == 0


def check_damaged_text(seed):
    """Compares the parsers on 120 texts with random layouts, spellings and damage."""
    chance, totals = random.Random(seed), []
    for _ in range(120):
        names = [*NAMES[chance.randrange(2) :], *chance.choice([[], [], ["id"], ["blank"]])]
        if chance.random() < 0.3:
            chance.shuffle(names)
        separator, oddness = (
            chance.choice([b"\t", b",", b" ", b"\x02"]),
            chance.choice([0, 0.01, 1]),
        )
        lines = [
            separator.join(
                spelled(cell, name, chance) if chance.random() < oddness else cell
                for name in names
                for cell in [row.get(name, b"")]
            ).rstrip(separator * (chance.random() < oddness / 4) or b"\n")
            for row in CELLS[: chance.choice([1, 3, 300])]
        ]
        text = damaged(chance.choice([b"\n", b"\r\n"]).join([*lines, b""]), chance, PIECES)
        options = {"short_hashes": chance.random() < 0.5, "pad": chance.random() < 0.5}
        rows = chance.choice([1, 97, 10_000])
        totals.append(assert_like_plain_reader(text, separator, names, rows, **options))
    assert min(map(sum, zip(*totals, strict=True))) > 500

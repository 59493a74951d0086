"""Says in words why a line or cell was refused. The kernels only know that it was."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.errors import DataError
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, LineRules, Schema
from clickmill.sources.text.cells import (
    BLANKS,
    bare,
    is_hash,
    is_missing,
    is_short_hash,
    is_valid,
)

SHOWN_CHARACTERS = 40
USUAL_CELL_BYTES = 6.25
"""The average size of a cell of real text, with its separator."""
MAX_TITLE_CELLS = 5
"""A spreadsheet pads a title with separators, but fills no more of its cells than this."""

_RESTORE = "Correct it, or get the file again."
_REMOVE_HEADER = "This looks like a header among the rows. Remove it."
_REMOVE_TITLE = "Remove it. Above the rows, it may stay if it starts with # or a header follows it."
_SEPARATORS = {b"\t": "tab", b",": "comma", b";": "semicolon", b" ": "space", b"|": "bar"}


@dataclass(frozen=True)
class Problem:
    column: str
    reason: str
    remedy: str

    def at(self, place: str, *, skippable: bool = True) -> DataError:
        """`place` names the file and the line."""
        skip = " --bad-rows skip goes on past such rows." * skippable
        return DataError(f"{place}, column {self.column}: {self.reason}.\n{self.remedy}{skip}")


@dataclass(frozen=True)
class Rejection:
    """A row that --bad-rows skip left out."""

    line: int
    """From 1, within its stretch. In Parquet, each row counts as a line."""
    column: str
    reason: str
    text: str


def separator_name(separator: bytes) -> str:
    return _SEPARATORS.get(separator, f"0x{separator.hex()}")


def as_text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def shown(cell: object) -> str:
    """Short, and with nothing that a terminal would act on."""
    text = "" if cell is None else as_text(cell) if isinstance(cell, bytes) else str(cell)
    text = text[: SHOWN_CHARACTERS + 1].encode("unicode_escape").decode()
    return f'"{text[:SHOWN_CHARACTERS]}{"..." * (len(text) > SHOWN_CHARACTERS)}"'


def long_line(place: str, schema: Schema) -> DataError:
    return DataError(
        f"{place}: the line is over 64 KB long, where a row has about "
        f"{schema.row_bytes(USUAL_CELL_BYTES)} bytes.\n"
        "Check that this is a click log, with a newline after each row."
    )


def is_title(cells: Sequence[bytes]) -> bool:
    """Tells whether a line's bare cells are words or a date, and no piece of a row."""
    filled = [cell for cell in cells if not is_missing(cell)]
    if not filled or any(map(is_hash, filled)):
        return False
    if len(filled) > MAX_TITLE_CELLS:  # A line of units fills many cells, but has no digit.
        return not re.search(rb"[0-9\0-\x08]", b"".join(filled))
    # The first cell must hold a date or a letter that is no hex digit, and no binary data.
    has_words = re.search(rb"[G-Zg-z\x80-\xff]|[0-9][-/][0-9]{1,2}[-/][0-9]", filled[0])
    return bool(has_words) and not re.search(rb"[\0-\x08]", filled[0])


def line_problem(line: bytes, rules: LineRules, schema: Schema) -> Problem | None:
    """Returns why the line is no row, or None if it is one."""
    cells = list(map(bare, line.split(rules.separator)))
    problem = _cells_problem(cells, rules, schema)
    if not problem or problem.remedy == _REMOVE_HEADER:
        return problem
    if len(cells) > 1 and cells[0] and is_title(cells):
        reason = f"{shown(line.rstrip(rules.separator + BLANKS))} looks like a title, not a row"
        return Problem("1", reason, _REMOVE_TITLE)
    if any(cell.startswith(b'"') and cell.count(b'"') % 2 for cell in cells):
        remedy = (
            "A quoted cell may not hold the separator or a newline. Save numbers without thousands "
            "separators, and remove any other such column."
        )
        return replace(problem, remedy=remedy)
    return problem


def _cells_problem(cells: list[bytes], rules: LineRules, schema: Schema) -> Problem | None:
    roles = rules.roles
    if len(cells) != len(roles) and not (rules.pad_short_rows and 1 < len(cells) < len(roles)):
        column = _field_name(roles, min(len(cells), len(roles) - 1), schema)
        fields = f"{separator_name(rules.separator)}-separated field{'s' * (len(cells) > 1)}"
        reason = f"the line has {len(cells)} {fields}, not {len(roles)}"
        return Problem(column, reason, _field_count_remedy(len(cells), rules))
    cells = cells + [b""] * (len(roles) - len(cells))
    for field, (role, cell) in enumerate(zip(roles, cells, strict=True)):
        if role == BLANK_ROLE and not is_valid(role, cell, schema):
            reason = f"{shown(cell)} follows the last column, where other lines have nothing"
            return Problem(_field_name(roles, field, schema), reason, _RESTORE)
        if not is_valid(role, cell, schema, short_hashes=rules.short_hashes):
            return cell_problem(role, cell, schema)
    return None


def cut_line_problem(line: bytes, rules: LineRules, schema: Schema) -> Problem | None:
    """For a last line without a newline, which the rules may allow although it is cut short."""
    *before, last = line.split(rules.separator)
    if len(before) >= len(rules.roles):
        return None
    role, is_short = rules.roles[len(before)], len(before) + 1 < len(rules.roles)
    if schema.is_categorical(role) and is_short_hash(last.lstrip().lower().removeprefix(b"0x")):
        what = f"{shown(last)}, which may be a hash that was cut short"
    elif is_short and not (
        schema.is_categorical(role) and last
    ):  # Losing trailing tabs leaves a hash last.
        what = "the middle of a row"
    else:
        return None
    return Problem(
        _field_name(rules.roles, len(before), schema),
        f"the file ends in {what}",
        "Get the file again, or end it with a newline if it is whole.",
    )


def cell_problem(role: int, cell: object, schema: Schema) -> Problem:
    if role == LABEL_ROLE:
        wanted = "a label, 0 or 1"
    elif not schema.is_categorical(role):
        wanted = "a 32-bit integer"
    else:
        wanted = "a hex value of eight digits" if isinstance(cell, bytes) else "a 32-bit hash"
    text = as_text(cell) if isinstance(cell, bytes) else str(cell)
    return Problem(
        schema.role_name(role), f"{shown(cell)} is not {wanted}", _remedy(role, text, schema)
    )


def _remedy(role: int, text: str, schema: Schema) -> str:
    if schema.is_categorical(role) and re.fullmatch(r"[0-9.,]+E[+-][0-9]+", text):
        return "A spreadsheet may have rewritten it. Use the original file."
    if text.lower() in ("label", "click", "id", schema.label.lower(), schema.features[0].lower()):
        return _REMOVE_HEADER
    if role == LABEL_ROLE:
        return "If this field is no label, add a header that names it. Else correct it."
    if not schema.is_categorical(role):
        return _dense_remedy(text)
    if re.fullmatch(r"-?[0-9]+(\.0)?", text):
        return (
            "A spreadsheet may have taken it for a number, or the data may be prepared already. "
            "Use the original file."
        )
    if is_short_hash(text.encode()):
        return f"The file does not seem to drop leading zeros, so the hash may be cut. {_RESTORE}"
    return f"The file may be damaged. {_RESTORE}"


def _dense_remedy(text: str) -> str:
    if re.fullmatch(r"-?[0-9]+(\.0)?", text):
        return f"It is out of range, and two cells may have run together. {_RESTORE}"
    if re.fullmatch(r"-?[1-9][0-9]{0,2}([, '\xa0\u202f][0-9]{3})+", text):
        return "It may have a thousands separator. Save the numbers without one."
    if re.fullmatch(r"-?[1-9][0-9]{0,2}(\.[0-9]{3})+", text):
        return (
            "If the point separates thousands, save the numbers without it. Else the data may be "
            "prepared already: give the raw logs."
        )
    if re.fullmatch(r"\([0-9]+\)|[0-9]+-|\u2212[0-9]+", text):
        return "Save negative numbers with a plain minus sign in front, as in -1."
    if re.fullmatch(r"-?[0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?|-?[0-9]+[eE][+-][0-9]+", text):
        if abs(float(text.replace(",", "."))) >= DENSE_ZERO_KEY:
            return f"It is out of range. {_RESTORE}"
        return "The data may be prepared already. Give the raw logs."
    return f"The file may be damaged. {_RESTORE}"


def _field_name(roles: tuple[int, ...], field: int, schema: Schema) -> str:
    ours = roles[field] not in (IGNORED_ROLE, BLANK_ROLE)
    return schema.role_name(roles[field]) if ours else str(field + 1)


def _field_count_remedy(count: int, rules: LineRules) -> str:
    if count == 1:
        return f"It is no row of a click log, and may be a title. {_REMOVE_TITLE}"
    if count > len(rules.roles):
        return f"Two rows may have run together, or a cell may hold the separator. {_RESTORE}"
    return (
        f"If the row lost its trailing {separator_name(rules.separator)}s, use --pad-short-rows. "
        "If the file was cut short, get it again."
    )

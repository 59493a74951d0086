"""Says in words why a line or cell was refused. The kernels only know that it was."""

import re

from clickmill.errors import DataError
from clickmill.schema import CRITEO, DENSE_ZERO_KEY

MAX_LINE_BYTES = 1 << 16
SHOWN_CHARACTERS = 40

_RESTORE = "Correct it, or get the file again."


def line_error(place: str, line: bytes, *, labelled: bool) -> DataError:
    """`place` names the file and the line."""
    if len(line) >= MAX_LINE_BYTES:
        return DataError(
            f"{place}: the line is over 64 KB long, where a row has about 250 bytes.\n"
            "Check that this is a click log, with a newline after each row."
        )
    cells = line.removesuffix(b"\r").decode(errors="backslashreplace").split("\t")
    names = CRITEO.fields(labelled=labelled)
    if len(cells) != len(names):
        column = f"column {names[len(cells)]}" if len(cells) < len(names) else "last column"
        return DataError(
            f"{place}, {column}: the line has {len(cells)} tab-separated "
            f"field{'s' * (len(cells) > 1)}, not {len(names)}.\n{_field_count_hint(cells, names)}"
        )
    name, cell = next(pair for pair in zip(names, cells, strict=True) if not _is_valid(*pair))
    return cell_error(place, name, cell)


def cell_error(place: str, column: str, cell: object) -> DataError:
    text = "" if cell is None else str(cell)
    shown = text.encode("unicode_escape").decode()
    if len(shown) > SHOWN_CHARACTERS:
        shown = shown[:SHOWN_CHARACTERS] + "..."
    hint = _RESTORE
    if column == CRITEO.label:
        wanted = "a label, 0 or 1"
    elif column in CRITEO.dense:
        wanted = "a 32-bit integer"
        if isinstance(cell, float):
            hint = "The data may be prepared already. Give the raw logs."
    else:
        wanted = "a hex value of eight digits" if isinstance(cell, str) else "a 32-bit hash"
        if re.fullmatch(r"[0-9.]+E\+[0-9]+", text):
            hint = "A spreadsheet may have rewritten it. Use the original file."
    if text.lower() in (column.lower(), "click"):
        hint = "This looks like a header line. Remove it."
    return DataError(f'{place}, column {column}: "{shown}" is not {wanted}.\n{hint}')


def _is_valid(column: str, cell: str) -> bool:
    if column == CRITEO.label:
        return cell in ("0", "1")
    if column in CRITEO.categorical:
        return re.fullmatch(r"([0-9a-fA-F]{8})?", cell) is not None
    if re.fullmatch(r"[0-9]{1,11}|-[0-9]{1,10}", cell):
        return -DENSE_ZERO_KEY <= int(cell) < DENSE_ZERO_KEY
    return not cell


def _field_count_hint(cells: list[str], names: tuple[str, ...]) -> str:
    if len(cells) == 1:
        return (
            "clickmill reads tab-separated click logs, plain or as gzip, and Parquet. "
            "Convert the file, or correct the line."
        )
    if len(cells) < len(names):
        return f"The file may be cut short, or the line may have lost trailing tabs. {_RESTORE}"
    return f"Two rows may have run together. {_RESTORE}"

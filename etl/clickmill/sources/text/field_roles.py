"""Infers which column each field of a text file holds, and refuses files where that is unclear.

The features may follow a label, a row index, both or neither. Each of these layouts is tried on the
first rows, and the one with the fewest invalid cells wins.

A layout gives each field a role. That is either the index of a feature in the schema, or one of the
negative constants `LABEL_ROLE`, `IGNORED_ROLE` and `BLANK_ROLE`. A row index has `IGNORED_ROLE`.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from clickmill.errors import DataError
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, LineRules, Schema
from clickmill.sources.column_names import MIN_LABEL_ROWS
from clickmill.sources.text import cells
from clickmill.sources.text.cells import Cells
from clickmill.sources.text.headers import header_advice
from clickmill.sources.text.lines import min_separators, possible_rows

MIN_ASCENDING_IDS = 3
"""The number of ascending first fields that is enough to take them for a row index."""
FIRST_FEATURE_ROLE = 0

Roles = tuple[int, ...]
"""The role of each field of a line."""


def infer_roles(
    rows: Sequence[Cells],
    header_roles: Roles | None,
    partition_roles: Collection[int],
    schema: Schema,
) -> tuple[Roles, int]:
    """Returns the layout under which the rows have the fewest invalid cells, and their number.

    A tie goes to the layout under which the fewest rows have the wrong number of fields.
    `header_roles` are the roles that the file's header names, if it has one. `partition_roles` are
    those of the columns whose values can come from the names of partition folders above the file.
    """
    error_counts = {}
    for roles in _candidate_layouts(rows, header_roles, partition_roles, schema):
        wrong_length_rows = sum(len(row) != len(roles) for row in rows)
        error_counts[roles] = count_invalid_cells(rows, roles, schema), wrong_length_rows
        if error_counts[roles] == (0, 0):
            break
    best_roles = min(error_counts, key=error_counts.__getitem__)
    return best_roles, error_counts[best_roles][0]


def count_invalid_cells(rows: Sequence[Cells], roles: Roles, schema: Schema) -> int:
    """Returns the number of cells that are neither empty nor valid in their field's role."""
    return sum(
        not cells.is_valid(roles[field] if field < len(roles) else BLANK_ROLE, cell, schema)
        for row in rows
        for field, cell in enumerate(row)
        if cell
    )


def label_may_be_index(rows: Sequence[Cells], roles: Roles) -> bool:
    """Returns whether the rows are so few that what is read as their labels could be an index."""
    if LABEL_ROLE not in roles:
        return False
    # Only a row with every field proves that there is both an index and a label.
    has_index_and_label = roles[0] == IGNORED_ROLE and any(len(row) == len(roles) for row in rows)
    # Two rows that start with 1 and then 0 are taken for labels, since an index usually ascends.
    is_descending = [cells.parse_integer(row[0]) for row in rows] == [1, 0]
    return not has_index_and_label and not is_descending and _first_field_may_be_index(rows)


def check_no_hidden_index(
    rows: Sequence[Cells],
    roles: Roles,
    partition_roles: Collection[int],
    file_name: str,
    schema: Schema,
) -> None:
    """Raises a DataError if the rows could also be a row index followed by unlabelled features.

    This matters only if `roles` puts the features in other fields. A few rows with empty cells can
    fit both layouts: the index may be mistaken for the first feature, or the first feature for a
    label that follows the index.
    """
    features = [role for role in range(len(schema.features)) if role not in partition_roles]
    with_index = (IGNORED_ROLE, *features)
    if roles[1:] == with_index[1:] or not _first_field_may_be_index(rows):
        return
    have_right_length = all(len(row) == len(with_index) for row in rows)
    if have_right_length and not count_invalid_cells(rows, with_index, schema):
        raise DataError(
            f"{file_name} has too few rows to tell whether its first field is an index, and which "
            f"fields follow.\n{header_advice(schema)}"
        )


def check_no_hidden_label(
    lines: Sequence[bytes], rules: LineRules, file_name: str, schema: Schema
) -> None:
    """Raises a DataError if the first field is read as a feature, but is always 0 or 1."""
    if rules.roles[0] != FIRST_FEATURE_ROLE:
        return
    label_count = 0
    for line in possible_rows(lines, rules.separator, schema):
        first_cell = cells.strip_cell(line.partition(rules.separator)[0])
        if cells.is_valid(LABEL_ROLE, first_cell, schema):
            label_count += 1
        elif cells.is_valid(FIRST_FEATURE_ROLE, first_cell, schema):
            return
    if label_count >= MIN_LABEL_ROWS:
        raise DataError(
            f"{file_name} has the {len(schema.features)} fields of a log without labels, but its "
            "first field is always 0 or 1, so it may have labels and lack a column.\nRestore the "
            "missing column, or add a header that names the fields."
        )


def _candidate_layouts(
    rows: Sequence[Cells],
    header_roles: Roles | None,
    partition_roles: Collection[int],
    schema: Schema,
) -> Iterator[Roles]:
    """Yields the possible roles of the fields, the simplest first."""
    first_cells = [cells.parse_integer(row[0]) for row in rows if len(row) > min_separators(schema)]
    ids = [value for value in first_cells if value is not None]
    has_unique_ids = len(set(ids)) == len(first_cells)
    if header_roles:
        layouts = [header_roles]
        if has_unique_ids and not set(ids) <= {0, 1}:  # R leaves its row names out of the header.
            layouts.append((IGNORED_ROLE, *header_roles))
    else:
        prefixes: list[Roles] = [(LABEL_ROLE,), ()]
        if has_unique_ids:
            prefixes += [(IGNORED_ROLE, LABEL_ROLE), (IGNORED_ROLE, IGNORED_ROLE, LABEL_ROLE)]
            is_ascending = len(ids) >= MIN_ASCENDING_IDS and all(a < b for a, b in pairwise(ids))
            if is_ascending or len(ids) >= MIN_LABEL_ROWS:
                prefixes.append((IGNORED_ROLE,))
        layouts = [(*prefix, *range(len(schema.features))) for prefix in prefixes]
        if partition_roles:  # Most writers leave a partition's column out of its files.
            reduced = [
                tuple(role for role in layout if role not in partition_roles) for layout in layouts
            ]
            layouts = reduced + layouts
    yield from layouts
    # A separator at the end of every line makes one more field.
    for layout in layouts:
        if all(len(row) > len(layout) for row in rows):
            yield (*layout, BLANK_ROLE)


def _first_field_may_be_index(rows: Sequence[Cells]) -> bool:
    """Returns whether the first cells are distinct integers.

    The index of a part file or of a filtered dataframe can have any numbers, but none twice.
    """
    values = [cells.parse_integer(row[0]) for row in rows]
    return bool(rows) and None not in values and len(set(values)) == len(values)

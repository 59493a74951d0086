"""Decides whether the first field of a very short file is a label or a row number.

Without a header, a few numbered rows look like labelled rows, of which some may be bad. The other
files of the job settle it where they can.
"""

from collections.abc import Mapping

from clickmill.errors import DataError
from clickmill.schema import IGNORED_ROLE, Schema
from clickmill.sources.text.dialects import Dialect, header_advice


def refuse_guessed_labels(dialects: Mapping[str, Dialect], schema: Schema) -> None:
    """Raises a DataError for a file whose labels may be row numbers. The keys name the files."""
    numbered = {
        dialect.rules.separator: file
        for file, dialect in dialects.items()
        if dialect.rules.roles[0] == IGNORED_ROLE and not dialect.may_be_numbered
    }
    sure_forms = {
        (dialect.rules.separator, dialect.rules.roles)
        for dialect in dialects.values()
        if not dialect.may_be_numbered
    }
    for file, dialect in dialects.items():
        if not dialect.may_be_numbered:
            continue
        separator, roles = dialect.rules.separator, dialect.rules.roles
        if separator in numbered:
            raise _error(file, f", as in {numbered[separator]}", schema)
        if not dialect.is_as_published and (separator, roles) not in sure_forms:
            raise _error(file, "", schema)


def _error(file: str, evidence: str, schema: Schema) -> DataError:
    return DataError(
        f"{file} has too few rows to tell whether its first field is a label or an index"
        f"{evidence}.\n{header_advice(schema)}"
    )

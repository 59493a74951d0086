"""Reads settings that users write in TOML, and validates them against msgspec structs.

All problems in a file are reported together, each with what would be valid.
"""

import codecs
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from clickmill.errors import UsageError

Settings = TypeVar("Settings", bound=msgspec.Struct)

MAX_BYTES = 1 << 20
"""A larger file is taken to be something other than settings, and is not read."""


def read_built_in_files(package: str, folder: str) -> dict[str, str]:
    """Returns the text of each TOML file in a folder of the package, by name without ".toml"."""
    paths = sorted(files(package).joinpath(folder).iterdir(), key=lambda path: path.name)
    return {path.name.removesuffix(".toml"): path.read_text("utf-8") for path in paths}


def read_text(path: Path) -> str:
    """Returns the text of a user's TOML file, which is UTF-8, or UTF-16 with a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            return data.decode("utf-16" if is_utf16 else "utf-8-sig")
        reason = "it is too large"
    except UnicodeDecodeError:
        reason = "it is not a text file"
    except OSError as error:
        reason = str(error.strerror).lower()
    raise UsageError(f"{path} cannot be read as TOML: {reason}.\nName another file.")


class SettingsParser:
    """A parser for one TOML file that collects its problems, so that they are raised together.

    `source` names the file in messages, and `content` is the parsed document.
    """

    def __init__(self, text: str, source: str) -> None:
        self._source = source
        self._problems: list[str] = []
        try:
            self.content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source} is not valid TOML: {error}.\nCorrect the syntax.") from None

    def add_problem(self, section: str, problem: str) -> None:
        """Records a problem. `section` says where it is, and is empty for the top level."""
        location = ", ".join(filter(None, [self._source, section]))
        self._problems.append(f"{location}: {problem}")

    def raise_problems(self) -> None:
        """Raises one UsageError that lists each recorded problem once, if there are any."""
        if self._problems:
            raise UsageError("\n".join(dict.fromkeys(self._problems)))

    def parse_table(
        self, table: Any, section: str, *structs: type[msgspec.Struct]
    ) -> dict[str, Any]:
        """Returns the valid entries of a table whose keys should be fields of these structs.

        An unknown key or an invalid value is recorded as a problem, and left out.
        """
        if not isinstance(table, dict):
            self.add_problem(section, f"this must be a table, not {_format_value(table)}.")
            return {}
        known = _fields_by_name(structs)
        values = {}
        for key, value in table.items():
            if key not in known:
                hint = f"The keys are: {', '.join(known)}." if known else "It takes no keys."
                self.add_problem(section, f'there is no key "{key}". {hint}')
                continue
            field_type = _type_info(known[key].type)
            if item_types := _tagged_item_types(field_type):
                values[key] = self._parse_tagged_list(value, f"{section} {key}".strip(), item_types)
                continue
            try:
                values[key] = msgspec.convert(value, known[key].type)
            except msgspec.ValidationError:
                problem = f"{key} must be {describe_type(field_type)}, not {_format_value(value)}."
                self.add_problem(section, problem)
        return values

    def _parse_tagged_list(
        self, items: Any, section: str, item_types: list[inspect.StructType]
    ) -> tuple[Any, ...]:
        """Converts a list of tables to structs. In each table, a tag field names the struct."""
        tag_field = str(item_types[0].tag_field)
        types_by_tag = {str(item_type.tag): item_type for item_type in item_types}
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            example = f'[{{ {tag_field} = "{item_types[0].tag}" }}]'
            self.add_problem(section, f"this must be a list of tables, such as {example}.")
            return ()
        parsed = []
        for number, item in enumerate(items, 1):
            item_section = f"{section} {number}"
            tag = item.get(tag_field, "")
            if str(tag) not in types_by_tag:
                choices = _format_choices(types_by_tag)
                problem = f"{tag_field} must be {choices}, not {_format_value(tag)}."
                self.add_problem(item_section, problem)
                continue
            struct = types_by_tag[tag].cls
            untagged = {key: value for key, value in item.items() if key != tag_field}
            parsed.append(struct(**self.parse_table(untagged, item_section, struct)))
        return tuple(parsed)


# A wide schema has thousands of tables, and msgspec resolves the annotations anew for each call.
_type_info = cache(inspect.type_info)


@cache
def _fields_by_name(
    structs: tuple[type[msgspec.Struct], ...],
) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for struct in structs for field in msgspec.structs.fields(struct)}


def build_struct(struct: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Creates the struct from those of the values that are its fields, and ignores the others."""
    return struct(**{name: values[name] for name in struct.__struct_fields__ if name in values})


def describe_type(field_type: inspect.Type) -> str:
    """Describes the valid values of a type, in words that can follow "must be"."""
    match field_type:
        case inspect.UnionType(types=types):
            members = [member for member in types if not isinstance(member, inspect.NoneType)]
            return ", or ".join(map(describe_type, members))
        case inspect.LiteralType(values=values):
            return _format_choices(values)
        case inspect.IntType(ge=int(minimum), le=int(maximum)):
            return f"a whole number from {minimum:,} to {maximum:,}"
        case inspect.FloatType(ge=minimum, le=maximum):
            return f"a number from {minimum:g} to {maximum:g}"
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType(item_type=item_type):
            return f"a list in which each item is {describe_type(item_type)}"
        case inspect.DictType():
            return "a table"
    return "text"


def _tagged_item_types(field_type: inspect.Type) -> list[inspect.StructType]:
    """Returns the structs that a list's items can be, or nothing for a field of another type."""
    item_type = getattr(field_type, "item_type", None)
    members = getattr(item_type, "types", ())
    return [member for member in members if isinstance(member, inspect.StructType)]


def _format_choices(values: Any) -> str:
    *others, last = map(_format_value, values)
    return f"{', '.join(others)} or {last}" if others else last


def _format_value(value: Any) -> str:
    if isinstance(value, float):  # JSON would show inf and nan as null.
        return str(value)
    return msgspec.json.encode(value).decode()

"""Reads settings that people write in TOML. Every problem is reported, with what would be valid."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from clickmill.errors import UsageError

Settings = TypeVar("Settings", bound=msgspec.Struct)

MAX_BYTES = 1 << 20


def built_in(package: str, folder: str) -> dict[str, str]:
    """The text of each TOML file that is shipped in the folder, by name."""
    paths = sorted(files(package).joinpath(folder).iterdir(), key=lambda path: path.name)
    return {path.name.removesuffix(".toml"): path.read_text("utf-8") for path in paths}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        reason = "it is too large"
    except UnicodeDecodeError:
        reason = "it is no text"
    except OSError as error:
        reason = str(error.strerror).lower()
    raise UsageError(f"{path} cannot be read as TOML: {reason}.\nName another file.")


class Reader:
    """Collects the problems of one file, so that `finish` can raise them together."""

    def __init__(self, text: str, source: str) -> None:
        self._source = source
        self._problems: list[str] = []
        try:
            self.content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source} is not valid TOML: {error}.\nCorrect that.") from None

    def complain(self, where: str, problem: str) -> None:
        self._problems.append(f"{', '.join(filter(None, [self._source, where]))}: {problem}")

    def finish(self) -> None:
        if self._problems:
            raise UsageError("\n".join(dict.fromkeys(self._problems)))

    def fields(self, table: Any, where: str, *kinds: type[msgspec.Struct]) -> dict[str, Any]:
        """The valid entries of a table whose keys are the fields of these structs."""
        if not isinstance(table, dict):
            self.complain(where, f"this must be a table, not {_shown(table)}.")
            return {}
        known = {field.name: field for kind in kinds for field in msgspec.structs.fields(kind)}
        found = {}
        for key, value in table.items():
            if key not in known:
                valid = f"The keys are: {', '.join(known)}." if known else "It takes none."
                self.complain(where, f'there is no key "{key}". {valid}')
                continue
            kind = inspect.type_info(known[key].type)
            if tagged := _tagged_items(kind):
                found[key] = self._items(value, f"{where} {key}".strip(), tagged)
                continue
            try:
                found[key] = msgspec.convert(value, known[key].type)
            except msgspec.ValidationError:
                self.complain(where, f"{key} must be {describe(kind)}, not {_shown(value)}.")
        return found

    def _items(self, items: Any, where: str, kinds: list[inspect.StructType]) -> tuple[Any, ...]:
        tag, by_name = str(kinds[0].tag_field), {str(kind.tag): kind for kind in kinds}
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            example = f'[{{ {tag} = "{kinds[0].tag}" }}]'
            self.complain(where, f"this must be a list of tables, such as {example}.")
            return ()
        found = []
        for number, item in enumerate(items, 1):
            place, name = f"{where} {number}", item.get(tag, "")
            if str(name) not in by_name:
                self.complain(place, f"{tag} must be {_choices(by_name)}, not {_shown(name)}.")
                continue
            kind = by_name[name]
            given = self.fields({k: v for k, v in item.items() if k != tag}, place, kind.cls)
            found.append(kind.cls(**given))
        return tuple(found)


def build(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    return kind(**{name: given[name] for name in kind.__struct_fields__ if name in given})


def describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType(types=types):
            return ", or ".join(describe(t) for t in types if not isinstance(t, inspect.NoneType))
        case inspect.LiteralType(values=values):
            return _choices(values)
        case inspect.IntType(ge=int(least), le=int(most)):
            return f"a whole number from {least:,} to {most:,}"
        case inspect.FloatType(ge=least, le=most):
            return f"a number from {least:g} to {most:g}"
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType(item_type=item):
            return f"a list, each {describe(item)}"
        case inspect.DictType():
            return "a table"
    return "text"


def _tagged_items(kind: inspect.Type) -> list[inspect.StructType]:
    items = getattr(getattr(kind, "item_type", None), "types", ())
    return [item for item in items if isinstance(item, inspect.StructType)]


def _choices(values: Any) -> str:
    *others, last = map(_shown, values)
    return f"{', '.join(others)} or {last}" if others else last


def _shown(value: Any) -> str:
    return str(value) if isinstance(value, float) else msgspec.json.encode(value).decode()

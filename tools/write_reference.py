"""Writes docs/reference/ from the option declarations and the public docstrings.

Run `make reference` after you change an option, a public docstring or a result. A test fails while
the pages differ from the code.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import textwrap
import typing
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import clickmill
from clickmill.cli.main import commands
from clickmill.cli.parameters import DeclaredCommand, leaf_commands
from clickmill.jobs.declaration import Option

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- `make reference` writes this page from the code. Edit the code instead. -->"
MIN_COMMANDS_FOR_SHARED = 4
"""An option that at least this many commands take is described once, and not under each."""

COMMANDS_INTRODUCTION = """\
[Commands](../commands.md) explains how the commands behave. Any option can also come from an
environment variable that is named after its flag, such as `CLICKMILL_MIN_COUNT` for `--min-count`.
A workspace remembers its data options, so their defaults apply only until you first give a value.\
"""
PYTHON_INTRODUCTION = """\
These are all the public names. [Python](../python.md) shows how to use them. Each function's
keywords are its command's options with underscores, and `None` always means "not given". The
[command reference](commands.md) describes them, and so does `help(clickmill.prepare)`.

Where a function takes `base_dir`, that is the workspace. Where it takes `client`, a
`distributed.Client`, the job runs on that cluster instead of starting workers.\
"""


def pages() -> dict[Path, str]:
    """Returns the text of each reference page, by its path."""
    return {
        FOLDER / "commands.md": _page("Command reference", _command_blocks()),
        FOLDER / "python.md": _page("Python reference", _python_blocks()),
    }


def _page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join([NOTICE, f"# {title}", *blocks]) + "\n"


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads)]
    for row in rows:
        lines.append([" ".join(cell.split()).replace("|", "\\|") for cell in row])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _command_blocks() -> Iterator[str]:
    all_commands = dict(leaf_commands(commands))
    options = {name: _options_of(command) for name, command in all_commands.items()}
    uses = Counter(_option_row(option) for own in options.values() for option in own)
    shared = [row for row, count in uses.items() if count >= MIN_COMMANDS_FOR_SHARED]

    yield COMMANDS_INTRODUCTION
    yield _table(
        ["Command", "What it does"],
        (
            [f"[`{name}`](#{name.replace(' ', '-')})", command.get_short_help_str(limit=200)]
            for name, command in all_commands.items()
        ),
    )
    yield "## Shared options"
    yield _option_table(shared)
    for name, command in all_commands.items():
        # click keeps a command's help flags from the first context that it is given.
        context = click.Context(command, **commands.context_settings)
        usage = " ".join(command.collect_usage_pieces(context))
        yield f"## {name}"
        yield f"```text\nclickmill {name} {usage}\n```"
        yield inspect.cleandoc(command.help or "")
        own_rows = [row for row in map(_option_row, options[name]) if row not in shared]
        if own_rows:
            yield _option_table(own_rows)
        flags = [f"`{option.flag}`" for option in options[name] if _option_row(option) in shared]
        if flags:
            yield textwrap.fill(
                f"It takes these [shared options](#shared-options): {', '.join(flags)}.",
                120,
                break_on_hyphens=False,
            )


def _options_of(command: click.Command) -> list[Option]:
    if isinstance(command, DeclaredCommand):
        return list(command.declared().values())
    return []


def _option_row(option: Option) -> tuple[str, str, str]:
    """Returns an option's usage, help and default."""
    usage = f"`{option.flag} {option.metavar}".rstrip() + "`"
    if option.negative_flag:
        usage += f", `{option.negative_flag}`"
    default = "It is required." if option.required else option.default_text
    return usage, option.help, default or ""


def _option_table(rows: Iterable[tuple[str, str, str]]) -> str:
    return _table(["Option", "What it does", "Default"], map(list, rows))


def _python_blocks() -> Iterator[str]:
    public = [getattr(clickmill, name) for name in clickmill.__all__]
    functions = [member for member in public if inspect.isfunction(member)]
    classes = [member for member in public if inspect.isclass(member)]
    errors = [cls for cls in classes if issubclass(cls, Exception)]

    yield PYTHON_INTRODUCTION
    yield "## Functions"
    for function in functions:
        yield f"### {function.__name__}"
        yield _signature(f"clickmill.{function.__name__}", function)
        yield from _docstring_blocks(function, with_arguments=False)

    yield "## Classes"
    for cls in classes:
        if cls not in errors:
            yield from _class_blocks(cls)

    yield "## Results"
    yield "Each result is a frozen dataclass. `--json` prints the same fields."
    return_types = [inspect.signature(function).return_annotation for function in functions]
    for result_type in dict.fromkeys(_dataclasses_in(return_types)):
        yield f"### {result_type.__name__}"
        yield from _docstring_blocks(result_type)
        yield _attribute_table(result_type)

    yield "## Errors"
    yield _table(
        ["Error", "Meaning"], ([f"`{cls.__name__}`", inspect.getdoc(cls) or ""] for cls in errors)
    )


def _class_blocks(cls: type) -> Iterator[str]:
    yield f"### {cls.__name__}"
    if "Args:" in (cls.__doc__ or ""):  # Users create the other classes through a class method.
        yield _signature(f"clickmill.{cls.__name__}", cls)
    yield from _docstring_blocks(cls)
    if any(_attributes(cls)):
        yield _attribute_table(cls)
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        if not name.startswith("_"):
            yield f"#### {cls.__name__}.{name}"
            yield _signature(name, method)
            yield from _docstring_blocks(method)


def _signature(name: str, function: Any) -> str:
    """Returns a code block with the parameters and their defaults, but not their annotations."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self" and parameter.annotation is not typing.Never
    ]
    returned = signature.return_annotation
    text = f"{name}{inspect.Signature(parameters)}"
    if list(_dataclasses_in([returned])):
        text += " -> " + re.sub(r"\w+\.", "", inspect.formatannotation(returned))
    return f"```python\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def _docstring_blocks(member: Any, *, with_arguments: bool = True) -> Iterator[str]:
    """Yields a Google-style docstring as Markdown."""
    description, *sections = re.split(
        r"^(Args|Returns|Raises|Example):\n", inspect.getdoc(member) or "", flags=re.MULTILINE
    )
    yield description.strip()
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        entries = [entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", body)]
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title == "Returns":
            yield f"**Returns:** {body}"
        elif title == "Raises":
            yield _table(["Raises", "When"], ([f"`{name}`", text] for name, text in entries))
        elif with_arguments:
            yield _table(["Argument", "Meaning"], ([f"`{name}`", text] for name, text in entries))


def _dataclasses_in(annotations: Iterable[Any]) -> Iterator[type]:
    """Yields the dataclasses that the annotations name, and those that their fields name."""
    for annotation in annotations:
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            yield annotation
            yield from _dataclasses_in(field.type for field in dataclasses.fields(annotation))
        else:
            yield from _dataclasses_in(typing.get_args(annotation))


def _attribute_table(cls: type) -> str:
    return _table(["Field", "Type", "Meaning"], _attributes(cls))


def _attributes(cls: type) -> Iterator[list[str]]:
    """Yields the name, type and docstring of each documented attribute, inherited ones first.

    Python does not keep the docstrings of attributes, so they are read from the source.
    """
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("clickmill"):
            continue
        [definition] = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statement, following in itertools.pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                name, annotation = ast.unparse(statement.target), ast.unparse(statement.annotation)
                yield [f"`{name}`", f"`{annotation}`", ast.literal_eval(following.value)]


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)

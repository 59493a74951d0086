"""Declares options as the fields of frozen dataclasses.

An option is declared once, with `option()`. Its flag, environment variable, help, shown default,
Python annotation and validation all come from that declaration:

    @dataclass(frozen=True, kw_only=True)
    class DecompressOptions(RuntimeOptions):
        keep: bool = option(SWITCH, "Keep each archive beside its unpacked files.", default=False)

`DecompressOptions.declared()` lists the declarations, and `DecompressOptions.parse()` validates a
caller's values against them.

The command line imports this module and every options.py before it starts the local workers. They
must therefore import NumPy, pyarrow and the like only inside functions.
"""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from clickmill.errors import UsageError

OtherOptions = TypeVar("OtherOptions", bound="Options")

_METADATA_KEY = "option"


class InvalidValueError(Exception):
    """A `ValueType` refuses a value. The message completes the sentence "--flag must be ..."."""


class Mount(enum.Enum):
    """What a container must mount, so that a job in it can use the path that an option names."""

    FOLDER = enum.auto()
    """The path itself, which is a folder."""
    PARENT = enum.auto()
    """The folder that the path is in, because the job creates or replaces the path."""
    IF_LOCAL = enum.auto()
    """The folder that the value names or is in, if the value is a path that exists."""


@dataclass(frozen=True)
class ValueType:
    """A kind of value that options take, such as a size or a path."""

    parse: Callable[[Any], Any]
    """Returns the value in the form that jobs use, or raises `InvalidValueError`."""
    annotation: str
    """What Python callers may pass, as it is written in the signatures of api.py."""
    metavar: str | Callable[[], str]
    """What stands for the value in --help. A function is called only when help is shown."""
    command_line_type: type = str
    """The type that the command line converts text to before `parse` sees it."""
    is_flag: bool = False
    """Whether the option is given without a value on the command line."""
    bare_value: str | None = None
    """The value of a flag that usually takes one, but is given without."""
    is_repeated: bool = False
    """Whether the flag may be given several times."""
    is_secret: bool = False
    """Whether error messages must leave out the value."""


@dataclass(frozen=True, kw_only=True)
class Option:
    """The declaration of one option. `option()` explains the fields."""

    name: str
    value_type: ValueType
    help: str
    default: Any
    shown_default: object
    required: bool
    custom_metavar: str | None
    custom_flag: str | None
    negative_flag: str | None
    implies: tuple[str, str] | None
    mount: Mount | None

    @property
    def flag(self) -> str:
        """The command-line flag, such as --min-count."""
        return self.custom_flag or "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        """The environment variable that the command line reads, such as CLICKMILL_MIN_COUNT."""
        return "CLICKMILL_" + self.flag.lstrip("-").replace("-", "_").upper()

    @property
    def metavar(self) -> str:
        """The placeholder for the value in --help, which is empty for a flag without a value."""
        metavar = self.custom_metavar or self.value_type.metavar
        return metavar() if callable(metavar) else metavar

    @property
    def default_text(self) -> str | None:
        """The default as the help shows it, or None if there is nothing to show."""
        shown = self.shown_default() if callable(self.shown_default) else self.shown_default
        if shown is None:
            shown = self.default
        if shown is None or shown is False or shown == ():
            return None
        if isinstance(shown, tuple):
            return ",".join(map(str, shown))
        return str(shown)


def option(
    value_type: ValueType,
    help_text: str,
    *,
    default: Any = None,
    shown_default: object = None,
    required: bool = False,
    metavar: str | None = None,
    flag: str | None = None,
    negative_flag: str | None = None,
    implies: tuple[str, str] | None = None,
    mount: Mount | None = None,
) -> Any:
    """Returns a dataclass field that declares an option.

    Args:
        value_type: How the value is validated and converted.
        help_text: What the option does, in whole sentences.
        default: The field's value when the option is not given. An option that a workspace
            remembers keeps None here, because its value then comes from the workspace.
        shown_default: What the help shows in place of `default`. Pass a function if finding it
            out takes a slow import.
        required: Whether it is an error to leave the option out.
        metavar: Replaces the value type's placeholder in the help.
        flag: Replaces the flag that is derived from the field's name.
        negative_flag: A second flag, which sets a switch to False.
        implies: The name and value of another option, which is set when this one is typed on the
            command line and the other is not given.
        mount: What `clickmill slurm --container` mounts for the value.
    """
    declaration = Option(
        name="",  # `Options.declared` fills in the field's name.
        value_type=value_type,
        help=help_text,
        default=default,
        shown_default=shown_default,
        required=required,
        custom_metavar=metavar,
        custom_flag=flag,
        negative_flag=negative_flag,
        implies=implies,
        mount=mount,
    )
    return field(default=default, metadata={_METADATA_KEY: declaration})


def same_as(options_type: type["Options"], name: str) -> Any:
    """Returns a field that repeats another class's option, without the rules of that class."""
    declaration = options_type.declared()[name]
    return field(default=declaration.default, metadata={_METADATA_KEY: declaration})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base class of validated options. Create an instance with `parse`."""

    given: tuple[str, ...] = ()
    """The names of the options that the caller gave. All the others hold their defaults."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Returns the declarations by name: first the class's own, then the inherited ones."""
        metadata = {member.name: member.metadata for member in fields(cls)}
        declarations = {}
        for base in cls.__mro__:
            for name in vars(base).get("__annotations__", ()):
                if _METADATA_KEY in metadata.get(name, {}):
                    declarations[name] = replace(metadata[name][_METADATA_KEY], name=name)
        return declarations

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Returns the options for a caller's values, in which None means "not given".

        Raises:
            UsageError: A name is unknown, a value is invalid, or options contradict each other.
                The message lists every problem, one on each line.
        """
        declarations = cls.declared()
        problems = [
            f"{declaration.flag} is needed."
            for name, declaration in declarations.items()
            if declaration.required and values.get(name) is None
        ]
        given = []
        parsed = {}
        for name, value in values.items():
            if name not in declarations:
                known = ", ".join(sorted(declarations))
                problems.append(f"There is no option {name} here. The options are: {known}.")
            elif value is not None:
                declaration = declarations[name]
                given.append(name)
                try:
                    parsed[name] = declaration.value_type.parse(value)
                except InvalidValueError as expected:
                    actual = "" if declaration.value_type.is_secret else f", not {value!r}"
                    problems.append(f"{declaration.flag} must be {expected}{actual}.")
        options = cls(given=tuple(given), **parsed)
        problems += options.problems()
        if problems:
            raise UsageError("\n".join(problems))
        return options.with_implied_values()

    def problems(self) -> Iterator[str]:
        """Yields a message for each rule between options that is broken.

        An override must also yield from `super().problems()`. While this runs, an option that is
        invalid or missing holds its default.
        """
        return iter(())

    def check_several_nodes(self) -> None:
        """Raises `UsageError` if the job would refuse to run on several nodes with these options.

        `clickmill slurm` calls this, so that such a job does not wait in the queue first.
        """

    @property
    def needs_dask_cluster(self) -> bool:
        """Whether a command that forms a process group under Slurm needs a Dask cluster instead."""
        return False

    def check_workspace(self, base_dir: str) -> None:
        """Raises `UsageError` if the job would refuse these options in this workspace.

        It is called before the workspace is opened, and before `clickmill slurm` queues a job. It
        must only read, and the workspace may not exist yet.
        """

    def with_implied_values(self) -> Self:
        """Returns these options with the values that follow from the given ones."""
        return self

    def given_flags(self, *names: str) -> list[str]:
        """Returns the flags of those of the named options that the caller gave."""
        declarations = self.declared()
        return [declarations[name].flag for name in names if name in self.given]

    def given_values(self) -> dict[str, Any]:
        """Returns the given options by name, to be stored in a manifest or a run record."""
        return {name: getattr(self, name) for name in self.given}

    def with_values(self, **values: Any) -> Self:
        """Returns a copy in which these options are given. The values are not validated."""
        return replace(self, given=tuple(dict.fromkeys([*self.given, *values])), **values)

    def without(self, *names: str) -> Self:
        """Returns a copy in which the named options are not given."""
        values = {name: value for name, value in self.given_values().items() if name not in names}
        return type(self)().with_values(**values)

    def select(self, options_type: type[OtherOptions]) -> OtherOptions:
        """Returns an instance of another class, with the given options that it declares too.

        Code that several commands share uses this to read options that only some of them have.
        """
        names = options_type.declared()
        values = {name: value for name, value in self.given_values().items() if name in names}
        return options_type().with_values(**values)

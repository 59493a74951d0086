"""Builds click commands from option declarations, and reads the options back.

`clickmill --help` shows only each command's name and first sentence. So that it stays quick, a
command imports its declarations only when it is run or asked for its own help.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from clickmill.jobs.declaration import Option, Options

ParsedOptions = TypeVar("ParsedOptions", bound="Options")


class DeclaredCommand(click.Command):
    """A click command whose options come from `Options` classes.

    Its callback takes no arguments, and reads the options with `parse_options`.
    """

    def __init__(
        self,
        *args: Any,
        load_options: Callable[[], Sequence[type["Options"]]],
        **kwargs: Any,
    ) -> None:
        """`load_options` returns the classes, of which the first holds the job's own options."""
        super().__init__(*args, **kwargs)
        self.load_options = load_options
        self._is_loaded = False

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self._is_loaded:
            self._is_loaded = True
            self.params += map(_DeclaredOption, self.declared().values())
        return super().get_params(ctx)

    def declared(self) -> dict[str, "Option"]:
        """Returns the declarations of all the command's options, in the order of its help."""
        declarations = {}
        for options_type in self.load_options():
            declarations.update(options_type.declared())
        return declarations

    def invoke(self, ctx: click.Context) -> Any:
        assert self.callback is not None
        return ctx.invoke(self.callback)


def leaf_commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    """Yields each command that is not a group, with all the words that name it."""
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from leaf_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def parse_options(
    options_type: type[ParsedOptions], context: click.Context | None = None
) -> ParsedOptions:
    """Returns the options of this class that the command line and the environment give.

    The context is that of the running command, unless another is passed.
    """
    context = context or click.get_current_context()
    declarations = options_type.declared()
    values = {name: context.params.get(name) for name in declarations}
    for name, declaration in declarations.items():
        if declaration.implies and was_typed(name, context):
            other, value = declaration.implies
            values[other] = values[other] or value
    return options_type.parse(values)


def was_typed(name: str, context: click.Context | None = None) -> bool:
    """Returns whether an option is on the command line itself.

    A site may set an environment variable for all jobs, including those that have no use for it.
    """
    context = context or click.get_current_context()
    return context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE


class _Lines(click.types.StringParamType):
    """The type of a repeated option, whose environment variable has one value on each line."""

    envvar_list_splitter = "\n"


class _DeclaredOption(click.Option):
    """The click option for a declaration. Its value is None unless it is given."""

    def __init__(self, declaration: "Option") -> None:
        value_type = declaration.value_type
        flags = declaration.flag
        if declaration.negative_flag:
            flags += f"/{declaration.negative_flag}"
        settings: dict[str, Any]
        if value_type.is_repeated:
            settings = {"multiple": True, "type": _Lines()}
        elif value_type.is_flag:
            settings = {"default": None, "is_flag": True}
        else:
            settings = {"default": None, "type": value_type.command_line_type}
        if value_type.bare_value:
            settings |= {"is_flag": False, "flag_value": value_type.bare_value}
        super().__init__([flags, declaration.name], envvar=declaration.variable, **settings)
        self._declaration = declaration

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        # These are filled in only now, because some of them take a slow import.
        declaration = self._declaration
        self.metavar = declaration.metavar or None
        self.help = declaration.help
        if declaration.required:
            self.help += "  [required]"
        elif declaration.default_text:
            self.help += f"  [default: {declaration.default_text}]"
        return super().get_help_record(ctx)

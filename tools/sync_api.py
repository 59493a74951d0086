"""Writes the options into the signatures and docstrings of etl/clickmill/api.py.

Run `python -m tools.sync_api` after you add or change an option. In each public function, it
rewrites the parameters between `MARKER` and `**unknown`, and the "Args:" section of the docstring.
Everything else in api.py is written by hand.
"""

import re
import textwrap
from pathlib import Path

from clickmill.jobs.command import load_command
from clickmill.jobs.declaration import Option

API_PATH = Path(__file__).parents[1] / "etl/clickmill/api.py"
MARKER = "    # tools/sync_api.py writes the options from here on, and the docstring's Args.\n"
LINE_LENGTH = 100

OPTIONS_FROM = {"plan": "run"}
"""The functions that take the options of a command with another name."""

OTHER_PARAMETERS = {
    "inputs": "Read these files, folders, globs or URLs, of text, archives or Parquet.",
    "models": "Evaluate these, each as NAME, NAME/VERSION, NAME/FIRST-LAST, NAME/* or a folder.",
    "node": "List the neighbours of this node, as VALUE or COLUMN=VALUE.",
    "job": "Plan this command. Only its own options may be given.",
    "base_dir": "Use this folder as the workspace.",
    "client": "Run on this Dask client's cluster instead of starting workers.",
}
"""The help for the parameters that are not options."""

_FUNCTION = re.compile(
    rf"^def (?P<name>\w+)\(\n(?P<head>.*?){re.escape(MARKER)}.*?"
    r"(?P<middle>    \*\*unknown: Never,\n.*?    Args:\n).*?(?=\n    (Returns|Raises):\n)",
    re.DOTALL | re.MULTILINE,
)


def synchronized(source: str) -> str:
    """Returns the source of api.py with its generated parts up to date."""
    return _FUNCTION.sub(_rewrite_function, source)


def _rewrite_function(match: re.Match[str]) -> str:
    name, head = match["name"], match["head"]
    options = load_command(OPTIONS_FROM.get(name, name)).options_type.declared()
    handwritten = re.findall(r"^    (\w+):", head, re.MULTILINE)
    parameters = [
        f"    {option.name}: {option.value_type.annotation} | None = None,\n"
        for option in options.values()
        if option.name not in handwritten
    ]
    descriptions = {
        parameter: OTHER_PARAMETERS.get(parameter) or _describe(options[parameter], options)
        for parameter in [*handwritten, *options]
    }
    entries = [_args_entry(parameter, text) for parameter, text in descriptions.items()]
    return "".join([f"def {name}(\n", head, MARKER, *parameters, match["middle"], *entries])


def _describe(option: Option, options: dict[str, Option]) -> str:
    """Returns an option's help and default, with keywords in the place of flags."""
    keywords = {other.flag: f"`{other.name}`" for other in options.values()}
    text = re.sub(r"--[a-z-]+", lambda flag: keywords.get(flag[0], flag[0]), option.help)
    if (
        option.value_type.annotation == "str"
        and "|" in option.metavar
        and not option.custom_metavar
    ):
        text += f" Choices: {option.metavar.replace('|', ', ')}."
    if option.required:
        return f"{text} This is required."
    if option.default_text:
        return f"{text} Default: {option.default_text}."
    return text


def _args_entry(name: str, text: str) -> str:
    wrapped = textwrap.fill(
        f"{name}: {text}",
        LINE_LENGTH,
        initial_indent=" " * 8,
        subsequent_indent=" " * 12,
        break_on_hyphens=False,
    )
    return wrapped + "\n"


if __name__ == "__main__":
    API_PATH.write_text(synchronized(API_PATH.read_text()))

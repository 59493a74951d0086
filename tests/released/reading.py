"""These helpers read cache keys and public interfaces, from a release or from today's code.

This module never imports clickmill, so that its caller chooses the version.
"""

import inspect
import json
import os
import types
import typing
from unittest import mock

import click

from tests.support.serving import lines_request

MODEL_ROUTES = ["", "/ready", "/config"]
SERVER_ROUTES = ["/v2", "/v2/health/live", "/v2/health/ready"]


def cache_keys(base):
    """Returns the digests in a workspace's manifest that decide whether work is done again."""
    manifest = json.loads((base / ".clickmill/manifest.json").read_text())
    keys = {}
    for day in manifest["counted"]:
        keys[f"{day['name']} rows"] = day["key"]
        keys[f"{day['name']} parts"] = day["cut"]
    for name, result in manifest["results"].items():
        # The report's key holds clickmill's version number, so each release writes it again.
        if name == "report.html":
            continue
        keys[name] = result["key"]
        for detail in "fingerprint", "scales", "dense_rows", "days":
            if detail in result["details"]:
                keys[f"{name} {detail}"] = result["details"][detail]
    return keys


def command_line(command, name="clickmill", parent=None):
    """Returns the arguments and flags of a command and of all its subcommands, by full name."""
    context = click.Context(command, parent, name, **command.context_settings)
    arguments, flags = [], {}
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            arguments.append({"many": parameter.nargs == -1, "required": parameter.required})
            continue
        for flag in *parameter.opts, *parameter.secondary_opts:
            flags[_usage(flag, parameter)] = _variable(parameter, context)
    found = {context.command_path: {"arguments": arguments, "flags": flags}}
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            found |= command_line(command.get_command(context, child), child, context)
    return found


def _usage(flag, option):
    """Returns a flag as help would show it, with a placeholder if it takes values."""
    if option.is_flag:
        return flag
    return f"{flag} VALUE..." if option.multiple else f"{flag} VALUE"


def _variable(option, context):
    """Returns the variable that is named after the option's flag, if setting it has an effect."""
    variable = "CLICKMILL_" + option.opts[0].lstrip("-").replace("-", "_").upper()
    with mock.patch.dict(os.environ, {variable: "1"}, clear=True):
        return variable if option.resolve_envvar_value(context) == "1" else None


def positional_parameters(function):
    """Returns the names of the parameters that may be passed by position or by keyword."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def annotations_of(function):
    """Resolves a public function's annotations, without importing Dask or torch for them."""
    return typing.get_type_hints(function, localns={"Client": object, "ClickDataset": object})


def result_fields(name, annotation):
    """Returns the fields of each kind of result that an annotation allows, and of nested results.

    Results are keyed by their path, such as `run.prepare`, because their classes are not public.
    """
    found = {}
    for kind in _result_classes(annotation):
        fields = typing.get_type_hints(kind)
        found.setdefault(name, []).append(sorted(fields))
        for field, nested in fields.items():
            found |= result_fields(f"{name}.{field}", nested)
    return found


def _result_classes(annotation):
    """Returns clickmill's classes in an annotation, looking inside unions, tuples and lists."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union, tuple, list):
        return [kind for each in typing.get_args(annotation) for kind in _result_classes(each)]
    is_ours = isinstance(annotation, type) and annotation.__module__.startswith("clickmill.")
    return [annotation] if is_ours else []


def routes(server, model, lines):
    """Asks a server for each documented route, and returns the names that each reply holds."""
    requests = dict.fromkeys(SERVER_ROUTES) | {"/v2/repository/index": b""}
    for prefix in f"/v2/models/{model}", f"/v2/models/{model}/versions/1":
        requests[f"{prefix}/infer"] = lines_request(lines)
        requests |= dict.fromkeys(prefix + ending for ending in MODEL_ROUTES)
    found = {}
    for path, body in requests.items():
        status, reply = server.ask(path, body)
        assert status == 200, (path, reply)
        found[f"{'GET' if body is None else 'POST'} {path}"] = sorted(set(_json_keys(reply)))
    found["GET /metrics"] = sorted({sample.partition("{")[0] for sample in server.metrics()})
    return found


def _json_keys(value, prefix=""):
    """Yields the dotted path of every key in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from _json_keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from _json_keys(item, f"{prefix}{key}.")

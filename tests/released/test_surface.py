"""Every command, flag, name, keyword and result field of the release is still there.

Additions pass, while removals and renames fail. The server's routes are in test_models.py.
"""

import inspect
import operator

import pytest

import clickmill
from clickmill.cli.main import commands
from tests.released import reading
from tests.released.fixtures import SURFACE

UNKNOWN_KEYWORD = "no_such_keyword"


@pytest.fixture(scope="module")
def command_line():
    return reading.command_line(commands)


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_command_keeps_its_flags_and_their_variables(command_line, name):
    found = command_line[name]["flags"]
    for flag, variable in SURFACE["commands"][name]["flags"].items():
        assert flag in found
        assert variable is None or found[flag] == variable


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_command_takes_the_arguments_that_it_took(command_line, name):
    released, found = SURFACE["commands"][name]["arguments"], command_line[name]["arguments"]
    assert len(found) >= len(released)
    for old, new in zip(released, found, strict=False):
        assert new["many"] or not old["many"]
        assert old["required"] or not new["required"]
    assert not any(added["required"] for added in found[len(released) :])


def test_public_names_remain():
    assert set(SURFACE["names"]) - set(clickmill.__all__) == set()
    for name in SURFACE["names"]:
        value = getattr(clickmill, name)
        assert callable(value)
        assert not name.endswith("Error") or issubclass(value, clickmill.ClickmillError)


@pytest.fixture
def refusal(tmp_path, web, monkeypatch):
    """Returns a function that calls a job with an unknown keyword, and gives the error's text.

    A keyword that the job knows, set to None, leaves that text unchanged. One that it does not know
    comes first in the call, so the text then names it. This holds however options are declared.
    """
    # Should a job start all the same, it finds no workspace, and the Hub is on loopback.
    not_a_folder = tmp_path / "file"
    not_a_folder.touch()
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    monkeypatch.setenv("HF_TOKEN", "dummy")
    required = {"download": {"days": 0}, "predict": {"inputs": "day_0"}, "plan": {"job": "run"}}

    def call(name, *keywords):
        given = dict.fromkeys([*keywords, UNKNOWN_KEYWORD]) | required.get(name, {})
        with pytest.raises((clickmill.UsageError, TypeError), match="no_such_") as caught:
            getattr(clickmill, name)(**given | {"base_dir": not_a_folder})
        return str(caught.value)

    return call


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_function_keeps_its_parameters(refusal, name):
    released = SURFACE["functions"][name]
    positional = reading.positional_parameters(getattr(clickmill, name))
    assert positional[: len(released["positional"])] == released["positional"]
    usual = refusal(name)
    assert refusal(name, "no_such_option") != usual
    assert [keyword for keyword in released["keywords"] if refusal(name, keyword) != usual] == []


@pytest.mark.parametrize("name", SURFACE["methods"])
def test_method_keeps_its_parameters(name):
    released, method = SURFACE["methods"][name], operator.attrgetter(name)(clickmill)
    positional = reading.positional_parameters(method)
    assert positional[: len(released["positional"])] == released["positional"]
    assert set(released["keywords"]) <= inspect.signature(method).parameters.keys()


@pytest.mark.parametrize("name", SURFACE["results"])
def test_result_keeps_its_fields(name):
    function = name.partition(".")[0]
    returned = reading.annotations_of(getattr(clickmill, function))["return"]
    kinds = reading.result_fields(function, returned)[name]
    for released in SURFACE["results"][name]:
        missing = min((set(released) - set(fields) for fields in kinds), key=len)
        assert missing == set()

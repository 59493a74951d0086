"""No release wrote version 1 of the manifest or of a Transform, so both are refused."""

import json

import pytest

import clickmill
from tests.support.commands import contents


def rewrite_as_version_1(path, *, without=()):
    """Marks a JSON file as format version 1, and removes the keys in `without`.

    Version 1 lacked some keys, and the error must name the version rather than those keys.
    """
    document = json.loads(path.read_text()) | {"format": 1}
    for key in without:
        del document[key]
    path.write_text(json.dumps(document))


def test_manifest_of_version_1_is_refused_and_left_unchanged(restore, mill, base):
    restore("recipes/default")
    path = base / ".clickmill/manifest.json"
    rewrite_as_version_1(path)
    before = contents(base, ["."])
    with pytest.raises(clickmill.WorkspaceError) as caught:
        mill.run()
    assert str(caught.value) == (
        f"{path} has format version 1, and the oldest that this clickmill reads is version 2.\n"
        "Start again with another --base-dir, and name the raw days as INPUT."
    )
    assert contents(base, ["."]) == before


def test_transform_of_version_1_is_refused_with_a_remedy_that_works(restore, mill, base):
    restore("recipes/default")
    path = base / "transform/transform.json"
    rewrite_as_version_1(path, without=["rules"])
    with pytest.raises(clickmill.WorkspaceError) as caught:
        clickmill.Transform.load(path.parent)
    assert str(caught.value) == (
        f"{path} has format version 1, and the oldest that this clickmill reads is version 2.\n"
        "Fit it again: delete this file and run `clickmill prepare` where it was fitted."
    )
    path.unlink()
    assert isinstance(clickmill.Transform.load(mill.prepare().transform), clickmill.Transform)

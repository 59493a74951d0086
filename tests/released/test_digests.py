"""Today's code computes the cache keys and fingerprints that the release computed.

A digest is a hash of JSON, in which the fields of a dataclass appear by name. Renaming or adding a
field therefore changes it, and users' results would be redone or their models refused. Keep a new
field out of the digest while it has its default value.

A new fit can differ in the last bit on another type of CPU, so these tests apply the stored fits.
"""

import shutil

import pytest

from clickmill.models.stored import Model
from tests.released.fixtures import DIGESTS, RECIPES
from tests.released.reading import cache_keys


def prepare_again(mill, base, released, part_rows):
    """Prepares the days of a released workspace in a new one, with the released transform."""
    shutil.copytree(released / "crit_orig", base / "crit_orig")
    mill.prepare(transform=released / "transform", part_rows=part_rows)


def changed_keys(base, name):
    """Returns the names of the cache keys that differ from those of the released workspace."""
    found = cache_keys(base)
    # The key of a Transform that is applied holds its path. The key of one that was fitted is
    # pinned by test_prepare_redoes_nothing_under_any_recipe.
    released = {what: key for what, key in DIGESTS[name].items() if what != "transform"}
    return [what for what, key in released.items() if found.get(what) != key]


def test_days_statistics_and_clusters_get_the_released_keys(stored, mill, base):
    prepare_again(mill, base, stored / "workspace", part_rows=40)
    mill.stats()
    mill.cluster(algorithm="dbscan", eps=3.0, labels=True)
    mill.cluster(algorithm="kmeans", k=3, labels=True)
    assert changed_keys(base, "workspace") == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_gets_the_released_fingerprint(stored, mill, base, recipe):
    prepare_again(mill, base, stored / "recipes" / recipe, part_rows=60)
    assert changed_keys(base, f"recipes/{recipe}") == []


def test_models_keep_the_identity_that_names_their_redis_keys(stored):
    models = stored / "workspace/models"
    assert {name: Model(models / name).identity for name in DIGESTS["models"]} == DIGESTS["models"]

"""These fixtures unpack the workspaces and models that the release wrote."""

import shutil
import tarfile

import pytest

from tests.released.fixtures import RELEASE


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Returns a folder with everything that the release wrote. Tests must not change it."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def restore(stored, base):
    """Returns a function that copies a stored workspace to `base`, by default without models."""

    def copy(name, *, with_models=False):
        ignore = None if with_models else shutil.ignore_patterns("models")
        shutil.copytree(stored / name, base, ignore=ignore)

    return copy

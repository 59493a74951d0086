import shutil
import tarfile

import pytest

from tests.released.fixtures import RELEASE


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The folder with all that the release wrote. Tests only read it."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def restore(stored, base):
    """A function that copies one of the stored workspaces to `base`, by default without models."""

    def copy(name, *, with_models=False):
        ignore = None if with_models else shutil.ignore_patterns("models")
        shutil.copytree(stored / name, base, ignore=ignore)

    return copy

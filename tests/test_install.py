"""A fresh install runs outside the checkout, and the source distribution holds no data."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.extended
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_demo_works(way, tmp_path):
    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "venv"])
    # The wheel is installed with the newest dependencies that the package allows.
    if way == "wheel":
        subprocess.check_call([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT])
        wanted = list(tmp_path.glob("*.whl"))
    else:
        wanted = [f"git+{ROOT.as_uri()}", "--constraint", ROOT / "constraints.txt"]
    subprocess.check_call([tmp_path / "venv/bin/pip", "install", "--quiet", *wanted])
    shown = subprocess.check_output(
        [tmp_path / "venv/bin/clickmill", "demo"], cwd=tmp_path, text=True
    )
    assert "900,000 synthetic rows" in shown
    assert (tmp_path / "clickmill-demo/clusters/kmeans.json").is_file()


@pytest.mark.slow
def test_source_distribution_holds_no_data_wherever_the_checkout_lies(tmp_path):
    checkout = tmp_path / "dist/clickmill"  # A rule of .gitignore matches this path.
    shutil.copytree(ROOT / "etl", checkout / "etl")
    for name in ".gitignore", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, checkout)
    (checkout / "work").mkdir()
    (checkout / "work/day_0").write_text("A user's rows.")
    subprocess.check_call([sys.executable, "-m", "build", "--sdist", checkout])
    with tarfile.open(next(checkout.glob("dist/*.tar.gz"))) as archive:
        names = {Path(name).name for name in archive.getnames()}
    assert "counting.cu" in names
    assert "day_0" not in names

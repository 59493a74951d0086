"""Installs as a new user would, and runs outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_demo_works(way, tmp_path):
    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "venv"])
    if way == "wheel":  # With the newest dependencies that the package admits.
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

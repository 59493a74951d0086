"""The container images build on a stand-in for NVIDIA's base image, and run.

`make test-containers` runs these tests.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.slurm import NODES

pytestmark = pytest.mark.containers

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    tools = "buildah", "debootstrap", "micromamba", "apptainer"
    if os.geteuid() or not all(map(shutil.which, tools)):
        pytest.skip(f"needs root, and {', '.join(tools)}")
    folder = tmp_path_factory.mktemp("images")
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/g"\nrunroot = "{folder}/r"\n'
    (folder / "storage.conf").write_text(storage)
    variables = {"CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf", "BUILDAH_ISOLATION": "chroot"}

    def call(*command):
        return subprocess.check_output(command, env=os.environ | variables, text=True, cwd=ROOT)

    call(ROOT / "tests/runtime/slurm/stand-in-base.sh", folder)
    yield lambda *arguments: call("buildah", *arguments).strip()
    shutil.rmtree(folder)


def build(buildah, name):
    """Returns the image, and a container of it."""
    base = "localhost/stand-in" if name == "Containerfile" else "localhost/stand-in-open"
    bases = [f"--build-arg={each}_IMAGE={base}" for each in ("BASE", "PYTHON")]
    image = f"localhost/{name.lower()}"
    buildah("bud", "--pull-never", *bases, "--file", f"containers/{name}", "--tag", image, ".")
    assert not json.loads(buildah("inspect", image))["OCIv1"]["config"].get("Entrypoint")
    container = buildah("from", "--pull-never", image)
    assert buildah("run", container, "--", "id", "-u") != "0"
    return image, container


def test_cpu_image_runs_the_demo(buildah):
    _, container = build(buildah, "Containerfile.cpu")
    assert (
        json.loads(buildah("run", container, "--", "clickmill", "demo", "--json"))["rows"]
        == 900_000
    )


def test_serving_image_serves_without_torch(buildah):
    _, container = build(buildah, "Containerfile.serve")
    assert "torch" not in buildah("run", container, "--", "pip", "list")
    said = buildah(
        "run", container, "--", "sh", "-c", "timeout 15 clickmill serve --port 0 2>&1; true"
    )
    assert "Listening on http://127.0.0.1:" in said


def test_merlin_image_looks_for_nvtabular_in_the_bases_python(buildah):
    _, container = build(buildah, "Containerfile.merlin")
    job = "clickmill synth --rows 9 --quiet && clickmill prepare --engine nvtabular 2>&1; true"
    said = buildah("run", container, "--", "sh", "-c", job)
    assert "under python3: ModuleNotFoundError: No module named 'nvtabular'" in said


def test_gpu_image_runs_under_the_callers_own_id(buildah):
    _, container = build(buildah, "Containerfile")
    job = "mkdir ~/.cupy && clickmill synth --rows 9 --json"
    said = buildah("run", "--user=4321:4321", container, "--", "sh", "-c", job)
    assert json.loads(said)["rows"]


def test_gpu_image_runs_the_demo_through_apptainer_under_slurm(buildah, slurm, tmp_path):
    image, container = build(buildah, "Containerfile")
    assert "numpy==2.1.3" in buildah("run", container, "--", "pip", "list", "--format=freeze")
    archive, sandbox, here = tmp_path / "image.tar", tmp_path / "sandbox", tmp_path / "here"
    buildah("push", image, f"docker-archive:{archive}")
    subprocess.check_call(["apptainer", "build", "--sandbox", sandbox, f"docker-archive:{archive}"])
    here.mkdir()

    base = tmp_path / "elsewhere"
    job = slurm.submit(here, ["--container", sandbox], "demo", "--base-dir", base, "--json")
    assert json.loads(job.finish().stdout)["rows"] == 900_000
    record = json.loads(next(base.glob("runs/*-run/run.json")).read_text())
    assert record["versions"]["python"].startswith("3.12")
    assert sorted(record["steps_by_node"]) == NODES

    script = ROOT / "slurm/apptainer.sbatch"
    slurm.sbatch(here, "--gpus-per-node=1", script, sandbox, "synth", "--rows", 9)
    assert (here / "crit_orig/day_0").is_file()

    # Slurm's warning has to pass through Apptainer to the client.
    job = slurm.submit(
        here,
        ["--container", sandbox],
        "run",
        "--base-dir",
        base,
        "--min-count",
        2,
        "--part-rows",
        2000,
    )
    job.await_steps(base)
    slurm.call("scancel", "--batch", "--signal=USR1", job.id)
    job.finish(75)
    assert not list(base.glob("runs/*/private"))
    shutil.rmtree(sandbox)
    archive.unlink()

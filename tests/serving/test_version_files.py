"""A version's files are checked wherever they are used, and belong to that version alone."""

import gc
import json
import os
import runpy
import shutil
from pathlib import Path

import pytest

import clickmill
from clickmill.errors import ResourceError, UsageError, WorkspaceError
from clickmill.models.stored import Model
from clickmill.serving import copies
from tests.support.commands import contents, wait_until
from tests.support.serving import Server
from tests.support.training import TINY


def zero_second_half(path):
    """Damages a file, and keeps its size and modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size - before.st_size // 2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def links_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_nlink > 1]


@pytest.fixture
def workspace(zoo, base, mill):
    shutil.copytree(zoo.base / "crit_orig", base / "crit_orig")
    mill.prepare(fit_days=0, min_count=2)


@pytest.mark.slow
@pytest.mark.usefixtures("training")
def test_large_damaged_weights_are_refused_by_every_command(zoo, base, mill, tmp_path):
    shutil.copytree(zoo.base / "crit_orig", base / "crit_orig")
    mill.prepare(recipe="hash", fit_days=0)
    version = mill.train(model="fm", max_table_rows=40_000, valid_days=1, epochs=1).path
    assert (version / "embeddings.safetensors").stat().st_size > 64 << 20
    zero_second_half(version / "embeddings.safetensors")
    for command in [
        lambda: mill.predict(base / "crit_orig", model="fm", out=tmp_path / "scores.parquet"),
        lambda: mill.train(from_model="fm", valid_days=1),
        lambda: mill.export(format="triton", model="fm", out=tmp_path / "repository"),
        lambda: clickmill.rollback(base_dir=base, model="fm", to=1),
        lambda: copies.VersionCopies(tmp_path / "copies").open(
            Model(version), with_embeddings=True
        ),
    ]:
        with pytest.raises(WorkspaceError, match=r"embeddings\.safetensors is missing or changed"):
            command()


@pytest.mark.parametrize(
    "name", ["network.safetensors", "transform/transform.json", "transform/lookup/C9.npy"]
)
def test_damage_is_found_even_if_all_times_are_as_published(add_version, tmp_path, name):
    version = add_version(1)
    zero_second_half(version / name)
    metadata = json.loads((version / "model.json").read_text())
    status = (version / name).stat()
    metadata["files"][name]["times"] = status.st_mtime_ns, status.st_ctime_ns
    (version / "model.json").write_text(json.dumps(metadata))
    with pytest.raises(WorkspaceError, match=f"{name} is missing or changed"):
        Model(version).check()
    with pytest.raises(WorkspaceError, match=f"{name} is missing or changed"):
        copies.VersionCopies(tmp_path / "copies").open(Model(version), with_embeddings=True)


@pytest.mark.usefixtures("training", "workspace")
def test_copying_over_a_version_harms_nothing_else(zoo, base, mill):
    for _ in range(2):
        version = mill.train(model="lr", valid_days=1, **TINY).path
    before = contents(base, ["transform", "models/lr/1"])
    shutil.copytree(zoo.base / "models/counts/1", version, dirs_exist_ok=True)
    assert contents(base, ["transform", "models/lr/1"]) == before
    assert links_in(base) == []


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("command", ["stats", "predict", "rollback", "serve"])
def test_hard_links_of_an_earlier_release_become_copies(base, mill, add_version, tmp_path, command):
    first = add_version(1)
    for path in (first / "transform").glob("*/*"):
        path.unlink()
        path.hardlink_to(base / path.relative_to(first))
    shutil.copytree(first, base / "models/m/2", copy_function=os.link)
    (backup := tmp_path / "backup").hardlink_to(first / "embeddings.safetensors")
    before = contents(base, ["transform", "models/m/1", "models/m/2"])
    if command == "stats":
        mill.stats()
    elif command == "predict":
        mill.predict(base / "crit_orig/day_1", model="m", out=tmp_path / "scores.parquet")
    elif command == "rollback":
        clickmill.rollback(base_dir=base, model="m")
    else:
        with Server(base):
            pass
    assert links_in(base) == [first / "embeddings.safetensors"]
    assert backup.samefile(first / "embeddings.safetensors")
    assert contents(base, ["transform", "models/m/1", "models/m/2"]) == before


def test_a_copy_stays_while_it_is_in_use_and_needs_room(add_version, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MIN_RECOPY_SECONDS", 0)
    model = Model(add_version(1))
    with copies.folder_for_copies(str(tmp_path / "scratch")) as folder:
        one, other = copies.VersionCopies(folder), copies.VersionCopies(folder)
        held = [worker.open(model, with_embeddings=True) for worker in (one, other)]
        for expected in 1, 1, 0:
            one.delete_unused()
            assert len(list(folder.iterdir())) == expected
            del held[:1]
            gc.collect()
        shutil.rmtree(tmp_path / "scratch")  # A cleaner of temporary files may do this.
        assert one.open(model, with_embeddings=True).embeddings.shape == model.shape.matrix_shape
        full = shutil.disk_usage(folder)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
        with pytest.raises(ResourceError, match="--scratch-dir"):
            one.open(Model(add_version(2, 2)), with_embeddings=True)


@pytest.mark.slow
def test_a_killed_server_leaves_no_worker_and_the_next_deletes_its_files(
    base, add_version, tmp_path
):
    add_version(1)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with Server(base, "--workers", 2, env={"TMPDIR": str(scratch)}) as server:
        with copies.folder_for_copies(str(scratch)):
            spared = list(scratch.rglob("embeddings.safetensors"))
        server.kill()
        wait_until(lambda: not server.processes())
    assert [path.exists() for path in spared] == [True]
    with copies.folder_for_copies(str(scratch)) as folder:
        assert list(scratch.glob("clickmill-*")) == [folder.parent]


def test_a_refused_triton_export_leaves_the_earlier_one(mill, add_version, tmp_path):
    out, moved = tmp_path / "repository", tmp_path / "elsewhere/m/1"
    shutil.copytree(add_version(1), moved)
    mill.export(format="triton", model="m", out=out)
    zero_second_half(add_version(2, 2) / "embeddings.safetensors")
    before = contents(tmp_path, ["repository", "elsewhere", "work/models"])
    for options, kind in [
        ({"model": "m/2", "out": out}, WorkspaceError),
        ({"model": "m/3", "out": out}, UsageError),
        ({"model": "m/1", "out": tmp_path / "work/models"}, UsageError),
        ({"model": moved, "out": moved}, WorkspaceError),
        ({"model": moved, "out": tmp_path / "elsewhere"}, WorkspaceError),
    ]:
        with pytest.raises(kind):
            mill.export(format="triton", **options)
        assert contents(tmp_path, ["repository", "elsewhere", "work/models"]) == before, options


def test_triton_keeps_a_huge_matrix_on_the_cpu(mill, add_version, tmp_path, monkeypatch):
    import tritonclient
    from google.protobuf import text_format

    from clickmill.jobs.export import triton

    schema = runpy.run_path(Path(tritonclient.__path__[0], "grpc/model_config_pb2.py"))
    cells, out = Model(add_version(1)).embeddings.size, tmp_path / "repository"
    for limit, kinds in (cells, []), (cells - 1, [schema["ModelInstanceGroup"].KIND_CPU]):
        monkeypatch.setattr(triton, "MAX_GPU_CELLS", limit)
        mill.export(format="triton", model="m", out=out)
        config = text_format.Parse((out / "m/config.pbtxt").read_text(), schema["ModelConfig"]())
        assert [group.kind for group in config.instance_group] == kinds

"""This script writes the fixtures with the code of a release, from synthetic rows only.

    python -m tests.released.record CHECKOUT

CHECKOUT is a clean checkout of the release, and the fixtures go to a folder named after its commit.
The script needs the train and serve extras, and redis-server on the PATH.

Users have files like these. If a test of them fails, fix the code and leave the fixtures alone.
"""

import argparse
import base64
import gzip
import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import typing
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import redis

from tests.released import reading
from tests.support.serving import Redis, Server
from tests.support.training import MODELS

HERE = Path(__file__).parent
RECIPES = "default", "nvtabular", "dlrm", "torchrec", "bars-x4", "hash", "raw", "every-key.toml"
ROWS_PER_DAY = 60
PART_ROWS = 40
SIZES = {"embedding_dim": 2, "hidden": [4], "cross_rank": 2, "max_table_rows": 9}
# Large initial embeddings make every weight matter to the scores.
LEARNING = {"epochs": 2, "batch_size": 20, "embedding_std": 0.2}
LOCAL = {"workers": 1, "backend": "cpu", "quiet": True}


def main():
    """Records all fixtures with the checkout that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a clean checkout of the release")
    checkout = parser.parse_args().checkout.resolve()
    if git(checkout, "status", "--porcelain"):
        parser.error(f"{checkout} has changes that are not committed. Use a clean checkout.")
    out = HERE / git(checkout, "rev-parse", "--short=7", "HEAD")
    clickmill = import_release(checkout)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        workspace = write_workspace(clickmill, root / "workspace")
        for recipe in RECIPES:
            write_recipe_workspace(clickmill, root / "recipes" / Path(recipe).stem, recipe)
        write_packed_workspace(clickmill, root / "packed", workspace)
        write_stopped_workspace(clickmill, root / "stopped", root / "expected")
        write_models(clickmill, workspace, root / "expected")
        routes = write_redis_keys(clickmill, workspace, root / "expected")
        digests = {"workspace": reading.cache_keys(workspace)}
        for base in sorted((root / "recipes").iterdir()):
            digests[f"recipes/{base.name}"] = reading.cache_keys(base)
        digests["models"] = model_identities(workspace)
        remove_logs_and_report(root)
        refuse_paths(root, [root, checkout, HERE, Path(sys.prefix), Path.home()])
        out.mkdir(exist_ok=True)
        pack(root, out / "stored.tar.xz")
    record_interrupted_jobs(clickmill, checkout, out / "interrupted.tar.xz")
    write_json(out / "digests.json", digests)
    write_json(out / "surface.json", surface(clickmill) | {"routes": routes})


def git(checkout, *arguments):
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()


def import_release(checkout):
    """Imports the release here and in every child process, and leaves its checkout unchanged."""
    source = checkout / "etl"
    sys.path.insert(0, str(source))
    sys.dont_write_bytecode = True
    os.environ.update(PYTHONPATH=str(source), PYTHONDONTWRITEBYTECODE="1")
    clickmill = importlib.import_module("clickmill")
    if not Path(clickmill.__file__).is_relative_to(source):
        sys.exit(f"clickmill was imported from {clickmill.__file__}, not from {source}.")
    return clickmill


def write_workspace(clickmill, base):
    """Writes three days with their counts, statistics, and both kinds of clusters with labels."""
    clickmill.synth(base_dir=base, days="0-2", rows=ROWS_PER_DAY, **LOCAL)
    clickmill.prepare(base_dir=base, min_count=2, fit_days="0-1", part_rows=PART_ROWS, **LOCAL)
    clickmill.cluster(base_dir=base, algorithm="dbscan", eps=3.0, labels=True, **LOCAL)
    clickmill.run(base_dir=base, algorithm="kmeans", k=3, labels=True, **LOCAL)
    return base


def write_recipe_workspace(clickmill, base, recipe):
    """Writes a workspace of two days that are prepared with `recipe`."""
    clickmill.synth(base_dir=base, days="0-1", rows=ROWS_PER_DAY, **LOCAL)
    if recipe.endswith(".toml"):
        # The manifest holds a relative path only for a file inside the workspace.
        recipe = shutil.copy(HERE / recipe, base)
    clickmill.prepare(base_dir=base, recipe=recipe, part_rows=ROWS_PER_DAY, **LOCAL)


def write_packed_workspace(clickmill, base, workspace):
    """Prepares a gzip day with a bad row and a day in a tar archive, then deletes both."""
    raw = base / "crit_orig"
    raw.mkdir(parents=True)
    with_bad_row = (workspace / "crit_orig/day_0").read_bytes() + b"1\t2\n"
    (raw / "day_0.gz").write_bytes(gzip.compress(with_bad_row))
    with tarfile.open(raw / "days.tar.gz", "w:gz") as archive:
        archive.add(workspace / "crit_orig/day_1", "day_1")
    clickmill.prepare(base_dir=base, recipe="hash", bad_rows="skip", **LOCAL)
    for path in raw.iterdir():
        path.unlink()


def write_stopped_workspace(clickmill, base, expected):
    """Interrupts `prepare` after its first Parquet file, and finishes a copy to compare with."""
    clickmill.synth(base_dir=base, days="0-1", rows=ROWS_PER_DAY, **LOCAL)
    with interrupted_after(lambda _, result: any(path.suffix == ".draft" for path in result.files)):
        clickmill.prepare(base_dir=base, min_count=2, part_rows=PART_ROWS, **LOCAL)
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(base, Path(temporary, "copy"))
        clickmill.prepare(base_dir=copy, **LOCAL)
        shutil.copytree(copy / "crit_parquet", expected / "resumed")


def record_interrupted_jobs(clickmill, checkout, archive):
    """Archives a KMeans fit stopped at a checkpoint, and an export stopped while encoding."""
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        clickmill.synth(base_dir=root / "kmeans", days="0-1", rows=ROWS_PER_DAY, **LOCAL)
        clickmill.prepare(base_dir=root / "kmeans", part_rows=PART_ROWS, **LOCAL)
        base = shutil.copytree(root / "kmeans", root / "export")
        with interrupted_after(lambda _, result: result.details[0]["iterations"] == 1):
            # With more iterations, the fit would already converge on the sample that it starts on.
            clickmill.cluster(base_dir=root / "kmeans", k=3, n_init=1, max_iter=2, seed=0, **LOCAL)
        with interrupted_after(lambda key, _: key.startswith("encode")):
            clickmill.export(base_dir=base, format="parquet", out=base / "out", **LOCAL)
        for folder in list(root.rglob("runs")):
            shutil.rmtree(folder)
        refuse_paths(root, [root, checkout, HERE, Path(sys.prefix), Path.home()])
        pack(root, archive)


@contextmanager
def interrupted_after(is_last):
    """Interrupts a job once its journal holds a result for which `is_last(key, result)` is true."""
    ledger = importlib.import_module("clickmill.workspace.ledger").Ledger
    record = ledger.record

    def record_then_interrupt(self, key, result):
        record(self, key, result)
        if is_last(key, result):
            raise KeyboardInterrupt

    with mock.patch.object(ledger, "record", record_then_interrupt), suppress(KeyboardInterrupt):
        yield
        sys.exit("A job finished, though it was to be interrupted.")


def write_models(clickmill, base, expected):
    """Trains each architecture on day 0, and scores day 2. deepfm's version 2 is rolled back."""
    scores = {}
    for model, seed in *((model, 0) for model in MODELS), ("deepfm", 1):
        options = {"model": model, "seed": seed, **SIZES, **LEARNING, **LOCAL}
        version = clickmill.train(base_dir=base, train_days=0, valid_days=2, **options).version
        name, out = f"{model}/{version}", expected / "scores.parquet"
        clickmill.predict(base / "crit_orig/day_2", base_dir=base, model=name, out=out, **LOCAL)
        scores[name] = pq.read_table(out)["score"].to_pylist()
        out.unlink()
    clickmill.rollback(base_dir=base, model="deepfm", quiet=True)
    write_json(expected / "scores.json", scores)


def write_redis_keys(clickmill, base, expected):
    """Saves what `publish` writes to Redis, and returns the routes of a server that reads it."""
    lines = (base / "crit_orig/day_2").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder, Redis(folder, 1) as store:
        clickmill.publish(base_dir=base, store=store.url, quiet=True)
        with redis.Redis.from_url(store.url) as client:
            values = {key.decode(): client.get(key) for key in sorted(client.keys())}
        with Server(base, "--store", store.url, "--workers", 1) as server:
            routes = reading.routes(server, "deepfm", lines)
    encoded = {key: base64.b64encode(value).decode() for key, value in values.items()}
    write_json(expected / "redis.json", encoded)
    return routes


def model_identities(base):
    """Returns the identity that names each model version's Redis keys, by `name/version`."""
    model = importlib.import_module("clickmill.models.stored").Model
    versions = sorted(path.parent for path in base.glob("models/*/*/model.json"))
    return {f"{path.parent.name}/{path.name}": model(path).identity for path in versions}


def surface(clickmill):
    """Returns the commands, names, parameters and result fields of the release."""
    commands = importlib.import_module("clickmill.cli.main").commands
    functions, methods, results = {}, {}, {}
    for name in clickmill.__all__:
        value = getattr(clickmill, name)
        if inspect.isfunction(value):
            annotations = reading.annotations_of(value)
            [options] = typing.get_args(annotations.pop("options"))
            results |= reading.result_fields(name, annotations.pop("return"))
            positional = reading.positional_parameters(value)
            keywords = sorted({*annotations, *options.__optional_keys__} - {*positional})
            functions[name] = {"positional": positional, "keywords": keywords}
        elif not issubclass(value, Exception):
            methods |= methods_of(value)
    return {
        "commands": reading.command_line(commands),
        "names": clickmill.__all__,
        "functions": functions,
        "methods": methods,
        "results": results,
    }


def methods_of(kind):
    """Returns the parameters of a class's constructor and public methods, by qualified name."""
    found = {}
    for name, method in inspect.getmembers(kind, inspect.isroutine):
        if name == "__init__" or not name.startswith("_"):
            positional = reading.positional_parameters(method)
            keywords = sorted({*inspect.signature(method).parameters} - {*positional})
            found[f"{kind.__name__}.{name}"] = {"positional": positional, "keywords": keywords}
    return found


def remove_logs_and_report(root):
    """Removes the logs, which name this machine, and the report with its megabytes of plotly."""
    for folder in list(root.rglob("runs")):
        shutil.rmtree(folder)
    (root / "workspace/report.html").unlink()


def refuse_paths(root, folders):
    """Exits if any file below `root` contains the path of one of `folders`."""
    for path in root.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        for folder in folders:
            if os.fsencode(folder) in content:
                sys.exit(f"{path.relative_to(root)} names {folder}, so no fixture was written.")


def pack(root, path):
    """Archives the contents of `root` as a .tar.xz file, without owners or modification times."""

    def without_owner_and_time(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz", preset=9) as archive:
        for folder in sorted(root.iterdir()):
            archive.add(folder, folder.name, filter=without_owner_and_time)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()

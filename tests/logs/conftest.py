"""These fixtures prepare small logs of users' own schemas, on threads in this process."""

import functools
import itertools

import pyarrow.parquet as pq
import pytest

import clickmill


@pytest.fixture
def jobs(base):
    """Returns clickmill's jobs as methods that are bound to the test's workspace."""

    class Jobs:
        def __getattr__(self, name):
            return functools.partial(getattr(clickmill, name), base_dir=base)

    return Jobs()


@pytest.fixture
def read(tmp_path):
    """Returns a function that prepares one file, and returns its columns with ids decoded again.

    A category's missing cell is None. Numeric columns are left raw, with None where missing.
    """
    numbers = itertools.count()
    recipe = tmp_path / "unchanged.toml"
    recipe.write_text("[numeric]\nsteps = []\nkeep_nulls = true\n[categorical]\nmin_count = 1")

    def read(content, schema, name="log.csv", **options):
        folder = tmp_path / f"case-{next(numbers)}"
        folder.mkdir()
        path = folder / name
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            pq.write_table(content, path)
        (folder / "schema.toml").write_text(schema)
        work = folder / "work"
        read.result = clickmill.prepare(
            path, schema=folder / "schema.toml", base_dir=work, recipe=recipe, **options
        )
        columns = pq.read_table(work / "crit_parquet").to_pydict()
        for vocabulary in (work / "transform/vocab").glob("*.parquet"):
            table = pq.read_table(vocabulary).to_pydict()
            values = {1: None} | dict(zip(table["id"], table["value"], strict=True))
            if vocabulary.stem in columns:
                columns[vocabulary.stem] = [
                    [values[item] for item in cell] if isinstance(cell, list) else values[cell]
                    for cell in columns[vocabulary.stem]
                ]
        return columns

    return read

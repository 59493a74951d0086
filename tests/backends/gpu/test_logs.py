"""A user's own log gives the same results on the GPU backend as on the CPU."""

import pytest

from tests.support import shop
from tests.support.same_results import on_both


@pytest.mark.slow
@pytest.mark.gpu_check
def test_every_role_has_the_cpus_bytes(on, tmp_path):
    pytest.importorskip("duckdb")
    days = [shop.write_csv(tmp_path / f"day_{n}.csv", shop.make_rows(900, n)) for n in range(2)]
    (tmp_path / "recipe.toml").write_text('[columns.country]\nadd = ["count", "target"]')
    options = {"schema": shop.write_schema(tmp_path), "recipe": tmp_path / "recipe.toml"}
    result = on_both(on, "run", days, part_rows=400, k=2, **options)
    assert result.cluster.backend == "gpu"

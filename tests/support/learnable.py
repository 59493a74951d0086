"""Criteo rows whose labels follow from two columns, so that a good model is clearly good."""

import numpy as np

from tests.support.rows import make_rows, write_text

QUICK = {
    "model": "lr",
    "epochs": 3,
    "batch_size": 50,
    "embedding_learning_rate": 0.3,
    "quiet": True,
}
USELESS = QUICK | {"embedding_learning_rate": 0, "learning_rate": 0}


def learnable_rows(count, seed):
    """Returns rows in which C1 decides most of the label. C2 has many rare values."""
    random = np.random.default_rng([1, seed])
    rows = make_rows(count, seed)
    kinds = random.integers(6, size=count)
    rows["C1"] = [f"c0de000{kind}" for kind in kinds]
    rows["C2"] = [f"beef{user:04x}" for user in random.integers(count // 3, size=count)]
    rows["label"] = (random.random(count) < 0.05 + 0.15 * kinds).astype(int)
    return rows


DAYS = [learnable_rows(400, seed) for seed in range(3)]


def write_days(folder):
    return [write_text(folder / f"day_{number}", rows) for number, rows in enumerate(DAYS)]

"""These helpers write small graphs and logs with planted groups, and read a stored graph."""

import json

import numpy as np
import pyarrow.parquet as pq

GROUPS = 4
LOG_SCHEMA = """format = 1
[columns]
click = { role = "label" }
user = { role = "category" }
item = { role = "category" }
"""


def write_graph(folder, node_count=400, seed=0):
    """Writes a graph whose node nK has the class K modulo 4, which edges and words mostly share."""
    random = np.random.default_rng(seed)
    edges, nodes = folder / "edges.tsv", folder / "nodes.tsv"
    sources = random.integers(node_count, size=5 * node_count)
    steps = random.integers(1, node_count // GROUPS, size=len(sources)) * GROUPS
    targets = (sources + steps + (random.random(len(sources)) < 0.1)) % node_count
    edges.write_text("".join(f"n{a}\tn{b}\n" for a, b in zip(sources, targets, strict=True)))
    lines = []
    for node in range(node_count):
        word = node % GROUPS if random.random() < 0.5 else random.integers(GROUPS)
        lines.append(f"n{node}\tw{word} x{random.integers(50)}\tc{node % GROUPS}\n")
    nodes.write_text("".join(lines))
    return {"edges": edges, "nodes": nodes}


def write_log(folder, day_count=3, rows=6000):
    """Writes days in which 200 users click the items, of 80, that equal them modulo 4."""
    random = np.random.default_rng(0)
    days = [folder / f"day_{number}.csv" for number in range(day_count)]
    for path in days:
        users, items = random.integers(200, size=rows), random.integers(80, size=rows)
        clicks = random.random(rows) < np.where(users % GROUPS == items % GROUPS, 0.8, 0.01)
        table = np.column_stack([clicks, users, items])
        np.savetxt(path, table, "%d", ",", header="click,user,item", comments="")
    (folder / "log.toml").write_text(LOG_SCHEMA)
    return days, folder / "log.toml"


def read_lists(folder):
    """Returns the items and weights of each node in a folder of lists, with NumPy alone."""
    offsets, items, weights = (
        np.load(folder / f"{n}.npy") for n in ("offsets", "items", "weights")
    )
    ranges = map(slice, offsets[:-1], offsets[1:])
    return [list(zip(items[each].tolist(), weights[each].tolist(), strict=True)) for each in ranges]


def read_graph(base):
    """Returns the weight of each pair of names, each node's class, and each feature's nodes."""
    arrays = base / "graph/arrays"
    nodes = pq.read_table(arrays / "nodes.parquet").to_pylist()
    names = [(each["column"], each["node"]) if each["column"] else each["node"] for each in nodes]
    edges = {}
    for name, neighbours in zip(names, read_lists(arrays / "edges"), strict=True):
        assert neighbours == sorted(neighbours)
        edges |= {(name, names[other]): weight for other, weight in neighbours}
    class_names = [*json.loads((base / "graph/graph.json").read_text())["classes"], None]
    classes = [class_names[number] for number in np.load(arrays / "classes.npy")]
    owners = {}
    for name, features in zip(names, read_lists(arrays / "features"), strict=True):
        for feature, _ in features:
            owners.setdefault(feature, []).append(name)
    return edges, dict(zip(names, classes, strict=True)), sorted(owners.values())


def both_ways(weights):
    """Returns the weights of some edges under both orders of their ends."""
    return weights | {(second, first): weight for (first, second), weight in weights.items()}

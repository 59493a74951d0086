"""`graph build` stores the same graph for any form of its files, and says where a bad row is."""

import gzip
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, ResourceError, UsageError, WorkspaceError
from tests.support.commands import Command, contents, finished_steps, kill
from tests.support.graphs import both_ways, read_graph, write_graph, write_log

EDGES = "ann,bob\nbob,cy\ncy,bob\ndi,di\ncy,ann\n"
NODES = "ann,1,0,red big,A\nbob,0,0,red,B\ncy,1,1,,A\ndi,0,1,0,\n"
EXPECTED = (
    both_ways({("ann", "bob"): 1, ("bob", "cy"): 2, ("ann", "cy"): 1}),
    {"ann": "A", "bob": "B", "cy": "A", "di": None},
    [["ann"], ["ann", "bob"], ["ann", "cy"], ["cy", "di"], ["di"]],
)
ROWS = [
    {"id": "ann", "flags": [1, 0], "words": ["red", "big"], "label": "A"},
    {"id": "bob", "flags": [0, 0], "words": ["red"], "label": "B"},
    {"id": "cy", "flags": [1, 1], "words": [], "label": "A"},
    {"id": "di", "flags": [0, 1], "words": ["0"], "label": None},
]


@pytest.fixture
def build(base, tmp_path):
    """Returns a function that builds a graph from the contents of its two files."""

    def build(edges=EDGES, nodes=NODES, **options):
        for name, content in ("edges", edges), ("nodes", nodes):
            if content is not None:
                options[name] = tmp_path / f"{name}.txt"
                options[name].write_bytes(content.encode() if isinstance(content, str) else content)
        return clickmill.graph_build(base_dir=base, quiet=True, **options)

    return build


def parquet(rows):
    stream = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), stream)
    return bytes(stream.getvalue())


FORMS = {
    "plain": (EDGES, NODES),
    "headers": ("Citing;Cited\r\n" + EDGES.replace(",", ";"), "ID,0,1,2,Class\n\n" + NODES),
    "titles": ("My graph\n\nu,v\n" + EDGES, "My nodes\nname,x,y,words,kind\n" + NODES),
    "snap": ("# Nodes: 4\n# From\tTo\n" + EDGES.replace(",", "\t"), NODES.replace("\n", ",\n")),
    "gzip": (gzip.compress(EDGES.replace(",", " ").encode()), NODES.replace(",1", ",1.0")),
    "weights": (",target,source,time,Count\n0,bob,ann,9,\n1,bob,cy,8,2\n2,cy,ann,7,1.0\n", NODES),
    "json": (EDGES.encode("utf-16"), "\n".join(map(json.dumps, ROWS))),
    "parquet": (
        parquet([dict(zip("ab", e.split(","), strict=True)) for e in EDGES.split()]),
        parquet(ROWS),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_files_gives_the_same_graph(build, base, form):
    result = build(*FORMS[form])
    assert read_graph(base) == EXPECTED
    assert (result.nodes, result.edges, result.features, result.classes) == (4, 3, 5, 2)


def test_a_first_row_of_words_is_kept_if_they_are_nodes(build, base):
    build("ann,bob\n1,2\n", "ann,red,A\nbob,0,0\n1,0,0\n2,0,0\n")
    assert read_graph(base)[0] == both_ways({("ann", "bob"): 1, ("1", "2"): 1})
    assert build("ann,bob\nbob,cy\n", None).edges == 2
    assert build("left,right\nu1,i1\n", None).edges == 1
    with pytest.raises(DataError, match="may be a header or an edge"):
        build("ann,bob\ncy,di\n", None)


@pytest.mark.parametrize(
    ("edges", "nodes", "message"),
    [
        (EDGES + "\nann,eve\nzed,bob\n", NODES, r'edges.txt, line 7: the node "eve" is not in'),
        (EDGES, NODES + "bob,1,1,x,A\n", r'nodes.txt, line 5: .*"bob" .*nodes.txt, line 2\.'),
        (EDGES, NODES + "eve,1,A\n", r"nodes.txt, line 5, .*has 3 cells, and should have 5"),
        (EDGES + "ann\n", NODES, r"edges.txt, line 6, .*has 1 cells.*\nCorrect it\."),
        (EDGES.replace("\n", ",1\n") + "ann,di,-2\n", NODES, r'line 6, .*"-2" is not a weight'),
        (EDGES, NODES.encode() + b"eve,1,1,caf\xe9,A\n", r"line 5, column column_4.*\n.*--encod"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line_or_skipped(build, base, edges, nodes, message):
    with pytest.raises(DataError, match=message):
        build(edges, nodes)
    assert not (base / "graph").exists()
    assert build(edges, nodes, bad_rows="skip").skipped_rows
    assert read_graph(base) == EXPECTED


@pytest.mark.parametrize(
    ("edges", "options"),
    [
        ("time,Source,destination\n100,1,2\n101,2,3\n", {}),
        ("head\trelation\ttail\n1\tlikes\t2\n2\tlikes\t3\n", {}),
        (",u,v\n7,1,2\n8,2,3\n", {}),
        ("t,a,b\n7,1,2\n8,2,3\n", {"edge_columns": "A,b"}),
        ("1 2 x\n2 3 y\n", {"edge_columns": "column_1,column_2"}),
        ("\ufeff#\n#nodes 3\n1 2\n2 3\n# end\n", {}),
        ("% sym unweighted\n1 2\n2 3\n", {}),
    ],
)
def test_the_ends_are_found_among_other_columns_and_comments(build, base, edges, options):
    build(edges, None, **options)
    assert read_graph(base)[0] == both_ways({("1", "2"): 1, ("2", "3"): 1})


@pytest.mark.parametrize(
    ("edges", "message"),
    [("t,a,b\n7,1,2\n8,2,3\n", "Name those with --edge-columns"), ("1\n2,3\n3,4\n", "line 1: ")],
)
def test_ambiguous_edges_are_refused(build, edges, message):
    with pytest.raises(DataError, match=message):
        build(edges, None)


def test_a_user_and_an_item_with_one_id_are_two_nodes(build, base):
    build("movieId,userId,rating\n1,1,5\n2,1,4\n", None)
    user = "userId", "1"
    assert read_graph(base)[0] == both_ways({(user, ("movieId", n)): 1 for n in "12"})


def test_a_part_may_lack_the_header_but_not_have_other_columns(base, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/part-0.csv").write_text("source,target\na,b\n")
    (tmp_path / "parts/part-1.csv").write_text("c,d\ne,f\n")
    assert clickmill.graph_build(base_dir=base, edges=tmp_path / "parts").edges == 3
    (tmp_path / "parts/part-2.csv").write_text("source,target,weight\na,c,9\n")
    with pytest.raises(DataError, match="Give all files the same columns"):
        clickmill.graph_build(base_dir=base, edges=tmp_path / "parts")


def test_measurements_are_refused_as_features(build):
    with pytest.raises(DataError, match="column column_2 has over 200 different fractions"):
        build("0,1\n", "".join(f"{node},{node / 7:.3f},A\n" for node in range(300)))


def test_a_graph_of_several_batches_and_files_equals_a_plain_count(base, tmp_path, monkeypatch):
    from clickmill.jobs.graph_build import database
    from clickmill.jobs.graph_build import files as files_module

    monkeypatch.setattr(files_module, "BATCH_CELLS", 8000)
    monkeypatch.setattr(database, "BATCH_ROWS", 3000)
    files = write_graph(tmp_path, node_count=5000)
    lines = files["edges"].read_text().splitlines(keepends=True)
    (tmp_path / "parts").mkdir()
    for number, part in enumerate([lines[:1], [], lines[1::2], lines[2::2]]):
        (tmp_path / f"parts/part-{number}.tsv").write_text("".join(part))
    clickmill.graph_build(base_dir=base, edges=tmp_path / "parts", nodes=files["nodes"])
    edges, classes, _ = read_graph(base)
    assert edges == both_ways(dict(Counter(tuple(sorted(line.split())) for line in lines)))
    assert list(classes.items()) == [(f"n{node}", f"c{node % 4}") for node in range(5000)]


def test_metis_finds_the_groups_even_in_a_sample_and_its_cut_is_counted(
    base, tmp_path, monkeypatch
):
    from clickmill.jobs.graph_build import partition

    pytest.importorskip("pymetis", reason="needs the train extra")
    files = write_graph(tmp_path)
    result = clickmill.graph_build(base_dir=base, parts=4, **files)
    parts = np.load(base / "graph/arrays/parts.npy")
    edges = [(int(a[1:]), int(b[1:])) for a, b in read_graph(base)[0]]
    assert result.edge_cut == sum(parts[a] != parts[b] for a, b in edges) // 2
    assert result.edge_cut < 0.15 * result.edges < 0.7 * result.edges < result.random_edge_cut
    assert clickmill.graph_build(base_dir=base, **files).reused

    monkeypatch.setattr(partition, "METIS_BYTES_PER_EDGE", 1_200_000)
    sampled = clickmill.graph_build(base_dir=base, parts=2)
    assert sampled.partitioned_edges < 0.8 * sampled.edges
    assert sampled.edge_cut < sampled.random_edge_cut / 2
    with pytest.raises(ResourceError, match="also trains with --parts 1"):
        clickmill.graph_build(base_dir=base, parts=2, memory_limit="1GB")
    with pytest.raises(UsageError, match="only 400 nodes"):
        clickmill.graph_build(base_dir=base, parts=401)


def test_a_damaged_graph_is_refused_and_built_again(build, base):
    build()
    (base / "graph/arrays/edges/items.npy").write_bytes(b"")
    with pytest.raises(WorkspaceError, match="missing or changed"):
        clickmill.graph_build(base_dir=base, parts=1)
    build()
    assert read_graph(base) == EXPECTED


def test_clicked_rows_of_the_fitted_days_make_edges_weighted_by_count(base, tmp_path):
    days, schema = write_log(tmp_path, rows=1000)
    clickmill.prepare(days, base_dir=base, schema=schema, min_count=8, fit_days="0-1", quiet=True)
    rows = [line.split(",") for day in days[:2] for line in day.read_text().split()[1:]]
    users = Counter(user for _, user, _ in rows)
    clicks = [(("user", user), ("item", item)) for click, user, item in rows if click == "1"]
    kept = [pair for pair in clicks if users[pair[0][1]] >= 8]
    result = clickmill.graph_build(base_dir=base, from_columns="User,item")
    edges, nodes, _ = read_graph(base)
    assert edges == both_ways(dict(Counter(kept)))
    assert set(nodes) == {node for pair in kept for node in pair}
    assert (result.days, result.skipped_rows) == (("day_0", "day_1"), len(clicks) - len(kept))
    with pytest.raises(UsageError, match=r"click is not one.\nChoose from user, item"):
        clickmill.graph_build(base_dir=base, from_columns="user,click")


@pytest.mark.slow
def test_a_killed_build_resumes_and_gives_the_same_files(base, tmp_path):
    files = write_graph(tmp_path, node_count=20_000)
    run = Command("graph", "build", "--base-dir", base, *(f"--{k}={v}" for k, v in files.items()))
    run.await_state(lambda: finished_steps(base, "graph-build") >= 2)
    kill(run.processes())
    run.finish(None)
    assert "2 of 2 steps were done before" in Command(*run.process.args[3:]).finish().stderr
    clickmill.graph_build(base_dir=tmp_path / "calm", **files)
    assert contents(base, ["graph"]) == contents(tmp_path / "calm", ["graph"])

"""A running server speaks the inference protocol, validates requests and scores as `predict`."""

import contextlib
import gzip
import json
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import clickmill
from clickmill.criteo import CRITEO
from tests.support import oracle
from tests.support.commands import wait_until
from tests.support.serving import Server, lines_request

INFER = "/v2/models/dlrm/infer"


@pytest.fixture(scope="module")
def server(zoo):
    with Server(zoo.base, "--max-rows", 500, "--max-body", "400KB", "--max-queue", 20) as server:
        yield server


@pytest.fixture(scope="module")
def triton(server):
    from tritonclient import http

    with http.InferenceServerClient(server.address) as client:
        yield client


def infer(triton, model, arrays, *, binary=True, **options):
    from tritonclient import http, utils

    inputs = [
        http.InferInput(
            name, array.shape, utils.np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]
    outputs = None if binary else [http.InferRequestedOutput("score", binary_data=False)]
    return triton.infer(model, inputs, outputs=outputs, **options)


def tensors(dense, sparse):
    arrays = ("dense", "FP32", dense), ("sparse", "INT32", sparse)
    return {
        "inputs": [
            {"name": n, "datatype": t, "shape": a.shape, "data": a.tolist()} for n, t, a in arrays
        ]
    }


def test_tritonclient_finds_health_metadata_and_versions(triton, zoo):
    assert (triton.is_server_live(), triton.is_server_ready()) == (True, True)
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    assert {each["name"] for each in triton.get_model_repository_index()} == set(zoo.names)
    asked = ("deepfm", ""), ("deepfm", "1"), ("deepfm", "3"), ("other", "")
    assert [triton.is_model_ready(*each) for each in asked] == [True, True, False, False]
    about = triton.get_model_metadata("deepfm")
    assert about["versions"] == ["1", "2"]
    assert [tuple(each.values()) for each in (*about["inputs"], *about["outputs"])] == [
        ("lines", "BYTES", [-1]),
        ("dense", "FP32", [-1, 13]),
        ("sparse", "INT32", [-1, 26]),
        ("score", "FP32", [-1]),
    ]
    assert triton.get_model_config("ids-dlrm")["input"][1]["dims"] == [-1, 39]


@pytest.mark.parametrize("binary", [True, False])
def test_every_model_gives_predicts_scores_for_lines_in_any_form(triton, zoo, binary):
    forms = [str, lambda line: line.replace("\t", ",") + "\r\n"]
    labelled = np.array([forms[at // 7 % 2](line) for at, line in enumerate(zoo.lines)], object)
    unlabelled = np.array([line[2:] for line in labelled], object)
    for name in zoo.names:
        for lines in labelled[:0], labelled[:1], labelled, unlabelled:
            found = infer(triton, name, {"lines": lines}, binary=binary).as_numpy("score")
            assert found.shape == lines.shape
            np.testing.assert_allclose(found, zoo.scores[name][: len(lines)], 0, 1e-5, err_msg=name)


@pytest.mark.parametrize(
    "options", [{}, {"binary": False}, {"request_compression_algorithm": "gzip"}]
)
def test_prepared_tensors_give_the_same_and_a_version_can_be_named(triton, zoo, prepared, options):
    arrays = dict(zip(("dense", "sparse"), prepared, strict=True))
    for asked, version in ("", "2"), ("1", "1"):
        reply = infer(triton, "deepfm", arrays, model_version=asked, request_id="é7", **options)
        assert (reply.get_response()["model_version"], reply.get_response()["id"]) == (
            version,
            "é7",
        )
        np.testing.assert_allclose(reply.as_numpy("score"), zoo.scores["deepfm", version], 0, 1e-5)


def changed(array, value):
    copy = array[:3].astype(type(value))
    copy[1, 4] = value
    return copy


def test_each_fault_is_named_and_harms_no_request_beside_it(server, zoo, prepared):
    (dense, sparse), good = (each[:3] for each in prepared), zoo.lines[:2]
    faults = [
        (lines_request([*good, good[0] + "zz"]), "line 3, column C26"),
        (lines_request([good[0], "", good[1]]), "line 2"),
        (lines_request([good[0], "1\t2"]), "line 2, column I2: the line has 2"),
        (lines_request(["\n".join(good)]), "line break"),
        (lines_request([5]), "not BYTES"),
        (tensors(changed(dense, float("nan")), sparse), "row 2, column I5: NaN"),
        (tensors(changed(dense, 1e39), sparse), "infinite"),
        (tensors(np.full((3, 13), 3e38), sparse), "so large"),
        (tensors(dense, changed(sparse, -5)), "row 2, column C5: the id -5"),
        (tensors(dense, changed(sparse, 10**6)), "the id 1000000 is not from 0"),
        (tensors(dense, changed(sparse, 2**32)), "row 2, id 5: it is out of the range of INT32"),
        (tensors(dense, changed(sparse, 1.5)), "not INT32"),
        (tensors(dense[:, :12], sparse), "dense: the shape must be [n, 13]"),
        (tensors(dense[:2], sparse), "as many rows"),
        ({"inputs": tensors(dense, sparse)["inputs"][:1]}, "or lines, or dense and sparse"),
        (lines_request(good) | {"outputs": [{"name": "x"}]}, 'no output "x"'),
        ("[" * 5000, "not an inference request"),
        (b"\xff", "not an inference request"),
    ]
    valid = [lines_request(zoo.lines[:3]), tensors(dense, sparse)]
    requests = [each for at, (fault, _) in enumerate(faults) for each in (fault, valid[at % 2])]
    with ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(lambda body: server.ask(INFER, body), requests))
    for (status, reply), (_, message) in zip(replies[::2], faults, strict=True):
        assert (status, message in reply["error"]) == (400, True), reply
    for _, reply in replies[1::2]:
        np.testing.assert_allclose(reply["outputs"][0]["data"], zoo.scores["dlrm"][:3], 0, 1e-5)


def test_a_request_can_say_that_its_lines_have_labels(server, zoo):
    blank = "\t".join(["1", "5", *[""] * 38])
    for line, labelled, message in [
        (blank[:-1], True, "the line has 39"),
        (blank, False, "the line has 40"),
        (blank[:-1] + "x", None, "It was read without a label"),
    ]:
        status, reply = server.ask(
            INFER, lines_request([line]) | {"parameters": {"labelled": labelled}}
        )
        assert (status, message in reply["error"]) == (400, True), reply
    assert server.ask(INFER, lines_request([blank]) | {"parameters": {"labelled": True}})[0] == 200


def without_field(line, field):
    cells = line.split("\t")
    return "\t".join(cells[:field] + cells[field + 1 :])


def test_a_line_that_lost_a_field_is_never_scored(server, zoo):
    good = zoo.lines[:3]
    for field in range(1, 40):
        short = [without_field(line, field) for line in zoo.lines[field : field + 9]]
        commas = [short[0].replace("\t", ",")]
        for lines in short[:1], commas, short, [good[0], short[0], good[1]], [short[0], *good]:
            assert server.score("dlrm", lines)[0] == 400, (field, lines)
    # One of these lost its label, and so looks like a line that never had one.
    whole = "\t".join(["1", *["7"] * 13, *["0000000a"] * 26])
    for count in 2, 14:
        status, error = server.score("dlrm", [without_field(whole, at) for at in range(count)])
        assert (status, "line 2: it has 39 fields and starts with 0 or 1" in error) == (400, True)


def test_unlabelled_lines_are_scored_where_that_is_unambiguous(server, zoo):
    lines, expected = [line[2:] for line in zoo.lines], zoo.scores["dlrm"]
    ambiguous = [at for at, line in enumerate(lines) if line[:2] in ("0\t", "1\t")]
    plain = [at for at in range(len(lines)) if at not in ambiguous]
    for rows, parameters in [
        (plain[:1], {}),
        ([*ambiguous[:6], *plain[:2]], {}),
        (ambiguous[:1], {"labelled": False}),
    ]:
        _, scores = server.score("dlrm", [lines[at] for at in rows], **parameters)
        np.testing.assert_allclose(scores, expected[rows], 0, 1e-5)
    assert '"labelled": false' in server.score("dlrm", [lines[ambiguous[0]]])[1]
    # Among lines without labels, one that gained a field is not taken for a labelled one.
    assert server.score("dlrm", [lines[plain[0]], "1\t" + lines[plain[1]]])[0] == 400


def test_the_servers_metadata_is_also_at_the_path_with_a_slash(server):
    assert server.ask("/v2/") == server.ask("/v2")
    assert server.ask("/v2/")[1]["name"] == "clickmill"


def test_a_request_that_is_scored_in_chunks_keeps_its_order(triton, server, zoo, prepared):
    order = np.random.default_rng(0).integers(len(zoo.lines), size=500)
    dense, sparse = (each[order] for each in prepared)
    for arrays in {"lines": np.array(zoo.lines, object)[order]}, {"dense": dense, "sparse": sparse}:
        found = infer(triton, "dlrm", arrays).as_numpy("score")
        np.testing.assert_allclose(found, zoo.scores["dlrm"][order], 0, 1e-5)
    dense[499] = 3e38
    assert (
        "row 500: a value is so large"
        in server.ask(INFER, tensors(dense.round(), sparse))[1]["error"]
    )


def loaded_version(folder, copies):
    from clickmill.serving import metrics, settings, version

    return version.LoadedVersion(
        folder, version.WorkerContext(settings.ServeSettings(""), copies), metrics.ModelMetrics()
    )


def test_a_batch_keeps_each_requests_rows_and_faults_apart(zoo, prepared, tmp_path):
    from clickmill.serving import inputs, protocol

    loaded = loaded_version(zoo.base / "models/dlrm/1", tmp_path / "copies")
    bodies = [tensors(*(each[:2] for each in prepared)), lines_request(zoo.lines[2:5])]
    bodies += [tensors(np.full((1, 13), 3e38), prepared[1][:1]), lines_request(zoo.lines[5:6])]
    requests = (protocol.read_request(json.dumps(body).encode(), None) for body in bodies)
    outcomes = loaded.score([inputs.read_request_rows(each, loaded.inputs, 9) for each in requests])
    assert np.isnan(outcomes.pop(2)).all()
    np.testing.assert_allclose(np.concatenate(outcomes), zoo.scores["dlrm"][:6], 0, 1e-5)


def test_lines_are_encoded_as_prepare_would_at_the_edges_of_the_tables(zoo):
    from clickmill.arrays import Block, dense_keys
    from clickmill.models.stored import Model
    from clickmill.serving.encoding import MIN_VALUE, TABLE_CELLS, LineEncoder

    random, block = np.random.default_rng(0), Block.empty(CRITEO, 300, labelled=False)
    edges = [-(2**31), MIN_VALUE, 0, MIN_VALUE + TABLE_CELLS, 2**31 - 1]
    values = np.add.outer(edges, [-1, 0, 1]).ravel()[1:-1].astype(np.int32)
    hashes = [int(cell or "0", 16) for line in zoo.lines[:9] for cell in line.split("\t")[14:]]
    block.keys[:13] = dense_keys(random.choice(values, (13, 300)))
    block.keys[13:] = random.choice(hashes, (26, 300))
    block.missing[:] = random.random(block.missing.shape) < 0.2
    for name in zoo.names:
        model = Model(zoo.base / "models" / name / "1")
        dense, sparse = model.shape.inputs.matrices(model.encoder.encode(block), len(block))
        found = LineEncoder(model)(block)
        np.testing.assert_array_equal(found.dense, dense, name)
        np.testing.assert_array_equal(found.sparse, sparse, name)


@pytest.mark.parametrize("data", [b"\2\0\0\0a", b"\xff\xff\xff\xff", b"\0\0\0\0a", b""])
def test_binary_data_must_fit_its_lengths(server, data):
    tensor = {
        "name": "lines",
        "shape": [1],
        "datatype": "BYTES",
        "parameters": {"binary_data_size": len(data)},
    }
    head = json.dumps({"inputs": [tensor]}).encode()
    for length in len(head), len(head) - 1, 10**6, "x":
        assert server.ask(INFER, head + data, {"Inference-Header-Content-Length": length})[0] == 400


def test_limits_are_reported_without_waiting_for_the_body(server, zoo):
    def begun(size):
        connection = socket.create_connection(tuple(server.address.split(":")))
        connection.sendall(
            f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n".encode()
        )
        return connection

    with begun(400_001) as connection:
        assert b" 413 " in connection.recv(99)
    assert server.ask(INFER, gzip.compress(bytes(10**8)), {"Content-Encoding": "gzip"})[0] == 413
    assert server.ask(INFER, iter([bytes(250_000)] * 2))[0] == 413
    assert server.score("dlrm", [""] * 501)[0] == 413
    waiting = [begun(9) for _ in range(20)]
    wait_until(lambda: server.score("dlrm", zoo.lines[:1])[0] == 429)
    assert server.ask("/v2/health/live")[0] == 200
    for connection in waiting:
        connection.close()
    wait_until(lambda: server.score("dlrm", zoo.lines[:1])[0] == "1")


def test_model_names_cannot_escape_the_models_folder(server):
    for path in (
        "..",
        "%2e%2e%2fmodels%2fdlrm",
        "dlrm/versions/..",
        "dlrm/versions/%2e%2e%2flr%2f1",
        "%00",
    ):
        assert server.ask(f"/v2/models/{path}")[0] == 404
    assert server.ask(INFER)[0] == 405


def test_metrics_count_batches_and_unseen_values(server, zoo, prepared):
    before = server.metrics()
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(20)]
        for connection in connections:
            connection.request("GET", "/v2")
            connection.getresponse().read()
        # Pausing the server makes all requests wait together.
        server.process.send_signal(signal.SIGSTOP)
        for at, connection in enumerate(connections):
            body = json.dumps(lines_request(zoo.lines[at::20]))
            connection.request("POST", "/v2/models/fm/infer", body)
        server.process.send_signal(signal.SIGCONT)
        assert all(b"outputs" in connection.getresponse().read() for connection in connections)
    found = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert found['clickmill_request_latency_seconds_count{model="fm"}'] == 20
    assert found['clickmill_batch_size_rows_sum{model="fm"}'] == 200
    assert found['clickmill_batch_size_rows_count{model="fm"}'] < 10
    unseen = [
        found[f'clickmill_unseen_values_total{{column="{c}",model="fm"}}']
        for c in oracle.CATEGORICAL
    ]
    assert unseen == (prepared[1] == 2).sum(axis=0).tolist()


def test_it_loads_neither_torch_nor_dask_nor_grpc_and_maps_its_tables(server, zoo):
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    libraries = "libtorch", "/tornado/", "/distributed/", "cygrpc"
    assert not [name for name in libraries if name in maps]
    for name in "embeddings.safetensors", "transform/lookup/C1.npy":
        assert name in maps
    assert str(zoo.base) not in maps
    assert server.address.startswith("127.0.0.1:")


@pytest.mark.slow
def test_predict_works_without_torch(zoo):
    program = """
import sys
sys.modules["torch"] = None
from pathlib import Path
from clickmill.models.scoring import Scorer
from clickmill.models.stored import Model
import pandas as pd
model, rows = Model(Path("models/dcn/1")), pd.read_parquet("crit_parquet")[400:]
columns = {name: rows[name].to_numpy() for name in rows}
print(Scorer(model).score_columns(columns, len(rows)).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=zoo.base)
    np.testing.assert_allclose(json.loads(printed), zoo.scores["dcn"], 0, 1e-5)


def test_triton_export_is_a_whole_model_with_a_valid_configuration(zoo, prepared, tmp_path):
    import onnx
    import onnxruntime
    import tritonclient
    from google.protobuf import text_format

    # This is Triton's own schema. Importing its package would need gRPC.
    schema = runpy.run_path(Path(tritonclient.__path__[0], "grpc/model_config_pb2.py"))
    clickmill.export(base_dir=zoo.base, format="triton", model="deepfm", out=tmp_path)
    config = text_format.Parse(
        (tmp_path / "deepfm/config.pbtxt").read_text(), schema["ModelConfig"]()
    )
    onnx.checker.check_model(tmp_path / "deepfm/2/model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "deepfm/2/model.onnx")
    assert [(i.name, i.shape[1:]) for i in session.get_inputs()] == [
        (i.name, list(i.dims)) for i in config.input
    ]
    assert (config.name, config.input[1].data_type, config.output[0].name) == (
        "deepfm",
        schema["TYPE_INT32"],
        "score",
    )
    sparse, expected = prepared[1].copy(), zoo.scores["deepfm"].copy()
    sparse[[3, 5], [0, 25]], expected[[3, 5]] = [10**4, -1], np.nan
    [scores] = session.run(None, {"dense": prepared[0], "sparse": sparse})
    np.testing.assert_allclose(scores, expected, 0, 1e-5)

"""Over gRPC, a server gives tritonclient the scores, errors and limits that it does over HTTP."""

import asyncio
import queue
import signal

import numpy as np
import pytest

from clickmill.criteo import CRITEO
from tests.support.commands import wait_until
from tests.support.serving import Server

pytest.importorskip("grpc", reason="needs the serve extra")
pytest.importorskip("tritonclient", reason="needs tritonclient")

import grpc
import tritonclient.grpc.aio
from tritonclient import grpc as triton
from tritonclient import http
from tritonclient.grpc import service_pb2

from clickmill.serving.grpc.arrivals import Arrivals
from clickmill.serving.grpc.messages import MESSAGES
from tests.support.grpc_clients import (
    SERVICE,
    connect,
    failure,
    inputs_of,
    message_of,
    score,
    slow_calls,
)

MAX_QUEUE = 20


@pytest.fixture(scope="module")
def server(zoo):
    limits = "--max-rows", 500, "--max-body", "400KB", "--max-queue", MAX_QUEUE
    with Server(zoo.base, "--grpc-port", 0, "--workers", 1, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def rpc(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def lines(zoo):
    return np.array(zoo.lines, object)


def test_every_field_has_the_number_and_type_that_tritonclient_gives_it():
    def compare(ours, theirs):
        assert ours.name == theirs.name
        compared.add(ours.name)
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            for attribute in "number", "type", "is_repeated":
                assert getattr(field, attribute) == getattr(other, attribute), field.full_name
            assert bool(field.containing_oneof) == bool(other.containing_oneof)
            if field.message_type:
                compare(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert value.number == other.enum_type.values_by_name[value.name].number

    compared = set()
    for name, message in MESSAGES.items():
        if name.endswith(("Request", "Response")):
            compare(message.DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)
    assert compared == set(MESSAGES)


def test_health_metadata_and_the_index_are_those_of_http(rpc, server):
    assert (rpc.is_server_live(), rpc.is_server_ready()) == (True, True)
    asked = ("deepfm", ""), ("deepfm", "1"), ("deepfm", "3"), ("other", ""), ("..", "")
    assert [rpc.is_model_ready(*each) for each in asked] == [True, True, False, False, False]
    assert rpc.get_server_metadata(as_json=True) == server.ask("/v2")[1]
    index = rpc.get_model_repository_index(as_json=True)["models"]
    assert index == server.ask("/v2/repository/index", b"")[1]
    about, config = (server.ask(f"/v2/models/deepfm{end}")[1] for end in ("", "/config"))
    assert rpc.get_model_metadata("deepfm") == service_pb2.ModelMetadataResponse(**about)
    assert rpc.get_model_config("deepfm") == service_pb2.ModelConfigResponse(config=config)
    assert failure(rpc.get_model_metadata, "x") == ("NOT_FOUND", 'No model "x" is served.')
    assert failure(rpc.load_model, "deepfm") == (
        "UNIMPLEMENTED",
        'This server does not implement "RepositoryModelLoad".',
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"typed": True},
        pytest.param({"compression_algorithm": "gzip"}, marks=pytest.mark.slow),
        pytest.param({"compression_algorithm": "deflate"}, marks=pytest.mark.slow),
    ],
)
def test_every_form_of_input_gives_predicts_scores(rpc, zoo, lines, prepared, options):
    cells = np.array([line.split("\t")[1:] for line in lines], object)
    columns = dict(zip(CRITEO.features, cells.T, strict=True))
    numbers = {"I1": np.array([float(cell or "nan") for cell in columns["I1"]])}
    tensors = dict(zip(("dense", "sparse"), prepared, strict=True))
    for arrays in {"lines": lines}, tensors, columns, columns | numbers:
        found = score(rpc, "dlrm", arrays, **options)
        np.testing.assert_allclose(found, zoo.scores["dlrm"], 0, 1e-5)
    assert score(rpc, "dlrm", {"lines": lines[:0]}, **options).shape == (0,)


def test_a_request_can_name_its_id_version_output_and_labels(rpc, zoo, lines):
    outputs = [triton.InferRequestedOutput("score")]
    for asked, version in ("", "2"), ("1", "1"):
        result = rpc.infer("deepfm", inputs_of({"lines": lines}), asked, outputs, request_id="é7")
        reply = result.get_response()
        assert (reply.model_name, reply.model_version, reply.id) == ("deepfm", version, "é7")
        np.testing.assert_allclose(result.as_numpy("score"), zoo.scores["deepfm", version], 0, 1e-5)
    at = next(at for at, line in enumerate(lines) if line[2:4] == "1\t")
    ambiguous = {"lines": np.array([lines[at][2:]], object)}
    assert "lost a field" in failure(score, rpc, "dlrm", ambiguous)[1]
    found = score(rpc, "dlrm", ambiguous, parameters={"labelled": False})
    np.testing.assert_allclose(found, zoo.scores["dlrm"][at : at + 1], 0, 1e-5)
    wrong_type = {"labelled": "no"}
    assert "true or false" in failure(score, rpc, "dlrm", ambiguous, parameters=wrong_type)[1]


def test_a_fault_gets_its_status_and_the_message_of_http(rpc, server, lines, prepared):
    def over(library, client, model, arrays, version="", output=("score", 0)):
        inputs = inputs_of(arrays, library)
        outputs = [library.InferRequestedOutput(output[0], class_count=output[1])]
        return failure(client.infer, model, inputs, version, outputs)

    dense, sparse = (each[:2] for each in prepared)
    good = {"lines": lines[:2]}
    faults = [
        ("INVALID_ARGUMENT", "dlrm", {"lines": lines[:2] + "é"}),
        ("INVALID_ARGUMENT", "dlrm", {"dense": dense * np.nan, "sparse": sparse}),
        ("INVALID_ARGUMENT", "dlrm", {"dense": np.full_like(dense, 3e38), "sparse": sparse}),
        ("INVALID_ARGUMENT", "dlrm", {"dense": dense, "sparse": -sparse}),
        ("INVALID_ARGUMENT", "dlrm", {"dense": dense, "sparse": sparse.astype(np.int64)}),
        ("INVALID_ARGUMENT", "dlrm", {"dense": dense[:, :5], "sparse": sparse}),
        ("INVALID_ARGUMENT", "dlrm", {"I1": np.ones(2)}),
        ("INVALID_ARGUMENT", "dlrm", {}),
        ("INVALID_ARGUMENT", "dlrm", good, "", ("other", 0)),
        ("INVALID_ARGUMENT", "dlrm", good, "", ("score", 2)),
        ("NOT_FOUND", "other", good),
        ("NOT_FOUND", "dlrm", good, "9"),
        ("RESOURCE_EXHAUSTED", "dlrm", {"lines": np.array([""] * 501, object)}),
    ]
    with http.InferenceServerClient(server.address) as over_http:
        for status, *request in faults:
            assert over(triton, rpc, *request) == (status, over(http, over_http, *request)[1])


def test_a_malformed_message_is_named(server, lines):
    def message(*raw, **tensor):
        fields = {"name": "I1", "datatype": "INT8", "shape": [1]} | tensor
        return service_pb2.ModelInferRequest(
            model_name="dlrm", inputs=[fields], raw_input_contents=raw
        ).SerializeToString()

    crowded = service_pb2.ModelInferRequest(model_name="dlrm", inputs=[{}] * 10_001)
    faults = [
        (b"\xff\xff", "not a ModelInferRequest"),
        (b"\x0a\x01\xff", "not a ModelInferRequest"),
        (b"\x1f\x8b\x08", "truncated"),
        (message(b"1", b"2"), "1 inputs and 2 raw_input_contents"),
        (message(b"1", contents={"int_contents": [1]}), "either contents or raw_input_contents"),
        (message(contents={"fp32_contents": [1]}), "INT8 data belongs in int_contents"),
        (message(contents={"int_contents": [128]}), "out of the range of INT8"),
        (message(contents={"int_contents": [1, 2]}), "its data has 2 values"),
        (message(datatype="FP16"), "FP16 data belongs in raw_input_contents"),
        (message(datatype="FP7"), 'no datatype "FP7"'),
        (message(b"\5\0\0\0a", name="lines", datatype="BYTES"), "does not fit the shape [1]"),
        (message(b"", name="lines", datatype="BYTES", shape=[-1]), "the shape must be [n]"),
        (crowded.SerializeToString(), "at most 10,000 tensors"),
    ]
    with grpc.insecure_channel(server.grpc_address) as channel:
        for data, expected in faults:
            status, found = failure(channel.unary_unary(SERVICE + "ModelInfer"), data)
            assert (status, expected in found) == ("INVALID_ARGUMENT", True), found
        no_message = failure(channel.stream_unary(SERVICE + "ModelInfer"), iter(()))
        assert no_message == ("INVALID_ARGUMENT", "The call ended without a message.")


@pytest.mark.slow
def test_the_size_limit_holds_before_and_after_decompression(rpc):
    large = {"lines": np.array(["x" * 400_001], object)}
    assert failure(score, rpc, "dlrm", large)[0] == "RESOURCE_EXHAUSTED"
    for algorithm in "gzip", "deflate":
        assert failure(score, rpc, "dlrm", large, compression_algorithm=algorithm) == (
            "RESOURCE_EXHAUSTED",
            "The body is over the limit of 400 KB. Send fewer rows at a time.",
        )


@pytest.mark.slow
def test_both_forms_share_the_queue_and_the_counters(rpc, server, zoo, lines):
    def counted(status):
        return server.metrics().get(f'clickmill_requests_total{{model="lr",status="{status}"}}', 0)

    with slow_calls(server, "ModelInfer", MAX_QUEUE):
        wait_until(lambda: server.score("lr", zoo.lines[:1])[0] == 429)
        assert failure(score, rpc, "lr", {"lines": lines[:1]}) == (
            "RESOURCE_EXHAUSTED",
            "The queue of 20 requests is full. Try again.",
        )
        assert (counted(429), rpc.is_server_live()) == (2, True)
    wait_until(lambda: server.score("lr", zoo.lines[:1])[0] == "1")
    before = counted(200)
    score(rpc, "lr", {"lines": lines[:1]})
    assert counted(200) == before + 1


@pytest.mark.slow
def test_the_asyncio_client_gets_its_own_scores_from_shared_batches(server, zoo, lines):
    async def ask_together():
        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc_address) as client:
            assert await client.is_model_ready("fm")
            # Pausing the server makes all requests wait together.
            server.process.send_signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(0.1, server.process.send_signal, signal.SIGCONT)
            return await asyncio.gather(
                *(client.infer("fm", inputs_of({"lines": lines[at : at + 1]})) for at in range(20))
            )

    def batches():
        return server.metrics().get('clickmill_batch_size_rows_count{model="fm"}', 0)

    def share_batches():
        before = batches()
        found = [result.as_numpy("score")[0] for result in asyncio.run(ask_together())]
        np.testing.assert_allclose(found, zoo.scores["fm"][:20], 0, 1e-5)
        return batches() - before < 10

    wait_until(share_batches)  # On a busy machine, grpcio's threads may lag for a while.


def test_requests_that_arrive_a_few_turns_apart_are_released_together(monkeypatch):
    monkeypatch.setattr("clickmill.serving.grpc.arrivals.MAX_HOLD_SECONDS", 1000)
    arrivals, events = Arrivals(), []

    async def arrive(name, turns, size=100):
        for _ in range(turns):
            await asyncio.sleep(0)
        events.append(name)
        await arrivals.wait_for_others(size)
        events.append(name.upper())

    async def run():
        late, large = arrive("z", 100), arrive("x", 2, 10**6)
        await asyncio.gather(arrive("a", 0), arrive("b", 7), arrive("c", 14), late, large)

    asyncio.run(run())
    assert "".join(events) == "axXbcABCzZ"


@pytest.mark.slow
def test_a_stream_answers_in_order_and_goes_on_after_a_bad_request(server, zoo, lines):
    replies = queue.SimpleQueue()
    with connect(server) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for at in range(3 * MAX_QUEUE):  # The stream waits instead of overfilling the queue.
            rows = np.tile(lines[at : at + 1], 400 if at % 20 == 0 else 1)
            model = "other" if at == 5 else "dlrm"
            client.async_stream_infer(model, inputs_of({"lines": rows}), request_id=str(at))
        client.stop_stream()
    assert replies.qsize() == 3 * MAX_QUEUE
    for at in range(3 * MAX_QUEUE):
        reply = replies.get()
        if at == 5:
            assert reply.message() == 'No model "other" is served.'
        else:
            assert reply.get_response().id == str(at)
            np.testing.assert_allclose(reply.as_numpy("score"), zoo.scores["dlrm"][at], 0, 1e-5)


@pytest.mark.slow
def test_open_streams_are_limited_and_a_cancelled_one_frees_its_place(server, lines):
    request = message_of("dlrm", {"lines": lines[:1]}).SerializeToString()

    def another_stream():
        with slow_calls(server, "ModelStreamInfer") as [(call, messages)]:
            messages.put(request)
            try:
                return bool(next(call))
            except grpc.RpcError as error:
                return error.code().name

    with slow_calls(server, "ModelStreamInfer", MAX_QUEUE) as streams:
        for call, messages in streams:
            messages.put(request)
            next(call)
        assert another_stream() == "RESOURCE_EXHAUSTED"
        call, messages = streams[0]
        for _ in range(100):
            messages.put(request)
        next(call)
        call.cancel()
        wait_until(lambda: another_stream() is True)


def test_no_other_grpc_server_can_join_the_port(server):
    with pytest.raises(RuntimeError, match="Failed to bind"):
        grpc.server(None).add_insecure_port(server.grpc_address)
    assert server.listening_hosts() <= {"127.0.0.1", "::ffff:127.0.0.1"}

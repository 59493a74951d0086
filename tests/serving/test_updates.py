"""A running server switches versions, replaces workers and stops without losing requests."""

import contextlib
import http.client
import json
import shutil
import socket
import ssl
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import clickmill
from clickmill.models.states import read_states, write_states
from tests.support.commands import Command, clickmill_command, wait_until
from tests.support.serving import Server, lines_request, make_certificate, under_load

pytestmark = pytest.mark.slow


def test_versions_switch_under_load_and_a_damaged_one_is_skipped(zoo, base, add_version):
    def await_version(number):
        wait_until(lambda: replies and replies[-1][0] == str(number))

    base.mkdir()
    with Server(base) as server:
        assert server.ask("/v2/health/ready")[0] == 400
        add_version(1)
        wait_until(lambda: server.ask("/v2/health/ready")[0] == 200)
        with under_load(server, zoo.lines) as replies:
            for number in range(2, 7):
                add_version(number, 2 - number % 2)
                await_version(number)
            damaged = shutil.copytree(base / "models/m/1", base / "models/m/.half")
            whole = (damaged / "embeddings.safetensors").read_bytes()
            (damaged / "embeddings.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
            damaged = damaged.rename(damaged.with_name("7"))
            wait_until(lambda: "Version 7 of m is skipped" in server.log)
            assert (
                "m is at version 5"
                in clickmill_command("rollback", "--model=m", "--base-dir", base).stdout
            )
            await_version(5)
            assert server.ask("/v2/models/m")[1]["versions"] == list("12345")
            wait_until(lambda: server.ask("/v2/models/m/versions/6/ready")[0] == 404)
            assert "7" not in {version for version, _ in replies}
            (damaged / "embeddings.safetensors").write_bytes(whole)
            clickmill.rollback(base_dir=base, model="m", to=7)
            await_version(7)
    assert server.log.count("is skipped") == 1
    for version, scores in replies:
        assert isinstance(version, str), scores
        np.testing.assert_allclose(scores, zoo.scores["deepfm", str(2 - int(version) % 2)], 0, 1e-5)


def test_a_candidate_answers_only_by_number_until_it_is_promoted(zoo, base, add_version):
    def await_version(number):
        wait_until(lambda: replies and replies[-1][0] == str(number))

    folder = add_version(1).parent
    add_version(3)
    write_states(folder, read_states(folder).with_candidate(2))
    add_version(2, 2)
    with Server(base) as server, under_load(server, zoo.lines) as replies:
        await_version(3)
        assert server.score("m/versions/2", zoo.lines)[0] == "2"
        assert server.ask("/v2/models/m")[1]["versions"] == ["1", "3"]
        assert {version for version, _ in replies} == {"3"}
        clickmill.promote(base_dir=base, model="m/2")
        await_version(2)
        assert clickmill.list_models(base_dir=base, keep=0).deleted == ("m/1",)
        clickmill.rollback(base_dir=base, model="m")
        await_version(3)
    for version, scores in replies:
        np.testing.assert_allclose(
            scores, zoo.scores["deepfm", {"2": "2", "3": "1"}[version]], 0, 1e-5
        )


def mapped_embeddings(process):
    return {each.path for each in process.memory_maps() if "embeddings.safetensors" in each.path}


def test_a_version_that_is_written_over_serves_the_old_model_until_the_new_is_whole(
    zoo, base, add_version, tmp_path
):
    def is_of(model, scores):
        return np.allclose(scores, zoo.scores[model], 0, 1e-5)

    add_version(1, 2)
    version, other, scratch = add_version(2), zoo.base / "models/stacked/1", tmp_path / "scratch"
    with Server(base, "--workers", 2, "--scratch-dir", scratch) as server:
        workers = psutil.Process(server.process.pid).children()
        [first_copy], of_second_worker = map(mapped_embeddings, workers)
        assert of_second_worker == {first_copy}
        with under_load(server, zoo.lines) as replies:
            for path in filter(Path.is_file, version.rglob("*")):
                path.write_bytes(b"")  # `cp` also truncates the file first.
            wait_until(lambda: server.log.count("Version 2 of m stays as it was loaded") >= 2)
            count = len(replies)
            wait_until(lambda: len(replies) > count + 20)
            assert all(is_of(("deepfm", "1"), scores) for _, scores in replies[:])
            shutil.copytree(other, version, dirs_exist_ok=True)
            wait_until(lambda: not Path(first_copy).exists())
        assert is_of("stacked", server.score("m", zoo.lines)[1])
        assert len(set.union(*map(mapped_embeddings, workers))) == 1
    assert "A worker exited" not in server.log
    assert {number for number, _ in replies} == {"2"}
    assert all(is_of(("deepfm", "1"), found) or is_of("stacked", found) for _, found in replies)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_a_begun_request_finish(zoo, base, add_version, workers):
    add_version(1)
    body = json.dumps(lines_request(zoo.lines[:1])).encode()
    with Server(base, "--workers", workers) as server, server.connect() as connection:
        connection.putrequest("POST", "/v2/models/m/infer")
        connection.putheader("Content-Length", len(body))
        connection.putheader("Expect", "100-continue")
        connection.endheaders()
        connection.sock.recv(1, socket.MSG_PEEK)  # The server now waits for the body.
        assert server.listening_hosts()
        server.process.terminate()
        wait_until(lambda: not server.listening_hosts())
        server.process.terminate()  # A second SIGTERM must not cut the request short.
        time.sleep(0.5)
        connection.send(body)
        [score] = json.load(connection.getresponse())["outputs"][0]["data"]
        assert score == pytest.approx(zoo.scores["deepfm", "1"][0], abs=1e-5)
        assert server.process.wait() == 0
    assert not server.processes()


def test_sigterm_ends_workers_that_are_still_starting(base, add_version):
    add_version(1)
    server = Command("serve", "--base-dir", base, "--port", 0, "--workers", 2)
    server.await_state(lambda: len(server.processes()) == 3)
    server.process.terminate()
    assert not server.finish().processes()


def test_workers_add_up_their_metrics_and_a_lost_one_is_replaced(zoo, base, add_version):
    add_version(1)
    with Server(base, "--workers", 2) as server:
        with under_load(server, zoo.lines[:2]) as replies:
            wait_until(lambda: len(replies) > 100)
        wait_until(lambda: server.metrics()['clickmill_rows_total{model="m"}'] == 2 * len(replies))
        for worker in psutil.Process(server.process.pid).children():
            worker.kill()
        wait_until(lambda: "A worker exited" in server.log)
        assert server.score("m", zoo.lines)[0] == "1"
        clickmill_command(
            "serve", "--base-dir", base, "--port", server.address.split(":")[1], status=1
        )


def test_a_server_can_be_told_that_lines_have_no_labels(zoo, base, add_version):
    add_version(1)
    at = next(at for at, line in enumerate(zoo.lines) if line[2:4] == "1\t")
    with Server(base, "--unlabelled") as server:
        line, expected = zoo.lines[at], pytest.approx([zoo.scores["deepfm", "1"][at]], abs=1e-5)
        assert server.score("m", [line[2:]])[1] == expected
        assert server.score("m", [line])[0] == 400
        assert server.score("m", [line], labelled=True)[1] == expected


def test_token_and_tls(zoo, base, add_version, tmp_path):
    add_version(1)
    key, certificate = make_certificate(tmp_path)
    clickmill_command("serve", "--base-dir", base, "--tls-cert", key, status=2)
    context = ssl.create_default_context(cafile=certificate)
    with Server(
        base, "--tls-cert", certificate, "--tls-key", key, env={"CLICKMILL_TOKEN": "s3cret\n"}
    ) as server:

        def status(path, token):
            with contextlib.closing(
                http.client.HTTPSConnection(server.address, context=context)
            ) as connection:
                connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
                return connection.getresponse().status

        assert [status("/v2/models/m", token) for token in ("s3cret", "s3cre", "")] == [
            200,
            401,
            401,
        ]
        assert [status(path, "") for path in ("/metrics", "/v2/health/ready")] == [401, 200]
        with pytest.raises((OSError, http.client.HTTPException)):
            server.ask("/v2/health/live")
    assert "s3cret" not in server.log

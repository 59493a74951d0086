"""A real Kubernetes API server on loopback validates the deployment. No pod runs."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from clickmill.cli.main import commands
from tests.support.commands import wait_until
from tests.support.serving import free_ports

pytestmark = pytest.mark.extended

FOLDER = Path(__file__).parents[2] / "containers/kubernetes"


@contextlib.contextmanager
def running(program, folder, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    with (
        (folder / f"{program}.log").open("w") as log,
        subprocess.Popen([program, *flags], stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
def kubectl(tmp_path):
    if not all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl"))):
        pytest.skip("needs etcd, kube-apiserver and kubectl on the PATH")
    store, peer, port = free_ports(3)
    store, peer = (f"http://127.0.0.1:{each}" for each in (store, peer))
    key, tokens = tmp_path / "key.pem", tmp_path / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text("dummy,tester,1,system:masters\n")
    etcd = {"data-dir": tmp_path / "etcd", "initial-cluster": f"default={peer}"}
    etcd |= dict.fromkeys(("listen-client-urls", "advertise-client-urls"), store)
    etcd |= dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peer)
    api = {
        "etcd-servers": store,
        "cert-dir": tmp_path,
        "secure-port": port,
        "token-auth-file": tokens,
    }
    api |= dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1")
    api |= dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), key)
    api |= {"service-account-issuer": "test", "service-cluster-ip-range": "10.0.0.0/24"}
    api |= {"endpoint-reconciler-type": "none", "disable-admission-plugins": "ServiceAccount"}

    def call(*arguments):
        reach = [
            f"--server=https://127.0.0.1:{port}",
            "--token=dummy",
            "--insecure-skip-tls-verify",
        ]
        own = ["--kubeconfig=/dev/null", f"--cache-dir={tmp_path}/cache"]
        return subprocess.run(["kubectl", *reach, *own, *arguments], capture_output=True, text=True)

    with running("etcd", tmp_path, etcd), running("kube-apiserver", tmp_path, api):
        wait_until(
            lambda: (
                call("get", "--raw=/readyz").stdout == "ok"
                and not call("get", "ns/default").returncode
            )
        )
        yield call


def test_the_api_server_accepts_the_deployment_and_its_parts_fit(kubectl, tmp_path):
    kubectl("label", "ns/default", "pod-security.kubernetes.io/warn=restricted").check_returncode()
    applied = kubectl("apply", "--dry-run=server", "--output=json", "-k", FOLDER)
    assert (applied.returncode, applied.stderr) == (0, "")
    specs = {item["kind"]: item["spec"] for item in json.loads(applied.stdout)["items"]}
    assert len(specs) == 5
    job, server = (specs[kind]["template"] for kind in ("Job", "Deployment"))
    selector = specs["Service"]["selector"].items()
    assert selector <= server["metadata"]["labels"].items()
    assert not selector <= job["metadata"]["labels"].items()
    for each in (
        *job["spec"]["initContainers"],
        *job["spec"]["containers"],
        *server["spec"]["containers"],
    ):
        _, name, *arguments = each["command"]
        commands.commands[name].make_context(name, arguments)
        assert each["image"].endswith(":0.1.0")
    [container] = server["spec"]["containers"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert {each["targetPort"] for each in specs["Service"]["ports"]} == set(ports)
    options = commands.commands["serve"].make_context("serve", container["command"][2:]).params
    assert int(options["grpc_port"]) == ports["grpc"]
    [token] = container["env"]
    assert token["name"] == "CLICKMILL_TOKEN"
    assert not token["valueFrom"]["secretKeyRef"].get("optional")
    wrong = shutil.copytree(FOLDER, tmp_path / "wrong") / "server.yaml"
    wrong.write_text(wrong.read_text().replace("livenessProbe", "livenesProbe"))
    assert "livenesProbe" in kubectl("apply", "--dry-run=server", "-k", wrong.parent).stderr


def test_the_api_server_accepts_the_daily_loop_in_place_of_the_job(kubectl, tmp_path):
    kubectl("label", "ns/default", "pod-security.kubernetes.io/warn=restricted").check_returncode()
    listing = shutil.copytree(FOLDER, tmp_path / "daily") / "kustomization.yaml"
    listing.write_text(listing.read_text().replace("job.yaml", "daily-loop.yaml"))
    applied = kubectl("apply", "--dry-run=server", "--output=json", "-k", listing.parent)
    assert (applied.returncode, applied.stderr) == (0, "")
    [cron] = [item for item in json.loads(applied.stdout)["items"] if item["kind"] == "CronJob"]
    [container] = cron["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "clickmill-train:0.1.0"


def test_the_api_server_accepts_elastic_training_and_its_commands_are_valid(kubectl):
    from distributed.cli import dask_scheduler, dask_worker

    kubectl("label", "ns/default", "pod-security.kubernetes.io/warn=restricted").check_returncode()
    applied = kubectl("apply", "--dry-run=server", "--output=json", "-k", FOLDER / "elastic")
    assert (applied.returncode, applied.stderr) == (0, "")
    items = json.loads(applied.stdout)["items"]
    [settings] = [item["metadata"]["name"] for item in items if item["kind"] == "ConfigMap"]
    pods = [
        item["spec"]["template"]["spec"] for item in items if "template" in item.get("spec", {})
    ]
    assert len(pods) == 4
    programs = {"scheduler": dask_scheduler.main, "worker": dask_worker.main} | commands.commands
    for pod in pods:
        [container] = pod["containers"]
        _, name, *arguments = container["command"]
        programs[name].make_context(name, arguments)
        assert container["envFrom"] == [{"configMapRef": {"name": settings}}]
        assert container["image"] == "clickmill-train:0.1.0"

"""Each way of launching a job on a real Slurm cluster gives the right workers and results."""

import json
import os
import shutil
import stat
import sys
import time
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.rows import make_rows, write, write_text
from tests.support.slurm import NODES

pytestmark = pytest.mark.slow

READY_SCRIPTS = Path(__file__).parents[3] / "slurm"

KNOCK = """
import asyncio, ssl, sys
from pathlib import Path
from distributed import Security
from distributed.comm import connect
from clickmill.runtime.slurm.rendezvous import Rendezvous
from clickmill.runtime.slurm.network import tls_options
address, ours = sys.argv[1], tls_options(Rendezvous(Path(sys.argv[2])))
other = Rendezvous(Path(sys.argv[3]))
other.create()
trusting = {"tls_ca_file": ours["tls_ca_file"]}
async def answers(address, context):
    try:
        comm = await connect(address, timeout=2, ssl_context=context)
        await comm.write({"op": "identity"})
        return bool(await comm.read())
    except OSError:
        return False
def context(options):
    return Security(**options).get_connection_args("client")["ssl_context"]
bare = ssl.create_default_context(cafile=ours["tls_ca_file"])
bare.check_hostname, bare.verify_flags = False, ssl.VERIFY_DEFAULT
tries = [(address, context(ours)), (address, context(tls_options(other) | trusting))]
tries += [(address, bare), (address.replace("tls:", "tcp:"), None)]
print([asyncio.run(answers(*each)) for each in tries])
"""


def working_nodes(base):
    [record] = base.glob("runs/*-run/run.json")
    return sorted(json.loads(record.read_text())["steps_by_node"])


def test_submitted_job_is_private_and_equals_a_local_run(slurm, run, base, assert_right, tmp_path):
    job = slurm.submit(tmp_path, [], *run, "--json")
    job.await_steps(base)
    with job.held():
        [private] = base.glob("runs/slurm-*/private")
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
        assert stat.S_IMODE((private / "key.pem").stat().st_mode) == 0o600
        address = json.loads((private / "scheduler.json").read_text())["address"]
        knock = sys.executable, "-c", KNOCK, address, private.parent, tmp_path / "other"
        assert slurm.manage("on", "node2", *knock).strip() == "[True, False, False, False]"
        for node, tls_ports in zip(NODES, (2, 1, 1, 1), strict=True):
            sockets = slurm.manage("on", node, "ss", "-Hltnp").splitlines()
            ports = [line.split()[3] for line in sockets if "python" in line]
            assert [port.partition(":")[0] for port in ports] == [f"10.77.0.{node[-1]}"] * tls_ports
    assert json.loads(job.finish().stdout)["rows"] == 100_000
    assert_right()
    assert working_nodes(base) == NODES
    assert not any("Traceback" in log.read_text() for log in base.glob("runs/slurm-*/*.log"))


def test_one_line_form_equals_a_local_run_despite_stale_files(
    slurm, run, base, assert_right, tmp_path
):
    stale = b'{"address": "tls://127.0.0.1:1"}'
    for name in [f"slurm-{number}-0-0-0" for number in range(40)]:
        write(base / "runs" / name / "private/scheduler.json", stale)
        os.utime(write(base / "runs" / name / "private/certificate.pem", b""), (0, 0))
    living = write(base / "runs/slurm-99-0-0-0/private/certificate.pem", b"")
    os.utime(living, (time.time() + 600,) * 2)
    job = slurm.srun(tmp_path, [], *run, "--json", "--interface", "eth0").finish()
    shutil.rmtree(living.parent)  # This fails if the job removed a live launch's folder.
    assert json.loads(job.stdout)["rows"] == 100_000
    assert_right()
    assert working_nodes(base) == NODES


@pytest.mark.extended
@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        (["--nodes", 1], NODES[:1]),
        (["--dedicated-head", "--dedicated-client"], NODES[2:]),
    ],
)
def test_layouts_and_literal_arguments(slurm, run, assert_right, tmp_path, options, nodes):
    base = tmp_path / 'it\'s $(touch x) `touch x` "a"; *\n#SBATCH b'
    extras = "--setup", "export MARK='set up'", "--setup", 'echo "$MARK"', "--sbatch=-J 'a name'"
    job = slurm.submit(tmp_path, [*options, *extras], *run, "--base-dir", base).finish()
    assert "set up\n" in job.stdout
    assert_right(base)
    assert working_nodes(base) == nodes
    assert not (tmp_path / "x").exists()


@pytest.mark.extended
def test_several_ranks_on_a_node_share_its_allocation(slurm, run, base, assert_right, tmp_path):
    job = slurm.srun(tmp_path, ["--nodes=2", "--ntasks=3", "--mem=2000M"], *run).finish()
    assert "node1, node1: 1 CPU worker in 839 MB" in job.stderr
    assert "node2: 1 CPU worker in 1.7 GB" in job.stderr
    assert_right()


def test_each_allocated_gpu_gets_a_worker(slurm, base, tmp_path):
    """The GPUs are Slurm's stand-ins, so the kernels run on the host."""
    rows = make_rows(100)
    command = "run", write_text(tmp_path / "day_0", rows), "--base-dir", base, "--part-rows", 20
    flags = ["--nodes=2", "--gpus-per-node=2", READY_SCRIPTS / "gpu.sbatch"]
    log = slurm.sbatch(tmp_path, *flags, *command, env={"CLICKMILL_CUDA_ON_HOST": "1"})
    assert "node1, node2: 2 GPU workers" in log
    assert "Backend: gpu." in log
    oracle.assert_workspace(base, rows)


@pytest.mark.extended
def test_tasks_that_are_bound_to_a_gpu_each_get_a_worker(slurm, base, tmp_path):
    day = write_text(tmp_path / "day_0", make_rows(100))
    options = ["--nodes=1", "--ntasks=2", "--gpus=2", "--gpu-bind=single:1"]
    command = "stats", day, "--base-dir", base, "--backend=gpu"
    job = slurm.srun(tmp_path, options, *command, env={"CLICKMILL_CUDA_ON_HOST": "1"}).finish()
    assert "node1, node1: 1 GPU worker" in job.stderr


@pytest.mark.extended
def test_ready_script_passes_its_variables_on_where_sbatch_exports_few(slurm, base, tmp_path):
    day = write_text(tmp_path / "day_0", make_rows(500))
    options = "--nodes=2", "--export=PATH,SLURM_CONF,XDG_CACHE_HOME"
    slurm.sbatch(tmp_path, *options, READY_SCRIPTS / "cpu.sbatch", "stats", day, "--base-dir", base)
    assert len(list(base.glob("runs/slurm-*"))) == len(list(base.glob("runs/*/run.json"))) == 1


def test_ready_script_runs_the_old_flags(slurm, base, tmp_path):
    rows = make_rows(500)
    write_text(base / "crit_orig/day_0", rows)
    command = "dask-main", "--slurm", "True", "--parquet-prepared", "False", "--base-dir", base
    slurm.sbatch(tmp_path, "--nodes=2", READY_SCRIPTS / "cpu.sbatch", *command)
    oracle.assert_workspace(base, rows)
    assert json.loads((base / "clusters/kmeans.json").read_text())["rows"] == 500

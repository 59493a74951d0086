"""Batch scripts and Containerfiles are correct, as far as can be checked without Slurm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from clickmill import UsageError
from clickmill.cli.main import commands
from clickmill.runtime.slurm.rank_info import RankInfo, expand_hosts
from clickmill.schema import Schema
from tests.support.rows import create_workspace, write

ROOT, TOOLS = Path(__file__).parents[3], Path(sys.executable).parent
AWKWARD = ["a b", "$HOME `x` $(x)", 'it\'s "a"', "line\r\n#SBATCH --x", "*", "", "é\\"]


def script(*arguments, status=0):
    result = CliRunner().invoke(commands, ["slurm", "script", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def directives(text):
    return [line[8:] for line in text.splitlines() if line.startswith("#SBATCH ")]


def run_script(text, folder):
    """Runs a batch script, with stand-ins for Slurm's commands that only print their arguments."""
    tell = f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n"
    write(folder / "bin/srun", tell.encode()).chmod(0o755)
    write(folder / "bin/scontrol", b"#!/bin/sh\necho one\n").chmod(0o755)
    variables = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
    options = {"env": variables, "cwd": folder, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-c", text], **options)


def what_srun_gets(text, folder):
    return json.loads(run_script(text, folder).stdout)


def test_options_become_directives_that_can_be_replaced_and_dropped():
    flags = "--nodes 4 --gpus-per-node a100:8 --partition big --time 1:00:00 --mem 9G --requeue"
    changes = "--sbatch=-p other", "--sbatch", "#SBATCH --qos=high", "--drop-sbatch", "mem"
    lines = directives(script(*flags.split(), "--account", 'a "b" #c', *changes, "--", "run"))
    wanted = "--nodes=4", "--gpus-per-node=a100:8", "--time=1:00:00", "--requeue", "--no-kill"
    assert {*wanted, "-p other", "--qos=high", r'--account="a \"b\" #c"'} <= set(lines)
    assert not [line for line in lines if line.startswith(("--mem", "--partition"))]


def test_arguments_stay_literal(tmp_path):
    text = script("--", "run", "--", *AWKWARD)
    assert what_srun_gets(text, tmp_path)[-len(AWKWARD) - 2 :] == ["run", "--", *AWKWARD]
    assert "--x" not in directives(text)


def test_container_sees_the_workspace_and_the_inputs(tmp_path, monkeypatch):
    day, here = write(tmp_path / "logs/day_0", b""), tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    job = "--", "run", day.with_name("day_*"), "--base-dir", "../work", "--scratch-dir", "inside"
    mounts = ",".join(f"{tmp_path}/{name}:{tmp_path}/{name}" for name in ("here", "logs", "work"))
    pyxis = what_srun_gets(script("--container", "registry#a/b:1", *job), here)
    assert {"--container-image=registry#a/b:1", f"--container-mounts={mounts}"} <= set(pyxis)
    assert (tmp_path / "work").is_dir()
    apptainer = what_srun_gets(script("--container", "a.sif", "--gpus-per-node", 1, *job), here)
    assert f"--nv --bind {mounts} --pwd {here} a.sif clickmill run" in " ".join(apptainer)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-- runn", "is not a clickmill job"),
        ("-- run --min-cout 3", "No such option"),
        ("-- run --min-count 0", "--min-count must be"),
        ("-- cluster --columns I99", "--columns must be"),
        ("-- run --columns I1,i1", "--columns must be"),
        ("-- run --scheduler a:1", "Leave out --scheduler"),
        ("--nodes 2 --dedicated-head -- run --dedicated-client", "needs 3 nodes"),
        ("--drop-sbatch mem -- run", "has no such line"),
        ("--sbatch mem=1 -- run", "cannot be an #SBATCH line"),
        ("--account a\nb -- run", "cannot be an #SBATCH line"),
        ("--sbatch=--gpus=4 -- run", "Use --gpus-per-node"),
        ("--mount a -- run", "are for --container"),
        ("--container a.sif --mount /a,b -- run", "cannot mount /a,b"),
        ("--ucx nvlink -- run --backend cpu", "--ucx needs a GPU"),
        ("--ucx nvlink --trusted-network ib0 -- run", "add --trusted-network all"),
        ("--nodes 2 -- train --model lr --valid-days 1", "needs --trusted-network"),
        ("--nodes 2 --interface ib0 -- cluster --solver cuml", "needs --trusted-network"),
    ],
)
def test_mistakes_are_found_before_the_queue(arguments, words):
    assert words in script(*arguments.split(" "), status=2)


def test_columns_are_checked_against_the_schema_of_the_workspace(tmp_path):
    create_workspace(tmp_path, Schema("clicked", ("age",), ("item",)))
    job = "--", "cluster", "--base-dir", tmp_path, "--columns"
    assert "--columns age" in script(*job, "age")
    assert "--columns must be" in script(*job, "I1", status=2)


def test_old_flags_and_added_lines_count():
    flags = "--download-criteo", "True", "--source", "mirror", "--gpus-per-node", 8
    lines = directives(script("--sbatch=-N3", "--dedicated-head", "--", "dask-main", *flags))
    assert {"-N3", "--gpus-per-node=8"} <= set(lines)
    assert "--nodes=1" not in lines


def test_failed_set_up_is_named_and_an_early_signal_is_a_clean_stop(tmp_path):
    ended = run_script(script("--setup", "test 1 = 2", "run"), tmp_path)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "set-up line failed: test 1 = 2" in ended.stderr
    assert run_script(script("--setup", "kill -USR1 $$", "run"), tmp_path).returncode == 75


def test_trusted_network_reaches_the_job_and_one_node_needs_none():
    text = script("--ucx", "infiniband", "--trusted-network", "all", "run")
    assert "export CLICKMILL_UCX=infiniband\nexport CLICKMILL_TRUSTED_NETWORK=all" in text
    train = "train", "--model=lr", "--valid-days=1"
    assert "TRUSTED_NETWORK=ib0" in script("--nodes=2", "--trusted-network=ib0", *train)
    assert "--trusted-network=ib0" in script("--nodes=2", *train, "--trusted-network=ib0")
    assert "trusted" not in script(*train).lower()


def test_wait_asks_the_cluster_that_took_the_job(tmp_path, monkeypatch):
    """Slurm's --clusters needs an accounting database, so two scripts stand in for its programs."""
    write(tmp_path / "sbatch", b"#!/bin/sh\ncat >/dev/null\necho '7;far'\n").chmod(0o755)
    scontrol = b"""#!/bin/sh
[ "$*" = "--clusters=far show job 7" ] && status=3 || status=9
echo "JobState=FAILED Reason=None Reboot=0 ExitCode=$status:0"
"""
    write(tmp_path / "scontrol", scontrol).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    submit = "slurm", "submit", "--sbatch=--clusters=far"
    waited = CliRunner().invoke(commands, [*submit, "--wait", "run"])
    assert waited.exit_code == 3
    assert "Submitted job 7 to the cluster far" in waited.stderr
    assert CliRunner().invoke(commands, [*submit, "run"]).stdout == "7\n"


def test_scripts_pass_shellcheck_and_containerfiles_hadolint(tmp_path):
    made = [script("run"), script("--requeue", "--container", "a.sif", "--nodes", 2, "demo")]
    scripts = [write(tmp_path / f"{at}.sh", text.encode()) for at, text in enumerate(made)]
    ready, files = list(ROOT.glob("slurm/*.sbatch")), list(ROOT.glob("containers/Containerfile*"))
    assert (len(ready), len(files)) == (4, 4)
    others = [ROOT / ".ci/run", *ROOT.glob("tests/runtime/slurm/*.sh")]
    subprocess.check_call([TOOLS / "shellcheck", *scripts, *ready, *others])
    subprocess.check_call([TOOLS / "hadolint", *files])


def test_rank_and_allocation_come_from_slurms_variables():
    assert expand_hosts("a[08-10,7],b,r[1-2]n[1,3]") == [
        "a08",
        "a09",
        "a10",
        "a7",
        "b",
        "r1n1",
        "r1n3",
        "r2n1",
        "r2n3",
    ]
    step = {"STEP_NUM_TASKS": "5", "STEP_NODELIST": "n[1-3]", "STEP_TASKS_PER_NODE": "2(x2),1"}
    own = {"PROCID": "3", "NODEID": "1", "LOCALID": "1", "CPUS_ON_NODE": "2", "MEM_PER_CPU": "100"}
    variables = {f"SLURM_{name}": value for name, value in (step | own).items()}
    place = RankInfo.from_environment(variables)
    assert (place.rank, place.size, place.local_rank, place.ranks_on_node) == (3, 5, 1, 2)
    assert (place.cores(variables), place.memory(variables)) == (1, 100 << 20)
    assert (
        RankInfo.from_environment(variables | {"SLURM_RESTART_COUNT": "1"}).launch_id
        != place.launch_id
    )
    with pytest.raises(UsageError, match="not in one"):
        RankInfo.from_environment({"SLURM_JOB_ID": "1", "SLURM_PROCID": "0"})

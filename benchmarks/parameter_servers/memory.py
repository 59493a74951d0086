"""This benchmark trains and serves a model whose tables are twice any process's memory limit."""

import json
import re
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import CLICKMILL, Report, memory_of
from benchmarks.parameter_servers.runs import prepared, train_command

LIMIT = 1_000_000_000
MODEL = "--model=fm --embedding-dim=1000 --batch-size=256 --holdout-rows=0 --valid-rows=5000"


def own_memory(process: psutil.Process) -> int:
    """Returns a process's anonymous and shared memory in full, without that of its children."""
    with suppress(OSError):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        counted = (line for line in lines if line.startswith(("RssAnon:", "RssShmem:")))
        return 1024 * sum(int(line.split()[1]) for line in counted)
    return 0


def memory(data: Path, report: Report) -> None:
    """Asks `train` how many servers the model needs, trains with those, and serves the result."""
    base = prepared(data, 200_000, min_count=1)
    flags = f"{MODEL} --memory-limit={LIMIT}"
    refusal = subprocess.run(
        train_command(base, flags), capture_output=True, text=True, check=False
    )
    print(f"\n{refusal.stderr}")
    servers = re.search(r"--servers (\d+)", refusal.stderr)[1]
    flags += f" --strategy=hybrid --servers={servers} --cache-size=100MB --checkpoint-seconds=1e6"
    peak = 0
    with psutil.Popen(train_command(base, flags), stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *map(own_memory, [process, *process.children(recursive=True)]))
            time.sleep(0.2)
        result = json.loads(process.stdout.read())
    table_bytes = Path(result["path"], "embeddings.safetensors").stat().st_size

    lines = (base / "crit_orig/day_2").read_text().splitlines()[:1000]
    request = {"inputs": [{"name": "lines", "datatype": "BYTES", "shape": [1000], "data": lines}]}
    command = [*CLICKMILL, "serve", "--base-dir", base, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        address = next(line for line in server.stderr if "Listening on" in line)
        url = f"{re.search(r'http://[0-9.:]*[0-9]', address)[0]}/v2/models/fm/infer"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, json.dumps(request).encode()) as reply:
            scores = json.load(reply)["outputs"][0]["data"]
        serving_bytes = memory_of(server.pid)
        server.terminate()
    report.table("Tables", "Servers", "Largest training process", "AUC", "Served rows", "Serving")
    report.row(
        report.judge(f"{table_bytes / 1e9:.2f} GB", met=table_bytes >= 2 * LIMIT),
        servers,
        report.judge(f"{peak / 1e9:.2f} GB", met=peak <= LIMIT),
        f"{result['auc']:.4f}",
        len(scores),
        report.judge(f"{serving_bytes / 1e9:.2f} GB", met=serving_bytes <= LIMIT),
    )

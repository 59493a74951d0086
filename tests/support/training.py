"""Training for tests."""

import json
from pathlib import Path

import msgspec
import pyarrow.parquet as pq

MODELS = "lr", "fm", "wdl", "deepfm", "dcn", "dcnv2", "dlrm"
TINY = {"embedding_dim": 3, "hidden": [8], "epochs": 2, "batch_size": 50}


def in_this_process(monkeypatch):
    """Runs the one rank here, which spares each test the seconds that loading torch takes."""
    import torch

    from clickmill.runtime.ranks import node
    from clickmill.runtime.ranks.coordinator import Gang
    from clickmill.runtime.ranks.rank import Link
    from clickmill.training.loader import Share
    from clickmill.training.loop import Training
    from clickmill.training.plan import COURSE, Course

    def run(gang, module, folder, *_):
        course = msgspec.json.decode((folder / COURSE).read_bytes(), type=Course)
        [offer] = gang.offers
        device = torch.device("cuda:0" if offer.gpus else "cpu")
        assert Training(course, folder, device, offer.backend, Share(), Link()).run()

    monkeypatch.setattr(Gang, "run", run)
    # Only a test that asks for the GPU backend gets it, whatever the machine has.
    monkeypatch.setattr(node, "DRIVER_FILE", Path("/no/driver"))


def metrics_of(version):
    return json.loads(Path(version, "metrics.json").read_text())


def scores_in(path):
    return pq.read_table(path)["score"].to_numpy()


def checkpointed_step(base):
    states = list(base.glob(".clickmill/training/*/state.json"))
    return json.loads(states[0].read_text())["step"] if states else 0


def flags(options):
    listed = {n: ",".join(map(str, v)) if isinstance(v, list) else v for n, v in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in listed.items()]

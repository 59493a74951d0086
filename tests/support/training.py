"""This module helps tests to train small models and to read what a run wrote."""

import json
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest

MODELS = "lr", "fm", "wdl", "deepfm", "dcn", "dcnv2", "dlrm"
TINY = {"embedding_dim": 3, "hidden": [8], "epochs": 2, "batch_size": 50}


@contextmanager
def in_this_process(on_message=lambda message: None):
    """Runs the single rank of each `train` in this process, so that torch is imported only once.

    `on_message` gets every message that the rank would have sent to its parent.
    """
    from clickmill.runtime.ranks import resources
    from clickmill.runtime.ranks.coordinator import use_launcher
    from clickmill.runtime.ranks.rank import Channel
    from clickmill.training.loop import TrainingLoop

    def launch(spec, nodes):
        [node] = nodes
        [config] = spec.rank_configs(node, first_rank=0)
        assert TrainingLoop(config, Channel(on_message)).run()

    with use_launcher(launch), pytest.MonkeyPatch.context() as patch:
        # Only a test that asks for the GPU backend gets it, whatever the machine has.
        patch.setattr(resources, "DRIVER_FILE", Path("/no/driver"))
        yield


def metrics_of(version):
    """Returns the contents of metrics.json in a model version's folder."""
    return json.loads(Path(version, "metrics.json").read_text())


def scores_in(path):
    """Returns the scores in a Parquet file that `predict` wrote."""
    return pq.read_table(path)["score"].to_numpy()


def checkpointed_step(base):
    """Returns the step of the workspace's training checkpoint, or 0 if there is none."""
    states = list(base.glob(".clickmill/training/*/state.json"))
    return json.loads(states[0].read_text())["step"] if states else 0


def flags(options):
    """Returns the command-line flags that correspond to a dict of keyword options."""
    listed = {n: ",".join(map(str, v)) if isinstance(v, list) else v for n, v in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in listed.items()]

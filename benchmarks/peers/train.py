"""This baseline trains DLRM with TorchRec, or DeepFM with Torch-RecHub, on prepared rows.

usage: train.py {torchrec,rechub} WORKSPACE DAY_PREFIX BATCH_ROWS

It prints the samples per second of one epoch, after a warm-up. All batches are built in memory
beforehand, so loading is not timed. The layer sizes are clickmill's defaults.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

DENSE = [f"I{n}" for n in range(1, 14)]
SPARSE = [f"C{n}" for n in range(1, 27)]
DIM, BOTTOM, HIDDEN, WARM_UP = 16, [64], [256, 128], 5


def torchrec_dlrm(frames, sizes):
    """Returns a function that trains TorchRec's DLRM on a list of batches, and the batches.

    The model is sharded over one rank, because only a sharded model has the fused Adagrad.
    """
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
    from torchrec.distributed.types import ShardingPlan
    from torchrec.models.dlrm import DLRM, DLRMTrain
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    store = torch.distributed.FileStore(tempfile.mkstemp()[1], 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    configs = [EmbeddingBagConfig(sizes[name], DIM, name, feature_names=[name]) for name in SPARSE]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.05})
    dlrm = DLRMTrain(DLRM(tables, len(DENSE), [*BOTTOM, DIM], [*HIDDEN, 1]))
    places = dict.fromkeys(SPARSE, table_wise(0, compute_kernel="fused"))
    of_tables = construct_module_sharding_plan(tables, places, world_size=1, device_type="cpu")
    plan = ShardingPlan({"model.sparse_arch.embedding_bag_collection": of_tables})
    model = DistributedModelParallel(
        dlrm, None, torch.device("cpu"), plan, init_data_parallel=False
    )
    assert len(model.fused_optimizer.state_dict()["state"]) == len(SPARSE)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense.values(), 0.0015, fused=True)

    def batch(frame):
        ids = torch.tensor(frame[SPARSE].to_numpy().T.ravel(), dtype=torch.long)
        sparse = KeyedJaggedTensor(SPARSE, ids, lengths=torch.ones(len(ids), dtype=torch.int32))
        floats = torch.tensor(frame[DENSE].to_numpy()).contiguous()
        return Batch(floats, sparse.sync(), torch.tensor(frame["label"].to_numpy()))

    def epoch(batches):
        for each in batches:
            optimizer.zero_grad()
            model(each)[0].backward()
            optimizer.step()

    return epoch, list(map(batch, frames))


def rechub_deepfm(frames, sizes):
    """Returns a function that trains Torch-RecHub's DeepFM on a list of batches, and the batches.

    It uses the library's own trainer, whose Adam optimizer updates every embedding at every step.
    """
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models.ranking import DeepFM
    from torch_rechub.trainers import CTRTrainer

    sparse = [SparseFeature(name, sizes[name], DIM) for name in SPARSE]
    layers = {"dims": HIDDEN, "dropout": 0.1, "activation": "relu"}
    trainer = CTRTrainer(DeepFM([*map(DenseFeature, DENSE), *sparse], sparse, layers))
    columns = ({name: torch.tensor(frame[name].to_numpy()) for name in frame} for frame in frames)
    return trainer.train_one_epoch, [(each, each.pop("label")) for each in columns]


def main(peer, base, prefix, batch_rows):
    """Shuffles one day's rows into batches, times one epoch, and prints the rate as JSON."""
    fit = json.loads(Path(base, "transform/transform.json").read_text())
    sizes = {name: each["ids"] for name, each in fit["categorical"].items()}
    rows = pd.concat(map(pd.read_parquet, Path(base, "crit_parquet").glob(f"{prefix}*")))
    rows, size = rows.sample(frac=1, random_state=0), int(batch_rows)
    frames = [rows[first : first + size] for first in range(0, len(rows), size)]
    torch.set_flush_denormal(True)
    epoch, batches = {"torchrec": torchrec_dlrm, "rechub": rechub_deepfm}[peer](frames, sizes)
    epoch(batches[:WARM_UP])
    began = time.perf_counter()
    epoch(batches)
    print(json.dumps({"samples_per_second": len(rows) / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""This baseline trains one epoch of GraphSAGE with PyTorch Geometric's NeighborLoader.

python graphsage.py GRAPH_FOLDER LOADER_PROCESSES

It takes the model's settings from the last `graph train` there. Each layer computes only the nodes
that the next needs, and the embeddings get sparse gradients. Only the epoch itself is timed.
"""

import ctypes
import json
import sys
import time
from pathlib import Path

import numpy as np
import pyg_lib
import torch
import torch_geometric
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import SAGEConv

VALID_NODES = 20_000
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Model(nn.Module):
    """An embedding for each node, a SAGEConv for each hop, and a linear head."""

    def __init__(self, node_count: int, class_count: int, settings: dict) -> None:
        super().__init__()
        width = settings["embedding_dim"]
        self.embeddings = nn.Embedding(node_count, width, sparse=True)
        nn.init.normal_(self.embeddings.weight, std=settings["embedding_std"])
        self.layers = nn.ModuleList(SAGEConv(width, width) for _ in settings["fan_out"])
        self.head = nn.Linear(width, class_count)
        self.dropout = nn.Dropout(settings["dropout"])

    def forward(self, batch: Data) -> torch.Tensor:
        """Returns the logits of the batch's first nodes. Only computed nodes get dropout."""
        vectors = self.embeddings(batch.n_id)
        for index, layer in enumerate(self.layers):
            hops = len(self.layers) - index
            nodes, edges = sum(batch.num_sampled_nodes[:hops]), sum(batch.num_sampled_edges[:hops])
            inputs = vectors.relu() if index else vectors
            vectors = self.dropout(layer((inputs, inputs[:nodes]), batch.edge_index[:, :edges]))
        return self.head(vectors)


def main(folder: Path, loader_processes: int) -> None:
    """Prints the epoch's time and the accuracy after it, as JSON."""
    # These are the settings of malloc and of tiny numbers that clickmill's trainers have.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 25)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 27)
    torch.set_flush_denormal(True)
    torch.set_num_threads(max(1, torch.get_num_threads() - loader_processes))
    metrics = json.loads((folder / "metrics.json").read_text())
    settings = metrics["settings"]
    offsets, sources, classes = (
        torch.from_numpy(np.load(folder / f"arrays/{name}.npy").astype(np.int64))
        for name in ("edges/offsets", "edges/items", "classes")
    )
    targets = torch.arange(len(classes)).repeat_interleave(offsets.diff())
    graph = Data(edge_index=torch.stack([sources, targets]), y=classes, num_nodes=len(classes))
    order = torch.randperm(len(classes))

    def loader(nodes: torch.Tensor) -> NeighborLoader:
        return NeighborLoader(
            graph,
            settings["fan_out"],
            nodes,
            batch_size=settings["batch_size"],
            is_sorted=True,
            shuffle=True,
            num_workers=loader_processes,
        )

    model = Model(len(classes), int(classes.max()) + 1, settings)
    table, *dense = model.parameters()
    rate, epsilon = settings["embedding_learning_rate"], settings["embedding_epsilon"]
    optimizers = (
        torch.optim.Adagrad([table], lr=rate, eps=epsilon),
        torch.optim.Adam(dense, lr=settings["learning_rate"], fused=True),
    )
    batches = loader(order[: metrics["train_examples"]])
    began = time.perf_counter()
    for batch in batches:
        model.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.y[: batch.batch_size]).backward()
        for optimizer in optimizers:
            optimizer.step()
    seconds = time.perf_counter() - began

    model.eval()
    with torch.no_grad():
        right = sum(
            int((model(batch).argmax(1) == batch.y[: batch.batch_size]).sum())
            for batch in loader(order[-VALID_NODES:])
        )
    modules = torch_geometric, pyg_lib, torch
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in modules)
    print(json.dumps({"seconds": seconds, "accuracy": right / VALID_NODES, "versions": versions}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

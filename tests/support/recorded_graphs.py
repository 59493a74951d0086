"""This module simulates CUDA graphs on CPU tensors.

A capture records each operator with the very tensors and numbers that it was given, and a replay
runs only those again. As on a GPU, a replay therefore runs none of the step's Python, and does not
notice a tensor that has been replaced since.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from clickmill.training import cuda_graph

aten = torch.ops.aten


class RecordedGraph(TorchDispatchMode):
    """A stand-in for `torch.cuda.CUDAGraph` that records operators while it is entered."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0
        self.hazards = []
        """The operators that a GPU could not capture, each with its first argument."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if needs_the_host(operator, args):
            self.hazards.append((operator, args[0]))
        result = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # Aliases keep the shapes of this moment, should a tensor be reshaped in place later.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self.calls.append((operator, *aliases))
        return result

    def replay(self):
        """Runs the recorded operators again, and writes their results to the recorded tensors."""
        self.replays += 1
        for operator, args, kwargs, recorded in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for target, result in zip(tree_leaves(recorded), results, strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != result.data_ptr():
                    target.copy_(result)


def needs_the_host(operator, args):
    """Returns whether an operator reads values from the device, or makes a tensor of host data."""
    if operator in (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return operator is aten.lift_fresh.default or bool(tags.intersection(operator.tags))


def record_graphs(monkeypatch):
    """Makes captures use `RecordedGraph`, and returns the list that collects their graphs."""
    graphs = []

    def new_graph():
        graphs.append(RecordedGraph())
        return graphs[-1]

    stand_ins = {
        "CUDAGraph": new_graph,
        "graph": lambda graph: graph,
        "Stream": lambda: SimpleNamespace(wait_stream=lambda stream: None),
        "stream": nullcontext,
        "default_stream": lambda: None,
        "synchronize": lambda: None,
    }
    # The rest of torch keeps its own torch.cuda.
    stand_in = SimpleNamespace(
        cuda=SimpleNamespace(**stand_ins), OutOfMemoryError=torch.OutOfMemoryError
    )
    monkeypatch.setattr(cuda_graph, "torch", stand_in)
    monkeypatch.setattr(
        cuda_graph, "make_graphed", lambda function, _: cuda_graph.capture(function)
    )
    return graphs

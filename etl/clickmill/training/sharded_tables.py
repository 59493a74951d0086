"""Embedding tables that TorchRec spreads over the ranks. Its backward pass also updates them."""

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, distributed
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingEnv

from clickmill.models.shape import Shape

WIDTH_STEP = 4
"""FBGEMM takes only such widths. The spare cells get no gradient, and are never stored."""
_OPTIMIZERS = {"adagrad": EmbOptimType.EXACT_ADAGRAD, "sgd": EmbOptimType.EXACT_SGD}


class ShardedTables:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape, self._device, settings = shape, device, shape.settings
        self._names = [column.name for column in shape.inputs.sparse]
        self._width = -(-shape.width // WIDTH_STEP) * WIDTH_STEP
        self._table_rows = torch.tensor(shape.table_rows, device=device)
        configs = [
            EmbeddingBagConfig(rows, self._width, name, feature_names=[name])
            for name, rows in zip(self._names, shape.table_rows.tolist(), strict=True)
        ]
        whole = EmbeddingBagCollection(configs, device=torch.device("meta"))
        optimizer = {
            "optimizer": _OPTIMIZERS[settings.embedding_optimizer],
            "learning_rate": settings.embedding_learning_rate,
            "eps": settings.embedding_epsilon,
        }
        sharder, size = (
            EmbeddingBagCollectionSharder(fused_params=optimizer),
            distributed.get_world_size(),
        )
        places = {
            name: table_wise(rank, compute_kernel="fused")
            for name, rank in zip(self._names, shape.owners(size), strict=True)
        }
        # TorchRec takes a rank's GPU to be its number modulo this.
        node_size = torch.tensor((device.index or 0) + 1, device=device)
        distributed.all_reduce(node_size, distributed.ReduceOp.MAX)
        plan = construct_module_sharding_plan(
            whole, places, sharder, int(node_size), size, device.type
        )
        self._module = sharder.shard(
            whole, plan, ShardingEnv.from_process_group(distributed.group.WORLD), device
        )
        weights, states = (
            self._module.state_dict(),
            self._module.fused_optimizer.state_dict()["state"],
        )
        self.weights: dict[int, Tensor] = {}
        self.squares: dict[int, Tensor] = {}
        for index, name in enumerate(self._names):
            key = f"embedding_bags.{name}.weight"
            for shard in weights[key].local_shards():
                self.weights[index] = shard.tensor.detach()[:, : shape.width]
                if settings.embedding_optimizer == "adagrad":
                    [squares] = states[key][f"{name}.momentum1"].local_shards()
                    self.squares[index] = squares.tensor[:, : shape.width]

    def look_up(self, sparse: Tensor) -> Tensor:
        """All ranks must ask together, each for the same number of rows."""
        folded = sparse % self._table_rows if self._shape.settings.max_table_rows else sparse
        ids = folded.T.flatten().long()
        lengths = torch.ones(len(ids), dtype=torch.int32, device=self._device)
        found = self._module(
            KeyedJaggedTensor(self._names, ids, lengths=lengths, stride=len(sparse))
        ).wait()
        vectors: Tensor = found.values().view(*sparse.shape, self._width)
        order = [found.keys().index(name) for name in self._names]
        if order != sorted(order):
            vectors = vectors[:, order]
        return vectors[..., : self._shape.width]

    def step(self) -> None:
        return

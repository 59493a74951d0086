"""This module shards the embedding tables over the ranks, with TorchRec."""

import math
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, distributed
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingEnv

from clickmill.models.shape import PADDING, ModelShape
from clickmill.training.tables import wrap_ids

WIDTH_MULTIPLE = 4
"""FBGEMM needs a table's width to be a multiple of this. The padding is not trained or stored."""
_OPTIMIZERS = {"adagrad": EmbOptimType.EXACT_ADAGRAD, "sgd": EmbOptimType.EXACT_SGD}


class ShardedTables:
    """The `EmbeddingTables` of a run with several ranks, where each table lives on one rank."""

    def __init__(self, shape: ModelShape, device: torch.device) -> None:
        self._shape = shape
        self._device = device
        # TorchRec makes these the names of modules, which a column's own name may not suit.
        self._names = [f"column_{index}" for index in range(len(shape.inputs.sparse))]
        self._padded_width = math.ceil(shape.width / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        self._table_rows = torch.tensor(shape.slot_table_rows, device=device)
        self._module = self._build_sharded_module()

        # These are views of TorchRec's own tensors, without the padding.
        self.weights: dict[int, Tensor] = {}
        self.adagrad_sums: dict[int, Tensor] = {}
        module_state = self._module.state_dict()
        optimizer_state = self._module.fused_optimizer.state_dict()["state"]
        for index, name in enumerate(self._names):
            key = f"embedding_bags.{name}.weight"
            for shard in module_state[key].local_shards():  # Only the table's own rank has one.
                self.weights[index] = shard.tensor.detach()[:, : shape.width]
                if shape.settings.embedding_optimizer == "adagrad":
                    [sums] = optimizer_state[key][f"{name}.momentum1"].local_shards()
                    self.adagrad_sums[index] = sums.tensor[:, : shape.width]

    def look_up(self, sparse: Tensor) -> Tensor:
        """Returns the embeddings of a batch. All ranks must call it with equally many rows."""
        ids, lengths = self._bags(sparse)
        features = KeyedJaggedTensor(self._names, ids, lengths=lengths, stride=len(sparse))
        pooled = self._module(features).wait()
        embeddings: Tensor = pooled.values().view(len(sparse), len(self._names), self._padded_width)
        # TorchRec may return the tables in another order than that of the columns.
        positions = [pooled.keys().index(name) for name in self._names]
        if positions != sorted(positions):
            embeddings = embeddings[:, positions]
        if self._shape.inputs.has_lists:
            embeddings = embeddings / lengths.view(len(self._names), -1).T.clamp(min=1)[:, :, None]
        return embeddings[..., : self._shape.width]

    def _bags(self, sparse: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all ids column by column, and the number of ids in each row of each column."""
        rows = wrap_ids(sparse, self._table_rows, self._shape).long()
        if not self._shape.inputs.has_lists:
            return rows.T.flatten(), torch.ones(
                rows.numel(), dtype=torch.int32, device=self._device
            )
        slot_counts = self._shape.inputs.slot_counts
        masks = torch.split(sparse != PADDING, slot_counts, 1)
        columns = zip(torch.split(rows, slot_counts, 1), masks, strict=True)
        ids = torch.cat([slots[mask] for slots, mask in columns])
        return ids, torch.cat([mask.sum(1, dtype=torch.int32) for mask in masks])

    def step(self) -> None:
        """Does nothing, because TorchRec's fused optimizer has run in the backward pass."""

    def _build_sharded_module(self) -> Any:
        """Returns TorchRec's sharded `EmbeddingBagCollection`, with its optimizer fused in."""
        shape = self._shape
        settings = shape.settings
        world_size = distributed.get_world_size()
        configs = [
            EmbeddingBagConfig(row_count, self._padded_width, name, feature_names=[name])
            for name, row_count in zip(self._names, shape.table_rows.tolist(), strict=True)
        ]
        unsharded = EmbeddingBagCollection(configs, device=torch.device("meta"))
        sharder = EmbeddingBagCollectionSharder(
            fused_params={
                "optimizer": _OPTIMIZERS[settings.embedding_optimizer],
                "learning_rate": settings.embedding_learning_rate,
                "eps": settings.embedding_epsilon,
            }
        )
        sharding = {
            name: table_wise(rank, compute_kernel="fused")
            for name, rank in zip(self._names, shape.table_ranks(world_size), strict=True)
        }
        # TorchRec takes a rank's GPU index to be its rank modulo the number of GPUs per node.
        gpus_per_node = torch.tensor((self._device.index or 0) + 1, device=self._device)
        distributed.all_reduce(gpus_per_node, distributed.ReduceOp.MAX)
        plan = construct_module_sharding_plan(
            unsharded, sharding, sharder, int(gpus_per_node), world_size, self._device.type
        )
        environment = ShardingEnv.from_process_group(distributed.group.WORLD)
        return sharder.shard(unsharded, plan, environment, self._device)

"""This module makes small trainers and random batches to test single steps. It imports torch."""

import numpy as np
import torch

from clickmill.criteo import CRITEO
from clickmill.models.settings import ModelSettings
from clickmill.models.shape import ModelInputs, ModelShape
from clickmill.schema import Column
from clickmill.storage.tensors import map_tensors
from clickmill.training.device_loader import TensorBatch
from clickmill.training.graphed_trainer import GraphedTrainer
from clickmill.training.loader import ArrayBatch
from clickmill.training.trainer import Trainer

BATCH_ROWS = 256
SHORT_BATCH_ROWS = 37
SHORT_STEP = 3
INPUTS = ModelInputs(
    [Column("I1", "int32"), Column("I2", "float32")],
    [Column("C1", "int32", 3), Column("C2", "int32", 50), Column("C3", "int32", 2000)],
    CRITEO,
)


def shape_of(model, **options):
    """Returns the shape of a small model with the architecture `model`."""
    sizes = {"embedding_dim": 8, "hidden": (16, 8), "cross_rank": 4, "batch_size": BATCH_ROWS}
    return ModelShape(INPUTS, ModelSettings(model, **sizes | options).auto_tuned(BATCH_ROWS))


def eager(shape, device, backend):
    """Returns an initialized trainer that runs each step eagerly."""
    trainer = Trainer(shape, torch.device(device), BATCH_ROWS, backend)
    trainer.initialize(0.3)
    return trainer


def graphed(shape, device):
    """Returns an initialized trainer that replays its steps as a CUDA graph."""
    trainer = GraphedTrainer(shape, torch.device(device), BATCH_ROWS, BATCH_ROWS)
    trainer.initialize(0.3)
    return trainer


def take_steps(trainer, device, steps):
    """Takes these steps, with a short batch and an evaluation among them, and returns the loss."""
    for step in steps:
        random = np.random.default_rng(step)
        rows = SHORT_BATCH_ROWS if step == SHORT_STEP else BATCH_ROWS
        dense = random.normal(size=(rows, len(INPUTS.dense))).astype(np.float32)
        sparse = random.integers(INPUTS.id_counts, size=(rows, len(INPUTS.sparse))).astype(np.int32)
        labels = (dense[:, 0] + sparse[:, 0] > 1.5).astype(np.float32)
        batch = TensorBatch.from_numpy(ArrayBatch(dense, sparse, labels), torch.device(device))
        trainer.train_step(batch, step)
        if step == SHORT_STEP:
            trainer.predict_logits(batch)
    return trainer.pop_loss()


def saved_weights(trainer, folder):
    """Saves a checkpoint, and returns its network and its embeddings as one vector each."""
    trainer.save(folder, with_optimizer=True)
    files = (map_tensors(folder / f"{name}.safetensors") for name in ("network", "embeddings"))
    return [np.concatenate([array.ravel() for array in file.values()]) for file in files]


def disagreement(actual, expected, start):
    """Returns the distance between two sets of weights, relative to how far training moved them."""
    return np.max(
        [
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - before)
            for ours, theirs, before in zip(actual, expected, start, strict=True)
        ]
    )

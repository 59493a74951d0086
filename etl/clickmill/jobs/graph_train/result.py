"""The result that `graph train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class GraphTrainResult:
    """The outcome of `graph train`. The metrics are those of the validation nodes or edges."""

    task: str
    """This is "classify" or "link"."""
    accuracy: float | None
    """For `classify`, the share of the nodes that got their own class."""
    auc: float | None
    """For `link`, the area under the ROC curve of the edges against as many pairs without one."""
    log_loss: float
    """The mean cross-entropy."""
    nodes: int
    """The number of nodes, each of which has a vector."""
    train_examples: int
    """The number of nodes or edges that the model learned from, without the holdout."""
    valid_examples: int
    """The number of validation nodes or edges."""
    path: Path
    """The file of the vectors."""
    epochs: float
    """The number of epochs that ran."""
    best_epoch: float
    """How many epochs the weights that gave the vectors were trained for."""
    samples_per_second: float
    """The nodes or edges that all trainers learned from in a second, sampling included."""
    ranks: int
    """The number of trainers."""
    strategy: str
    """This is "hybrid" or "ps", or "allreduce" for one process."""
    servers: int
    """The number of parameter servers."""
    embedding_bytes: int | None
    """With servers, the bytes of rows, gradients, ids and clocks to and from trainers."""
    cache_hit_rate: float | None
    """With servers, the share of the batches' distinct rows that needed no pull."""
    synthetic: bool
    """Whether the graph's days came from `synth`."""
    backend: str
    """This is "cpu" or "gpu", depending on which trained the model."""
    fallbacks: tuple[str, ...]
    """On the GPU backend, one sentence for each way in which the work did not run wholly on a GPU.
    """
    reused: bool
    """This is always False, because this job does its work every time."""
    seconds: float
    """The wall time of the job."""

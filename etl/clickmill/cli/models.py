"""The commands that train and use models."""

from typing import Any

import click

from clickmill.cli import options
from clickmill.cli.options import option, together
from clickmill.cli.running import carry_out

_rows = together(
    option("--valid-days", "The days that judge the model.", "DAYS"),
    option("--valid-fraction", "Or a share of the rows, drawn by the seed.", "F", type=float),
    option("--valid-rows", "Only a random sample of so many of those.", "N", type=int),
    option("--train-days", "The days to learn from.  [default: all others but test]", "DAYS"),
    option("--name", "Its folder in models/.  [default: the model]", "NAME"),
    option(
        "--from", "Continue this model, on days that are new to it.", "MODEL", argument="from_model"
    ),
    option("--preset", "Published settings.", "mlperf-dlrm|mlperf-dcnv2|bars"),
    option("--config", "Any of the settings below, in TOML.", "FILE"),
)
_sizes = together(
    option("--embedding-dim", "Floats in an embedding.  [default: 16]", "N"),
    option("--hidden", "The MLP's layers.  [default: 256,128]", "LIST"),
    option("--bottom", "Layers for the dense columns.  [default: 64 in dlrm]", "LIST"),
    option("--cross-layers", "In dcn and dcnv2.  [default: 2]", "N"),
    option("--cross-rank", "In dcnv2, or 0 for full matrices.  [default: 64]", "N"),
    option("--stacked/--parallel", "The MLP after or beside the crosses.  [default: parallel]"),
    option("--max-table-rows", "Take ids modulo this.  [default: 0, none]", "N"),
)
_learning = together(
    option("--batch-size", "Over all ranks.  [default: to suit the rows]", "N"),
    option("--epochs", "At most.  [default: to suit the rows]", "N"),
    option("--holdout-rows", "Training rows that decide when to stop.  [default: a tenth]", "N"),
    option("--patience", "Evaluations without a gain, to stop.  [default: 6]", "N"),
    option("--dropout", "In the MLP.  [default: 0.1]", "X"),
    option("--optimizer", "Of the dense layers.  [default: adam]", "adam|adagrad|sgd"),
    option("--learning-rate", "[default: 0.0015]", "X"),
    option("--embedding-optimizer", "[default: adagrad]", "adagrad|sgd"),
    option("--embedding-learning-rate", "[default: 0.05, or 0.02 in lr and fm]", "X"),
    option("--embedding-epsilon", "Adagrad's.  [default: 1 / the batch size]", "X"),
    option("--embedding-std", "At the start, or 0 for DLRM's rule.  [default: 0.01]", "X"),
    option(
        "--precision", "[default: auto, bfloat16 on GPUs that have it]", "auto|float32|bfloat16"
    ),
    option("--seed", "[default: 0]", "N"),
    option("--checkpoint-seconds", "Between checkpoints.  [default: to cost 3%]", "X", type=float),
)


@click.command()
@option("--model", "The architecture.", "lr|fm|wdl|deepfm|dcn|dcnv2|dlrm")
@_rows
@_sizes
@_learning
@options.workspace()
@option("--workers", "Ranks on each node.  [default: 1, or one for each GPU]", "N", type=int)
@option("--memory-limit", "Refuse a model that needs more on a node.", "SIZE")
@options.backend
@options.in_slurm
@options.joining
@options.printing
def train(**given: Any) -> None:
    """Train a click model on the prepared days, and publish a new version in models/."""
    carry_out("train", given)


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@option("--model", "NAME, NAME/VERSION, or the folder of a version.", "MODEL")
@option("--out", "Gets a column `score`, in input order.", "FILE.parquet")
@option("--bad-rows", "Stop at a bad row, or give it a null score.  [default: stop]", "stop|null")
@options.padding
@options.common()
def predict(**given: Any) -> None:
    """Score click logs, with or without labels."""
    carry_out("predict", given)


COMMANDS = train, predict

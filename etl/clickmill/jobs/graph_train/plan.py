"""Divides a graph's examples, and works out the settings and the plan of a run."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from clickmill.errors import DataError, UsageError
from clickmill.graphs import settings as graph_settings
from clickmill.graphs.lists import map_array
from clickmill.graphs.settings import CLASSIFY, FEATURES, IDS, GraphSettings, GraphShape
from clickmill.graphs.stored import EDGES_FOLDER, NO_CLASS, Graph
from clickmill.jobs.graph_train.options import GraphTrainOptions
from clickmill.training.graphs import examples
from clickmill.training.graphs.plan import HOLDOUT, TRAINING, VALIDATION, GraphPlan


def resolve_shape(options: GraphTrainOptions, graph: Graph) -> GraphShape:
    """Returns the model that the options ask for, or raises if the graph cannot train it."""
    metadata = graph.metadata
    if options.task == CLASSIFY and len(metadata.classes) < 2:
        raise UsageError(
            "--task classify needs at least two classes, in the last column of --nodes.\n"
            "Build the graph with those, or use --task link."
        )
    if options.embed == FEATURES and not metadata.features:
        raise UsageError("The graph's nodes have no features.\nUse --embed ids.")
    count = metadata.edges
    if options.task == CLASSIFY:
        count = int(np.count_nonzero(graph.classes != NO_CLASS))
    count = max(1, round(count * (1 - options.valid_fraction)))
    values: dict[str, Any] = {
        "embed": FEATURES if metadata.features else IDS,
        "batch_size": graph_settings.tuned_batch_size(count),
        "epochs": graph_settings.tuned_epochs(count),
    }
    given = options.given_values()
    values |= {each.name: given[each.name] for each in fields(GraphSettings) if each.name in given}
    settings = GraphSettings(**values)
    has_features = settings.embed == FEATURES
    return GraphShape(
        settings=settings,
        node_count=metadata.nodes,
        class_count=len(metadata.classes),
        table_rows=metadata.features if has_features else metadata.nodes,
        max_rows_per_node=int(np.diff(graph.features.offsets).max()) if has_features else 1,
    )


def build_plan(
    options: GraphTrainOptions, graph: Graph, shape: GraphShape, run_folder: Path
) -> GraphPlan:
    """Writes the run's examples, which are the same at every resume, and returns its plan."""
    split = options.valid_fraction, shape.settings.seed
    if options.task == CLASSIFY:
        edges_folder = graph.folder / EDGES_FOLDER
        examples.write_node_examples(graph, run_folder, *split)
    else:
        edges_folder = run_folder / "edges"
        examples.write_edge_examples(graph, run_folder, edges_folder, *split)
    names = TRAINING, HOLDOUT, VALIDATION
    counts = {name: len(map_array(run_folder / name)) for name in names}
    if not all(counts.values()):
        kind = "classified nodes" if options.task == CLASSIFY else "edges"
        raise DataError(
            f"The graph has too few {kind}: {counts[TRAINING]:,} would train, {counts[HOLDOUT]:,} "
            f"decide when to stop, and {counts[VALIDATION]:,} validate.\n"
            "Use a larger graph, or another --valid-fraction."
        )
    return GraphPlan(
        shape=shape,
        graph=str(graph.folder),
        edges=str(edges_folder),
        example_counts=counts,
        part_count=graph.partition.parts if graph.partition else 1,
        first_target=graph.metadata.first_target,
        checkpoint_seconds=options.checkpoint_seconds,
    )

"""This module names the two kinds of plan, for code that trains click and graph models alike."""

from pathlib import Path

import msgspec

from clickmill.graphs.settings import GraphSettings, GraphShape
from clickmill.models.settings import ModelSettings
from clickmill.models.shape import ModelShape
from clickmill.training.graphs.plan import GRAPH_PLAN_FILE, GraphPlan
from clickmill.training.plan import TrainingPlan, read_plan

AnyPlan = TrainingPlan | GraphPlan
AnyShape = ModelShape | GraphShape
AnySettings = ModelSettings | GraphSettings


def read_any_plan(folder: Path) -> AnyPlan:
    """Returns the plan of the run in `folder`."""
    path = folder / GRAPH_PLAN_FILE
    if path.exists():
        return msgspec.json.decode(path.read_bytes(), type=GraphPlan)
    return read_plan(folder)

"""This module captures a function as a CUDA graph, which launches all its kernels in one call."""

import os
import warnings
from collections.abc import Callable

import torch

from clickmill.errors import ResourceError

ENABLE_VARIABLE = "CLICKMILL_CUDA_GRAPH"
WARM_UP_CALLS = 3


def is_disabled() -> bool:
    """Returns whether the user has turned CUDA graphs off with CLICKMILL_CUDA_GRAPH=0."""
    return os.environ.get(ENABLE_VARIABLE) == "0"


def make_graphed(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Warms `function` up, and returns a callable that repeats its work on the same tensors.

    The caller must undo what the warm-up changed, and no other thread may use CUDA during this
    call. A CPU has no graphs, so there the result is `function` itself.
    """
    with warnings.catch_warnings():
        # Adam warns once, at its first step outside a graph, and the warm-up has to be outside.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        if device.type == "cuda":
            return capture(function)
        _warm_up(function)
        return function


def capture(function: Callable[[], None]) -> Callable[[], None]:
    """Warms `function` up on a side stream, captures it, and returns the graph's `replay`."""
    side_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.stream(side_stream):
        side_stream.wait_stream(torch.cuda.default_stream())
        _warm_up(function)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            function()
    except torch.OutOfMemoryError:
        raise  # This is a RuntimeError too, but it needs different advice.
    except RuntimeError as error:
        # A failed capture can leave CUDA unusable, so there is no fallback to eager steps.
        reason = str(error).strip().partition("\n")[0]
        raise ResourceError(
            f"The training step could not be captured as a CUDA graph ({reason}).\n"
            f"Set {ENABLE_VARIABLE}=0 to train without one, which is slower."
        ) from error
    return graph.replay


def _warm_up(function: Callable[[], None]) -> None:
    """Lets libraries and optimizers do their first-use setup, which a graph must not repeat."""
    for _ in range(WARM_UP_CALLS):
        function()

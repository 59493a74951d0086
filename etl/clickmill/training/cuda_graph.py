"""Captures a function as a CUDA graph, which launches all of its kernels in one call."""

import os
import warnings
from collections.abc import Callable

import torch

from clickmill.errors import ResourceError

SWITCH = "CLICKMILL_CUDA_GRAPH"
WARM_UP_CALLS = 3


def is_switched_off() -> bool:
    return os.environ.get(SWITCH) == "0"


def replayable(function: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Warms the function up, and returns a call that repeats its work on the same tensors.

    The caller must undo what the warm-up changed, and no other thread may use CUDA meanwhile. A CPU
    has no graphs, so there the call is the function itself.
    """
    with warnings.catch_warnings():
        # Adam warns once, at its first step outside a graph, and the warm-up has to be outside.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        if device.type == "cuda":
            return capture(function)
        _warm_up(function)
        return function


def capture(function: Callable[[], None]) -> Callable[[], None]:
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        _warm_up(function)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            function()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # A failed capture can leave CUDA unusable, so this process does not go on without a graph.
        reason = str(error).strip().partition("\n")[0]
        raise ResourceError(
            f"The training step could not be captured as a CUDA graph ({reason}).\n"
            f"Set {SWITCH}=0 to train without one, more slowly."
        ) from error
    return graph.replay


def _warm_up(function: Callable[[], None]) -> None:
    """Libraries and optimizers set themselves up on first use, which a graph must not repeat."""
    for _ in range(WARM_UP_CALLS):
        function()

"""A kernel checks its arguments on every call, reports errors, and releases the GIL."""

import gc
import pickle
import sys
import threading

import numpy as np
import pytest

from clickmill.backends import host
from clickmill.backends.cpu.jit import (
    FLAG,
    FLOAT,
    INT,
    helper,
    intrinsic,
    kernel,
    reads,
    types,
    writes,
)
from clickmill.backends.host_kernels import Host


@intrinsic
def _item(_, pair, index):
    if not isinstance(index, types.IntegerLiteral):
        return None
    position = index.literal_value

    def generate(context, builder, signature, args):
        return builder.extract_value(args[0], position)

    return pair[position](pair, index), generate


@helper
def _pick(pair, index):
    """This helper compiles only if its index is a constant."""
    return _item(pair, index)


@kernel(
    *[
        ((reads(dtype, 2), reads("boolean").copy(layout="A")), INT, FLOAT, FLAG, writes(dtype))
        for dtype in ("float32", "int64")
    ]
)
def _scale(inputs, step, factor, flag, output):
    values, mask = inputs
    for row in range(0, len(output), step):
        output[row] = values[row, 1] * factor * mask[row]
    return len(output), factor / 2, not _pick((step, flag), 1)


@kernel((writes("int64"), INT))
def _count_until_stopped(cells, limit):
    # Each step stores to an index that LLVM cannot know, so it has to read the flag again.
    for step in range(limit):
        cells[cells[2]] = step + 1
        if cells[0]:
            return True
    return False


def arguments(dtype="float32", **changes):
    values = np.arange(6, dtype=dtype).reshape(3, 2)
    mask = np.array([True, False, True, False, False, False])[::2]
    given = {"values": values, "step": 1, "output": np.zeros(3, dtype)} | changes
    inputs = given.get("inputs", (given["values"], mask))
    return inputs, given["step"], 3, True, given["output"]


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_each_signature_gets_its_arrays_and_returns_its_scalars(dtype):
    # An unpickled array has an equal dtype that is another object.
    values = pickle.loads(pickle.dumps(np.arange(6, dtype=dtype).reshape(3, 2)))
    values.flags.writeable = False
    given = arguments(dtype, values=values.view(np.memmap), step=np.uint8(1))
    references = sys.getrefcount(given[-1])
    result = _scale(*given)
    gc.collect()
    leaked = sys.getrefcount(given[-1]) - references
    assert leaked == 0
    assert (result, type(result[2])) == ((3, 1.5, False), bool)
    assert given[-1].tolist() == [3, 9, 0]


@pytest.mark.parametrize(
    "changes",
    [
        {"values": np.zeros((3, 2), np.int32)},
        {"values": np.zeros((3, 2), ">f4")},
        {"values": np.zeros(6, np.float32)},
        {"values": np.zeros((3, 2), np.float32, order="F")},
        {"values": [[0.0, 0.0]] * 3},
        {"inputs": [np.zeros((3, 2), np.float32), np.ones(3, bool)]},
        {"inputs": (np.zeros((3, 2), np.float32),)},
        {"output": np.frombuffer(bytes(12), np.float32)},
        {"output": np.zeros(6, np.float32)[::2]},
        {"output": None},
        {"step": 1.5},
    ],
)
def test_wrong_argument_is_refused_after_a_good_call(changes):
    _scale(*arguments())
    with pytest.raises(TypeError, match=r"The kernel _scale cannot take|as an integer"):
        _scale(*arguments(**changes))


def test_errors_reach_the_caller():
    _scale(*arguments())
    with pytest.raises(TypeError, match="cannot take"):
        _scale(*arguments()[:-1])
    with pytest.raises(OverflowError):
        _scale(*arguments(step=2**63))
    with pytest.raises(RuntimeError, match="_scale raised an exception"):
        _scale(*arguments(step=0))


def test_python_runs_while_a_kernel_does():
    cells = np.array([0, 0, 1], np.int64)
    was_stopped = []
    thread = threading.Thread(
        target=lambda: was_stopped.append(_count_until_stopped(cells, 10**10))
    )
    thread.start()
    while thread.is_alive() and not cells[1]:
        thread.join(0.001)
    cells[0] = 1
    thread.join()
    assert was_stopped == [True]


def test_backend_can_import_everything_that_its_protocol_names():
    declared = {name for name in dir(Host) if not name.startswith("_")}
    assert "parse_lines" in declared
    assert [name for name in declared if not callable(getattr(host(), name, None))] == []

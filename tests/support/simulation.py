"""Makes the GPU backend's simulation stricter and faster.

NumPy as the array module would hide a host array that reaches device code, so device arrays are
marked, and refuse to mix as CuPy's do.
"""

import functools
import sys
import types

import numba
import numpy as np
from numba import cuda

from clickmill.backends import spellings
from clickmill.backends.gpu import backend, device, kernels  # noqa: F401  (loads every module)
from clickmill.backends.sharing import compiled


def _plain(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if type(value) is np.ndarray and value.ndim:
        raise TypeError("a host array was used on the device")
    return np.asarray(value) if isinstance(value, DeviceArray) else value


def _on_device(function, *arguments, **options):
    result = function(*_plain(arguments), **{name: _plain(v) for name, v in options.items()})
    return result.view(DeviceArray) if isinstance(result, np.ndarray) else result


class DeviceArray(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _on_device(getattr(ufunc, method), *arguments, **options)

    def __array_function__(self, function, _, arguments, options):
        if function is not np.copyto:
            raise TypeError(f"a device array was given to NumPy's {function.__name__}")
        return function(*map(np.asarray, arguments))

    def __setitem__(self, where, value):
        np.asarray(self)[_plain(where)] = _plain(value)

    @property
    def data(self):
        raise TypeError("a device array was read as host memory")


class _StrictModule:
    ndarray = DeviceArray

    def __getattr__(self, name):
        return functools.partial(_on_device, getattr(np, name))


class _Launchable:
    def __init__(self, start):
        self._start = start

    def __getitem__(self, grid):
        return lambda *arguments: self._start(grid, *_plain(arguments))


@numba.njit
def _add(array, index, value):
    array[index] += value


@functools.cache
def _for_one_thread(kernel):
    """The kernel compiled for the CPU, with Numba's real types and checked indices."""
    jit, stand_in = numba.njit(boundscheck=True), types.ModuleType("cuda")
    stand_in.grid, stand_in.gridsize = jit(lambda _: 0), jit(lambda _: 1)
    stand_in.atomic = types.ModuleType("atomic")
    stand_in.atomic.add = _add
    names, rules = compiled(kernels, jit), compiled(spellings, jit)
    shared = names["_judge_line"].py_func.__globals__
    shared |= {f"_{name}": rules[name] for name in ("cell_key", "store", "is_blank")}
    shared["cuda"] = stand_in
    return jit(types.FunctionType(kernel.function.__code__, shared))


def in_simulator(kernel):
    return _Launchable(lambda grid, *given: cuda.jit(kernel.function)[grid](*given))


def on_one_thread(kernel):
    """The simulator parses 500 rows a second, and this a million."""
    return _Launchable(lambda _, *given: _for_one_thread(kernel)(*given))


def be_strict(monkeypatch, launcher):
    for name, module in list(sys.modules.items()):
        if name.startswith("clickmill.backends.gpu.") and hasattr(module, "xp"):
            monkeypatch.setattr(module, "xp", _StrictModule())
    monkeypatch.setattr(device, "_compiled", launcher)

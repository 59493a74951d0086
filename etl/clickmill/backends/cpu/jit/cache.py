"""This module stores the machine code of kernels on disk.

Each file holds a SHA-256 checksum and then an object file. Its name has a hash of everything that
the code depends on, so a file never goes out of date and machines can share a folder. If the cache
is damaged, read-only or full, kernels are compiled again and nothing fails.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import numpy as np

import clickmill
from clickmill.caches import cache_folder

FORMAT_VERSION = 1
CHECKSUM_BYTES = 32

_IMPORT = re.compile(r"\n(?:from|import) (clickmill[\w.]*)(?: import (\([^)]*|.*))?")
_NUMBA_SETTING = re.compile(r"NUMBA_(BOUNDSCHECK|CPU_\w+|ENABLE_AVX|OPT|\w+_VECTORIZE|DEBUGINFO)")
"""These environment variables change the code that Numba generates."""


@cache
def folder() -> Path | None:
    """Returns the folder of the cache, or None if no location is writable."""
    return cache_folder(f"kernels-v{FORMAT_VERSION}", os.environ.get("NUMBA_CACHE_DIR"))


def read(name: str) -> bytes | None:
    """Returns the machine code with this name, or None if it is missing or damaged."""
    if not (root := folder()):
        return None
    try:
        content = (root / name).read_bytes()
    except OSError:
        return None
    checksum, code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return code if checksum == _checksum(name, code) else None


def write(name: str, code: bytes) -> None:
    """Stores machine code if that is possible. Other processes see all of the file or none."""
    if not (root := folder()) or _has_source_changed():
        return
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=root, delete=False) as file:
        try:
            file.write(_checksum(name, code) + code)
            file.flush()
            os.replace(file.name, root / name)
        except OSError:
            os.unlink(file.name)


def _has_source_changed() -> bool:
    """Returns whether a module of clickmill has changed on disk since the package was imported.

    That happens in an upgrade under an open notebook. An entry's name then describes the new files,
    but its code may come from the old ones, and storing it would break every later process.
    """
    modules = [
        module for name, module in list(sys.modules.items()) if name.startswith("clickmill.")
    ]
    try:
        change_times = [os.stat(module.__file__ or "").st_ctime for module in modules]
    except (AttributeError, OSError):
        return True
    now = time.time()  # A later time comes from a file server's clock, not from a change.
    return any(clickmill._IMPORT_TIME <= change_time <= now for change_time in change_times)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


@contextlib.contextmanager
def try_lock(name: str) -> Iterator[bool]:
    """Yields False if another process holds the lock with this name, and otherwise holds it.

    Locks only save duplicate work. So where a file system has none, every process gets True.
    """
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            if root := folder():
                file = stack.enter_context((root / f"{name}.lock").open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def entry_name(label: str, identity: str) -> str:
    """Returns the name of the machine code that this machine compiles for `identity`."""
    digest = hashlib.sha256(f"{identity} {_toolchain()}".encode())
    return f"{label.lstrip('_')}_{digest.hexdigest()[:24]}"


@cache
def _toolchain() -> str:
    """Returns a description of all that affects the machine code, apart from a kernel's source."""
    from llvmlite import binding

    numba = find_spec("numba")
    assert numba, "Numba is a dependency."
    # Reading Numba's version from its file avoids importing it.
    files = [Path(numba.origin or "").with_name("_version.py")]
    files += sorted(Path(__file__).parent.glob("*.py"))
    files += filter(os.path.isfile, [Path(".numba_config.yaml")])  # Numba reads settings from it.
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    versions = sys.implementation.cache_tag, sys.abiflags, np.__version__, llvmlite.__version__
    cpu = [binding.get_process_triple(), binding.get_host_cpu_name()]
    with contextlib.suppress(RuntimeError):  # LLVM cannot list the features of every CPU.
        cpu.append(binding.get_host_cpu_features().flatten())
    settings = sorted(item for item in os.environ.items() if _NUMBA_SETTING.fullmatch(item[0]))
    return f"{digest} {versions} {cpu} {settings}"


@cache
def source_digest(module: str) -> str:
    """Returns a hash of a module's source, and of all that it imports from clickmill at any depth.

    A kernel takes in helpers and constants from those modules.
    """
    digests = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in digests:
            digests[name], imported = _read_module(name)
            pending += imported
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@cache
def _read_module(module: str) -> tuple[str, list[str]]:
    """Returns a hash of a loaded module's source, and the clickmill modules that it imports."""
    try:
        source = Path(sys.modules[module].__file__ or "").read_text("utf-8")
    except (AttributeError, OSError, ValueError):  # Code without a source file is never reused.
        return os.urandom(16).hex(), []
    imported = []
    for package, names in _IMPORT.findall(f"\n{source}"):
        submodules = [f"{package}.{name}" for name in re.findall(r"\w+", names)]
        imported += [name for name in (package, *submodules) if name in sys.modules]
    return hashlib.sha256(source.encode()).hexdigest(), imported

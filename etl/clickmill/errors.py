"""Defines the errors that clickmill raises. Each message says what, where, and what to do next."""

import contextlib
import errno
from collections.abc import Iterator
from importlib.util import find_spec

_OUT_OF_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class ClickmillError(Exception):
    """The base class of all errors that clickmill raises."""


class DataError(ClickmillError, ValueError):
    """The input is missing, damaged or not a click log."""


class UsageError(ClickmillError, ValueError):
    """An option is invalid, or contradicts another option."""


class WorkspaceError(ClickmillError):
    """The workspace cannot be read or written in its current state."""


class ResourceError(ClickmillError):
    """Something that the job needs is lacking, such as memory, disk space, workers or a package."""


def require_extra(extra: str, *modules: str) -> None:
    """Raises a ResourceError with the extra's install command if any of the modules is missing."""
    for module in modules:
        if not find_spec(module):
            raise ResourceError(
                f"This needs {module}, which is not installed.\n"
                f"In clickmill's folder, run: pip install '.[{extra}]'"
            )


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turns a MemoryError or an OSError in the block into a ClickmillError with a remedy."""
    try:
        yield
    except MemoryError:
        raise ResourceError(
            "Memory ran out.\nLower --workers or --memory-limit, and run the command again."
        ) from None
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        if error.errno in _OUT_OF_SPACE_ERRNOS:
            raise ResourceError(
                f"{problem}\nMake room on the disk, or use --scratch-dir. "
                "Then run the same command again to resume."
            ) from None
        raise WorkspaceError(
            f"{problem}\nCheck that the path exists and that you have permission to use it, "
            "on every worker's node too."
        ) from None

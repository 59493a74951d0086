"""Every failure that clickmill reports. A message says what, where, and what to do next."""

import contextlib
import errno
from collections.abc import Iterator
from importlib.util import find_spec


class ClickmillError(Exception):
    """The base of all errors that clickmill raises."""


class DataError(ClickmillError, ValueError):
    """The input is missing, damaged or not a click log."""


class UsageError(ClickmillError, ValueError):
    """An option is invalid, or contradicts another."""


class WorkspaceError(ClickmillError):
    """The workspace cannot be read or written as it stands."""


class ResourceError(ClickmillError):
    """Memory, disk space or workers are lacking."""


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise ResourceError(
                f"This needs {module}, which is not installed.\n"
                f"In clickmill's folder, run: pip install '.[{extra}]'"
            )


@contextlib.contextmanager
def explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ResourceError(
            "Memory ran out.\nLower --workers or --memory-limit, and run the command again."
        ) from None
    except OSError as error:
        what = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ResourceError(
                f"{what}\nMake room, or use --scratch-dir. The same command continues the job."
            ) from None
        raise WorkspaceError(
            f"{what}\nCheck that it exists and that you may use it, on every worker's node too."
        ) from None

"""Finds a writable folder for files that can be rebuilt, such as compiled kernels.

The folder is never inside the installed package, which may be read-only.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_folder(name: str, preferred: str | None = None) -> Path | None:
    """Creates and returns the cache folder with this name, or None if no location is writable.

    It tries the `preferred` folder, then the user's cache folder, then the temporary folder.
    """
    for root in _candidate_roots(preferred):
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The cache holds code that we will run, so another user's folder is not safe.
            if root.lstat().st_uid != os.getuid():
                continue
            (root / name).mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()  # Fails if the folder is read-only.
        except OSError:
            continue
        return root / name
    return None


def _candidate_roots(preferred: str | None) -> Iterator[Path]:
    if preferred:
        yield Path(preferred, "clickmill")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if user_cache.is_absolute():
        yield user_cache / "clickmill"
    with contextlib.suppress(FileNotFoundError):  # No temporary folder is writable.
        yield Path(tempfile.gettempdir(), f"clickmill-cache-{os.getuid()}")

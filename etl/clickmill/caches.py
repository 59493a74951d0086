"""Folders for what can be made again: never inside the install, which may be read-only."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_folder(name: str, preferred: str | None = None) -> Path | None:
    """The folder of this name under the first usable root."""
    for root in _roots(preferred):
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.lstat().st_uid != os.getuid():  # The cache holds code that we will run.
                continue
            (root / name).mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
        except OSError:
            continue
        return root / name
    return None


def _roots(preferred: str | None) -> Iterator[Path]:
    if preferred:
        yield Path(preferred, "clickmill")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if user_cache.is_absolute():
        yield user_cache / "clickmill"
    yield Path(tempfile.gettempdir(), f"clickmill-cache-{os.getuid()}")

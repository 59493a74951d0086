"""Turns the name of an input into a location, which is a local path or a URL."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from clickmill.errors import UsageError
from clickmill.storage.remote.base import Url, without_secrets

Location = Path | Url
"""A file or folder, local or remote. Both types have the methods that reading a day needs."""

_SCHEME = re.compile(r"([a-z][a-z0-9+]*)://", re.IGNORECASE)
_CHAINED_URL = re.compile(r"[a-z0-9]+::.*://")


def parse_location(name: str, root: Path | None = None) -> Location:
    """Returns the URL or the absolute path that a name stands for.

    A relative path starts at `root`, or else at the current folder. A file:// URL becomes a path.
    """
    if _CHAINED_URL.match(name):
        raise UsageError(
            "clickmill does not support chained URLs.\nGive only the part after the last ::."
        )
    match = _SCHEME.match(name)
    if not match:
        if root:
            return root / name
        return Path(os.path.abspath(os.path.expanduser(name)))
    scheme = match[1].lower()
    if scheme == "file":
        return Path(os.path.abspath(unquote(name[match.end() :].removeprefix("localhost/"))))
    try:
        _ = urlsplit(name).port  # Reading the port validates it.
    except ValueError:
        raise UsageError(
            f"{without_secrets(name)} is not a valid URL.\n"
            "Check its host and port, and write any / in a password as %2F."
        ) from None
    # These imports are lazy, so that a run on local files never loads an HTTP client.
    if scheme in ("http", "https"):
        from clickmill.storage.remote.http import HttpUrl

        return HttpUrl(name)
    from clickmill.storage.remote.stores import StoreUrl

    return StoreUrl(name.rstrip("/"))

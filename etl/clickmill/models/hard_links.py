"""Replaces the hard links in model versions with copies.

Earlier releases linked each version's Transform to the workspace's. `cp` writes into the file that
it finds, so copying over one such version would change all of them.
"""

import errno
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from clickmill.storage.files import flush_to_disk, replacing
from clickmill.workspace.layout import TRANSFORM

_READ_ONLY_OR_GONE = errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT


def replace_hard_links(models: Path, warn: Callable[[str], None]) -> None:
    """Gives each version files of its own, with the same content, owner, mode and age.

    This needs no lease, because a reader finds the same bytes before and after. Weights whose only
    other links lie outside `models`, as in a backup, are left alone: they may be very large.
    """
    seen: set[tuple[int, int]] = set()
    for path in sorted(_files_of_versions(models)):
        try:
            status = path.lstat()
            inode = status.st_dev, status.st_ino
            is_linked = stat.S_ISREG(status.st_mode) and status.st_nlink > 1
            if is_linked and (inode in seen or path.relative_to(models).parts[2] == TRANSFORM):
                _replace_with_copy(path, status)
            seen.add(inode)
        except OSError as error:
            if error.errno not in _READ_ONLY_OR_GONE:
                warn(
                    f"{path} is a hard link, and could not be replaced with a copy "
                    f"({error.strerror}). The next command tries again."
                )
                return


def _files_of_versions(models: Path) -> Iterator[Path]:
    for version in glob.glob("*/[0-9]*", root_dir=models):
        for folder, _, names in os.walk(models / version):
            yield from (Path(folder, name) for name in names if not name.startswith("."))


def _replace_with_copy(path: Path, before: os.stat_result) -> None:
    with replacing(path) as draft:
        shutil.copy2(path, draft)
        if (draft.stat().st_uid, draft.stat().st_gid) != (before.st_uid, before.st_gid):
            os.chown(draft, before.st_uid, before.st_gid)
        flush_to_disk(draft)
        if path.stat().st_mtime_ns != before.st_mtime_ns:
            raise OSError(errno.EBUSY, "it is being written to")

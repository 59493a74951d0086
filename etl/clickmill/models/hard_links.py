"""This module repairs model versions that an earlier release stored with hard links.

That release hard-linked the files of each version's transform to those of the workspace. `cp`
writes into an existing file instead of replacing it, so copying a model over one such version would
also change the other versions and the workspace's transform. New versions have no links,
but linked ones remain on users' disks.

Every command that writes to a workspace runs this, as do `serve`, `predict`, `publish` and
`rollback`. With nothing to repair, it costs one `lstat` for each file of each version, and opens no
file. It leaves no "done" marker, because a backup can bring a linked version back at any time.
"""

import errno
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from clickmill.storage.files import atomic_write_path, flush_to_disk
from clickmill.workspace.layout import TRANSFORM

_READ_ONLY_OR_GONE = errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT


def replace_hard_links(models_folder: Path, warn: Callable[[str], None]) -> None:
    """Replaces hard links in model versions with copies of the same content, owner, mode and mtime.

    This needs no lease, because a reader finds the same bytes before and after. Weights whose only
    other links are outside `models_folder`, as in a backup, are left alone: they may be very large.
    Files that this user may not replace are skipped without a warning.
    """
    seen_inodes: set[tuple[int, int]] = set()
    for path in sorted(_linked_files(models_folder)):
        try:
            status = path.lstat()  # Replacing an earlier file may have removed the other link.
            inode = status.st_dev, status.st_ino
            _model, _version, first_part, *_ = path.relative_to(models_folder).parts
            if status.st_nlink > 1 and (first_part == TRANSFORM or inode in seen_inodes):
                _replace_with_copy(path, status)
            seen_inodes.add(inode)
        except OSError as error:
            if error.errno not in _READ_ONLY_OR_GONE:
                warn(
                    f"{path} is a hard link, and could not be replaced with a copy "
                    f"({error.strerror}). The next command tries again."
                )
                return


def _linked_files(models_folder: Path) -> Iterator[Path]:
    """Yields the regular files in all versions that have more than one link, except hidden ones."""
    for version in glob.glob("*/[0-9]*", root_dir=models_folder):
        for folder, _, names in os.walk(models_folder / version):
            for name in names:
                with suppress(OSError):
                    # Building a Path for every file would cost more than the system call does.
                    status = os.lstat(f"{folder}/{name}")
                    is_linked = status.st_nlink > 1 and stat.S_ISREG(status.st_mode)
                    if is_linked and not name.startswith("."):
                        yield Path(folder, name)


def _replace_with_copy(path: Path, original: os.stat_result) -> None:
    with atomic_write_path(path) as copy:
        shutil.copy2(path, copy)
        if (copy.stat().st_uid, copy.stat().st_gid) != (original.st_uid, original.st_gid):
            os.chown(copy, original.st_uid, original.st_gid)
        flush_to_disk(copy)
        if path.stat().st_mtime_ns != original.st_mtime_ns:
            raise OSError(errno.EBUSY, "it is being written to")

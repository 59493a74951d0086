"""Recognizes the files and folders that are found beside click logs but contain no rows."""

import re

from clickmill.sources.discovery.partitions import parse_partition

_DOCS_AND_CHECKSUMS = (
    r"(readme|licen[cs]e|checksums?|(md5|sha\d*)sums?)(\..*)?|.*\.(md|md5|sha\d*)(sum)?"
)
_WRITER_METADATA_PATTERN = (
    r"_SUCCESS(\..*)?|_(common_)?metadata(\.json)?|_file_list\.txt|_(started|committed)_.*"
    r"|_temporary|_delta_log|_change_data|_spark_metadata|_symlink_format_manifest|__MACOSX"
    r"|.*\.(crc|crcsum|pbtxt)|.*_\$folder\$|.*\._COPYING_"
)
_SIDE_FILE = re.compile(
    rf"\..*|{_DOCS_AND_CHECKSUMS}|{_WRITER_METADATA_PATTERN}", re.IGNORECASE | re.DOTALL
)
_WRITER_METADATA = re.compile(_WRITER_METADATA_PATTERN, re.DOTALL)


def is_side_file(name: str) -> bool:
    """Returns whether a file or folder with this name is skipped without a message.

    That applies to hidden files, READMEs, licences, checksums and the metadata of writers. It does
    not apply to a partition such as `site=example.md`, unless that is hidden.
    """
    if not _SIDE_FILE.fullmatch(name):
        return False
    return name.startswith(".") or not parse_partition(name)


def is_writer_metadata(name: str) -> bool:
    """Returns whether the name is one that a tool writes beside its data, such as `_SUCCESS`."""
    return _WRITER_METADATA.fullmatch(name) is not None


def is_underscore_hidden(name: str) -> bool:
    """Returns whether dataframe tools would skip the name for its leading underscore.

    Unlike a side file, such a file may contain rows.
    """
    return name.startswith("_") and not parse_partition(name)

"""Knows the files and folders that lie among click logs, and hold no rows of them."""

import re

from clickmill.sources.discovery.partitions import partition_of

_FOR_PEOPLE = r"(readme|licen[cs]e|checksums?|(md5|sha\d*)sums?)(\..*)?|.*\.(md|md5|sha\d*)(sum)?"
_OF_WRITERS = (
    r"_SUCCESS(\..*)?|_(common_)?metadata(\.json)?|_file_list\.txt|_(started|committed)_.*"
    r"|_temporary|_delta_log|_change_data|_spark_metadata|_symlink_format_manifest|__MACOSX"
    r"|.*\.(crc|crcsum|pbtxt)|.*_\$folder\$|.*\._COPYING_"
)
_SIDE_FILE = re.compile(rf"\..*|{_FOR_PEOPLE}|{_OF_WRITERS}", re.IGNORECASE | re.DOTALL)
_WRITERS_FILE = re.compile(_OF_WRITERS, re.DOTALL)


def is_side_file(name: str) -> bool:
    """Tells whether a file or folder with this name is passed over without a word."""
    return _SIDE_FILE.fullmatch(name) is not None and (name[0] == "." or not partition_of(name))


def is_writers_file(name: str) -> bool:
    """Tells whether this is a dataframe tool's own, such as a shell's `*` puts among the parts."""
    return _WRITERS_FILE.fullmatch(name) is not None


def is_set_aside(name: str) -> bool:
    """Tells whether dataframe tools would pass over this name, although it may hold rows."""
    return name.startswith("_") and not partition_of(name)

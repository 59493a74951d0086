"""This module names the field ids and enum values of Parquet's metadata.

Thrift stores a field under its id, not its name. Each class here has the name of a struct, union or
enum in parquet.thrift, and lists the members that clickmill uses. They are plain integers because
they are looked up for every page.
"""


class Type:
    """A column has one of these physical types."""

    INT32 = 1
    INT64 = 2
    FLOAT = 4
    BYTE_ARRAY = 6


class ConvertedType:
    """This is the older form of `LogicalType`."""

    UTF8 = 0
    LIST = 3
    UINT_32 = 13


class FieldRepetitionType:
    """This says whether a column may hold nulls, or several values in a row."""

    REQUIRED = 0
    OPTIONAL = 1
    REPEATED = 2


class Encoding:
    """A page's values and levels each have one of these encodings."""

    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE = 3
    DELTA_BYTE_ARRAY = 7
    RLE_DICTIONARY = 8


class CompressionCodec:
    """All pages of a column chunk are compressed with the same codec."""

    ZSTD = 6


class PageType:
    """A page's type says which nested header its `PageHeader` has."""

    DATA_PAGE = 0
    DICTIONARY_PAGE = 2
    DATA_PAGE_V2 = 3


class PageHeader:
    """This struct comes before every page."""

    TYPE = 1
    UNCOMPRESSED_PAGE_SIZE = 2
    COMPRESSED_PAGE_SIZE = 3
    CRC = 4
    DATA_PAGE_HEADER = 5
    DICTIONARY_PAGE_HEADER = 7
    DATA_PAGE_HEADER_V2 = 8


class DataPageHeader:
    """This describes a page whose levels and values are compressed together."""

    NUM_VALUES = 1
    ENCODING = 2
    DEFINITION_LEVEL_ENCODING = 3
    REPETITION_LEVEL_ENCODING = 4


class DataPageHeaderV2:
    """This describes a page whose levels come first, and are never compressed."""

    NUM_VALUES = 1
    NUM_ROWS = 3
    ENCODING = 4
    DEFINITION_LEVELS_BYTE_LENGTH = 5
    REPETITION_LEVELS_BYTE_LENGTH = 6
    IS_COMPRESSED = 7


class DictionaryPageHeader:
    """This describes the page that holds a column chunk's distinct values."""

    NUM_VALUES = 1
    ENCODING = 2


class FileMetaData:
    """This struct is the footer of a file."""

    VERSION = 1
    SCHEMA = 2
    NUM_ROWS = 3
    ROW_GROUPS = 4
    KEY_VALUE_METADATA = 5
    CREATED_BY = 6
    COLUMN_ORDERS = 7


class SchemaElement:
    """This describes a column, or the root of the schema."""

    TYPE = 1
    REPETITION_TYPE = 3
    NAME = 4
    NUM_CHILDREN = 5
    CONVERTED_TYPE = 6
    LOGICAL_TYPE = 10


class LogicalType:
    """This union says how to interpret a physical type."""

    STRING = 1
    LIST = 3
    INTEGER = 10


class IntType:
    """This is the logical type of an integer."""

    BIT_WIDTH = 1
    IS_SIGNED = 2


class RowGroup:
    """This lists the column chunks of one row group."""

    COLUMNS = 1
    TOTAL_BYTE_SIZE = 2
    NUM_ROWS = 3


class ColumnChunk:
    """This wraps a column chunk's `ColumnMetaData`."""

    FILE_OFFSET = 2
    META_DATA = 3


class ColumnMetaData:
    """This says where a column chunk's pages are, and how they are stored."""

    TYPE = 1
    ENCODINGS = 2
    PATH_IN_SCHEMA = 3
    CODEC = 4
    NUM_VALUES = 5
    TOTAL_UNCOMPRESSED_SIZE = 6
    TOTAL_COMPRESSED_SIZE = 7
    DATA_PAGE_OFFSET = 9
    DICTIONARY_PAGE_OFFSET = 11
    STATISTICS = 12


class Statistics:
    """This summarizes a column chunk, so that readers can skip it."""

    NULL_COUNT = 3
    MAX_VALUE = 5
    MIN_VALUE = 6
    NAN_COUNT = 9


class KeyValue:
    """This is one item of a file's custom metadata."""

    KEY = 1
    VALUE = 2


class ColumnOrder:
    """This union says by which order a column's minimum and maximum were found."""

    TYPE_ORDER = 1

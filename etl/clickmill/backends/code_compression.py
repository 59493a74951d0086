"""This module compresses bit-packed codes with zstd, for Parquet pages and for staged parts.

Packed codes seldom repeat in sequence, so zstd's search for repeats takes most of its time and
saves little. What shrinks them is its Huffman coding. It works best if one code is far more
frequent than the others, or if frequent values have small codes, whose high bits are zero. The
settings therefore keep the coding, and search only sparsely, which still finds long runs.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LITERAL_COMPRESSION_MODE = 1002
"""This is `ZSTD_c_literalCompressionMode` in zstd.h, for which Python has no name."""
ALWAYS = 1
"""Without this mode, a sparse search would also turn the Huffman coding off."""
SAMPLE_BYTES = 1 << 15
MAX_SIZE_RATIO = 1.2
"""The sparse search is used for other data too if its output is at most this much larger."""

_OPTIONS = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.hash_log: 8,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.target_length: 64,  # At level 1, this is the step of the search.
    LITERAL_COMPRESSION_MODE: ALWAYS,
}

_thread_state = threading.local()


def compress(body: Any) -> bytes:
    """Returns the bytes as one zstd frame."""
    if not hasattr(_thread_state, "compressor"):
        _thread_state.compressor = zstd.ZstdCompressor(options=_OPTIONS)
    return _thread_state.compressor.compress(body, zstd.ZstdCompressor.FLUSH_FRAME)  # type: ignore[no-any-return]


def choose_compressor(body: Any) -> Callable[[Any], bytes]:
    """Returns `compress`, unless a full search for repeats shrinks the start of the body more."""
    sample = body[:SAMPLE_BYTES]
    is_enough = len(compress(sample)) <= MAX_SIZE_RATIO * len(_compress_repeats(sample))
    return compress if is_enough else _compress_repeats


def _compress_repeats(body: Any) -> bytes:
    return zstd.compress(body, level=1)


def decompress(frame: Any) -> bytes:
    """Returns the bytes that `compress` was given."""
    return zstd.decompress(frame)

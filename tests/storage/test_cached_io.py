"""Cached reads of two objects run at the same time, and each happens only once."""

import threading
from concurrent.futures import ThreadPoolExecutor

from clickmill.storage.cached_io import cached_io


def test_two_objects_are_read_at_the_same_time_and_only_once():
    both_reading, reads = threading.Barrier(2, timeout=30), []

    class File:
        @cached_io
        def head(self):
            both_reading.wait()
            reads.append(self)
            return id(self)

    files = [File(), File()]
    with ThreadPoolExecutor(2) as pool:
        heads = list(pool.map(lambda file: file.head, files))
    assert heads == [file.head for file in files] == [id(file) for file in files]
    assert len(reads) == 2

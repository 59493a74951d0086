"""This module keeps embeddings in the store, which is one Redis or a Redis Cluster.

A key holds several consecutive rows of the embedding matrix, because Redis spends about 60 bytes on
each key. Keys are spread round-robin over a fixed number of hash tags. A cluster keeps the keys of
a tag in one slot, so one MGET can read any of them together.

The key names and their contents are a stored format:

    clickmill:FORMAT:IDENTITY:{TAG}:NUMBER    rows as float32, padded with zeros in the last key
    clickmill:FORMAT:IDENTITY:complete        set once all the other keys have been written
"""

import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError
from redis.retry import Retry

from clickmill.arrays import Array
from clickmill.errors import ResourceError, UsageError
from clickmill.models.stored import Model
from clickmill.storage.tensors import FLOAT32_BYTES

FORMAT = 1
TARGET_VALUE_BYTES = 1024
"""A key holds as many rows as fit in this size, and at least one."""
TAG_COUNT = 256
REPLICA_TIMEOUT_MILLISECONDS = 20_000
READER_THREADS = 16
RETRY_SECONDS = 1
"""After `is_published` fails, it repeats the error for this long without asking Redis."""

_REDIS_ERRORS = RedisError, RedisClusterException, OSError
_MAX_QUOTED_CHARACTERS = 200
_URL_HELP = "The form is redis://:PASSWORD@HOST:PORT, with any password percent-encoded."


class StoreError(ResourceError):
    """An error that says that Redis failed, or lacks embeddings that are needed."""


class KeyLayout:
    """A mapping from the rows of one version's embedding matrix to numbered Redis keys."""

    def __init__(self, model: Model) -> None:
        self.row_count, self.width = model.shape.matrix_shape
        self.rows_per_key = max(1, TARGET_VALUE_BYTES // (FLOAT32_BYTES * self.width))
        self.key_count = math.ceil(self.row_count / self.rows_per_key)
        self.value_bytes = self.rows_per_key * self.width * FLOAT32_BYTES
        self._prefix = f"clickmill:{FORMAT}:{model.identity}"
        self.complete_key = f"{self._prefix}:complete"

    def group_by_tag(self, key_numbers: Iterable[int]) -> list[dict[str, int]]:
        """Groups these keys by hash tag. Each group maps key names to key numbers."""
        groups: dict[int, dict[str, int]] = defaultdict(dict)
        for number in key_numbers:
            tag = number % TAG_COUNT
            groups[tag][f"{self._prefix}:{{{tag}}}:{number}"] = number
        return list(groups.values())


class Store:
    """A Redis client that connects on first use, and reports each failure as a StoreError.

    `urls` holds comma-separated addresses, which are tried in order. `timeout_seconds` limits each
    socket operation, and also the whole of a call to `is_published` or `read`.
    """

    def __init__(self, urls: str, timeout_seconds: float) -> None:
        self._urls = re.split(r",(?=\w+://)", urls)  # A password may contain a comma.
        self._timeout_seconds = timeout_seconds
        names = [_display_name(url) for url in self._urls]  # This validates every URL.
        self.name = names[0]
        """This is the first address without its password, for use in messages."""
        self._client: Any = None
        self._connect_lock = threading.Lock()
        self._readers = ThreadPoolExecutor(READER_THREADS)
        self._last_failure = -math.inf, ""

    def close(self) -> None:
        """Closes the connections, without waiting for reads in progress."""
        self._readers.shutdown(wait=False)
        if self._client:
            self._client.close()

    def is_published(self, layout: KeyLayout) -> bool:
        """Returns whether a version has been published completely."""
        failure_time, message = self._last_failure
        if time.monotonic() < failure_time + RETRY_SECONDS:
            raise StoreError(message)  # Otherwise each version in turn would wait for the timeout.
        try:
            [exists] = self._send_with_deadline([["EXISTS", layout.complete_key]])
        except StoreError as error:
            self._last_failure = time.monotonic(), str(error)
            raise
        return bool(exists)

    def read(self, layout: KeyLayout, rows: Array) -> Array:
        """Returns these rows of the embedding matrix."""
        unique_numbers, key_indices = np.unique(rows // layout.rows_per_key, return_inverse=True)
        key_numbers = unique_numbers.tolist()
        groups = layout.group_by_tag(key_numbers)
        replies = self._send_with_deadline(["MGET", *group] for group in groups)
        values: dict[int, Any] = {}
        for group, reply in zip(groups, replies, strict=True):
            values.update(zip(group.values(), reply, strict=True))
        if any(value is None or len(value) != layout.value_bytes for value in values.values()):
            raise StoreError(
                f"The store at {self.name} has lost some embeddings.\n"
                "Run `clickmill publish` again."
            )
        content = b"".join([values[number] for number in key_numbers])
        fetched = np.frombuffer(content, np.float32).reshape(-1, layout.width)
        return np.asarray(fetched[key_indices * layout.rows_per_key + rows % layout.rows_per_key])

    def write(self, layout: KeyLayout, key_numbers: range, vectors: Array) -> None:
        """Writes a range of keys. `vectors` holds their rows, starting with the first key's."""

        def mset_command(group: dict[str, int]) -> list[Any]:
            command: list[Any] = ["MSET"]
            for key, number in group.items():
                start = (number - key_numbers.start) * layout.rows_per_key
                value = vectors[start : start + layout.rows_per_key].tobytes()
                command += [key, value.ljust(layout.value_bytes, b"\0")]
            return command

        self._send(mset_command(group) for group in layout.group_by_tag(key_numbers))

    def delete(self, layout: KeyLayout, key_numbers: range) -> None:
        """Deletes a range of keys. Redis frees their memory in the background."""
        self._send(["UNLINK", *group] for group in layout.group_by_tag(key_numbers))

    def mark(self, layout: KeyLayout, *, is_complete: bool) -> None:
        """Sets or deletes the key that tells servers that a version is published."""
        if is_complete:
            self._send([["SET", layout.complete_key, 1]])
        else:
            self._send([["DEL", layout.complete_key]])

    def check_eviction(self) -> None:
        """Raises if Redis would make room for one version by evicting the keys of another."""
        with self._connection() as client:
            for node in _primaries(client):
                memory = node.info("memory")
                policy = memory.get("maxmemory_policy", "")
                if memory.get("maxmemory") and policy.startswith("allkeys"):
                    raise StoreError(
                        f"The store at {self.name} has the maxmemory-policy {policy}, so it may "
                        "delete embeddings that are in use.\nSet that policy to noeviction."
                    )

    def wait_for_replicas(self) -> bool:
        """Waits for every connected replica to catch up, and returns whether all did in time."""
        with self._connection() as client:
            for node in _primaries(client):
                replica_count = node.info("replication").get("connected_slaves", 0)
                if node.wait(replica_count, REPLICA_TIMEOUT_MILLISECONDS) < replica_count:
                    return False
        return True

    def _send(self, commands: Iterable[list[Any]]) -> list[Any]:
        """Sends commands in one pipeline, and returns their replies."""
        with self._connection() as client, client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

    def _send_with_deadline(self, commands: Iterable[list[Any]]) -> list[Any]:
        """Sends commands from another thread, and stops waiting for them after the timeout.

        Socket timeouts are not enough, because a cluster's client tries one node after another.
        """
        future = self._readers.submit(self._send, commands)
        try:
            return future.result(self._timeout_seconds)
        except TimeoutError:
            future.cancel()
            raise self._error(f"no answer in {self._timeout_seconds:g} s") from None

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """Yields the connected client, and turns its errors into StoreError."""
        try:
            with self._connect_lock:
                if self._client is None:
                    self._client = self._connect()
            yield self._client
        except _REDIS_ERRORS as error:
            # An error from a pipeline starts by quoting the command, with all its data.
            _, _, reason = str(error).rpartition("caused error: ")
            reason = reason[:_MAX_QUOTED_CHARACTERS].rstrip(".")
            if isinstance(error, AuthenticationError) or "authenticated" in reason:
                remedy = f"Put the right password in the address. {_URL_HELP}"
                raise self._error("the password is wrong or missing", remedy) from None
            raise self._error(reason) from None

    def _error(
        self, reason: str, remedy: str = "Check that Redis is running and has free memory."
    ) -> StoreError:
        return StoreError(f"The store at {self.name} failed ({reason}).\n{remedy}")

    def _connect(self) -> Any:
        """Returns a client for the first address that works, or raises the last one's error."""
        for url in self._urls[:-1]:
            with suppress(*_REDIS_ERRORS):
                return self._connect_to(url)
        return self._connect_to(self._urls[-1])

    def _connect_to(self, url: str) -> Any:
        options: dict[str, Any] = {
            "socket_timeout": self._timeout_seconds,
            "socket_connect_timeout": self._timeout_seconds,
            "retry": Retry(NoBackoff(), 1),  # One retry replaces a connection that has gone stale.
        }
        client = redis.Redis.from_url(url, **options)
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        return redis.RedisCluster.from_url(url, **options)


def _primaries(client: Any) -> list[Any]:
    """Returns a client for each primary node of a cluster, or else the one client."""
    if not isinstance(client, redis.RedisCluster):
        return [client]
    cluster: Any = client
    return [cluster.get_redis_connection(node) for node in cluster.get_primaries()]


def _display_name(url: str) -> str:
    """Validates a Redis URL, and returns its socket path or its host and port."""
    try:
        pool = redis.ConnectionPool.from_url(url)
        pool.make_connection()  # This does not connect, but it rejects unknown options.
    except (ValueError, TypeError, RedisError):
        raise UsageError(f"--store is not a Redis address.\n{_URL_HELP}") from None
    options = pool.connection_kwargs
    if options.get("path"):
        return str(options["path"])
    return f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"

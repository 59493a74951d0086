"""Embeddings in Redis or a Redis Cluster.

A key holds a few consecutive rows, since Redis spends about 60 bytes on each key. Keys are dealt
round a fixed number of hash tags, so that one MGET serves all the keys of a tag.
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
from clickmill.storage.tensors import CELL_BYTES

FORMAT = 1
KEY_BYTES, TAGS = 1024, 256
REPLICA_MILLISECONDS = 20_000
READERS, PAUSE_SECONDS = 16, 1

_FAILURES = RedisError, RedisClusterException, OSError
_TIMEOUTS = "socket_timeout", "socket_connect_timeout"
_ADDRESS = "The form is redis://:PASSWORD@HOST:PORT, with any password percent-encoded."


class StoreError(ResourceError):
    pass


class Layout:
    def __init__(self, model: Model) -> None:
        self.rows, self.width = model.shape.matrix
        self.key_rows = max(1, KEY_BYTES // (CELL_BYTES * self.width))
        self.keys = -(-self.rows // self.key_rows)
        self._prefix = f"clickmill:{FORMAT}:{model.identity}"
        self.marker = f"{self._prefix}:complete"

    def by_tag(self, numbers: Iterable[int]) -> list[dict[str, int]]:
        """The keys with these numbers, in groups that each lie in one slot."""
        groups: dict[int, dict[str, int]] = defaultdict(dict)
        for number in numbers:
            groups[number % TAGS][f"{self._prefix}:{{{number % TAGS}}}:{number}"] = number
        return list(groups.values())


class Store:
    """Any of the comma-separated addresses will do. `holds` and `read` take `seconds` at most."""

    def __init__(self, urls: str, seconds: float) -> None:
        self._urls, self._seconds = re.split(r",(?=\w+://)", urls), seconds
        self.name, *_ = [_name_of(url) for url in self._urls]
        self._client: Any = None
        self._readers, self._connecting = ThreadPoolExecutor(READERS), threading.Lock()
        self._last_failure = -math.inf, ""

    def close(self) -> None:
        self._readers.shutdown(wait=False)
        if self._client:
            self._client.close()

    def holds(self, layout: Layout) -> bool:
        when, message = self._last_failure
        if time.monotonic() < when + PAUSE_SECONDS:  # Or each version would wait for it in turn.
            raise StoreError(message)
        try:
            return bool(self._send_in_time([["EXISTS", layout.marker]])[0])
        except StoreError as error:
            self._last_failure = time.monotonic(), str(error)
            raise

    def read(self, layout: Layout, rows: Array) -> Array:
        numbers, places = np.unique(rows // layout.key_rows, return_inverse=True)
        groups, size = layout.by_tag(numbers.tolist()), layout.key_rows * layout.width * CELL_BYTES
        replies = self._send_in_time(["MGET", *group] for group in groups)
        values = {
            n: value
            for g, reply in zip(groups, replies, strict=True)
            for n, value in zip(g.values(), reply, strict=True)
        }
        if any(value is None or len(value) != size for value in values.values()):
            raise StoreError(
                f"The store at {self.name} has lost some embeddings.\n"
                "Run `clickmill publish` again."
            )
        found = np.frombuffer(b"".join(map(values.__getitem__, numbers.tolist())), np.float32)
        places = places * layout.key_rows + rows % layout.key_rows
        return np.asarray(found.reshape(-1, layout.width)[places])

    def write(self, layout: Layout, numbers: range, vectors: Array) -> None:
        """`vectors` are the rows of these keys."""

        def pairs(group: dict[str, int]) -> Iterator[Any]:
            for key, number in group.items():
                first = (number - numbers.start) * layout.key_rows
                rows = vectors[first : first + layout.key_rows].tobytes()
                yield from (key, rows.ljust(layout.key_rows * layout.width * CELL_BYTES, b"\0"))

        self._send(["MSET", *pairs(group)] for group in layout.by_tag(numbers))

    def delete(self, layout: Layout, numbers: range) -> None:
        self._send(["UNLINK", *group] for group in layout.by_tag(numbers))

    def mark(self, layout: Layout, *, is_complete: bool) -> None:
        self._send([["SET", layout.marker, 1] if is_complete else ["DEL", layout.marker]])

    def check_eviction(self) -> None:
        """Refuses a Redis that would make room for one version by deleting keys of another."""
        with self._asking() as client:
            for memory in (node.info("memory") for node in _primaries(client)):
                policy = memory.get("maxmemory_policy", "")
                if memory.get("maxmemory") and policy.startswith("allkeys"):
                    raise StoreError(
                        f"The store at {self.name} has the maxmemory-policy {policy}, so it may "
                        "delete embeddings that are in use.\nSet that policy to noeviction."
                    )

    def await_replicas(self) -> bool:
        with self._asking() as client:
            nodes = _primaries(client)
            counts = ((node, node.info("replication").get("connected_slaves", 0)) for node in nodes)
            return all(node.wait(count, REPLICA_MILLISECONDS) >= count for node, count in counts)

    def _send(self, commands: Iterable[list[Any]]) -> list[Any]:
        with self._asking() as client, client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

    def _send_in_time(self, commands: Iterable[list[Any]]) -> list[Any]:
        """A cluster's client tries one node after the other, each with a time limit of its own."""
        sending = self._readers.submit(self._send, commands)
        try:
            return sending.result(self._seconds)
        except TimeoutError:
            sending.cancel()
            raise self._failure(f"no answer in {self._seconds:g} s") from None

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            with self._connecting:
                self._client = self._client or self._connect()
            yield self._client
        except _FAILURES as error:
            # An error from a pipeline quotes the command, with all its data.
            reason = str(error).rpartition("caused error: ")[2][:200].rstrip(".")
            if isinstance(error, AuthenticationError) or "authenticated" in reason:
                remedy = f"Give the right one. {_ADDRESS}"
                raise self._failure("the password is wrong or missing", remedy) from None
            raise self._failure(reason) from None

    def _failure(
        self, reason: str, remedy: str = "Check that it runs, and has room."
    ) -> StoreError:
        return StoreError(f"The store at {self.name} failed ({reason}).\n{remedy}")

    def _connect(self) -> Any:
        for url in self._urls[:-1]:
            with suppress(*_FAILURES):
                return self._connect_to(url)
        return self._connect_to(self._urls[-1])

    def _connect_to(self, url: str) -> Any:
        options: dict[str, Any] = dict.fromkeys(_TIMEOUTS, self._seconds)
        options["retry"] = Retry(NoBackoff(), 1)  # For a connection that has gone stale.
        client = redis.Redis.from_url(url, **options)
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        return redis.RedisCluster.from_url(url, **options)


def _primaries(client: Any) -> list[Any]:
    if not isinstance(client, redis.RedisCluster):
        return [client]
    cluster: Any = client
    return [cluster.get_redis_connection(node) for node in cluster.get_primaries()]


def _name_of(url: str) -> str:
    """Without any password."""
    try:
        pool = redis.ConnectionPool.from_url(url)
        pool.make_connection()  # It opens nothing, but finds fault with the options.
    except (ValueError, TypeError, RedisError):
        raise UsageError(f"--store is no address of a Redis.\n{_ADDRESS}") from None
    about = pool.connection_kwargs
    return str(about.get("path") or f"{about.get('host', 'localhost')}:{about.get('port', 6379)}")

"""Embeddings in Redis or a Redis Cluster.

A key holds a few consecutive rows, since Redis spends about 60 bytes on each key. Keys are dealt
round a fixed number of hash tags, so that one MGET serves all the keys of a tag.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError
from redis.retry import Retry

from clickmill.errors import ResourceError, UsageError
from clickmill.models.stored import Model
from clickmill.schema import Array
from clickmill.storage.tensors import CELL_BYTES

FORMAT = 1
KEY_BYTES, TAGS = 1024, 256
REPLICA_MILLISECONDS = 20_000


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
    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._client = url, None
        self._options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
        }
        self._options["retry"] = Retry(NoBackoff(), 1)  # For a connection that has gone stale.
        try:
            about = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
        except ValueError:
            raise UsageError("--store must be an address such as redis://host:6379.") from None
        self.name = (
            about.get("path") or f"{about.get('host', 'localhost')}:{about.get('port', 6379)}"
        )

    def close(self) -> None:
        if self._client:
            self._client.close()

    def holds(self, layout: Layout) -> bool:
        with self._asking() as client:
            return bool(client.exists(layout.marker))

    def read(self, layout: Layout, rows: Array) -> Array:
        numbers, places = np.unique(rows // layout.key_rows, return_inverse=True)
        groups, size = layout.by_tag(numbers.tolist()), layout.key_rows * layout.width * CELL_BYTES
        replies = self._send(["MGET", *group] for group in groups)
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

    def write(self, layout: Layout, numbers: range, matrix: Array) -> None:
        def pairs(group: dict[str, int]) -> Iterator[Any]:
            for key, number in group.items():
                rows = matrix[number * layout.key_rows :][: layout.key_rows].tobytes()
                yield from (key, rows.ljust(layout.key_rows * layout.width * CELL_BYTES, b"\0"))

        self._send(["MSET", *pairs(group)] for group in layout.by_tag(numbers))

    def delete(self, layout: Layout, numbers: range) -> None:
        self._send(["UNLINK", *group] for group in layout.by_tag(numbers))

    def mark(self, layout: Layout, *, is_complete: bool) -> None:
        self._send([["SET", layout.marker, 1] if is_complete else ["DEL", layout.marker]])

    def await_replicas(self) -> bool:
        with self._asking() as client:
            is_cluster = isinstance(client, redis.RedisCluster)
            nodes = (
                map(client.get_redis_connection, client.get_primaries()) if is_cluster else [client]
            )
            counts = ((node, node.info("replication").get("connected_slaves", 0)) for node in nodes)
            return all(node.wait(count, REPLICA_MILLISECONDS) >= count for node, count in counts)

    def _send(self, commands: Iterable[list[Any]]) -> list[Any]:
        with self._asking() as client, client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            self._client = self._client or self._connect()
            yield self._client
        except (RedisError, RedisClusterException, OSError) as error:
            # An error from a pipeline quotes the command, with all its data.
            reason = str(error).rpartition("caused error: ")[2][:200].rstrip(".")
            raise StoreError(
                f"The store at {self.name} failed ({reason}).\nCheck that it runs, and has room."
            ) from None

    def _connect(self) -> Any:
        client = redis.Redis.from_url(self._url, **self._options)
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        return redis.RedisCluster.from_url(self._url, **self._options)

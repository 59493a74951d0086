"""Members exchange typed messages with arrays, and only with those that have their certificate."""

import socket
from contextlib import closing

import numpy as np
import pytest

from clickmill.arrays import Array
from clickmill.runtime.members import comms
from clickmill.runtime.members.comms import ConnectionLostError, Endpoint
from clickmill.runtime.members.member import Message
from clickmill.runtime.tls import Credentials


class Rows(Message):
    values: Array


def test_only_a_holder_of_the_certificate_is_served(monkeypatch):
    def double(connection):
        served.append(connection)
        while True:
            connection.send(Rows(2 * connection.receive().values))

    monkeypatch.setattr(comms, "CONNECT_SECONDS", 0.5)
    served, credentials = [], Credentials.generate()
    with closing(Endpoint(credentials, Rows)) as client:
        with closing(Endpoint(credentials, Rows)) as server:
            address = server.listen("127.0.0.1", double)
            other = Endpoint(Credentials.generate(), Rows)
            with closing(other), pytest.raises(ConnectionLostError):
                other.connect(address)
            with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as plain:
                plain.sendall(b"no TLS here\n")
            assert not served

            monkeypatch.undo()
            connection = client.connect(address)
            arrays = [np.empty((0, 3), np.float32), np.arange(3_000_000).reshape(-1, 3).T]
            for values in arrays:
                connection.send(Rows(values))
            for values in arrays:
                np.testing.assert_array_equal(connection.receive().values, 2 * values, strict=True)
        with pytest.raises(ConnectionLostError):
            connection.receive()

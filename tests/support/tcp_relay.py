"""A loopback TCP relay whose connections can be dropped."""

import socket
import threading
from contextlib import suppress


def forward_bytes(source: socket.socket, sink: socket.socket) -> None:
    """Copy bytes from `source` to `sink` until either closes."""
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)


class TcpRelay:
    """A relay from `address` to a local port.

    With `idle_timeout_s`, it drops a connection on which the client sends nothing for that long.
    """

    def __init__(self, port: int, idle_timeout_s: float | None = None) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connection_count = 0
        self._sockets: set[socket.socket] = set()
        threading.Thread(
            target=self._accept_connections, args=(port, idle_timeout_s), daemon=True
        ).start()

    def drop_connections(self) -> None:
        """Shut down all open connections. New ones are still accepted."""
        for endpoint in list(self._sockets):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self, port: int, idle_s: float | None) -> None:
        while True:
            client = self._listener.accept()[0]
            client.settimeout(idle_s)
            try:
                server = socket.create_connection(("127.0.0.1", port))
            except OSError:
                client.close()
                continue
            self.connection_count += 1
            self._sockets |= {client, server}
            for pair in ((client, server), (server, client)):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._forward_until_closed, args=pair, daemon=True).start()

    def _forward_until_closed(self, source: socket.socket, sink: socket.socket) -> None:
        forward_bytes(source, sink)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)
        source.close()

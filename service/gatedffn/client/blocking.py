"""Connections on blocking sockets, which threads take turns to use."""

import os
import select
import socket
import ssl
import time
import weakref

from gatedffn.client.http import (
    CONNECT_SECONDS,
    KEEP_ALIVE_SECONDS,
    Address,
    ConnectError,
    Request,
    Response,
    ResponseParser,
)

RECEIVE_BYTES = 256 << 10


class Connection:
    """Carries one request at a time. Any failure closes it, even Ctrl-C, so that the server drops the request."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.close = weakref.finalize(self, sock.close)  # for a call that is started and never finished
        self._parser = ResponseParser()
        self._buffer = memoryview(bytearray(RECEIVE_BYTES))
        self._events = select.poll()
        self._events.register(sock, select.POLLIN)
        self._process = os.getpid()
        self._usable_until = 0.0

    def send(self, address: Address, request: Request) -> None:
        try:
            for chunk in address.format(request):
                self._socket.sendall(chunk)
        except (ConnectionError, ssl.SSLEOFError):
            pass  # A server may refuse a body and hang up. Its response then says why.
        except BaseException:
            self.close()
            raise

    def receive(self) -> Response:
        try:
            while not (response := self._parser.feed(self._buffer[: self._socket.recv_into(self._buffer)])):
                pass
        except BaseException:
            self.close()
            raise
        self._usable_until = time.monotonic() + KEEP_ALIVE_SECONDS if self._parser.keep_alive else 0
        return response

    def is_usable(self) -> bool:
        """An idle socket with something to read has been closed. After a fork, a socket is the parent's."""
        return time.monotonic() < self._usable_until and self._process == os.getpid() and not self._events.poll(0)


class Pool:
    """As many connections to one server as there are requests in flight. Failures are returned, not raised."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._idle: list[Connection] = []

    def send(self, request: Request) -> Connection | OSError:
        try:
            connection = self._take()
            connection.send(self._address, request)
        except OSError as error:
            return error
        return connection

    def receive(self, sent: Connection | OSError) -> Response | OSError:
        if isinstance(sent, OSError):
            return sent
        try:
            response = sent.receive()
        except OSError as error:
            return error
        self._idle.append(sent)
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> Connection:
        try:
            while not (connection := self._idle.pop()).is_usable():
                connection.close()
        except IndexError:
            return Connection(self._connect())
        return connection

    def _connect(self) -> socket.socket:
        address = self._address
        try:
            sock = socket.create_connection((address.host, address.port), min(self._timeout, CONNECT_SECONDS))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if address.tls:
                sock = address.tls.wrap_socket(sock, server_hostname=address.host)
        except OSError as error:
            raise ConnectError.of(error) from error
        sock.settimeout(self._timeout)
        return sock

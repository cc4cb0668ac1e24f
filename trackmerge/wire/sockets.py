"""ZeroMQ sockets to and from the hub.

CURVE encrypts the traffic. Its handshake needs the server's public key, so that key is kept secret and
serves as the job's key: a peer without it never gets a frame through.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections.abc import Iterator

import msgspec
import zmq

from trackmerge.wire import messages, resources
from trackmerge.wire.messages import Reply, Request

Socket = zmq.Socket[bytes]
_NOBLOCK, _SNDMORE, _RCVMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE), zmq.RCVMORE
# libzmq starts with two threads and six descriptors. The rest is a margin, for what other threads take meanwhile.
_THREADS, _DESCRIPTORS = 3, 16
_SPARE_DESCRIPTORS = 4
# As an endpoint's host: the hub listens on every address of the node that the job calls its master.
ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # With the address for that node itself.


class Endpoint(msgspec.Struct, frozen=True):
    """Where the hub listens, and the job's key."""

    host: str
    port: int
    key: bytes

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _Context:
    """A ZeroMQ context that is ours alone, so that the user's can end without it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._context: zmq.Context[Socket] | None = None
        self._spare: list[int] = []  # So that a job that has run out of descriptors can still close.

    def start(self) -> zmq.Context[Socket]:
        with self._lock:
            if self._context is None:
                # libzmq aborts the process if it lacks a thread or a descriptor while it starts.
                resources.require_descriptors(_DESCRIPTORS)
                resources.require_threads(_THREADS)
                context: zmq.Context[Socket] = zmq.Context()
                context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
                context.socket(zmq.DEALER).close()  # The first socket starts the threads.
                self._context = context
                self._spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(_SPARE_DESCRIPTORS)]
            return self._context

    def socket(self, kind: int) -> Socket:
        with self._lock:
            resources.fill_standard_descriptors()
            try:
                socket = self.start().socket(kind)
            except zmq.ZMQError as error:
                if error.errno != errno.EMFILE or not self._spare:
                    raise resources.Shortage(f"a socket cannot be opened: {error}") from None
                while self._spare:
                    os.close(self._spare.pop())
                return self.socket(kind)
        socket.linger = 0
        return socket


_contexts: dict[int, _Context] = {}  # By process, since a forked child needs a new one.


def _context() -> _Context:
    return _contexts.setdefault(os.getpid(), _Context())


def start() -> None:
    """Takes the threads and descriptors that all sockets share, or raises `Shortage`."""
    _context().start()


def connect(endpoint: Endpoint, kind: int = zmq.DEALER) -> Socket:
    endpoint = msgspec.structs.replace(endpoint, host=ANY_ADDRESS.get(endpoint.host, endpoint.host))
    socket = _context().socket(kind)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = endpoint.key
    socket.sndhwm = 4
    socket.reconnect_ivl_max = 500
    socket.ipv6 = ":" in endpoint.host
    socket.connect(f"tcp://{endpoint}")
    return socket


def send(socket: Socket, data: bytes) -> None:
    """Never waits. A message that finds the queue full is left to the caller's retry."""
    if socket.poll(0, zmq.POLLOUT):
        socket.send(data, zmq.NOBLOCK)


class HubClient:
    """Requests from one thread of rank 0 to the hub. Every request is safe to repeat."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._socket: Socket | None = None
        self._connect()

    def ask(self, request: Request, timeout: float) -> Reply | None:
        if (socket := self._connect()) is None:
            time.sleep(timeout)
            return None
        try:
            socket.sndtimeo = socket.rcvtimeo = max(1, round(timeout * 1000))
            socket.send(messages.encode(request))
            reply: Reply = messages.decode_reply(socket.recv())
        except zmq.Again:
            return None
        return reply

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _connect(self) -> Socket | None:
        if self._socket is None:
            with contextlib.suppress(resources.Shortage):
                self._socket = connect(self._endpoint, zmq.REQ)
                self._socket.req_relaxed = self._socket.req_correlate = True
        return self._socket


class Router:
    """The hub's end. It serves on a socket that rank 0 has bound, so that a restarted hub keeps the address."""

    def __init__(self, endpoint: Endpoint, descriptor: int, secret: bytes) -> None:
        socket = self._socket = _context().socket(zmq.ROUTER)
        socket.curve_secretkey, socket.curve_server = secret, True
        socket.maxmsgsize = messages.MAX_MESSAGE_BYTES
        socket.rcvhwm = socket.sndhwm = 16
        # Sending to a peer that is gone then fails, which reveals a lost rank.
        socket.router_mandatory = True
        socket.use_fd = descriptor
        socket.bind(f"tcp://127.0.0.1:{endpoint.port}")  # With use_fd the address is a mere label.

    def wait(self, seconds: float) -> bool:
        return bool(self._socket.poll(max(round(seconds * 1000), 1)))

    def receive(self, most: int) -> Iterator[tuple[list[bytes], bytes]]:
        """The envelope and body of each message that is there. An envelope begins with its peer's route."""
        # pyzmq's multipart calls cost several times as much, mostly in arithmetic on enums.
        receive, get = self._socket.recv, self._socket.get
        for _ in range(most):
            try:
                parts = [receive(_NOBLOCK), receive()]
            except zmq.Again:
                return
            while get(_RCVMORE):
                parts.append(receive())
            yield parts[:-1], parts[-1]

    def send(self, envelope: list[bytes], reply: Reply) -> bool:
        """Says whether the peer is still connected."""
        try:
            for part in envelope:
                self._socket.send(part, _NOBLOCK | _SNDMORE)
            self._socket.send(messages.encode(reply), _NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def close(self) -> None:
        self._socket.close(linger=0)

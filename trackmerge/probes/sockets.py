"""Counts the bytes through this process's TCP sockets, which its I/O counters leave out. It needs Linux."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct

_TCP_INFO = 11
_BYTES = struct.Struct("120xQQ")  # Acknowledged, and received.
_PORT = struct.Struct("!2xH")
# A socket object around the descriptor could change its blocking mode.
_libc = ctypes.PyDLL(None)


def bytes_moved(apart_from_port: int) -> dict[str, int]:
    """By socket. Those that are connected to this port are left out."""
    moved = {}
    with contextlib.suppress(OSError), os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if (name := os.readlink(entry.path)).startswith("socket:"):
                    moved[name] = _count(int(entry.name), apart_from_port)
    return moved


def _count(descriptor: int, apart_from_port: int) -> int:
    peer, info = ctypes.create_string_buffer(128), ctypes.create_string_buffer(_BYTES.size)
    if _libc.getpeername(descriptor, peer, _size_of(peer)) or _PORT.unpack_from(peer)[0] == apart_from_port:
        return 0
    if _libc.getsockopt(descriptor, socket.IPPROTO_TCP, _TCP_INFO, info, _size_of(info)):
        return 0
    return sum(_BYTES.unpack(info))


def _size_of(buffer: ctypes.Array[ctypes.c_char]) -> object:
    return ctypes.byref(ctypes.c_uint(len(buffer)))

"""Chooses where the hub listens: on loopback for one node, else on the interface that the job uses.

The first of these applies:

1. TRACKMERGE_HUB_HOST.
2. Loopback, if the job has one rank or the launcher counts one node.
3. The interface in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME.
4. The interface that leads to the master's address.
5. Every interface, if that address is loopback and the launcher counts several nodes.
6. The address at which another node has connected to the store in rank 0.
7. Loopback.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket

from trackmerge.model.config import Config
from trackmerge.wire.sockets import ANY_ADDRESS

_LOOPBACK = "127.0.0.1"
_PORTS_TRIED = 16  # Each open tracker has a hub, so a fixed port is the first of a few.


def listen(config: Config, world_size: int, master: str | None) -> tuple[socket.socket, str]:
    """Returns the listening socket, and the host that other ranks should dial."""
    try:
        local, dialled = _choose(config.hub_host, world_size, master)
        return _bind(local, config.hub_port), dialled
    except OSError as error:
        if config.hub_host is None and config.hub_port is None:
            raise
        raise ValueError(
            f"trackmerge: the hub cannot listen at TRACKMERGE_HUB_HOST={config.hub_host or ''!r}, "
            f"TRACKMERGE_HUB_PORT={config.hub_port or ''!r} ({error}). "
            "Give an address or interface of rank 0's node, and a free port."
        ) from None


def _choose(setting: str | None, world_size: int, master: str | None) -> tuple[str, str]:
    if setting:
        address = _addresses().get(setting, setting)
        return _everywhere(address, master) if address in ANY_ADDRESS else (address, address)
    if _one_node(world_size):
        return _LOOPBACK, _LOOPBACK
    if named := _job_interface():
        return named, named
    several_nodes = bool(_launcher_counts())
    if not master and not several_nodes:
        return _LOOPBACK, _LOOPBACK
    host = master or socket.gethostname()
    routed = _route_to(host)
    if routed and not _is_loopback(routed):
        return routed, routed
    # To this node the master is `localhost`, or a name that it maps to loopback. Other nodes know it otherwise.
    if several_nodes and (routed or host.partition(".")[0] == socket.gethostname().partition(".")[0]):
        return _everywhere("::" if ":" in host else "0.0.0.0", master)
    reached = _reached_at() or _LOOPBACK
    return reached, reached


def _everywhere(address: str, master: str | None) -> tuple[str, str]:
    """A master's name that means nothing on other nodes is left for each rank to fill in with its own."""
    host = master or socket.gethostname()
    return address, address if _is_loopback(host) or host.strip("[]") in ANY_ADDRESS else host


def _reached_at() -> str | None:
    """The address at which another node has connected to the job's store, if that is in this process."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process()
        for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
            if connection.raddr and str(connection.laddr.port) == os.environ.get("MASTER_PORT"):
                address = str(connection.laddr.ip).removeprefix("::ffff:")
                if not _is_loopback(address):
                    return address
    return None


def _launcher_counts() -> dict[str, int]:
    names = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NNODES")
    return {name: int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()}


def _one_node(world_size: int) -> bool:
    for name, count in _launcher_counts().items():
        return world_size == 1 or (count == 1 if name == "SLURM_NNODES" else count >= world_size)
    return world_size == 1


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _addresses() -> dict[str, str]:
    """An address for each interface, IPv4 where there is one."""
    import psutil

    found: dict[str, str] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family == family and "%" not in entry.address:
                    found.setdefault(name, entry.address)
    return found


def _job_interface() -> str | None:
    """Gloo takes a list of names. NCCL takes prefixes, exact names after "=", or exclusions after "^"."""
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "")
    exact = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") + (
        nccl[1:].split(",") if nccl[:1] == "=" else []
    )
    prefixes = [] if nccl[:1] in ("=", "^") else list(filter(None, nccl.split(",")))
    if not any(exact) and not prefixes:
        return None
    addresses = _addresses()
    names = exact + [name for prefix in prefixes for name in addresses if name.startswith(prefix)]
    return next((addresses[name] for name in names if name in addresses), None)


def _route_to(host: str) -> str | None:
    try:
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # For UDP this sends nothing. It only picks the route.
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _bind(host: str, first_port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first_port, min(first_port + _PORTS_TRIED, 65536)) if first_port else [0]:
        try:
            listener = socket.create_server((host, port), family=family, backlog=8192)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            listener.setblocking(False)
            return listener
    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))

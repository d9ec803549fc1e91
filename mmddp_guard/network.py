"""Where the processes of a job can reach this node."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from pathlib import Path
from typing import Iterable

LOOPBACK = '127.0.0.1'


def network_id() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        boot = Path('/proc/sys/kernel/random/boot_id').read_text()
        return f'{socket.gethostname()} {boot} {os.readlink("/proc/self/ns/net")}'
    except OSError:
        return socket.gethostname()


def loopback_interface() -> dict[str, str]:
    """For gloo within one node, where a cluster's interface or a dead host name is in the way."""
    name = next((name for _, name in socket.if_nameindex() if name in ('lo', 'lo0')), None)
    return {'GLOO_SOCKET_IFNAME': name} if name else {}


def reserve_port() -> socket.socket:
    """While it is open, no socket gets its port by chance. torch's store can still take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder


def job_address(store_host: str | None) -> str | None:
    hosts = [store_host, os.environ.get('MASTER_ADDR')]
    return route_to_any(hosts if any(hosts) else [socket.gethostname()])


def route_to_any(hosts: Iterable[str | None]) -> str | None:
    """Our end of the first route to one of these hosts that is not loopback. Sends nothing."""
    for host in filter(None, hosts):
        with contextlib.suppress(OSError):
            for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(target)
                    address = ipaddress.ip_address(probe.getsockname()[0].partition('%')[0])
                    if not (
                        address.is_loopback or (address.version == 6 and address.is_link_local)
                    ):
                        return str(address)
    return None

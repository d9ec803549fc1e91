"""Where the processes of a job can reach this node."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple

from mmddp_guard.errors import GuardError

LOOPBACK = '127.0.0.1'


class Node(NamedTuple):
    """``network`` is equal for processes that share a loopback interface."""

    network: str
    name: str
    address: str  # towards the job's store; empty if that is loopback


def this_node(store_host: str | None) -> Node:
    return Node(_network_id(), socket.gethostname(), job_address(store_host) or '')


def node_names(nodes: Mapping[int, Node]) -> dict[int, str]:
    """Containers often share a host name, so the address is added."""
    names: dict[str, str] = {}
    for _, node in sorted(nodes.items()):
        name = f'{node.name} at {node.address}' if node.address else node.name
        is_taken = name in names.values()
        names.setdefault(node.network, f'{name} (number {len(names)})' if is_taken else name)
    return {rank: names[node.network] for rank, node in nodes.items()}


def listening_address(rank: int, nodes: Mapping[int, Node]) -> str:
    """The narrowest address at which all peers reach this rank."""
    own = nodes[rank]
    remote = [node.address for node in nodes.values() if node.network != own.network]
    if not remote:
        return LOOPBACK
    # On the store's own node its name often means loopback. There, look towards another node.
    address = own.address or route_to_any(remote)
    if address is None:
        raise GuardError(
            f'rank {rank} found no address at which the other nodes can reach it. '
            "Set MASTER_ADDR on every node to the first node's IP address."
        )
    return address


def _network_id() -> str:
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

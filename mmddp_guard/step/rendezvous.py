"""Connects the ranks of a group to each other, through the job's store."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import hmac
import ipaddress
import json
import os
import secrets
import socket
import struct
import time
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from mmddp_guard import torch_compat
from mmddp_guard.errors import GuardError
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.patience import Patience

_HELLO = struct.Struct('!32sI')  # the listener's token and the caller's rank
_HELLO_SECONDS = 5
_CONNECT_SECONDS = 60
_GOAL = 'to start its guard'

# The store outlives a guard, so each meeting of the same ranks needs keys of its own.
_meetings: collections.Counter[tuple[int, ...]] = collections.Counter()


def open_channel(ranks: Sequence[int], patience: Patience) -> Channel:
    """All these ranks call this, from the main thread."""
    if len(ranks) == 1:
        return Channel({}, patience)
    board = _Board(torch_compat.default_store(), ranks, patience)
    nodes = board.share('node', {'id': _network_id(), 'address': _job_address(board.store)})
    address = listening_address(patience.rank, nodes)
    token = secrets.token_hex(16)
    with socket.socket(socket.AF_INET6 if ':' in address else socket.AF_INET) as listener:
        listener.bind((address, 0))
        listener.listen(len(ranks) + 16)
        doors = board.share('door', [address, listener.getsockname()[1], token])
        # Higher ranks call lower ones, so rank 0 keeps its store up until all have read it.
        lower = [peer for peer in ranks if peer < patience.rank]
        connections = {peer: _call(patience.rank, peer, *doors[peer]) for peer in lower}
        higher = [peer for peer in ranks if peer > patience.rank]
        connections.update(accept_peers(listener, token, higher, patience))
    for connection in connections.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Channel(connections, patience)


class _Board:
    """One meeting's corner of the store."""

    def __init__(self, store: Any, ranks: Sequence[int], patience: Patience) -> None:
        self.store, self._ranks, self._patience = store, ranks, patience
        _meetings[tuple(ranks)] += 1
        attempt = os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')
        members = hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]
        self._prefix = f'mmddp_guard/{attempt}/{members}/{_meetings[tuple(ranks)]}'

    def share(self, subject: str, value: Any) -> dict[int, Any]:
        """Publish a value, and return every rank's."""
        keys = {rank: f'{self._prefix}/{subject}/{rank}' for rank in self._ranks}
        self.store.set(keys[self._patience.rank], json.dumps(value))
        self.store.add(keys[self._patience.rank] + '/ready', 1)
        absent = list(self._ranks)

        def missing() -> list[int]:
            # add(key, 0) is the one read that blocks on no version of torch.
            absent[:] = [rank for rank in absent if not self.store.add(keys[rank] + '/ready', 0)]
            return absent

        pause = 0.001
        for seconds in self._patience.slices(missing, _GOAL):
            time.sleep(min(pause, seconds))
            pause = min(pause * 1.5, 0.2)
        return {rank: json.loads(self.store.get(key)) for rank, key in keys.items()}


def listening_address(rank: int, nodes: Mapping[int, Mapping[str, Any]]) -> str:
    """The narrowest address at which all peers reach this rank."""
    own = nodes[rank]
    remote = [node['address'] for node in nodes.values() if node['id'] != own['id']]
    if not remote:
        return '127.0.0.1'
    # On the store's own node its name often means loopback. There, look towards another node.
    address = own['address'] or _route_to_any(remote)
    if address is None:
        raise GuardError(
            f'rank {rank} found no address at which the other nodes can reach it. '
            "Set MASTER_ADDR on every node to the first node's IP address."
        )
    return str(address)


def _network_id() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        boot = Path('/proc/sys/kernel/random/boot_id').read_text()
        return f'{socket.gethostname()} {boot} {os.readlink("/proc/self/ns/net")}'
    except OSError:
        return socket.gethostname()


def _job_address(store: Any) -> str | None:
    hosts = [torch_compat.store_host(store), os.environ.get('MASTER_ADDR')]
    return _route_to_any(hosts if any(hosts) else [socket.gethostname()])


def _route_to_any(hosts: Iterable[str | None]) -> str | None:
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


def _call(rank: int, peer: int, address: str, port: int, token: str) -> socket.socket:
    try:
        connection = socket.create_connection((address, port), _CONNECT_SECONDS)
        connection.sendall(_HELLO.pack(token.encode(), rank))
    except OSError as error:
        raise GuardError(
            f'rank {rank} cannot reach rank {peer} at {address} port {port}: {error}. '
            'The nodes must accept TCP connections from each other on the network of MASTER_ADDR.'
        ) from error
    return connection


def accept_peers(
    listener: socket.socket, token: str, peers: Sequence[int], patience: Patience
) -> dict[int, socket.socket]:
    """Accept one connection from each peer, and hang up on anyone without the token."""
    connections: dict[int, socket.socket] = {}
    for seconds in patience.slices(lambda: [p for p in peers if p not in connections], _GOAL):
        listener.settimeout(seconds)
        try:
            connection, _ = listener.accept()
        except (socket.timeout, ConnectionError):
            continue
        peer = _identify(connection, token)
        if peer is not None and peer in peers and peer not in connections:
            connections[peer] = connection
        else:
            connection.close()
    return connections


def _identify(connection: socket.socket, token: str) -> int | None:
    connection.settimeout(_HELLO_SECONDS)
    hello = b''
    try:
        while len(hello) < _HELLO.size:
            part = connection.recv(_HELLO.size - len(hello))
            if not part:
                return None
            hello += part
    except OSError:
        return None
    claimed, rank = _HELLO.unpack(hello)
    return int(rank) if hmac.compare_digest(claimed, token.encode()) else None

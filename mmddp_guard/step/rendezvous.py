"""Connects the ranks of a group to each other, through the job's store."""

from __future__ import annotations

import collections
import hashlib
import hmac
import json
import logging
import secrets
import socket
import struct
import time
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from mmddp_guard import network, torch_compat
from mmddp_guard.errors import GuardError
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.patience import Patience

_HELLO = struct.Struct('!32sI')  # the listener's token and the caller's rank
_HELLO_SECONDS = 5
_CONNECT_SECONDS = 60
_GOAL = 'to start its guard'

# The store outlives a guard, so each meeting of the same ranks needs keys of its own.
_meetings: collections.Counter[tuple[int, ...]] = collections.Counter()


class Gathering(NamedTuple):
    """Ranks that have found each other.

    Attributes:
        address: the narrowest at which all of them reach this rank.
        nodes: the name of each rank's node.
    """

    board: Board
    address: str
    nodes: dict[int, str]


def gather(ranks: Sequence[int], patience: Patience) -> Gathering:
    """All these ranks call this, from the main thread."""
    board = Board(torch_compat.default_store(), ranks, patience)
    own = {
        'id': network.network_id(),
        'name': socket.gethostname(),
        'address': network.job_address(torch_compat.store_host(board.store)),
    }
    nodes = board.share('node', own)
    return Gathering(board, listening_address(patience.rank, nodes), _node_names(nodes))


def _node_names(nodes: Mapping[int, Mapping[str, Any]]) -> dict[int, str]:
    """Containers often share a host name, so the address is added."""
    names: dict[str, str] = {}
    for _, node in sorted(nodes.items()):
        name = f'{node["name"]} at {node["address"]}' if node['address'] else node['name']
        is_taken = name in names.values()
        names.setdefault(node['id'], f'{name} (number {len(names)})' if is_taken else name)
    return {rank: names[node['id']] for rank, node in nodes.items()}


def open_channel(gathering: Gathering, patience: Patience, name: str = 'door') -> Channel:
    """The last use of the board: once this returns on rank 0, its store may go."""
    board, address, ranks = gathering.board, gathering.address, sorted(gathering.nodes)
    token = secrets.token_hex(16)
    with socket.socket(socket.AF_INET6 if ':' in address else socket.AF_INET) as listener:
        listener.bind((address, 0))
        listener.listen(len(ranks) + 16)
        doors = board.share(name, [address, listener.getsockname()[1], token])
        # Higher ranks call lower ones, so rank 0 keeps its store up until all have read it.
        lower = [peer for peer in ranks if peer < patience.rank]
        connections = {peer: _call(patience.rank, peer, *doors[peer]) for peer in lower}
        higher = [peer for peer in ranks if peer > patience.rank]
        connections.update(accept_peers(listener, token, higher, patience))
    for connection in connections.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Channel(connections, patience)


class Board:
    """One meeting's corner of the store."""

    def __init__(self, store: Any, ranks: Sequence[int], patience: Patience) -> None:
        self.store, self._ranks, self._patience = store, ranks, patience
        _meetings[tuple(ranks)] += 1
        members = hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]
        self.name = f'guard {members[:6]}.{_meetings[tuple(ranks)]}'
        self._prefix = f'mmddp_guard/{members}/{_meetings[tuple(ranks)]}'
        self._prefix = f'mmddp_guard/{self._fresh_name()}'

    def _fresh_name(self) -> str:
        """torchrun's store outlives a restart, and its nodes may count restarts differently.

        So the first rank answers each rank's latest random word, until that rank confirms.
        """
        store, first, word = self.store, self._ranks[0], secrets.token_hex(8)
        if self._patience.rank != first:
            self._put(f'{self._prefix}/word/{self._patience.rank}', word)
            self._await([first], lambda _: self._has(f'{self._prefix}/answer/{word}'))
            name = str(store.get(f'{self._prefix}/answer/{word}').decode())
            store.add(f'{self._prefix}/{name}/{self._patience.rank}/ready', 1)
            return name

        def has_confirmed(rank: int) -> bool:
            if self._has(f'{self._prefix}/word/{rank}'):
                theirs = store.get(f'{self._prefix}/word/{rank}').decode()
                self._put(f'{self._prefix}/answer/{theirs}', word)
            return self._has(f'{self._prefix}/{word}/{rank}')

        self._await(self._ranks[1:], has_confirmed)
        return word

    def share(self, subject: str, value: Any) -> dict[int, Any]:
        """Publish a value, and return every rank's."""
        keys = {rank: f'{self._prefix}/{subject}/{rank}' for rank in self._ranks}
        self._put(keys[self._patience.rank], json.dumps(value))
        self._await(self._ranks, lambda rank: self._has(keys[rank]))
        return {rank: json.loads(self.store.get(key)) for rank, key in keys.items()}

    def _put(self, key: str, value: str) -> None:
        self.store.set(key, value)
        self.store.add(f'{key}/ready', 1)

    def _has(self, key: str) -> bool:
        # add(key, 0) is the one read that blocks on no version of torch.
        return bool(self.store.add(f'{key}/ready', 0))

    def _await(self, ranks: Sequence[int], has_come: Callable[[int], bool]) -> None:
        absent = list(ranks)

        def missing() -> list[int]:
            absent[:] = [rank for rank in absent if not has_come(rank)]
            return absent

        pause = 0.001
        for seconds in self._patience.slices(missing, _GOAL):
            time.sleep(min(pause, seconds))
            pause = min(pause * 1.5, 0.2)


def listening_address(rank: int, nodes: Mapping[int, Mapping[str, Any]]) -> str:
    """The narrowest address at which all peers reach this rank."""
    own = nodes[rank]
    remote = [node['address'] for node in nodes.values() if node['id'] != own['id']]
    if not remote:
        return network.LOOPBACK
    # On the store's own node its name often means loopback. There, look towards another node.
    address = own['address'] or network.route_to_any(remote)
    if address is None:
        raise GuardError(
            f'rank {rank} found no address at which the other nodes can reach it. '
            "Set MASTER_ADDR on every node to the first node's IP address."
        )
    return str(address)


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
            connection, caller = listener.accept()
        except (socket.timeout, ConnectionError):
            continue
        peer = _identify(connection, token)
        if peer is not None and peer in peers and peer not in connections:
            connections[peer] = connection
        else:
            connection.close()
            logging.getLogger('mmddp_guard').warning(
                'mmddp_guard: refused a connection from %s, which is not part of this job.',
                caller[0],
            )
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

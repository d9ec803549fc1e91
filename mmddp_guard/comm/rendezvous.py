"""How ranks and monitors find each other, through the job's store."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import ipaddress
import logging
import math
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple, TypeVar

from mmddp_guard.bitmask import Mask, mask_of
from mmddp_guard.comm import relay
from mmddp_guard.comm.channel import Channel, WaitPolicy
from mmddp_guard.comm.connection import Acceptor, Endpoint, connect, listen, wait_for
from mmddp_guard.errors import GuardError, LostPeerError, Protocol
from mmddp_guard.records import codec
from mmddp_guard.records.store import new_name

_RANK_SECONDS, _MONITOR_SECONDS, _START_UP_SECONDS = 60, 10, 5
START_GOAL = 'to start its guard'
_ABSENT = '?'  # compare_set gives the expected value for a key that is not there
_T = TypeVar('_T')
LOOPBACK = '127.0.0.1'

# The store outlives a guard, so each rendezvous of the same ranks needs keys of its own.
_rendezvous: collections.Counter[tuple[int, str]] = collections.Counter()


class Store(Protocol):
    """Lists what is used of ``torch.distributed.Store``."""

    def set(self, key: str, value: str) -> None: ...

    def get(self, key: str) -> bytes: ...

    def add(self, key: str, amount: int) -> int: ...

    def compare_set(self, key: str, expected: str, desired: str) -> bytes: ...


class _Keys:
    """Reads a store without blocking, since a blocked read can neither warn nor be interrupted."""

    def __init__(self, store: Store) -> None:
        # compare_set reads in one call, but can crash older torch, whose stores have no clone.
        self._store, self._can_compare = store, hasattr(store, 'clone')

    def peek(self, key: str) -> bytes | None:
        """Return the key's value, or None if it is not set.

        This comes before the first ``put``, which must know what the store can do.
        """
        if self._can_compare:
            try:
                value = self._store.compare_set(key, _ABSENT, _ABSENT)
                return None if value == _ABSENT.encode() else value
            except RuntimeError:  # a store of the user's
                self._can_compare = False
        return self._store.get(key) if self._store.add(f'{key}/ready', 0) else None

    def put(self, key: str, value: object) -> None:
        self._store.set(key, codec.dumps(value).decode())
        if not self._can_compare:
            self._store.add(f'{key}/ready', 1)


def _await(
    policy: WaitPolicy, size: int, ranks: Sequence[int], read: Callable[[int], _T | None]
) -> dict[int, _T]:
    """Wait until ``read`` has a value for each rank. A larger job asks its store less often."""
    found: dict[int, _T] = {}
    started, patience = time.monotonic(), min(policy.warn_after, policy.limit or math.inf) / 2

    def missing() -> Mask:
        for rank in (rank for rank in ranks if rank not in found):
            value = read(rank)
            if value is not None:
                found[rank] = value
            elif time.monotonic() - started < patience:  # only a warning has to know them all
                break
        return mask_of(rank for rank in ranks if rank not in found)

    pause, longest = size * 0.002, max(size * 0.002, 0.2)
    for seconds in policy.slices(missing, START_GOAL):
        time.sleep(min(pause, seconds))
        pause = min(pause * 2, longest)
    return found


class _Entry(NamedTuple):
    word: str
    value: str


class _Gathered(NamedTuple):
    """Holds the first rank's word.

    Once all have come, also each rank's, and its place in ``values``.
    """

    word: str
    words: Tuple[str, ...] = ()
    places: Tuple[int, ...] = ()
    values: Tuple[str, ...] = ()


class StoreExchange:
    """Runs one rendezvous of these ranks.

    Each makes a few calls of the store, however many they are.

    Attributes:
        name: The same on all these ranks.
    """

    def __init__(self, store: Store, ranks: Sequence[int], policy: WaitPolicy) -> None:
        self._keys, self._ranks, self._policy = _Keys(store), ranks, policy
        members = hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]
        _rendezvous[policy.rank, members] += 1
        self.name = f'guard {members[:6]}.{_rendezvous[policy.rank, members]}'
        self._key = f'mmddp_guard/{members}/{_rendezvous[policy.rank, members]}'
        self._prefix = ''

    def meet(self, value: _T) -> dict[int, _T]:
        """Publish a value, and return every rank's.

        torchrun's store outlives a restart, and its nodes may count restarts differently. So keys
        lie under the first rank's random word, and a rank takes only an answer that has its own.
        """
        entry = _Entry(secrets.token_hex(4), codec.dumps(value).decode())
        is_first = self._policy.rank == self._ranks[0]
        gathered = self._gather(entry) if is_first else self._send_and_await(entry)
        values = [codec.loads(type(value), text.encode()) for text in gathered.values]
        return {rank: values[place] for rank, place in zip(self._ranks, gathered.places)}

    def _gather(self, first_entry: _Entry) -> _Gathered:
        keys, word = self._keys, secrets.token_hex(8)
        self._prefix = f'mmddp_guard/{word}'
        keys.peek(self._key)
        keys.put(self._key, _Gathered(word))
        found = self._read('entry', self._ranks[1:], _Entry)
        entries = [first_entry, *(found[rank] for rank in self._ranks[1:])]
        places: dict[str, int] = {}
        order = tuple(places.setdefault(entry.value, len(places)) for entry in entries)
        gathered = _Gathered(word, tuple(entry.word for entry in entries), order, tuple(places))
        keys.put(self._key, gathered)
        return gathered

    def _send_and_await(self, entry: _Entry) -> _Gathered:
        def read(_: int) -> _Gathered | None:
            data = self._keys.peek(self._key)
            gathered = None if data is None else codec.loads(_Gathered, data)
            if gathered is not None and self._prefix != f'mmddp_guard/{gathered.word}':
                self._prefix = f'mmddp_guard/{gathered.word}'
                self._keys.put(f'{self._prefix}/entry/{self._policy.rank}', entry)
            return gathered if gathered is not None and entry.word in gathered.words else None

        return _await(self._policy, len(self._ranks), self._ranks[:1], read)[self._ranks[0]]

    def _read(self, subject: str, ranks: Sequence[int], kind: type[_T]) -> dict[int, _T]:
        def read(rank: int) -> bytes | None:
            return self._keys.peek(f'{self._prefix}/{subject}/{rank}')

        found = _await(self._policy, len(self._ranks), ranks, read)
        return {rank: codec.loads(kind, data) for rank, data in found.items()}

    def open_channel(self, subject: str, address: str, nodes: Mapping[int, Node]) -> Channel:
        """Connect the ranks in a channel, after ``meet``.

        The store must stay until a message has come from every rank.
        """
        rank, parents = self._policy.rank, None
        called, callers = [r for r in nodes if r < rank], [r for r in nodes if r > rank]
        if len(nodes) > relay.MOST_DIRECT:
            parents = relay.parents_in_tree({r: node.network for r, node in nodes.items()})
            called = [parents[rank]] if rank in parents else []
            callers = [child for child, parent in parents.items() if parent == rank]
        listener, endpoint = listen(address, len(callers))
        with listener:
            if callers:
                self._keys.put(f'{self._prefix}/{subject}/{rank}', endpoint)
            endpoints = self._read(subject, called, Endpoint)
            links = {peer: _call(rank, peer, endpoints[peer]) for peer in called}
            warn = logging.getLogger('mmddp_guard').warning
            acceptor = Acceptor(listener, endpoint.token, callers, warn)
            for seconds in self._policy.slices(lambda: mask_of(acceptor.missing), START_GOAL):
                wait_for(acceptor.sockets(), seconds)
                links.update(acceptor.accept(time.monotonic()))
        return Channel(links, self._policy, parents)


def _call(rank: int, peer: int, endpoint: Endpoint) -> socket.socket:
    try:
        return connect(endpoint, rank, _RANK_SECONDS)
    except OSError as error:
        raise GuardError(
            f'rank {rank} cannot reach rank {peer} at {endpoint.address} port {endpoint.port}: '
            f'{error}. The nodes must accept TCP connections from each other on the network of '
            'MASTER_ADDR.'
        ) from error


class CoordinatorAddress(NamedTuple):
    """Names the rank whose monitor coordinates, where it listens, and the run's folder."""

    rank: int
    endpoint: Endpoint
    run: str


class MonitorLink(NamedTuple):
    """Holds the socket that a rank makes for its monitor.

    It is the coordinator's listener, or a connection to it.
    """

    coordinator: CoordinatorAddress
    socket: socket.socket


def listen_for_monitors(rank: int, address: str, size: int) -> MonitorLink:
    listener, endpoint = listen(address, size)
    return MonitorLink(CoordinatorAddress(rank, endpoint, new_name()), listener)


def connect_to_coordinator(rank: int, coordinator: CoordinatorAddress) -> MonitorLink:
    return MonitorLink(coordinator, connect(coordinator.endpoint, rank, _MONITOR_SECONDS))


def link_at_start_up(store: Store, host: str | None, rank: int, size: int) -> MonitorLink:
    """Link this rank's monitor to a coordinator at start-up.

    The first rank to arrive coordinates, so nobody waits for one that may never import us.
    """
    key = f'mmddp_guard/{os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")}/start'
    # A store can outlive its group, so each of a rank's arrivals has keys of its own.
    key += f'/{store.add(f"{key}/rank{rank}", 1)}'
    keys = _Keys(store)
    if store.add(f'{key}/arrivals', 1) == 1:
        one_node = os.environ.get('LOCAL_WORLD_SIZE') == str(size)
        link = listen_for_monitors(
            rank, (None if one_node else job_address(host)) or LOOPBACK, size
        )
        keys.peek(key)
        keys.put(key, link.coordinator)
        return link
    try:
        policy = WaitPolicy(rank, math.inf, _START_UP_SECONDS)
        found = _await(policy, size, [0], lambda _: keys.peek(key))
    except LostPeerError:
        raise TimeoutError('the first rank to arrive did not start its monitor') from None
    return connect_to_coordinator(rank, codec.loads(CoordinatorAddress, found[0]))


class Node(NamedTuple):
    """Describes the node that a rank runs on.

    ``network`` is equal for processes that share a loopback interface.
    """

    network: str
    name: str
    address: str  # towards the job's store; empty if that is loopback


def this_node(store_host: str | None) -> Node:
    return Node(_network_id(), socket.gethostname(), job_address(store_host) or '')


def node_names(nodes: Mapping[int, Node]) -> dict[int, str]:
    """Return the name of each rank's node.

    Containers often share a host name, so the address is added.
    """
    names: dict[str, str] = {}
    for _, node in sorted(nodes.items()):
        name = f'{node.name} at {node.address}' if node.address else node.name
        is_taken = name in names.values()
        names.setdefault(node.network, f'{name} (number {len(names)})' if is_taken else name)
    return {rank: names[node.network] for rank, node in nodes.items()}


def listening_address(rank: int, nodes: Mapping[int, Node]) -> str:
    """Return the narrowest address at which all peers reach this rank."""
    local_node = nodes[rank]
    remote = [node.address for node in nodes.values() if node.network != local_node.network]
    if not remote:
        return LOOPBACK
    # On the store's own node its name often means loopback. There, look towards another node.
    address = local_node.address or route_to_any(remote)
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
    """Return the environment that puts gloo on the loopback interface.

    This is for gloo within one node, where a cluster's interface or a dead host name is in the way.
    """
    name = next((name for _, name in socket.if_nameindex() if name in ('lo', 'lo0')), None)
    return {'GLOO_SOCKET_IFNAME': name} if name else {}


def reserve_port() -> socket.socket:
    """Return a socket that holds a free port.

    While it is open, no socket gets its port by chance. torch's store can still take it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder


def job_address(store_host: str | None) -> str | None:
    hosts = [store_host, os.environ.get('MASTER_ADDR')]
    return route_to_any(hosts if any(hosts) else [socket.gethostname()])


def route_to_any(hosts: Iterable[str | None]) -> str | None:
    """Return our end of the first route to one of these hosts that is not loopback.

    It sends nothing.
    """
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

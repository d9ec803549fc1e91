"""How ranks and monitors find each other, through the job's store."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import ipaddress
import logging
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence, TypeVar

from mmddp_guard.comm.channel import WaitPolicy
from mmddp_guard.comm.connection import Acceptor, Endpoint, connect, listen, wait_for
from mmddp_guard.errors import GuardError, LostPeerError, Protocol
from mmddp_guard.records import codec
from mmddp_guard.records.store import new_name

_RANK_SECONDS, _MONITOR_SECONDS, _START_UP_SECONDS = 60, 10, 5
_GOAL = 'to start its guard'
_T = TypeVar('_T')
LOOPBACK = '127.0.0.1'

# The store outlives a guard, so each rendezvous of the same ranks needs keys of its own.
_rendezvous: collections.Counter[tuple[int, ...]] = collections.Counter()


class Store(Protocol):
    """What is used of ``torch.distributed.Store``."""

    def set(self, key: str, value: str) -> None: ...

    def get(self, key: str) -> bytes: ...

    def add(self, key: str, amount: int) -> int: ...


def _put(store: Store, key: str, value: str) -> None:
    store.set(key, value)
    store.add(f'{key}/ready', 1)


def _has(store: Store, key: str) -> bool:
    # add(key, 0) is the one read that blocks on no version of torch.
    return bool(store.add(f'{key}/ready', 0))


def _await(policy: WaitPolicy, ranks: Sequence[int], has_come: Callable[[int], bool]) -> None:
    absent = list(ranks)

    def missing() -> list[int]:
        absent[:] = [rank for rank in absent if not has_come(rank)]
        return absent

    pause = 0.001
    for seconds in policy.slices(missing, _GOAL):
        time.sleep(min(pause, seconds))
        pause = min(pause * 1.5, 0.2)


class StoreExchange:
    """Lets ranks share values, under keys that no other rendezvous uses.

    Attributes:
        name: The same on all these ranks.
    """

    def __init__(self, store: Store, ranks: Sequence[int], policy: WaitPolicy) -> None:
        self.store, self._ranks, self._policy = store, ranks, policy
        _rendezvous[tuple(ranks)] += 1
        members = hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:16]
        self.name = f'guard {members[:6]}.{_rendezvous[tuple(ranks)]}'
        self._prefix = f'mmddp_guard/{members}/{_rendezvous[tuple(ranks)]}'
        self._prefix = f'mmddp_guard/{self._fresh_name()}'

    def _fresh_name(self) -> str:
        """torchrun's store outlives a restart, and its nodes may count restarts differently.

        So the first rank answers each rank's latest random word, until that rank confirms.
        """
        store, first, word = self.store, self._ranks[0], secrets.token_hex(8)
        if self._policy.rank != first:
            _put(store, f'{self._prefix}/word/{self._policy.rank}', word)
            _await(self._policy, [first], lambda _: _has(store, f'{self._prefix}/answer/{word}'))
            name = store.get(f'{self._prefix}/answer/{word}').decode()
            store.add(f'{self._prefix}/{name}/{self._policy.rank}/ready', 1)
            return name

        def has_confirmed(rank: int) -> bool:
            if _has(store, f'{self._prefix}/word/{rank}'):
                theirs = store.get(f'{self._prefix}/word/{rank}').decode()
                _put(store, f'{self._prefix}/answer/{theirs}', word)
            return _has(store, f'{self._prefix}/{word}/{rank}')

        _await(self._policy, self._ranks[1:], has_confirmed)
        return word

    def all_gather(self, subject: str, own: _T) -> dict[int, _T]:
        """Publish a value, and return every rank's."""
        store, keys = self.store, {rank: f'{self._prefix}/{subject}/{rank}' for rank in self._ranks}
        _put(store, keys[self._policy.rank], codec.dumps(own).decode())
        _await(self._policy, self._ranks, lambda rank: _has(store, keys[rank]))
        return {rank: codec.loads(type(own), store.get(key)) for rank, key in keys.items()}

    def connect_all(self, subject: str, address: str) -> dict[int, socket.socket]:
        """A connection to each other rank. Once this returns on rank 0, its store may go."""
        rank, warn = self._policy.rank, logging.getLogger('mmddp_guard').warning
        listener, own = listen(address, len(self._ranks))
        with listener:
            endpoints = self.all_gather(subject, own)
            # Higher ranks call lower ones, so rank 0 keeps its store up until all have read it.
            links = {peer: _call(rank, peer, endpoints[peer]) for peer in endpoints if peer < rank}
            acceptor = Acceptor(listener, own.token, [p for p in endpoints if p > rank], warn)
            for seconds in self._policy.slices(lambda: sorted(acceptor.missing), _GOAL):
                wait_for(acceptor.sockets(), seconds)
                links.update(acceptor.accept(time.monotonic()))
        return links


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
    """The rank whose monitor coordinates, where it listens, and the name of the run's folder."""

    rank: int
    endpoint: Endpoint
    run: str


class MonitorLink(NamedTuple):
    """A rank makes its monitor's socket: the coordinator's listener, or a connection to it."""

    coordinator: CoordinatorAddress
    socket: socket.socket


def listen_for_monitors(rank: int, address: str, size: int) -> MonitorLink:
    listener, endpoint = listen(address, size)
    return MonitorLink(CoordinatorAddress(rank, endpoint, new_name()), listener)


def connect_to_coordinator(rank: int, coordinator: CoordinatorAddress) -> MonitorLink:
    return MonitorLink(coordinator, connect(coordinator.endpoint, rank, _MONITOR_SECONDS))


def link_at_start_up(store: Store, host: str | None, rank: int, size: int) -> MonitorLink:
    """The first rank to arrive coordinates, so nobody waits for one that may never import us."""
    key = f'mmddp_guard/{os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")}/start'
    # A store can outlive its group, so each of a rank's arrivals has keys of its own.
    key += f'/{store.add(f"{key}/rank{rank}", 1)}'
    if store.add(f'{key}/arrivals', 1) == 1:
        one_node = os.environ.get('LOCAL_WORLD_SIZE') == str(size)
        own = listen_for_monitors(rank, (None if one_node else job_address(host)) or LOOPBACK, size)
        _put(store, key, codec.dumps(own.coordinator).decode())
        return own
    try:
        _await(WaitPolicy(rank, float('inf'), _START_UP_SECONDS), [0], lambda _: _has(store, key))
    except LostPeerError:
        raise TimeoutError('the first rank to arrive did not start its monitor') from None
    return connect_to_coordinator(rank, codec.loads(CoordinatorAddress, store.get(key)))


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

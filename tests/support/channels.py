"""The real channels of a whole job, and its rendezvous, inside one process."""

import collections
import concurrent.futures
import contextlib
import resource
import socket

from mmddp_guard.comm import relay
from mmddp_guard.comm.channel import Channel, WaitPolicy
from mmddp_guard.comm.rendezvous import LOOPBACK, Node, StoreExchange, link_at_start_up
from tests.support.processes import DEADLINE


class CountingStore:
    """Answers as torch's TCPStore does."""

    def __init__(self):
        self.values, self.calls = {}, []
        self._numbers = collections.defaultdict(list)

    def set(self, key, value):
        self.calls.append('set')
        self.values[key] = value.encode()

    def get(self, key):
        self.calls.append('get')
        return self.values[key]

    def add(self, key, amount):
        self.calls.append('add')
        marks, own = self._numbers[key], object()
        marks += [own] * amount  # one step, so that threads need no lock
        return marks.index(own) + amount if amount else len(marks)

    def clone(self):
        return self

    def compare_set(self, key, expected, _):
        self.calls.append('compare_set')
        return self.values.get(key, expected.encode())


def _allow_many_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**15), hard))


@contextlib.contextmanager
def _closing(channels):
    try:
        yield channels
    finally:
        for channel in channels:
            channel.close()


def met(size, store, per_node=8):
    """Each rank does on a thread what a real one does with the store, from its import of us on."""
    _allow_many_files()

    def start(rank):
        link = link_at_start_up(store, LOOPBACK, rank, size)
        exchange = StoreExchange(store, range(size), WaitPolicy(rank, DEADLINE, DEADLINE))
        nodes = exchange.meet(Node(f'node {rank // per_node}', 'name', LOOPBACK))
        link.socket.close()
        return exchange.open_channel('channel', LOOPBACK, nodes)

    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        return _closing(list(threads.map(start, range(size))))


def tree(size, per_node):
    """Without a store."""
    parents = relay.parents_in_tree({rank: rank // per_node for rank in range(size)})
    links = [{} for _ in range(size)]
    for child, parent in parents.items():
        links[child][parent], links[parent][child] = socket.socketpair()
    policies = [WaitPolicy(rank, DEADLINE, DEADLINE) for rank in range(size)]
    return _closing([Channel(own, policy, parents) for own, policy in zip(links, policies)])


def sockets_of(channel):
    """A relay has its neighbours' links, and the other end of its rank's."""
    return len(channel._links) + (0 if channel.relay is None else len(channel.relay.links) + 1)

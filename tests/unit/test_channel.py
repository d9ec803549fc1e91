import contextlib
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard import GuardError
from mmddp_guard.comm import connection, rendezvous
from mmddp_guard.comm.channel import Channel, WaitPolicy, by_rank
from mmddp_guard.comm.connection import MAX_PAYLOAD
from mmddp_guard.errors import PeerDisabled
from tests.support.processes import wait_until


@contextlib.contextmanager
def pair(limit=60):
    left, right = socket.socketpair()
    channels = (
        Channel({1: left}, WaitPolicy(0, 60, limit)),
        Channel({0: right}, WaitPolicy(1, 60, 60)),
    )
    with contextlib.closing(channels[0]), contextlib.closing(channels[1]):
        yield channels


@given(st.lists(st.tuples(st.sampled_from('ab'), st.binary(), st.sampled_from([1, 1, 30000]))))
def test_each_topic_keeps_its_order(messages):
    with pair() as (sender, receiver):
        for topic, payload, times in messages:
            sender.post(topic, payload * times)
        for topic, payload, times in sorted(messages, key=lambda message: message[0]):
            assert by_rank(receiver.collect(topic, 'to send')) == {0: payload * times}


def test_a_system_without_poll(monkeypatch):
    monkeypatch.delattr('select.poll')
    with pair() as (sender, receiver):
        sender.post('topic', bytes(2**22))
        assert by_rank(receiver.collect('topic', 'to send')) == {0: bytes(2**22)}


def test_last_words_arrive_and_then_the_end_is_named():
    with pair() as (leaving, staying):
        leaving.post('topic', b'bye')
        leaving.close()
        staying.post('topic', b'unheard')
        assert by_rank(staying.collect('topic', 'to send')) == {0: b'bye'}
        with pytest.raises(GuardError, match=r'rank 0 ended.* while rank 1 waited for it to send'):
            staying.collect('topic', 'to send')


def test_a_wait_ends_with_the_groups_timeout():
    with pair(limit=0.01) as (waiting, _), pytest.raises(GuardError, match='for rank 1 to send'):
        waiting.collect('topic', 'to send')


def test_oversized_message_is_refused():
    with pair() as (sender, _), pytest.raises(GuardError, match='fewer or shorter loss keys'):
        sender.post('losses', bytes(MAX_PAYLOAD + 1))


def test_a_forked_worker_does_not_keep_the_connection_open():
    with pair(limit=30) as (parent, peer):
        hold, release = os.pipe()
        worker = os.fork()
        if worker == 0:
            os.read(hold, 1)
            os._exit(0)
        try:
            parent.close()
            with pytest.raises(GuardError, match='rank 0 ended'):
                peer.collect('topic', 'to send')
        finally:
            os.write(release, b'.')
            os.waitpid(worker, 0)


def test_only_the_jobs_ranks_get_in_and_then_the_listener_closes():
    listener, endpoint = connection.listen('127.0.0.1', 2)
    warnings, accepted = [], {}
    acceptor = connection.Acceptor(listener, endpoint.token, [1, 2], warnings.append)
    silent, scanner = (socket.create_connection(endpoint[:2]) for _ in range(2))
    scanner.sendall(b'GET / HTTP/1.1\r\n' * 9)
    callers = [(endpoint._replace(token='0' * 32), 1), (endpoint, 7), (endpoint, 2), (endpoint, 1)]
    links = [connection.connect(*caller, 60) for caller in callers]
    wait_until(lambda: accepted.update(acceptor.accept(0)) or len(accepted) == 2, 'both were in')
    assert accepted[1].getpeername() == links[-1].getsockname()
    assert len(warnings) == 4
    assert 'refused a connection from 127.0.0.1' in warnings[0]
    assert listener.fileno() == -1
    for link in [silent, scanner, *links, *accepted.values()]:
        link.close()


def test_a_disabled_peer_ends_only_a_wait_for_what_it_never_sent():
    with pair() as (disabled, waiting):
        disabled.post('topic', b'sent')
        disabled.announce_disabled()
        assert by_rank(waiting.collect('topic', 'to send')) == {0: b'sent'}
        with pytest.raises(PeerDisabled):
            waiting.collect('topic', 'to send')


def test_one_node_listens_on_loopback_only():
    nodes = {rank: rendezvous.Node('a', 'a', '192.0.2.1') for rank in range(2)}
    assert rendezvous.listening_address(1, nodes) == '127.0.0.1'


def test_nodes_without_a_route_say_what_to_set():
    nodes = {0: rendezvous.Node('a', 'a', ''), 1: rendezvous.Node('b', 'b', '')}
    with pytest.raises(GuardError, match='Set MASTER_ADDR'):
        rendezvous.listening_address(0, nodes)

import contextlib
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard import GuardError
from mmddp_guard.step import rendezvous
from mmddp_guard.step.channel import MAX_PAYLOAD, Channel
from mmddp_guard.step.patience import Patience


@contextlib.contextmanager
def pair(limit=60):
    left, right = socket.socketpair()
    channels = Channel({1: left}, Patience(0, 60, limit)), Channel({0: right}, Patience(1, 60, 60))
    with contextlib.closing(channels[0]), contextlib.closing(channels[1]):
        yield channels


@given(st.lists(st.tuples(st.sampled_from('ab'), st.binary(), st.sampled_from([1, 1, 30000]))))
def test_each_topic_keeps_its_order(messages):
    with pair() as (sender, receiver):
        for topic, payload, times in messages:
            sender.post(topic, payload * times)
        for topic, payload, times in sorted(messages, key=lambda message: message[0]):
            assert receiver.collect(topic, 'to send') == {0: payload * times}


def test_a_system_without_poll(monkeypatch):
    monkeypatch.delattr('select.poll')
    with pair() as (sender, receiver):
        sender.post('topic', bytes(2**22))
        assert receiver.collect('topic', 'to send') == {0: bytes(2**22)}


def test_last_words_arrive_and_then_the_end_is_named():
    with pair() as (leaving, staying):
        leaving.post('topic', b'bye')
        leaving.close()
        staying.post('topic', b'unheard')
        assert staying.collect('topic', 'to send') == {0: b'bye'}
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


def test_only_callers_with_the_token_get_in():
    token = 'a' * 32
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket())
        listener.bind(('127.0.0.1', 0))
        listener.listen(8)
        with socket.create_connection(listener.getsockname()) as stray:
            stray.sendall(b'GET / HTTP/1.0\r\n\r\n')
        for rank, claimed in [(1, 'b' * 32), (7, token), (1, token)]:
            caller = stack.enter_context(
                rendezvous._call(rank, 0, *listener.getsockname(), claimed)
            )
        accepted = rendezvous.accept_peers(listener, token, [1], Patience(0, 60, 60))
        assert stack.enter_context(accepted[1]).getpeername() == caller.getsockname()


def test_one_node_listens_on_loopback_only():
    nodes = {rank: {'id': 'a', 'address': '192.0.2.1'} for rank in range(2)}
    assert rendezvous.listening_address(1, nodes) == '127.0.0.1'


def test_nodes_without_a_route_say_what_to_set():
    nodes = {0: {'id': 'a', 'address': None}, 1: {'id': 'b', 'address': None}}
    with pytest.raises(GuardError, match='Set MASTER_ADDR'):
        rendezvous.listening_address(0, nodes)

import contextlib
import socket

from mmddp_guard.comm.rendezvous import LOOPBACK, reserve_port


def test_a_reserved_port_is_given_to_no_other_listener():
    """Of ports that are found free and released, a dozen or so would be."""
    with contextlib.ExitStack() as stack:
        reserved = {stack.enter_context(reserve_port()).getsockname()[1] for _ in range(100)}
        assert len(reserved) == 100
        for _ in range(1500):
            with socket.socket() as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as gloo's
                listener.bind((LOOPBACK, 0))
                assert listener.getsockname()[1] not in reserved

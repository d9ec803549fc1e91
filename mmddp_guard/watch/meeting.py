"""How the monitors of a job find each other. The ranks make the sockets, and hand them over."""

from __future__ import annotations

import secrets
import socket
from typing import NamedTuple

from mmddp_guard.watch import runs
from mmddp_guard.watch.wire import HELLO

_CONNECT_SECONDS = 10


class Invitation(NamedTuple):
    """What the leading rank tells the others. ``run`` names the folder of records."""

    leader: int
    address: str
    port: int
    token: str
    run: str


class Meeting(NamedTuple):
    """``link`` is the leader's listener, or another rank's connection to it, if one was had."""

    invitation: Invitation
    link: socket.socket | None


def invite(rank: int, address: str, guests: int) -> Meeting:
    listener = socket.socket(socket.AF_INET6 if ':' in address else socket.AF_INET)
    try:
        listener.bind((address, 0))
        listener.listen(guests + 16)
    except OSError:
        listener.close()
        raise
    port = listener.getsockname()[1]
    return Meeting(
        Invitation(rank, address, port, secrets.token_hex(16), runs.new_name()), listener
    )


def attend(rank: int, invitation: Invitation) -> Meeting:
    """Does not wait for the leader's monitor: the kernel takes the call for it."""
    link = socket.create_connection((invitation.address, invitation.port), _CONNECT_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(HELLO.pack(invitation.token.encode(), rank))
    return Meeting(invitation, link)

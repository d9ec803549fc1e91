"""Brings the shards of a ``ZeroRedundancyOptimizer`` to the rank that saves.

The process group may be stuck, and the nodes may share no disk, so they come over sockets.
"""

from __future__ import annotations

import io
import logging
import threading
import time
import zipfile
from typing import Any, Mapping, Sequence

from mmddp_guard import backend
from mmddp_guard.backend import archive
from mmddp_guard.comm.connection import Acceptor, Endpoint, connect, listen, wait_for
from mmddp_guard.patching import Patches

_SECONDS = 30


class MissingShard(Exception):
    """Signals that a rank's shard is missing. The text says why there is no checkpoint."""


def serve(optimizers: Sequence[object], address: str, saver: int) -> Endpoint:
    """Copies this rank's shards to the host now, and sends them if the ``saver`` rank calls."""
    shards = backend.moved_to_host(list(map(backend.zero_shard, optimizers)))
    listener, endpoint = listen(address, 1)
    warn = logging.getLogger('mmddp_guard').warning
    acceptor = Acceptor(listener, endpoint.token, [saver], warn)

    def send() -> None:
        while acceptor.missing:
            wait_for(acceptor.sockets(), 1)
            for link in acceptor.accept(time.monotonic()).values():
                link.settimeout(_SECONDS)
                with link, link.makefile('wb') as stream, zipfile.ZipFile(stream, 'w') as file:
                    archive.dump(shards, file)

    threading.Thread(target=send, name='mmddp_guard shards', daemon=True).start()
    return endpoint


def gather(
    optimizers: Sequence[Any], owners: Mapping[int, Endpoint], rank: int, patches: Patches
) -> None:
    """Fetch the shards, so that these optimizers' ``state_dict()`` is the whole state.

    That lasts until ``patches`` are undone.
    """
    fetched: dict[int, list[object]] = {rank: list(map(backend.zero_shard, optimizers))}
    for place, optimizer in enumerate(optimizers):
        ranks = backend.ranks_in_order(optimizer.process_group)
        for owner in set(ranks) - set(fetched):
            if owner not in owners:
                raise MissingShard(f"rank {owner} could not give its shard of ZeRO's state")
            with connect(owners[owner], rank, _SECONDS) as link:
                data = io.BytesIO(link.makefile('rb').read())
            fetched[owner] = archive.load(zipfile.ZipFile(data))
        backend.use_zero_shards(optimizer, [fetched[member][place] for member in ranks], patches)

"""Caches a node's working NCCL settings, and lets one of its ranks probe while the others wait."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import IO, Callable

from mmddp_guard.doctor.facts import Facts
from mmddp_guard.records.codec import Json

MEMORY_FORMAT = 1


def key_of(facts: Facts, *more: object) -> str:
    """Return the key under which a node's settings are cached.

    Containers get a new host name each time, so it counts only if the GPUs are unknown.
    """
    cards = [card.uuid for card in facts.cards] if facts.cards else socket.gethostname()
    settings = {k: v.value for k, v in facts.settings.items() if not k.startswith('NCCL_DEBUG')}
    has_small_shm = facts.shared_memory is not None and facts.shared_memory < 2**28
    node = [facts.driver, cards, settings, has_small_shm, facts.default_interface]
    text = json.dumps([MEMORY_FORMAT, *node, *more])
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def recall(key: str, since: float, find: Callable[[], Json]) -> Json:
    """Return the cached answer for ``key``, or else call ``find`` and cache its answer.

    An answer that is not ``proven`` is reused only within a job: if found after ``since``.
    """
    with _locked(key) as file:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            known = json.load(file)
            is_usable = all(isinstance(value, str) for value in dict(known['settings']).values())
            if is_usable and 'text' in known and (known['proven'] or known['found_at'] >= since):
                return dict(known)
        answer = {'format': MEMORY_FORMAT, **find(), 'found_at': time.time()}
        file.seek(0)
        file.truncate()
        json.dump(answer, file)
        return answer


def _locked(key: str) -> IO[str]:
    cache = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
    try:
        return _open(Path(cache, 'mmddp_guard'), key)
    except OSError:  # a home that is read-only, or on a mount without locks
        return _open(Path(tempfile.gettempdir(), f'mmddp_guard-{os.getuid()}'), key)


def _open(folder: Path, key: str) -> IO[str]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f'{folder} belongs to another user')
    file = open(os.open(folder / f'cure-{key}.json', os.O_RDWR | os.O_CREAT, 0o600), 'r+')  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        file.close()
        raise
    return file

"""Tells which of a process's global random generators it has drawn from without seeding them."""

from __future__ import annotations

import random
import sys
import zlib
from typing import Any, Mapping

import torch

# A Mersenne Twister renews its 624 words when all have been drawn.
_WORDS, _MOST_RENEWALS = 624, 256


def states() -> dict[str, Any]:
    found = {'random': random.getstate(), 'torch': (torch.initial_seed(), _torchs_state())}
    numpy = sys.modules.get('numpy.random')
    return found if numpy is None else {**found, 'numpy.random': _as_pythons(numpy.get_state())}


def drawn_from(first: Mapping[str, Any]) -> dict[str, int]:
    """Return a checksum of the ``first`` state of each generator that has gone on from there.

    A data set that seeds a generator for each sample does not depend on the first state.
    """
    now = states()
    return {
        name: zlib.crc32(repr(state).encode())
        for name, state in first.items()
        if now[name] != state
        and (now[name][0] == state[0] if name == 'torch' else _follows(state, now[name]))
    }


def _torchs_state() -> int:
    return zlib.crc32(bytes(torch.get_rng_state().tolist()))


def _as_pythons(state: Any) -> tuple[Any, ...]:
    """Return NumPy's state in the form of ``random.getstate()``. Both use the same generator."""
    return random.Random.VERSION, (*state[1].tolist(), int(state[2])), None


def _follows(first: Any, later: Any) -> bool:
    generator = random.Random(0)
    generator.setstate(first)
    for _ in range(_MOST_RENEWALS):
        if generator.getstate()[1][:_WORDS] == later[1][:_WORDS]:
            return True
        generator.getrandbits(32 * _WORDS)
    return False

"""Tells which random generators a loader's worker has drawn from without seeding them again."""

from __future__ import annotations

import random
import sys
import zlib
from typing import Any, Mapping, NamedTuple

import torch

# A Mersenne Twister renews its 624 words when all have been drawn.
_WORDS, _MOST_RENEWALS = 624, 256


class State(NamedTuple):
    """A generator's state. ``seed`` shows a new seed, except for a Mersenne ``twister``."""

    whole: object
    seed: object = None
    twister: Any = None


def states() -> dict[str, State]:
    """Return the states of the global generators, and of those that the data set holds."""
    numpy = sys.modules.get('numpy.random')
    found = {'random': _of_twister(random.getstate()), 'torch': _of_torch(torch.default_generator)}
    if numpy is not None:
        found['numpy.random'] = _of_numpy(numpy.get_state())
    dataset = getattr(torch.utils.data.get_worker_info(), 'dataset', None)
    for attribute, value in list(getattr(dataset, '__dict__', {}).items()):
        name, kind = f'dataset.{attribute}', type(value)
        if kind is random.Random:
            found[name] = _of_twister(value.getstate())
        elif kind is torch.Generator:
            found[name] = _of_torch(value)
        elif numpy is not None and kind is numpy.RandomState:
            found[name] = _of_numpy(value.get_state())
        elif kind is getattr(numpy, 'Generator', None):  # only a new one has a new seed
            found[name] = State(repr(value.bit_generator.state), value)
    return found


def drawn_from(first: Mapping[str, State]) -> dict[str, int]:
    """Return a checksum of the ``first`` state of each generator that has gone on from there.

    A data set that seeds a generator for each sample does not depend on the first state.
    """
    return {
        name: zlib.crc32(repr(first[name].whole).encode())
        for name, now in states().items()
        if name in first and now.whole != first[name].whole and _follows(first[name], now)
    }


def _of_twister(state: Any) -> State:
    return State(state, twister=state)


def _of_numpy(state: Any) -> State:
    return _of_twister((random.Random.VERSION, (*state[1].tolist(), int(state[2])), None))


def _of_torch(generator: torch.Generator) -> State:
    return State(bytes(generator.get_state().tolist()), generator.initial_seed())


def _follows(first: State, later: State) -> bool:
    if first.twister is None or later.twister is None:
        return first.seed == later.seed
    generator = random.Random(0)
    generator.setstate(first.twister)
    for _ in range(_MOST_RENEWALS):
        if generator.getstate()[1][:_WORDS] == later.twister[1][:_WORDS]:
            return True
        generator.getrandbits(32 * _WORDS)
    return False

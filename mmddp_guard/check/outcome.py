"""What a model did on one batch, and what follows from comparing two such runs."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis.records import Entry, Failure

REPAIRED, SKIP, CHANGE = 'repaired', 'skip', 'change'


class Outcome(NamedTuple):
    """One forward and backward.

    Attributes:
        unparsable: keys whose values the stock parser refuses, such as ``None``.
        graphless: the loss keys without a graph.
        anchored: parameters behind the ``anchors``: synchronised layers that feed the loss only on
            the ordinary batch. They got a backward of zeros, as the guard would give them.
        unfed: the synchronised layers that feed no loss.
    """

    keys: tuple[str, ...] = ()
    unparsable: tuple[str, ...] = ()
    graphless: tuple[str, ...] = ()
    has_graph: bool = True
    nonfinite: Mapping[str, float] = {}
    nonfinite_gradients: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    anchors: int = 0
    anchored: tuple[str, ...] = ()
    unfed: frozenset[object] = frozenset()
    entries: Sequence[Entry] = ()
    failure: Failure | None = None


class Difference(NamedTuple):
    """A finding. Without a ``remedy`` it is only a note, which does not set the status.

    Attributes:
        names: the keys or parameters, for programs. ``lines`` show them to people.
        stock, guarded: what follows without the guard, and with it.
    """

    kind: str
    summary: str
    names: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    stock: str = ''
    guarded: str = ''
    remedy: str = ''

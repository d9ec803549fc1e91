"""What a model did on one batch, and what follows from comparing two such runs."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis import divergence, mismatch, places
from mmddp_guard.diagnosis.repairs import Kind, key_repairs
from mmddp_guard.records.schema import GRADIENTS, Call, Entry, Failure, Lane, Phase, Record
from mmddp_guard.wording import at_most, by_module

REPAIRED, SKIP, CHANGE = 'repaired', 'skip', 'change'
NEVER_USED = 'never used'  # the kind of a note
_REPAIRS = 'repairs it, with exact gradients.'
_SKIPS = "stops with a verdict. With on_bad_step='skip', all ranks drop such a step and train on."
_FINDS_UNUSED = 'trains on, as find_unused_parameters is set.'
_NOT_REDUCED = 'fails with "Expected to have finished reduction", or hangs.'


class Outcome(NamedTuple):
    """Records what the model did in one forward and backward.

    Attributes:
        unparsable: keys whose values the stock parser refuses, such as ``None``.
        graphless: the loss keys without a graph.
        sync_layers: the synchronised layers that feed the loss only on the ordinary batch. They
            got a backward of zeros, as the guard would give them.
        unused_layers: the synchronised layers that feed no loss.
    """

    keys: tuple[str, ...] = ()
    unparsable: tuple[str, ...] = ()
    graphless: tuple[str, ...] = ()
    has_graph: bool = True
    nonfinite: Mapping[str, float] = {}
    nonfinite_gradients: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    sync_layers: int = 0
    behind_sync_layers: tuple[str, ...] = ()
    unused_layers: frozenset[object] = frozenset()
    entries: Sequence[Entry] = ()
    failure: Failure | None = None


class Difference(NamedTuple):
    """Describes one finding. Without a ``remedy`` it is only a note, which does not set the status.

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


class Stock(NamedTuple):
    """Says how the config trains without the guard."""

    reduces_each_key: bool
    finds_unused: bool


def notes_on(ordinary: Outcome, stock: Stock) -> Iterator[Difference]:
    """Yield notes on the ordinary batch, about what is the same on every rank."""
    if ordinary.nonfinite or ordinary.nonfinite_gradients:
        yield Difference(
            'random weights',
            'the loss or its gradients are not finite on the ordinary batch too. That comes from '
            'the random weights, and is left out of the answer',
            tuple(ordinary.nonfinite),
            _values(ordinary.nonfinite),
        )
    if ordinary.unused:
        yield Difference(
            NEVER_USED,
            'these parameters get no gradient on the ordinary batch either',
            ordinary.unused,
            tuple(by_module(ordinary.unused, 8)),
            _FINDS_UNUSED if stock.finds_unused else _NOT_REDUCED,
            'trains on, and warns if no rank ever uses them.',
        )


def differences(ordinary: Outcome, odd: Outcome, stock: Stock) -> list[Difference]:
    if odd.failure is not None:
        return [_exception(odd.failure, ordinary.entries[len(odd.entries) :])]
    return [
        *_collectives(ordinary, odd),
        *_nonfinite(ordinary, odd),
        *_keys(ordinary, odd, stock),
        *_parameters(ordinary, odd, stock),
    ]


def _exception(failure: Failure, remaining: Sequence[Entry]) -> Difference:
    lines = tuple(places.describe_site(failure.site, callers=3))
    found = Difference('exception', f'the model raises {failure.headline}', (), lines)
    found = found._replace(stock='that rank crashes, and the others fail or hang.')
    if any('_object' in entry.site.via for entry in remaining):
        guarded = 'stops: a collective of Python objects follows, so the step cannot be dropped.'
        return found._replace(guarded=f'{guarded} Fix this line.', remedy=CHANGE)
    return found._replace(guarded=_SKIPS, remedy=SKIP)


def crash(how: str) -> Difference:
    return Difference(
        'crash',
        f'the process {how}',
        stock='that rank dies, and the others fail or hang.',
        guarded='stops with a verdict. Keep such input from the compiled op.',
        remedy=CHANGE,
    )


def _record(rank: int, steps: Sequence[Sequence[Entry]], lanes: Iterable[str]) -> Record:
    """Build a rank's record from the collectives of its steps.

    Each step ends with DDP's reduction, which a missing call would meet in a real job.
    """
    calls, entries = dict.fromkeys(lanes, 0), []
    for step, step_entries in enumerate(steps, 1):
        for entry in [
            *step_entries,
            *(Entry(n, 0, Call(GRADIENTS), phase=Phase.UPDATE) for n in calls),
        ]:
            entries.append(entry._replace(number=calls[entry.lane], step=step))
            calls[entry.lane] += 1
    known = {lane: Lane((0, 1), count) for lane, count in calls.items()}
    return Record(rank, len(steps), len(steps), Phase.UPDATE, lanes=known, entries=entries)


def _collectives(ordinary: Outcome, odd: Outcome) -> Iterator[Difference]:
    # Where the ordinary rank would need sync_layers too, its backward was not run as it would be.
    last = Phase.BACKWARD if ordinary.unused_layers <= odd.unused_layers else Phase.FORWARD
    by_rank = [[e for e in side.entries if e.phase <= last] for side in (ordinary, odd)]
    lanes = sorted({entry.lane for entries in by_rank for entry in entries})
    # After an ordinary step on both ranks, by which the diagnosis knows what is usual.
    records = {
        rank: _record(rank, [by_rank[0], entries], lanes) for rank, entries in enumerate(by_rank)
    }
    conflict, swap = divergence.find_conflict(records), divergence.find_swap(records)
    if conflict is not None or swap:
        finding = mismatch.explain(records, conflict) if conflict else mismatch.swap(records, swap)
        yield Difference(
            'collectives',
            'the collectives differ. Rank 0 has the ordinary batch here, and rank 1 this one',
            lines=tuple(line for lines in finding.paragraphs for line in lines),
            stock='hangs, aborts, or silently mixes up values.',
            guarded=f'stops with a verdict. The code must change: {finding.fix}',
            remedy=CHANGE,
        )
    elif odd.unused_layers != ordinary.unused_layers:
        yield Difference(
            'synchronised layer',
            'a synchronised layer (SyncBN) runs, but feeds the loss on only one of the batches. '
            "So its backward's all-reduce is left out",
            odd.behind_sync_layers,
            tuple(by_module(odd.behind_sync_layers, 8)),
            'hangs or aborts, with find_unused_parameters too.',
            _REPAIRS,
            REPAIRED,
        )


def _values(values: Mapping[str, float]) -> tuple[str, ...]:
    return tuple(at_most([f'{key} = {value}' for key, value in values.items()], 8, 'keys'))


def _nonfinite(ordinary: Outcome, odd: Outcome) -> Iterator[Difference]:
    new_losses = {
        key: value for key, value in odd.nonfinite.items() if key not in ordinary.nonfinite
    }
    unguarded = 'every rank gets NaN weights, without an error.'
    if new_losses:
        yield Difference(
            'nonfinite',
            'a loss is not finite',
            tuple(new_losses),
            _values(new_losses),
            unguarded,
            _SKIPS,
            SKIP,
        )
    elif odd.nonfinite_gradients and not (ordinary.nonfinite or ordinary.nonfinite_gradients):
        names = odd.nonfinite_gradients
        summary = 'the loss is finite, and these gradients are not'
        yield Difference(
            'nonfinite', summary, names, tuple(by_module(names, 4)), unguarded, _SKIPS, SKIP
        )


def _keys(ordinary: Outcome, odd: Outcome, stock: Stock) -> Iterator[Difference]:
    def found(kind: str, summary: str, keys: Sequence[str], unguarded: str) -> Difference:
        lines = (', '.join(at_most(keys, 20, 'keys')),) if keys else ()
        return Difference(kind, summary, tuple(keys), lines, unguarded, _REPAIRS, REPAIRED)

    refused = [key for key in odd.unparsable if key not in ordinary.unparsable]
    if refused:
        summary = 'these losses are None, numbers or otherwise no float tensors'
        yield found('values', summary, refused, 'the loss parser raises.')
    for repair in key_repairs({0: ordinary.keys, 1: odd.keys}):
        keys = [key for key in repair.names if key not in refused]
        if repair.kind is Kind.KEY_ORDER:
            mixed = (
                'logs values under the wrong keys.' if stock.reduces_each_key else 'is unharmed.'
            )
            yield found('keys', 'the keys come in another order', odd.keys, mixed)
        elif keys:
            counts = 'fails with "loss log variables are different across GPUs", or hangs.'
            unguarded = counts if stock.reduces_each_key else "logs only rank 0's keys."
            summary = f'these keys are {"missing" if repair.rank else "extra"}'
            yield found('keys', summary, keys, unguarded)
    if ordinary.has_graph and not odd.has_graph:
        yield found('no graph', 'no loss has a graph', odd.graphless, 'backward() raises.')


def _parameters(ordinary: Outcome, odd: Outcome, stock: Stock) -> Iterator[Difference]:
    unguarded = _FINDS_UNUSED if stock.finds_unused else _NOT_REDUCED
    graphless = [key for key in odd.graphless if key not in ordinary.graphless]
    why = [f'No graph behind: {", ".join(at_most(graphless, 8, "keys"))}'] if graphless else []
    for first, second, summary, more in (
        (odd, ordinary, 'these parameters get no gradient', why),
        (ordinary, odd, 'these parameters get a gradient, and on the ordinary batch none', []),
    ):
        others = set(second.unused)
        names = tuple(name for name in first.unused if name not in others)
        if names:
            lines = (*by_module(names, 8), *more)
            yield Difference('parameters', summary, names, lines, unguarded, _REPAIRS, REPAIRED)

"""Explains a collective mismatch: what differs, which ranks caused it, and the fix."""

from __future__ import annotations

import difflib
from typing import Collection, Hashable, Mapping, NamedTuple, Sequence

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.divergence import Divergence, in_lane
from mmddp_guard.diagnosis.repairs import Kind, key_repairs
from mmddp_guard.diagnosis.waits import Wait
from mmddp_guard.records.schema import (
    BUFFERS,
    BY_KEY,
    FRAMEWORK_OPERATIONS,
    FSDP_FIX,
    GRADIENTS,
    MESSAGE,
    REBUILD,
    Call,
    Entry,
    Finding,
    Record,
    Records,
    Site,
)
from mmddp_guard.wording import at_most, counted, name_ranks

_EVEN_BATCHES = (
    'give every rank the same number of batches: use a DistributedSampler, and never filter '
    'batches on some ranks only'
)
_SHARE_THE_DECISION = (
    'make all ranks stop together: broadcast the decision with '
    'dist.broadcast_object_list, and let every rank leave the loop on the result'
)
_EITHER_FIX = (
    f'if a rank stopped on purpose, as in early stopping, {_SHARE_THE_DECISION}. If a rank '
    f'skipped a batch or had fewer batches, {_EVEN_BATCHES}'
)
_SAME_CALLS = 'make every rank call the same collectives, in the same order.'
_USE_REDUCE_DICT = (
    'replace this function with one that takes any keys: `from mmddp_guard import reduce_dict`.'
)
_RANK_0_EVAL = {BUFFERS, 'barrier'}  # one rank evaluates through DDP, and the others wait
_PARSING = Call(MESSAGE, operator='to parse their losses')


def explain(records: Records, divergence: Divergence) -> Finding:
    finding = (
        _abandoned(records, divergence.points)
        or _out_of_batches(records, divergence)
        or _partial_state_dict(records, divergence)
        or _fewer_steps(records, divergence)
        or _skipped(records, divergence)
        or _different(records, divergence)
    )
    return finding._replace(provisional=len(divergence.points) < len(divergence.members))


def _disagree(records: Records, entry: Entry, rank: int) -> str:
    return f'ranks disagree {places.describe_step(records[rank], entry.step, entry.phase.in_step)}'


def _label(entry: Entry) -> Hashable:
    """Return a key that identifies the call.

    It is equal for the same call, also where a branch repeats its text on another line.
    """
    if entry.call.operation in FRAMEWORK_OPERATIONS:
        return entry.call.operation, entry.moment[1]
    if entry.call.unit:
        return entry.call.operation, entry.call.unit, entry.phase
    code = tuple(frame.code for frame in places.own_frames(entry.site)[:1])
    return entry.call.operation, entry.moment[1], code


def _step_before(record: Record, lane: str, entry: Entry) -> list[Entry]:
    return [
        earlier
        for earlier in in_lane(record, lane)
        if earlier.moment == (entry.step - 1, entry.moment[1])
    ]


# --- A rank left a step, or the loop ---


def _abandoned(records: Records, points: Mapping[int, Entry]) -> Finding | None:
    step = min(entry.step for entry in points.values())
    behind = [rank for rank, entry in points.items() if entry.step == step and entry.phase.in_step]
    failures = {
        rank: record.abandoned
        for rank, record in records.items()
        if record.abandoned and record.abandoned.step == step and rank not in behind
    }
    # Without an exception, only the same call made a step later shows that a step was left out.
    labels = {_label(points[rank]) for rank in behind}
    ahead = [
        rank
        for rank, entry in points.items()
        if entry.step > step and (_label(entry) in labels or entry.call.operation == MESSAGE)
    ]
    culprits = sorted({*failures, *ahead})
    if not (behind and culprits):
        return None
    lines = {rank: places.doing(points[rank]) for rank in behind}
    for rank in culprits:
        lines[rank] = [f'left the step early, and went on to step {records[rank].step}']
        if rank in failures:
            lines[rank] = [
                f'raised {failures[rank].headline}',
                *places.describe_site(failures[rank].site),
                'and went on after the exception was caught',
            ]
    return Finding(
        'mismatch',
        tuple(culprits),
        step,
        f'{name_ranks(culprits)} abandoned the step that the others ran, '
        + places.describe_step(records[behind[0]], step),
        [places.sides(lines), places.describe_batches(records, culprits, step)],
        'never skip a batch on some ranks only, as `except: continue` does. Fix the batch, or '
        'let the model return no loss for it and go through parse_losses and backward().',
    )


def retried(records: Records, divergence: Divergence) -> Finding | None:
    """Explain a call that a rank made again in an ``except`` block, as in a retry after OOM."""
    step = min(entry.step for entry in divergence.points.values())
    repeats = {}
    for rank, record in records.items():
        entries = [entry for entry in record.entries if entry.step == step]
        made = {(e.lane, _label(e)) for e in entries if not e.unwinding}
        usual = {e.site for e in record.entries if e.step < step}
        again = [
            e
            for e in entries
            if e.unwinding and (e.lane, _label(e)) in made and e.site not in usual
        ]
        if again and record.failure and record.ending is None and not record.recovering:
            repeats[rank] = again[0], record.failure
    if not repeats or len(repeats) == len(records):
        return None
    lines = {rank: places.doing(entry) for rank, entry in divergence.points.items()}
    for rank, (entry, failure) in repeats.items():
        lines[rank] = [
            f'caught {failure.headline}',
            *places.describe_site(failure.site, callers=0),
            f'and then called {places.describe_entry(entry)} a second time',
            *places.describe_site(entry.site),
        ]
    entry = repeats[min(repeats)][0]
    return Finding(
        'mismatch',
        tuple(sorted(repeats)),
        step,
        f'{_disagree(records, entry, min(repeats))}: {name_ranks(repeats)} repeated '
        f'{places.describe_entry(entry)} after an error that it caught',
        [places.sides(lines), places.describe_batches(records, repeats, step)],
        'the other ranks made this call once. Move it out of the code that is retried, or let the '
        'error through.',
        skip_helps=True,
    )


def _fewer_steps(records: Records, divergence: Divergence) -> Finding | None:
    """Explain a mismatch in which some ranks ran fewer steps than the others.

    Single-rank work runs on the first rank. Any other has most likely left the loop.
    """
    points = divergence.points
    step = min(entry.step for entry in points.values())
    out = sorted(r for r, entry in points.items() if entry.step == step and not entry.phase.in_step)
    inside = [r for r, entry in points.items() if entry.step > step and entry.phase.in_step]
    if not (step and out and inside) or min(divergence.members) in out:
        return None
    entry = points[out[0]]
    if _label(entry) in map(_label, _step_before(records[inside[0]], divergence.lane, entry)):
        return None
    if entry.site.frames[:1] in [
        e.site.frames[:1] for e in records[inside[0]].entries if e.moment == entry.moment
    ]:
        return None
    lines = {rank: places.doing(point) for rank, point in points.items()}
    for rank, (first, *rest) in lines.items():
        place = (
            f'had run {counted(step, "step")}'
            if rank in out
            else f'was in step {points[rank].step}'
        )
        lines[rank] = [f'{place}, and {first}', *rest]
    return Finding(
        'mismatch',
        tuple(out),
        step,
        f'{_disagree(records, entry, out[0])}: {name_ranks(out)} alone called '
        f'{places.describe_entry(entry)}, while the others ran one more step',
        [places.sides(lines)],
        f'this line may follow the loop. Then {_fix_for_leaving(records, out, inside)}. If it '
        f'does not, {_fix_for_omission(entry, True, False)}',
    )


def _fix_for_leaving(records: Records, gone: Collection[int], others: Collection[int]) -> str:
    """Return the fix for ranks that have left the loop, from what their loaders had left."""
    first = records[min(gone)]
    ours, theirs = (records[min(ranks)].batch_at(first.step) for ranks in (gone, others))
    if not ours.ends_epoch:
        return _EITHER_FIX
    return _SHARE_THE_DECISION if theirs.ends_epoch else _EVEN_BATCHES


def _out_of_batches(records: Records, divergence: Divergence) -> Finding | None:
    points = divergence.points
    step = min(entry.step for entry in points.values())
    ended = [rank for rank in points if records[rank].batch_at(step).ends_epoch]
    going_on = [rank for rank in points if rank not in ended and points[rank].step > step]
    if not (ended and going_on):
        return None
    lines = {rank: places.doing(entry) for rank, entry in points.items()}
    return Finding(
        'mismatch',
        tuple(sorted(ended)),
        step + 1,
        f'{name_ranks(ended)} ran out of batches '
        f'{places.describe_step(records[ended[0]], step, False)}, and the others did not',
        [places.sides(lines)],
        f'{_EVEN_BATCHES}.',
    )


def left(records: Records, gone: Collection[int], waits: Mapping[int, Wait]) -> Finding:
    """Explain that some ranks finished while others still needed them.

    ``waits`` are those of the ranks that still need the ranks that are ``gone``.
    """
    waiter, first = records[min(waits)], records[min(gone)]
    entry = waits[waiter.rank].entry
    points = {rank: wait.entry for rank, wait in waits.items()}
    if entry.step == first.step:
        finding = _abandoned(records, points)
        if finding is not None:
            return finding
    lines = {rank: places.doing(point) for rank, point in points.items()}
    for rank in gone:
        ending = records[rank].ending
        lines[rank] = [
            f'finished after {counted(records[rank].steps_run, "step")}',
            *places.describe_site(ending.site if ending else Site()),
        ]
    short = first.steps_run < waiter.steps_run or entry.phase.in_step
    fix = 'make this call on every rank, or on none.'
    if short:
        fix = f'{_fix_for_leaving(records, gone, waits)}.'
    if first.ending is not None and not first.ending.site.frames:
        fix += ' If it raised SystemExit, its output says why.'
    return Finding(
        'mismatch',
        tuple(sorted(gone)),
        entry.step,
        f'{name_ranks(gone)} {"ran out of batches or left the loop" if short else "finished"} '
        'while the others needed it '
        + places.describe_step(waiter, entry.step, entry.phase.in_step),
        [places.sides(lines)],
        fix,
    )


# --- A call that only some ranks made ---


class _Omission(NamedTuple):
    callers: dict[int, Entry]
    others: dict[int, Entry]  # what each did instead


def _partial_state_dict(records: Records, divergence: Divergence) -> Finding | None:
    """Explain a mismatch in which only some ranks asked for the optimizer's state.

    A sharded optimizer's ``state_dict`` gathers its shards.
    """
    points = divergence.points
    savers = sorted(
        rank for rank, entry in points.items() if entry.site.via == 'consolidate_state_dict'
    )
    if not savers or len(savers) == len(points):
        return None
    entry = points[savers[0]]
    return Finding(
        'mismatch',
        tuple(savers),
        entry.step,
        f'{_disagree(records, entry, savers[0])}: {name_ranks(savers)} alone asked for the state '
        'of a sharded optimizer',
        [places.sides({rank: places.doing(point) for rank, point in points.items()})],
        'that state is gathered from all ranks, so make this call on every rank: not under '
        '`if rank == 0` or master_only. Only the writing of the file is for one rank.',
    )


def _skipped(records: Records, divergence: Divergence) -> Finding | None:
    omission = _find_omission(records, divergence)
    if omission is None:
        return None
    callers, others = omission
    rank = min(callers)
    entry = callers[rank]
    usual = _label(entry) in map(_label, _step_before(records[min(others)], divergence.lane, entry))
    # A call that all made a step ago blames the ranks that skip it, even a majority.
    culprits = tuple(sorted(others)) if usual else places.minority([callers, others])
    if not culprits and len(divergence.points) < len(divergence.members) and entry.step > 1:
        culprits = tuple(sorted(callers))
    counts = {r: _times_made(records[r], entry) for r in (*callers, *others)}
    is_loop = min(counts.values()) > 0
    if not culprits and is_loop and records[rank].entries[0].moment == entry.moment:
        culprits = tuple(sorted(others))  # so many calls that no earlier step is on record
    extra = rank in culprits
    name = places.describe_entry(entry)
    lines = {rank: places.doing(call) for rank, call in callers.items()}
    for other, instead in others.items():
        verb = 'skipped' if other in culprits else 'did not call'
        after = places.describe_site(instead.site, callers=0)
        lines[other] = [f'{verb} {name}', f'and next {places.what_it_did(instead)}', *after]
    return Finding(
        'mismatch',
        culprits,
        entry.step,
        _disagree(records, entry, rank)
        + (
            f': {name_ranks(culprits)} {"alone called" if extra else "skipped"} {name}'
            if culprits
            else ''
        ),
        [
            places.sides(lines),
            places.describe_batches(records, culprits or lines, entry.step)
            if entry.phase.in_step
            else [],
        ],
        _fix_for_omission(entry, extra, any(e.step > entry.step for e in others.values()))
        if not is_loop
        or entry.call.operation in FRAMEWORK_OPERATIONS
        or entry.site.via == 'SyncBatchNorm'
        or entry.call.unit
        else _fix_for_loop(records, entry, rank, others),
    )


def _times_made(record: Record, entry: Entry) -> int:
    """Count the rank's calls from the same stack as ``entry``, in the same step."""
    return sum((e.moment, e.site) == (entry.moment, entry.site) for e in record.entries)


def _keys_of_loop(record: Record, entry: Entry) -> tuple[str, ...]:
    """Return the dict keys that this line's calls were made for.

    They are empty unless each of the calls from this line had a key of its own.
    """
    calls = {(e.lane + BY_KEY, e.number) for e in record.entries if e.moment == entry.moment}
    note = record.stacked
    if note is None or note[:2] not in calls:
        return ()
    return note.keys if len(note.keys) == _times_made(record, entry) else ()


def _fix_for_loop(records: Records, entry: Entry, caller: int, fewer: Collection[int]) -> str:
    same_keys = 'give every rank the same keys, with zeros, or use mmddp_guard.reduce_dict.'
    keys, theirs = (_keys_of_loop(records[rank], entry) for rank in (caller, min(fewer)))
    if theirs and set(theirs) < set(keys):
        lacking = ', '.join(at_most([key for key in keys if key not in theirs], 12, 'keys'))
        return f'this runs for each key, and rank {min(fewer)} had no {lacking}. So {same_keys}'
    return (
        f'{name_ranks(fewer)} made this call fewer times than the others. If it runs once for each '
        f'key of a dict, {same_keys} If not, {_fix_for_omission(entry, False, False)}'
    )


def _find_omission(records: Records, divergence: Divergence) -> _Omission | None:
    """Find the first call that only some ranks made.

    Calls of the same shape pair up off by one unnoticed, so the cause may be earlier.
    """
    points, lane = divergence.points, divergence.lane
    start = min(entry.moment for entry in points.values())
    traces = {}
    for rank, point in points.items():
        earlier = [
            entry
            for entry in in_lane(records[rank], lane)
            if entry.moment >= start and (point.lane != lane or entry.number < point.number)
        ]
        traces[rank] = [*earlier, point]
    labels = {rank: tuple(map(_label, trace)) for rank, trace in traces.items()}
    groups = places.grouped(labels, lambda key: key)
    for group in groups[:-1][:8]:
        for ahead, behind in ((groups[-1][0], group[0]), (group[0], groups[-1][0])):
            reference = _step_before(records[behind], lane, points[ahead])
            index = _first_skipped(traces[ahead], traces[behind], reference)
            if index is not None:
                wanted = labels[ahead][index]
                at = {rank: trace[min(index, len(trace) - 1)] for rank, trace in traces.items()}
                others = {r: e for r, e in at.items() if _label(e) != wanted or r == behind}
                return _Omission({r: e for r, e in at.items() if r not in others}, others)
    return None


def _first_skipped(
    full: Sequence[Entry], short: Sequence[Entry], step_before: Sequence[Entry]
) -> int | None:
    """Return the index of the first call in ``full`` that ``short`` passed without making."""
    ours, theirs = list(map(_label, full)), list(map(_label, short))
    same = next((i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b), len(ours))
    matcher = difflib.SequenceMatcher(None, ours[same:], theirs[same:], autojunk=False)
    for tag, start, end, other_start, other_end in matcher.get_opcodes()[:-1]:
        if tag != 'equal' and end - start != other_end - other_start:
            return same + start if end - start > other_end - other_start else None
    call, other = full[-1], short[-1]
    if ours[-1] == theirs[-1] or call.call.operation == MESSAGE:
        return None
    if (call.step, call.phase) != (other.step, other.phase):
        passed = (call.step, call.phase) < (other.step, other.phase)
    elif other.call.operation in (GRADIENTS, MESSAGE):
        passed = True
    elif not call.phase.in_step and {call.call.operation, other.call.operation} == _RANK_0_EVAL:
        passed = call.call.operation == BUFFERS
    elif other.call.operation in (BUFFERS, REBUILD):
        passed = call.call.operation not in FRAMEWORK_OPERATIONS
    else:
        usual = list(map(_label, step_before))
        planned, made = _non_framework_labels(step_before), _non_framework_labels(short)
        if planned[: len(made)] == made and ours[-1] in planned[len(made) :]:
            return None  # it is the other way round, and the call is one that recurs, as SyncBN's
        follows = ours[-1] in usual and theirs[-1] in usual[usual.index(ours[-1]) :]
        repeats = ours[-1] in theirs and theirs[-1] not in ours
        passed = (
            follows or repeats or (ours[-1] not in usual and theirs[-1] in usual and _is_new(call))
        )
    return len(full) - 1 if passed else None


def _non_framework_labels(entries: Sequence[Entry]) -> list[Hashable]:
    """Return the labels without DDP's calls, some of which come in one step only."""
    return [_label(entry) for entry in entries if entry.call.operation not in FRAMEWORK_OPERATIONS]


def _is_new(entry: Entry) -> bool:
    """Return whether a call that the last step lacked is an addition, not a changed usual one."""
    return entry.call.operation == 'barrier' or entry.site.via.endswith(('_object', '_object_list'))


def _fix_for_omission(entry: Entry, extra: bool, others_went_on: bool) -> str:
    frames = places.own_frames(entry.site)
    helpers = entry.site.frames[: entry.site.frames.index(frames[0])] if frames else ()
    name = helpers[-1].function if helpers else entry.site.via or entry.call.operation
    if entry.call.unit:
        return FSDP_FIX
    if entry.site.via == 'SyncBatchNorm':
        return (
            'run this SyncBN branch on every rank, on a dummy input if need be, or give it a norm '
            'that does not communicate (BN, GN).'
        )
    if entry.call.operation in (BUFFERS, REBUILD):
        return (
            'a forward through the DDP wrapper communicates, so run it on every rank. On one rank '
            'alone, as in an evaluation, call model.module instead.'
        )
    if entry.call.operation == GRADIENTS:
        return (
            'call backward() on every rank, with the same no_sync(), and never leave a step '
            'early. The total from parse_losses allows it without a loss too.'
        )
    if not entry.phase.in_step:
        fix = (
            f'call {name} on every rank, or on none. Look for a condition around it that differs '
            'between the ranks, such as `if rank == 0` or @master_only.'
        )
        if others_went_on:
            fix += (
                ' If that call comes after your training loop, some ranks have left the loop '
                f'before the others. If they skipped a batch, {_EVEN_BATCHES}. If they stopped '
                'early on purpose, broadcast that decision, so that all ranks stop together.'
            )
        return fix
    if extra:
        return f'call {name} on every rank or on none, whatever the batch holds.'
    return f'call {name} on every rank, outside the `if`. If a rank has no value, pass zeros.'


# --- Calls that differ ---


def _different(records: Records, divergence: Divergence) -> Finding:
    points = divergence.points
    groups = places.grouped(points, lambda entry: (entry.lane, entry.call.signature))
    rank = groups[-1][0]
    entry, odd = points[rank], points[groups[0][0]]
    culprits = places.minority(groups)
    if not culprits and len(points) < len(divergence.members):
        usual = {e.call.signature for e in _step_before(records[rank], divergence.lane, entry)}
        changed = [r for r in sorted(points) if points[r].call.signature not in usual]
        culprits = tuple(changed) if len(changed) < len(points) else ()
    lines = {rank: places.doing(point) for rank, point in points.items()}
    what, fix = _difference(entry, odd)
    lacking = _missing_keys(records, points)
    if lacking:
        what, fix = 'the keys of a reduced dict differ', _USE_REDUCE_DICT
    return Finding(
        'mismatch',
        culprits,
        entry.step,
        f'{_disagree(records, entry, rank)}: {what}',
        [
            places.sides(lines),
            lacking,
            places.describe_batches(records, culprits or points, entry.step)
            if entry.phase.in_step or lacking
            else [],
        ],
        fix,
    )


def _missing_keys(records: Records, points: Mapping[int, Entry]) -> list[str]:
    notes = {rank: records[rank].stacked for rank in points}
    keys = {
        rank: note.keys
        for rank, note in notes.items()
        if note is not None and note[:2] == points[rank][:2]
    }
    repairs = key_repairs(keys) if len(keys) == len(points) else []
    return places.sides(
        {
            repair.rank: [f'had no value for {", ".join(at_most(repair.names, 12, "keys"))}']
            for repair in repairs
            if repair.kind is Kind.MISSING_KEYS
        }
    )


def _difference(a: Entry, b: Entry) -> tuple[str, str]:
    operations = {a.call.operation, b.call.operation}
    if operations == {'send', 'recv'} and a.lane == b.lane:
        return 'what is sent does not fit', "receive into a tensor of the sender's size and dtype."
    if a.call.unit != b.call.unit:
        return 'they run different FSDP units', FSDP_FIX
    if a.lane != b.lane or a.call.signature == b.call.signature:
        return 'they wait for each other in different calls', _SAME_CALLS
    if len(operations) > 1:
        return 'the operation differs', _SAME_CALLS
    functions = {frame.function for e in (a, b) for frame in places.own_frames(e.site)[:1]}
    if len(functions) > 1:
        return 'the calls of different functions paired up', _SAME_CALLS
    name = a.call.operation
    if a.call.dtype != b.call.dtype:
        return 'the dtype differs', f'convert the tensor to one dtype before {name}, on every rank.'
    if a.call.size != b.call.size:
        fix = (
            f'give {name} the same shape on every rank: pad it to a fixed size, or reduce it to a '
            'sum first. For data of varying size, use all_gather_object.'
        )
        if name.endswith('reduce'):
            fix += ' For a dict of losses, use mmddp_guard.reduce_dict.'
        return 'the shape differs', fix
    if a.call.operator != b.call.operator:
        return 'the reduce operator differs', f'pass the same op to {name} on every rank.'
    return 'the root differs', f'pass the same src or dst to {name} on every rank.'


def swap(records: Records, positions: Sequence[Divergence]) -> Finding:
    first = positions[0].points
    orders = {rank: [position.points[rank] for position in positions[:3]] for rank in first}
    groups = places.grouped(orders, lambda entries: tuple(entry.site for entry in entries))
    lines = {
        rank: [
            line
            for index, entry in enumerate(entries)
            for line in [
                ('then ' if index else 'first ') + places.what_it_did(entry),
                *places.describe_site(entry.site, callers=1),
            ]
        ]
        for rank, entries in orders.items()
    }
    rank, culprits = groups[-1][0], places.minority(groups)
    return Finding(
        'mismatch',
        culprits,
        first[rank].step,
        f'{_disagree(records, first[rank], rank)}: the same collectives came in another order',
        [
            places.sides(lines),
            places.describe_batches(records, culprits or first, first[rank].step),
        ],
        'make these calls in one order on every rank. They pair up by order alone, so different '
        'quantities were mixed. If a dict or a set decides the order, sort it.',
    )


def objected(records: Records, waits: Mapping[int, Wait]) -> Finding:
    """Explain a disagreement that a rank found and that the journals do not show."""
    reporter, (reason, fix) = next((r, r.objection) for r in records.values() if r.objection)
    lines = {
        rank: [f'is {places.describe_now(record)}', *places.describe_site(record.seen.stack)]
        for rank, record in records.items()
    }
    lines.update({rank: places.doing(wait.entry) for rank, wait in waits.items() if wait.missing})
    steps = {
        rank: Entry('', 0, _PARSING, record.seen.stack, record.step, record.phase)
        for rank, record in records.items()
        if record.objection
    }
    return _abandoned(records, steps) or Finding(
        'mismatch',
        (),
        reporter.step,
        f'ranks disagree {places.describe_now(reporter)}: {reason}',
        [places.sides(lines)],
        fix,
    )

"""Formats calls, stacks, steps and batches for messages."""

from __future__ import annotations

import re
from typing import Callable, Collection, Hashable, Iterable, Mapping, Sequence, TypeVar

from mmddp_guard.records.schema import (
    FRAMEWORK_OPERATIONS,
    MESSAGE,
    Call,
    Entry,
    Frame,
    Phase,
    Record,
    Records,
    Site,
)
from mmddp_guard.wording import at_most, name_ranks

_Key = TypeVar('_Key', bound=Hashable)
_Value = TypeVar('_Value')

# These helpers have dozens of callers, so only the caller identifies the collective.
_HELPER = re.compile(
    r'_?(reduce_mean|all_?reduce\w*|all_?gather\w*|broadcast\w*|barrier|synchronize)$'
)
_HELPER_FILE = re.compile(r'(mmengine/dist/\w+|dist_utils)\.py$')
# Frames that only pass a call on.
_WRAPPER_FILE = re.compile(r'(mmdet/(core|models)/utils/misc|mmcv/runner/fp16_utils)\.py$')
_MAX_GROUPS = 4
_PLURALS = {'is': 'are', 'has': 'have', 'was': 'were'}


def describe_call(call: Call) -> str:
    """Describe a collective, such as ``all_reduce(float32[1], op=max)``."""
    if call.operation in FRAMEWORK_OPERATIONS:
        return call.operation
    if call.unit:
        return f'the {call.operation} of the FSDP unit {call.unit}'
    tensors = [f'{call.dtype}[{", ".join(map(str, shape))}]' for shape in call.shapes]
    parts = at_most(tensors, 3, 'tensors')
    if call.operator not in ('', 'sum'):
        parts.append(f'op={call.operator}')
    if call.root is not None:
        parts.append(f'{dict(send="to", recv="from").get(call.operation, "root")}={call.root}')
    return f'{call.operation}({", ".join(parts)})'


def describe_entry(entry: Entry) -> str:
    via = f' inside {entry.site.via}' if entry.site.via not in ('', entry.call.operation) else ''
    return describe_call(entry.call) + via


def what_it_did(entry: Entry) -> str:
    """Describe the call in words that end a sentence that starts with ranks."""
    if entry.call.operation == MESSAGE:
        return f'waited for the others {entry.call.operator}'.replace(' its ', ' their ')
    verb = 'began' if entry.call.operation in FRAMEWORK_OPERATIONS else 'called'
    return f'{verb} {describe_entry(entry)}'


def _where(frame: Frame) -> str:
    return f'{frame.path}:{frame.line} in {frame.function}'


def _is_helper(frame: Frame) -> bool:
    return bool(_HELPER.match(frame.function) or _HELPER_FILE.search(frame.path))


def own_frames(site: Site) -> list[Frame]:
    """Return the stack without wrappers and the innermost communication helpers."""
    frames = [frame for frame in site.frames if not _WRAPPER_FILE.search(frame.path)]
    first = next((index for index, frame in enumerate(frames) if not _is_helper(frame)), 0)
    return frames[first:]


def describe_site(site: Site, callers: int = 2) -> list[str]:
    frames = own_frames(site)
    if not frames:
        return []
    lines = [f'at {_where(frames[0])}']
    if frames[0].source:
        lines.append(f'    {frames[0].source}')
    helpers = site.frames[: site.frames.index(frames[0])]
    if helpers:
        lines.append(f'through {_where(helpers[-1])}')
    user_frames = [frame for frame in frames if not frame.installed][:1]
    further_out = [frame for frame in user_frames if frame not in frames[: 1 + callers]]
    for frame in frames[1 : 1 + callers] + further_out:
        lines.append(f'from {_where(frame)}' + (f':  {frame.source}' if frame.source else ''))
    return lines


def minority(groups: Sequence[Collection[int]]) -> tuple[int, ...]:
    """Return all ranks outside a group that holds more than half of the ranks."""
    largest = max(groups, key=len)
    if 2 * len(largest) <= sum(map(len, groups)):
        return ()
    return tuple(sorted(rank for group in groups if group is not largest for rank in group))


def grouped(values: Mapping[int, _Value], key: Callable[[_Value], _Key]) -> list[list[int]]:
    """Group the ranks with an equal key, the smallest group first."""
    groups: dict[_Key, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(key(values[rank]), []).append(rank)
    return sorted(groups.values(), key=len)


def sides(lines_by_rank: Mapping[int, Sequence[str]]) -> list[str]:
    """Return each rank's lines, with its name before the first. Identical ranks appear once."""
    groups = grouped(lines_by_rank, tuple)
    hidden = groups[_MAX_GROUPS - 1 : -1] if len(groups) > _MAX_GROUPS else []
    shown = [ranks for ranks in groups if ranks not in hidden]
    width = min(max((len(name_ranks(ranks)) for ranks in shown), default=0), 14)
    lines = []
    for ranks in shown:
        first, *rest = lines_by_rank[ranks[0]]
        verb, space, what = first.partition(' ')
        if len(ranks) > 1 and verb in _PLURALS:
            first = _PLURALS[verb] + space + what.replace(', and waits for ', ', and wait for ')
        lines.append(f'{name_ranks(ranks):{width}} {first}')
        lines += [f'{"":{width}}   {line}' for line in rest]
    if hidden:
        lines.append(
            f'{sum(map(len, hidden))} more ranks differ in other ways: see their journals.'
        )
    return lines


def doing(entry: Entry) -> list[str]:
    return [what_it_did(entry), *describe_site(entry.site)]


def describe_step(record: Record, step: int, in_step: bool = True) -> str:
    """Describe a step, such as ``at step 412 (epoch 3, iteration 12)``."""
    if record.phase is Phase.START or step < 1:
        return record.batch_at(0).detail or 'before the first step'
    detail = record.batch_at(step).detail
    return f'{"at" if in_step else "after"} step {step}' + (f' ({detail})' if detail else '')


def describe_now(record: Record) -> str:
    return describe_step(record, record.step, record.phase.in_step)


def describe_batches(records: Records, ranks: Iterable[int], step: int) -> list[str]:
    lines = []
    for rank in sorted(ranks):
        images = records[rank].batch_at(step).images if rank in records else ()
        names = [path for path, _ in images]
        truths = {truth for _, truth in images}
        if truths == {False}:
            verb = ' had no ground truth'
        elif truths == {True}:
            verb = ' had ground truth'
        else:
            verb = ''
            mark = ' (no ground truth)'
            names = [path + mark for path, truth in images if truth is False]
            names += [path for path, truth in images if truth is not False]
        if images:
            lines.append(f"rank {rank}'s batch{verb}: {', '.join(at_most(names, 8, 'images'))}")
    return at_most(lines, _MAX_GROUPS, 'batches')


def seconds(duration: float) -> str:
    return f'{duration:.0f} s' if duration >= 1 else f'{duration:.1f} s'

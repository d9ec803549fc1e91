"""The page's section on ranks: where each is, and where its time goes."""

from __future__ import annotations

from typing import Any, Collection, Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from mmddp_guard.cli.report.markup import row, table, tag
from mmddp_guard.diagnosis.codec import Journal
from mmddp_guard.diagnosis.records import Timing
from mmddp_guard.diagnosis.status import Status

_PARTS = {'loading': 'between steps (data loading)', 'compute': 'compute', 'waiting': 'waiting'}
_WIDTH, _HEIGHT, _MARGIN = 900, 130, 70


def section(
    now: Status, journals: Mapping[int, Journal], marked: Collection[int]
) -> Iterator[Element]:
    yield tag('h2', 'Ranks and their times')
    yield from (tag('p', note) for note in now.notes)
    # The first step has no gap before it, and holds the start-up.
    timings = {rank: own.timings[len(own.timings) > 1 :] for rank, own in journals.items()}
    means = {rank: _means(own) for rank, own in timings.items()}
    longest = max(map(sum, means.values())) or 1
    keys = (part for kind, name in _PARTS.items() for part in (tag('i', kind=f'key {kind}'), name))
    steps = max(map(len, timings.values()))
    yield tag('p', f'Mean seconds a step, over the last {steps}:', *keys, kind='soft')
    rows = []
    for own in now.rows:
        parts = means[own.rank]
        widths = (f'width:{100 * part / longest:.1f}%' for part in parts)
        bar = tag('div', *(tag('i', kind=k, style=w) for k, w in zip(_PARTS, widths)), kind='bar')
        times = (f'{seconds:.3f}' for seconds in (sum(parts), *parts))
        cells: list[Any] = [own.rank, own.step, own.phase, *times, bar, own.repairs, own.drops]
        rows.append(row(cells, 'marked' * (own.rank in marked)))
    head = ('rank', 'step', 'phase', 'step time', *_PARTS, '', 'repairs', 'drops')
    yield table(head, rows, 'ranks')
    if steps > 1:
        yield tag('p', 'By step: its time (blue), and the longest wait (grey).', kind='soft')
        yield _chart(list(timings.values()))


def _means(timings: Sequence[Timing]) -> list[float]:
    parts = [
        (t.gap - t.gap_waited, t.inside - t.inside_waited, t.gap_waited + t.inside_waited)
        for t in timings
    ]
    return [max(sum(column) / len(parts), 0) for column in zip(*parts)] or [0, 0, 0]


def _chart(ranks: Sequence[Sequence[Timing]]) -> Element:
    lines: dict[str, dict[int, float]] = {'waiting': {}, 'compute': {}}
    for t in (timing for own in ranks for timing in own):
        for line, seconds in zip(
            lines.values(), (t.gap_waited + t.inside_waited, t.gap + t.inside)
        ):
            line[t.step] = max(line.get(t.step, 0), seconds)
    first, last = min(lines['compute']), max(lines['compute'])
    top = max(max(line.values()) for line in lines.values()) or 1

    def point(step: int, seconds: float) -> str:
        x = _MARGIN + (_WIDTH - _MARGIN) * (step - first) / max(last - first, 1)
        return f'{x:.1f},{10 + (_HEIGHT - 10) * (1 - seconds / top):.1f}'

    parts = [tag('line', x1=_MARGIN, x2=_WIDTH, y1=y, y2=y) for y in (10, _HEIGHT)]
    for kind, line in lines.items():
        points = ' '.join(point(*pair) for pair in sorted(line.items()))
        parts.append(tag('polyline', kind=kind, points=points))
    for text, x, y, anchor in (
        (f'{top:.3f} s', _MARGIN - 6, 14, 'end'),
        ('0', _MARGIN - 6, _HEIGHT + 4, 'end'),
        (f'step {first}', _MARGIN, _HEIGHT + 16, 'start'),
        (f'step {last}', _WIDTH, _HEIGHT + 16, 'end'),
    ):
        parts.append(tag('text', text, x=x, y=y, text_anchor=anchor))
    box = f'0 0 {_WIDTH} {_HEIGHT + 20}'
    return tag('svg', *parts, viewBox=box, role='img', aria_label='Step and wait times by step')

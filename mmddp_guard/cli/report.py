"""``mmddp-guard report``: one self-contained HTML page. Standard library only."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Collection, Hashable, Iterator, Mapping, NamedTuple, Sequence
from xml.etree.ElementTree import Element, tostring

from mmddp_guard.cli import report_samples, status, stored
from mmddp_guard.cli.html import row, table, tag
from mmddp_guard.cli.stored import text_of
from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.status import Status, straggler_in
from mmddp_guard.diagnosis.waits import find_waits
from mmddp_guard.records import store
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.records.schema import MESSAGE, Entry, Records, State, Timing
from mmddp_guard.wording import at_most, counted, name_ranks

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MAX_COLUMNS, _MAX_DROPS = 5, 100
_PARTS = {'loading': 'between steps (data loading)', 'compute': 'compute', 'waiting': 'waiting'}
_WIDTH, _HEIGHT, _MARGIN = 900, 130, 70
_BEFORE, _AFTER = 6, 3


def run(work_dir: str, output: str) -> int:
    latest = stored.Run(work_dir, 'report')
    journals, verdict = latest.journals(), latest.verdict()
    now = status.read(latest, journals, verdict)
    # A live job's monitors give the verdict, if one is due. A long wait alone is no fault.
    document = verdict or (
        {'text': ''} if now.is_live else stored.derived_verdict(latest, journals)
    )
    pictures = list(report_samples.section(latest.folder))
    text = render(latest.folder.name, document, now, journals, latest.drops(), pictures)
    try:
        if os.path.isfile(output) or not os.path.exists(output):
            store.write_whole(os.path.realpath(output), text)
        else:  # such as /dev/stdout, which must not be replaced
            with open(output, 'w', encoding='utf-8') as file:
                file.write(text)
    except OSError as error:
        stored.complain('report', f'cannot write {output}: {error.strerror}.')
        return 2
    stored.complain('report', f'wrote {output}')
    return 0


_Drops = Sequence['tuple[int, int, str, list[str]]']


def render(
    run: str,
    verdict: Json,
    now: Status,
    journals: Mapping[int, Journal],
    drops: _Drops,
    pictures: Sequence[Element],
) -> str:
    has_fault = bool(verdict.get('kind'))
    title = f'{verdict["kind"]}: {verdict.get("summary")}' if has_fault else now.headline
    colour = 'bad' if has_fault or now.has_failed else 'good'
    body = [
        tag('div', f'mmddp_guard, run {run}', kind='soft'),
        tag('h1', title, kind=colour),
        tag('pre', text_of(verdict)) if has_fault else tag('p', 'The guard has found no fault.'),
        *pictures,
    ]
    if journals:
        straggler, culprits = straggler_in(journals), verdict.get('culprits')
        marked = [
            *(culprits if isinstance(culprits, list) else ()),
            *getattr(straggler, 'ranks', ()),
        ]
        body += [*_collectives(verdict, journals), *section(now, journals, marked)]
    body += [*_repairs_and_drops(journals, drops), *_nodes(journals)]
    head = tag(
        'head',
        tag('meta', charset='utf-8'),
        tag('meta', http_equiv='Content-Security-Policy', content=_POLICY),
        Element('meta', name='viewport', content='width=device-width, initial-scale=1'),
        tag('link', rel='icon', href='data:,'),
        tag('title', f'mmddp_guard: {title}'),
        tag('style', Path(__file__).with_name('report.css').read_text(encoding='utf-8')),
    )
    page = tag('html', head, tag('body', *body), lang='en')
    return f'<!doctype html>\n{tostring(page, encoding="unicode", method="html")}\n'


def _collectives(verdict: Json, journals: Mapping[int, Journal]) -> Iterator[Element]:
    records = {rank: journal.record for rank, journal in journals.items()}
    has_diverged = verdict.get('kind') in ('mismatch', 'stall', 'crash')
    step = verdict.get('step') if isinstance(verdict.get('step'), int) else 0
    columns, rows, marked = align(records, verdict['text'] if has_diverged else '', step or 0)
    if not rows:
        return
    yield tag('h2', 'The last collectives')
    shown = sorted({*range(len(columns))[: _MAX_COLUMNS - 1], len(columns) - 1})
    yield tag('p', 'Calls in one row pair up. Ranks that did the same share a column.', kind='soft')
    lines = []
    for index, entries in enumerate(rows):
        label = [f'step {min(entry.step for entry in entries if entry)}']
        is_marked = index == marked
        mark = [tag('br'), tag('b', 'ranks part here', kind='bad')] if is_marked else []
        cells = [_call(entries[column], is_marked) for column in shown]
        lines.append(row([tag('span', *label, *mark), *cells], 'marked' if is_marked else ''))
    yield table(['', *(name_ranks(columns[column]) for column in shown)], lines, 'calls')
    others = [rank for at, ranks in enumerate(columns) if at not in shown for rank in ranks]
    if others:
        yield tag('p', f'Not shown, and different again: {name_ranks(others)}.', kind='soft')


def _call(entry: Entry | None, is_marked: bool) -> Element:
    if entry is None:
        return tag('span', 'never got here' if is_marked else '-', kind='soft')
    is_wait = entry.call.operation == MESSAGE
    parts = [tag('b', places.what_it_did(entry) if is_wait else places.describe_entry(entry))]
    for frame in places.own_frames(entry.site)[:1]:
        parts.append(tag('small', f'{frame.path}:{frame.line} in {frame.function}', kind='soft'))
        if is_marked:
            parts.append(tag('code', frame.source))
    return tag('div', *parts)


def _repairs_and_drops(journals: Mapping[int, Journal], drops: _Drops) -> Iterator[Element]:
    records = [journal.record for journal in journals.values()]
    repaired = max((record.repaired_steps for record in records), default=0)
    dropped = len({step for step, *_ in drops})
    dropped = max([dropped, *(record.dropped_steps for record in records)])
    yield tag('h2', 'Repairs and drops')
    yield tag('p', f'{counted(repaired, "step")} repaired, {counted(dropped, "step")} dropped.')
    yield from (tag('pre', text) for record in records for text in record.repairs)
    if drops:
        rows = [
            row([step, rank, cause, ', '.join(at_most(images, 8, 'images'))])
            for step, rank, cause, images in drops[-_MAX_DROPS:]
        ]
        yield table(('dropped step', 'rank', 'cause', 'images'), rows)
    if len(drops) > _MAX_DROPS:
        yield tag('p', f'The last {_MAX_DROPS} of {len(drops)}.', kind='soft')


def _nodes(journals: Mapping[int, Journal]) -> Iterator[Element]:
    """Yield a table that shows each fact about the nodes once, with the ranks that share it."""
    facts = {
        rank: {'node': journal.job.nodes.get(rank, ''), **journal.facts}
        for rank, journal in journals.items()
    }
    rows = []
    for name in dict.fromkeys(name for rank_facts in facts.values() for name in rank_facts):
        values = {rank: rank_facts.get(name, '-') for rank, rank_facts in facts.items()}
        for ranks in sorted(places.grouped(values, str)):
            whom = 'all' if len(ranks) == len(facts) else name_ranks(ranks)
            rows.append(row([name, values[ranks[0]], whom]))
    if rows:
        yield tag('h2', 'Nodes')
        yield table(('fact', 'value', 'ranks'), rows)


def section(
    now: Status, journals: Mapping[int, Journal], marked: Collection[int]
) -> Iterator[Element]:
    yield tag('h2', 'Ranks and their times')
    yield from (tag('p', note) for note in now.notes)
    # The first step has no gap before it, and holds the start-up.
    timings = {
        rank: journal.timings[1:] if len(journal.timings) > 1 else journal.timings
        for rank, journal in journals.items()
    }
    means = {rank: _means(rank_timings) for rank, rank_timings in timings.items()}
    longest = max(map(sum, means.values())) or 1
    keys = (part for kind, name in _PARTS.items() for part in (tag('i', kind=f'key {kind}'), name))
    steps = max(map(len, timings.values()))
    yield tag('p', f'Mean seconds a step, over the last {steps}:', *keys, kind='soft')
    rows = []
    for state in now.rows:
        parts = means[state.rank]
        widths = (f'width:{100 * part / longest:.1f}%' for part in parts)
        bar = tag('div', *(tag('i', kind=k, style=w) for k, w in zip(_PARTS, widths)), kind='bar')
        times = (f'{seconds:.3f}' for seconds in (sum(parts), *parts))
        cells: list[object] = [
            state.rank,
            state.step,
            state.phase,
            *times,
            bar,
            state.repairs,
            state.drops,
        ]
        rows.append(row(cells, 'marked' if state.rank in marked else ''))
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
    for t in (timing for timings in ranks for timing in timings):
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


class Alignment(NamedTuple):
    """Holds a table of the ranks' collectives, in which the calls of a row pair up.

    ``columns`` are groups of ranks that did the same, and each row has a cell for each.
    """

    columns: list[list[int]]
    rows: list[list[Entry | None]]
    marked: int | None


def align(records: Records, verdict_text: str, step: int) -> Alignment:
    """Pair up the ranks' last collectives, and mark the row where they differ.

    Without a verdict nothing is marked, as the journals were written at different moments.
    """
    paired: dict[tuple[str, int], dict[int, Entry]] = {}
    for rank, record in records.items():
        for entry in record.entries:
            if entry.state is not State.VOID and entry.lane.startswith('group'):
                paired.setdefault((entry.lane, entry.number), {})[rank] = entry
    keys = sorted(
        paired, key=lambda key: (min((e.step, e.phase) for e in paired[key].values()), key)
    )
    rows = [paired[key] for key in keys]
    marked = _first_difference(records, rows, verdict_text, step) if verdict_text else None
    end = len(rows) if marked is None else marked + 1 + _AFTER
    start = max(min(end, len(rows)) - 1 - _BEFORE - _AFTER, 0)
    rows = rows[start:end]
    waits = {
        r: w.entry for r, w in find_waits(records).items() if w.entry.call.operation == MESSAGE
    }
    if waits and verdict_text:
        rows.append(waits)
    columns = places.grouped(
        records, lambda record: tuple(_key_of(calls.get(record.rank)) for calls in rows)
    )
    cells = [[calls.get(ranks[0]) for ranks in columns] for calls in rows]
    return Alignment(columns, cells, None if marked is None else marked - start)


def _key_of(entry: Entry | None) -> Hashable:
    return entry and (entry.call.signature, tuple(places.own_frames(entry.site)[:1]))


def _first_difference(
    records: Records, rows: list[dict[int, Entry]], text: str, step: int
) -> int | None:
    """Return the index of the first row from ``step`` on in which the ranks differ, or None.

    Correct branches differ too, so a line that the verdict names comes first.
    """
    differing, named = [], []
    for index, calls in enumerate(rows):
        rank, entry = min(calls.items())
        # A rank's journal may simply not reach back this far.
        behind = [
            other
            for other in records[rank].lanes[entry.lane].members
            if other in records and _calls(records, other, entry.lane) <= entry.number
        ]
        is_recent = max(call.step for call in calls.values()) >= step
        if is_recent and (behind or len(set(map(_key_of, calls.values()))) > 1):
            frames = (places.own_frames(call.site)[:1] for call in calls.values())
            differing.append(index)
            if any(f'at {f.path}:{f.line} ' in text for innermost in frames for f in innermost):
                named.append(index)
    return min(named or differing, default=None)


def _calls(records: Records, rank: int, lane: str) -> int:
    lanes = records[rank].lanes
    return lanes[lane].calls if lane in lanes else 0

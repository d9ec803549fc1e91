"""The page: the verdict, the collectives, the times, repairs and drops, and the nodes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

from mmddp_guard.cli.explain import text_of
from mmddp_guard.cli.report import times
from mmddp_guard.cli.report.markup import row, table, tag
from mmddp_guard.diagnosis import alignment, places
from mmddp_guard.diagnosis.codec import Journal
from mmddp_guard.diagnosis.records import MESSAGE, Entry
from mmddp_guard.diagnosis.status import Status, straggler_in
from mmddp_guard.diagnosis.wording import at_most, counted, name_ranks

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_COLUMNS, _MOST_DROPS = 5, 100
_Drops = Sequence['tuple[int, int, str, list[str]]']


def render(
    run: str,
    verdict: Mapping[str, Any],
    now: Status,
    journals: Mapping[int, Journal],
    drops: _Drops,
) -> str:
    has_fault = bool(verdict.get('kind'))
    title = f'{verdict["kind"]}: {verdict.get("summary")}' if has_fault else now.headline
    colour = 'bad' if has_fault or title.startswith('dead') else 'good'
    body = [
        tag('div', f'mmddp_guard, run {run}', kind='soft'),
        tag('h1', title, kind=colour),
        tag('pre', text_of(verdict)) if has_fault else tag('p', 'The guard has found no fault.'),
    ]
    if journals:
        straggler, culprits = straggler_in(journals), verdict.get('culprits')
        marked = [
            *(culprits if isinstance(culprits, list) else ()),
            *getattr(straggler, 'ranks', ()),
        ]
        body += [*_collectives(verdict, journals), *times.section(now, journals, marked)]
    body += [*_repairs_and_drops(journals, drops), *_nodes(journals)]
    head = tag(
        'head',
        tag('meta', charset='utf-8'),
        tag('meta', http_equiv='Content-Security-Policy', content=_POLICY),
        Element('meta', name='viewport', content='width=device-width, initial-scale=1'),
        tag('link', rel='icon', href='data:,'),
        tag('title', f'mmddp_guard: {title}'),
        tag('style', Path(__file__).with_name('page.css').read_text(encoding='utf-8')),
    )
    page = tag('html', head, tag('body', *body), lang='en')
    return f'<!doctype html>\n{tostring(page, encoding="unicode", method="html")}\n'


def _collectives(verdict: Mapping[str, Any], journals: Mapping[int, Journal]) -> Iterator[Element]:
    records = {rank: journal.record for rank, journal in journals.items()}
    has_parted = verdict.get('kind') in ('mismatch', 'stall', 'crash')
    step = verdict.get('step') if isinstance(verdict.get('step'), int) else 0
    columns, rows, marked = alignment.align(records, verdict['text'] * has_parted, step or 0)
    if not rows:
        return
    yield tag('h2', 'The last collectives')
    shown = sorted({*range(len(columns))[: _MOST_COLUMNS - 1], len(columns) - 1})
    yield tag('p', 'Calls in one row pair up. Ranks that did the same share a column.', kind='soft')
    lines = []
    for index, entries in enumerate(rows):
        label = [f'step {min(entry.step for entry in entries if entry)}']
        mark = [tag('br'), tag('b', 'ranks part here', kind='bad')] * (index == marked)
        cells = [_call(entries[column], index == marked) for column in shown]
        lines.append(row([tag('span', *label, *mark), *cells], 'marked' * (index == marked)))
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
        parts += [tag('code', frame.source)] * is_marked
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
            for step, rank, cause, images in drops[-_MOST_DROPS:]
        ]
        yield table(('dropped step', 'rank', 'cause', 'images'), rows)
    if len(drops) > _MOST_DROPS:
        yield tag('p', f'The last {_MOST_DROPS} of {len(drops)}.', kind='soft')


def _nodes(journals: Mapping[int, Journal]) -> Iterator[Element]:
    """Each fact once, with the ranks that share it."""
    facts = {
        rank: {'node': own.job.nodes.get(rank, ''), **own.facts} for rank, own in journals.items()
    }
    rows = []
    for name in dict.fromkeys(name for own in facts.values() for name in own):
        values = {rank: own.get(name, '-') for rank, own in facts.items()}
        for ranks in sorted(places.grouped(values, str)):
            whom = 'all' if len(ranks) == len(facts) else name_ranks(ranks)
            rows.append(row([name, values[ranks[0]], whom]))
    if rows:
        yield tag('h2', 'Nodes')
        yield table(('fact', 'value', 'ranks'), rows)

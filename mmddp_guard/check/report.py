"""The answer of ``check``, as JSON and as text. Pure logic."""

from __future__ import annotations

from typing import Any, Dict, Mapping, Sequence

from mmddp_guard.check.compare import CHANGE, NEVER_USED, REPAIRED, SKIP, Difference
from mmddp_guard.check.data import DESCRIPTIONS, MIXED
from mmddp_guard.hosts.configs import AUTO_LINE, PURE_PYTHON_LINES
from mmddp_guard.wording import paragraphs

CHECK_FORMAT = 1
Report = Dict[str, Any]


def new(config: str) -> Report:
    return {
        'format': CHECK_FORMAT,
        'config': config,
        'status': 2,
        'diverges': None,
        'remedy': None,
        'reason': '',
        'device': None,
        'image_size': None,
        'guarded': None,
        'pure_python': None,
        'findings': [],
        'notes': [],
        'gradient_gap': None,
        'data': {},
        'setup': [],
    }


def add(report: Report, batch: str, differences: Sequence[Difference]) -> None:
    """Add a batch's differences to ``report``. What several batches show alike is reported once."""
    for difference in differences:
        fields = {
            **difference._asdict(),
            'names': [*difference.names],
            'lines': [*difference.lines],
        }
        found = report['findings' if difference.remedy else 'notes']
        same = next((old for old in found if {**old, **fields} == old), None)
        if same is None:
            found.append({**fields, 'batches': [batch]})
        else:
            same['batches'].append(batch)


def conclude(report: Report, reason: str = '') -> Report:
    """Return ``report`` with its status and its remedy filled in.

    With a ``reason``, not every batch was run, so the answer is never "no".
    """
    remedies = {finding['remedy'] for finding in report['findings']}
    remedy = next((remedy for remedy in (CHANGE, SKIP, REPAIRED) if remedy in remedies), None)
    status = 1 if remedy else 2 if reason else 0
    diverges = None if status == 2 else bool(status)
    return {**report, 'status': status, 'diverges': diverges, 'remedy': remedy, 'reason': reason}


def as_text(report: Report) -> str:
    config = report['config']
    is_partial = any(note['kind'] == NEVER_USED for note in report['notes'])
    caveat = ' No batch reached the parameters below.' if is_partial else ''
    headline = [
        f'no, the ranks of {config} did not diverge on any of the test batches.{caveat}',
        f'yes, the ranks of {config} can diverge. {_outlook(report)}',
        f'could not tell: {report["reason"]}',
    ][report['status']]
    blocks = [[f'mmddp-guard check: {headline}']]
    for number, finding in enumerate(report['findings'], 1):
        batches = ', and on '.join(DESCRIPTIONS[batch] for batch in finding['batches'])
        lines = _finding_lines(f'{number}. On {batches}, ', finding)
        blocks.append([*lines, *_data(finding['batches'], report['data'])])
    blocks += [_finding_lines('Note: ', note) for note in report['notes']]
    if report['gradient_gap'] == 0:
        blocks.append(['  One rank and two got the same gradients from the same images.'])
    elif report['gradient_gap'] is None and not report['reason']:
        blocks.append(['  Could not tell whether the number of ranks changes the gradients.'])
    blocks += [[f'  Set-up: {mistake}'] for mistake in report['setup']]
    if report['status'] == 1 and report['reason']:
        blocks.append([f'  Not every batch was run: {report["reason"]}'])
    if report['status'] == 1 and not (report['guarded'] or report['setup']):
        config_lines = PURE_PYTHON_LINES if report['pure_python'] else (AUTO_LINE,)
        blocks.append(['  To turn the guard on, add:', *(f'    {line}' for line in config_lines)])
    if report['status'] != 2:
        size, device = report['image_size'], report['device'].upper()
        blocks.append([f'  Run with random weights, on the {device}, on images of {size} pixels.'])
    return paragraphs(blocks)


def _outlook(report: Report) -> str:
    return {
        None: '',
        REPAIRED: 'The guard repairs it.',
        SKIP: "It needs the guard with on_bad_step='skip'.",
        CHANGE: 'The code must change.',
    }[report['remedy']]


def _finding_lines(start: str, finding: Mapping[str, Any]) -> list[str]:
    lines = [f'  {start}{finding["summary"]}{":" if finding["lines"] else "."}']
    lines += [f'       {line}' for line in finding['lines']]
    follows = (('Stock', finding['stock']), ('Guard', finding['guarded']))
    return lines + [f'     {who}: {what}' for who, what in follows if what]


def _data(batches: Sequence[str], chances: Mapping[str, Any]) -> list[str]:
    # The mixed batch is the likeliest.
    ordered = sorted(batches, key=lambda batch: 0 if batch == MIXED else 1)
    known = [chances[batch] for batch in ordered if batch in chances]
    if not known:
        return []
    best = next((chance for chance in known if chance['possible']), known[0])
    verb = 'can' if best['possible'] else 'should not'
    return [f'     Data:  this config {verb} give such a batch: {best["reason"]}.']

"""A verdict, as text and as JSON."""

from __future__ import annotations

import shlex
from typing import Any, Mapping, Sequence

from mmddp_guard.diagnosis import codec
from mmddp_guard.diagnosis.records import Finding, Job, Record, Records
from mmddp_guard.diagnosis.wording import counted, printable

VERDICT_FORMAT = 1


def render(finding: Finding, action: str = '', closing: Sequence[str] = ()) -> str:
    """Every line is made printable here, so no name from a user's files can act on a terminal."""
    ending = [*([f'Fix: {finding.fix}'] if finding.fix else []), *closing]
    blocks = [[f'mmddp_guard: {finding.summary}. {action}'.rstrip()]]
    blocks += [[f'  {line}' for line in block] for block in [*finding.paragraphs, ending] if block]
    return '\n\n'.join('\n'.join(map(printable, block)) for block in blocks)


def stopping(job: Job) -> str:
    size = len(job.nodes)
    return 'Stopping.' if size == 1 else f'Stopping all {counted(size, "rank")}.'


def with_record(text: str, folder: str, work_dir: str) -> str:
    """Each node names a folder of its own."""
    where = f'Full record: {folder}  (mmddp-guard explain {shlex.quote(work_dir)})'
    return f'{text}\n  {printable(where)}'


def as_json(finding: Finding, text: str, job: Job, records: Records) -> dict[str, Any]:
    return {
        'format': VERDICT_FORMAT,
        'kind': finding.kind,
        'culprits': sorted(finding.culprits),
        'step': finding.step,
        'summary': finding.summary,
        'fix': finding.fix,
        'text': text,
        'checkpoint': None,
        'ranks': [_rank(rank, job.nodes, records.get(rank), finding) for rank in sorted(job.nodes)],
    }


def _rank(
    rank: int, nodes: Mapping[int, str], record: Record | None, finding: Finding
) -> dict[str, Any]:
    facts: dict[str, Any] = {'rank': rank, 'node': nodes[rank]}
    if record is None:
        return facts
    batch = record.batch_at(finding.step)
    return {
        **facts,
        'step': record.step,
        'phase': codec.plain(record.phase),
        'images': [{'path': path, 'ground_truth': truth} for path, truth in batch.images],
        'last_collective': codec.in_format_1(record.entries[-1]) if record.entries else None,
        'stack': codec.in_format_1(record.seen.stack.frames),
        'exception': codec.in_format_1(record.failure),
        'death': codec.in_format_1(record.seen.death),
    }

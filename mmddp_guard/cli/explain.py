"""``mmddp-guard explain``: the latest run's verdict, stored or derived. Standard library only."""

from __future__ import annotations

import json
import shlex
import sys
from typing import Mapping

from mmddp_guard.cli import stored
from mmddp_guard.diagnosis import status, verdict
from mmddp_guard.records import store
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.records.schema import Finding
from mmddp_guard.wording import name_ranks, show


def run(work_dir: str, as_json: bool) -> int:
    latest = stored.Run(work_dir, 'explain')
    document = latest.verdict() or derived(latest, latest.journals())
    show(json.dumps(document, indent=1) if as_json else text_of(document), sys.stdout)
    return 0


def text_of(document: Json) -> str:
    checkpoint = document.get('checkpoint')
    more = f'\n\n{checkpoint.get("text")}' if isinstance(checkpoint, dict) else ''
    return f'{document["text"]}{more}'


def derived(latest: stored.Run, journals: Mapping[int, Journal]) -> Json:
    if not journals:
        raise latest.unreadable()
    job = next(iter(journals.values())).job
    records = {rank: journal.record for rank, journal in journals.items()}
    is_running = any(stored.is_alive(own) and not own.record.has_left for own in journals.values())
    notes = [f'Derived from the journals in {latest.folder}']
    absent = set(job.nodes) - set(journals)
    if absent:
        notes.append(f'No journal of {name_ranks(absent)}. Copy those of other nodes beside these.')
    finding = status.postmortem(journals)
    action = 'The job may still be running.' if is_running else 'The job was ended from outside.'
    if finding is None:
        summary = f'no verdict: the latest run {status.describe_outcome(records, is_running)}'
        finding, action = Finding('', (), max(own.step for own in records.values()), summary), ''
        earlier = [str(folder) for folder in latest.earlier if (folder / store.VERDICT).exists()]
        notes += [
            f'An earlier run has one: mmddp-guard explain {shlex.quote(p)}' for p in earlier[-1:]
        ]
    document = verdict.as_json(finding, verdict.render(finding, action, notes), job, records)
    return {**document, 'kind': finding.kind or None}

"""A verdict, as text and as JSON."""

from __future__ import annotations

import shlex
from typing import Collection, Mapping, Sequence

from mmddp_guard.records import codec
from mmddp_guard.records.codec import Json
from mmddp_guard.records.schema import Finding, Job, Record, Records, SaveOffer, SaveResult
from mmddp_guard.wording import counted, indented, paragraphs, printable

VERDICT_FORMAT = 1
REPLAYED_KINDS, MOST_CAPTURED_RANKS = ('nonfinite', 'crash'), 8
DRIFTED = "the ranks' weights differ"


def render(finding: Finding, action: str = '', closing: Sequence[str] = ()) -> str:
    """Return the finding as text.

    Every line is made printable here, so no name from a user's files can act on a terminal.
    """
    ending = [*([f'Fix: {finding.fix}'] if finding.fix else []), *closing]
    blocks = [[f'mmddp_guard: {finding.summary}. {action}'.rstrip()]]
    blocks += [[f'  {line}' for line in block] for block in [*finding.paragraphs, ending] if block]
    return paragraphs(blocks)


def stopping(job: Job) -> str:
    size = len(job.nodes)
    return 'Stopping.' if size == 1 else f'Stopping all {counted(size, "rank")}.'


def with_record(text: str, folder: str, work_dir: str) -> str:
    """Append the folder of the full record to the text. Each node names a folder of its own."""
    where = f'Full record: {folder}  (mmddp-guard explain {shlex.quote(work_dir)})'
    return f'{text}\n  {printable(where)}'


def as_json(finding: Finding, text: str, job: Job, records: Records) -> Json:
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


def _rank(rank: int, nodes: Mapping[int, str], record: Record | None, finding: Finding) -> Json:
    facts: Json = {'rank': rank, 'node': nodes[rank]}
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


def choose_saver(offers: Mapping[int, SaveOffer], culprits: Collection[int]) -> int | str:
    """Return the rank that saves the emergency checkpoint, or why there is none."""
    usable = {rank: offer for rank, offer in offers.items() if not offer.obstacle}
    drifted = [rank for rank, offer in offers.items() if offer.has_drifted]
    if not usable and drifted:
        return min([rank for rank in drifted if rank not in culprits] or drifted)
    if not usable:
        return offers[min(offers)].obstacle if offers else 'no rank could answer'
    # A culprit that is ahead of the others may have stepped on gradients that they never shared.
    others = {rank: offer for rank, offer in usable.items() if rank not in culprits}
    step = max(offer.step for offer in (others or usable).values())
    latest = [rank for rank, offer in usable.items() if offer.step == step]
    if len({usable[rank].fingerprint for rank in latest}) > 1:
        return DRIFTED
    return min([rank for rank in latest if rank not in culprits] or latest)


def ranks_to_capture(finding: Finding, ranks: Collection[int]) -> tuple[list[int], list[int]]:
    """Return the ranks that store their batch for a replay, and those that store the weights.

    A crash may have broken the culprit's CUDA context, so another rank tries too.
    """
    if finding.kind not in REPLAYED_KINDS:
        return [], []
    guilty = sorted(finding.culprits or ranks)[:MOST_CAPTURED_RANKS]
    others = sorted(set(ranks).difference(finding.culprits)) if finding.kind == 'crash' else []
    return guilty, [*guilty[:1], *others[:1]]


def no_checkpoint(offers: Mapping[int, SaveOffer], obstacle: str) -> SaveResult:
    known = next((offer for _, offer in sorted(offers.items()) if offer.last_good), SaveOffer())
    return SaveResult(known.last_good, known.resume, obstacle=obstacle)


def with_last_good(offers: Mapping[int, SaveOffer], result: SaveResult, rank: int) -> SaveResult:
    """Complete the result of the rank that was to save."""
    if not result.obstacle:
        return result._replace(rank=rank)
    failed = no_checkpoint(offers, result.obstacle)
    return failed._replace(drifted=result.drifted, rank=rank) if result.drifted else failed


def checkpoint_as_json(outcome: SaveResult, node: str = '', replay: str = '') -> Json:
    """Describe the outcome of the emergency checkpoint as JSON.

    ``node`` is named where the job has several, since they may share no disk.
    """
    first, *rest = _checkpoint_lines(outcome, node)
    if replay:
        rest.append(f'To run the bad step again: {replay}')
    return {
        'saved': not outcome.obstacle,
        'path': outcome.path or None,
        'step': outcome.step,
        'rank': outcome.rank,
        'resume': outcome.resume or None,
        **({'drifted': outcome.drifted} if outcome.drifted else {}),
        'text': indented([f'mmddp_guard: {first}', *rest]),
    }


def after_sigterm(who: str, outcome: SaveResult | None, node: str = '') -> str:
    """Return what is said in place of a verdict. Ranks that do not train have no ``outcome``."""
    news = f'mmddp_guard: {who} got SIGTERM.'
    if outcome is None:
        return news
    first, *rest = _checkpoint_lines(outcome, node)
    return indented([f'{news} {first[0].upper()}{first[1:]}', *rest])


def _checkpoint_lines(outcome: SaveResult, node: str) -> list[str]:
    if outcome.obstacle:
        lines = [f'no emergency checkpoint: {outcome.obstacle}.']
        if outcome.drifted:
            where = f'{outcome.drifted} on node {node}' if node else outcome.drifted
            lines.append(f"Rank {outcome.rank}'s weights, which no restart uses, are in {where}")
        lines.append(
            f'The last good checkpoint is {outcome.path}'
            if outcome.path
            else 'This run is not known to have saved a good one.'
        )
    else:
        lines = [f'saved step {outcome.step} to {outcome.path}']
        if node:
            lines.append(f'It is on node {node}. Every node needs it, and its own command.')
    if outcome.resume:
        lines.append(f'Resume with: {outcome.resume}')
    return lines

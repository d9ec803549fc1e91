"""Chooses the rank that saves after a verdict, and tells how that went."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple

from mmddp_guard.diagnosis.wording import printable


class Offer(NamedTuple):
    """A rank's weights after ``step``. With an ``obstacle``, they are not known to be sound."""

    step: int = 0
    fingerprint: int = 0
    obstacle: str = ''
    last_good: str = ''
    resume: str = ''  # from ``last_good``


class Outcome(NamedTuple):
    """With an ``obstacle`` nothing was saved, and ``path`` is the last good checkpoint, if any."""

    path: str = ''
    resume: str = ''
    step: int | None = None
    rank: int | None = None
    obstacle: str = ''


def choose(offers: Mapping[int, Offer], culprits: Collection[int]) -> int | str:
    """The rank, or why there is none."""
    sound = {rank: offer for rank, offer in offers.items() if not offer.obstacle}
    if not sound:
        return offers[min(offers)].obstacle if offers else 'no rank could answer'
    # A blamed rank that is ahead of the others may have updated with what they never agreed to.
    others = {rank: offer for rank, offer in sound.items() if rank not in culprits}
    step = max(offer.step for offer in (others or sound).values())
    latest = [rank for rank, offer in sound.items() if offer.step == step]
    if len({sound[rank].fingerprint for rank in latest}) > 1:
        return "the ranks' weights differ"
    return min(latest, key=lambda rank: (rank in culprits, rank))


def fallback(offers: Mapping[int, Offer], obstacle: str) -> Outcome:
    known = next((offer for _, offer in sorted(offers.items()) if offer.last_good), Offer())
    return Outcome(known.last_good, known.resume, obstacle=obstacle)


def as_json(outcome: Outcome, node: str = '') -> dict[str, Any]:
    """``node`` is named where the job has several, since they may share no disk."""
    if outcome.obstacle:
        lines = [f'mmddp_guard: no emergency checkpoint: {outcome.obstacle}.']
        lines.append(
            f'The last good checkpoint is {outcome.path}'
            if outcome.path
            else 'This run is not known to have saved a good one.'
        )
    else:
        lines = [f'mmddp_guard: saved step {outcome.step} to {outcome.path}']
        lines += [f'It is on node {node}. Every node needs it, and its own command.'] * bool(node)
    lines += [f'Resume with: {outcome.resume}'] * bool(outcome.resume)
    return {
        'saved': not outcome.obstacle,
        'path': outcome.path or None,
        'step': outcome.step,
        'rank': outcome.rank,
        'resume': outcome.resume or None,
        'text': '\n  '.join(map(printable, lines)),
    }

"""Has the ranks of a restarted job agree on the checkpoint that they resume from."""

from __future__ import annotations

import logging
from typing import NamedTuple, Tuple, TypeVar

import torch.distributed as dist

from mmddp_guard import backend
from mmddp_guard.comm.channel import WaitPolicy
from mmddp_guard.comm.rendezvous import StoreExchange
from mmddp_guard.errors import GuardError
from mmddp_guard.records import jobs, resumable
from mmddp_guard.tracing import startup
from mmddp_guard.wording import name_ranks, printable

_T = TypeVar('_T')
_MOST_OFFERED = 20
# The script's own logging is unknown, and these lines must be seen.
_logger = logging.Logger('mmddp_guard', logging.INFO)
_logger.addHandler(logging.StreamHandler())


class Resumption(NamedTuple):
    path: str
    step: int


class _Offer(NamedTuple):
    """Holds which start of its job this is, and the checkpoints of the earlier, newest first."""

    number: int = 1
    checkpoints: Tuple[Resumption, ...] = ()  # noqa: UP006
    usual_questions: int = 0


class _Seen(NamedTuple):
    paths: Tuple[str, ...]  # noqa: UP006


def find_restart(work_dir: str, with_scripts_files: bool = False) -> Resumption | None:
    """Return the latest checkpoint of this job's earlier starts. Every rank must call it.

    Raises:
        GuardError: There are checkpoints, but none that all ranks can read.
    """
    process = jobs.this_process
    now = process.note_question(begins_training=not with_scripts_files)
    if not (now.launch or now.requeues):
        return None
    is_first = _rank() == 0
    offer = _gather(_offer(work_dir, with_scripts_files) if is_first else _Offer())[0]
    if not offer.checkpoints:
        if is_first and (offer.number > 1 or now.restarts or now.requeues):
            _logger.info(
                'mmddp_guard: this job was restarted, and has no checkpoint yet. It begins as it '
                'did the first time.'
            )
        return None
    paths = [each.path for each in offer.checkpoints]
    seen = _gather(_Seen(tuple(filter(resumable.is_whole, paths))))
    found = choose(offer.checkpoints, {rank: theirs.paths for rank, theirs in seen.items()})
    process.note_resume(now.training, offer.usual_questions)
    if is_first:
        _logger.info(
            'mmddp_guard: start %d of this job resumes after step %d, from %s',
            offer.number,
            found.step,
            printable(found.path),
        )
    return found


def _offer(work_dir: str, with_scripts_files: bool) -> _Offer:
    earlier = jobs.this_process.earlier_starts([work_dir])
    events = resumable.checkpoints_of(earlier, with_scripts_files)
    whole = [Resumption(each.path, each.step) for each in events if resumable.is_whole(each.path)]
    number = earlier[-1].start.number + 1 if earlier else 1
    return _Offer(number, tuple(whole[:_MOST_OFFERED]), jobs.questions_before_first_step(earlier))


def choose(offered: tuple[Resumption, ...], seen: dict[int, tuple[str, ...]]) -> Resumption:
    for checkpoint in offered:
        if all(checkpoint.path in paths for paths in seen.values()):
            return checkpoint
    path = offered[0].path
    blind = name_ranks(rank for rank, paths in seen.items() if path not in paths)
    raise GuardError(
        f'the restarted job cannot resume, since {blind} cannot read {printable(path)}. '
        'Put the work folder on a disk that all nodes share.'
    )


def _rank() -> int:
    return 0 if backend.default_group() is None else dist.get_rank()


def _gather(value: _T) -> dict[int, _T]:
    """Return every rank's value. It goes through the store, and not over the training group."""
    group = backend.default_group()
    if group is None or dist.get_world_size() == 1:
        return {0: value}
    limit = getattr(backend.group_timeout(group), 'seconds', None)
    policy = WaitPolicy(_rank(), startup.OPTIONS.warn_after, limit)
    ranks = range(dist.get_world_size())
    exchange = StoreExchange(backend.default_store(), ranks, policy)
    return startup.waiting_for_guards(ranks, lambda: exchange.meet(value))


def warn_of_unused_checkpoint(work_dir: str | None) -> None:
    """Warn if a training that has not asked for a checkpoint has one from an earlier start."""
    if not jobs.this_process.should_resume or work_dir is None:
        return
    checkpoints = _offer(work_dir, with_scripts_files=True).checkpoints
    if checkpoints:
        _logger.warning(
            'mmddp_guard: this job was restarted, but its script has not called '
            'mmddp_guard.restart_checkpoint(). Unless it resumes in a way of its own, it trains '
            'from the beginning again. Step %d is saved in %s',
            checkpoints[0].step,
            printable(checkpoints[0].path),
        )

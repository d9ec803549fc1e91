"""What a guard says about its own reach."""

from __future__ import annotations

from mmddp_guard.errors import GuardError

CANNOT_SKIP = (
    'mmddp_guard: a bad step will stop the job, since not every rank has a monitor '
    "and on_bad_step='skip'."
)


def guarding(size: int) -> str:
    if size == 1:
        return 'mmddp_guard: one process, so nothing to synchronise.'
    return f'mmddp_guard: guarding losses and gradients, {size} ranks.'


def timeout_stays(seconds: float, setting: str) -> str:
    return (
        f'mmddp_guard: this torch ends a wait after {seconds:.0f} s, even for a rank that is still '
        f'working. If one rank evaluates or saves for longer, raise {setting}.'
    )


def repair_is_off(obstacle: str, is_joining: bool, wants_to_skip: bool) -> str:
    logs = 'Each rank logs its own losses' if is_joining else 'Loss keys are still synchronised'
    skip = ' A bad step cannot be dropped, and stops the job.' * wants_to_skip
    return (
        f'mmddp_guard: gradient repair is OFF with {obstacle}: unused parameters fail '
        f'or hang as they do unguarded. {logs}.{skip}'
    )


def empty_backward(rank: int, obstacle: str | None) -> GuardError:
    return GuardError(
        f'rank {rank} has no loss with a graph, and gradient repair is off with '
        f'{obstacle}. The other ranks would wait for its gradients. Return a loss that '
        'depends on the outputs on every batch, such as output.sum() * 0.'
    )

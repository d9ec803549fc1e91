"""Says whether a rank that makes no progress is stuck, what it is doing, and what would help."""

from __future__ import annotations

from mmddp_guard.diagnosis import front_ends, places
from mmddp_guard.diagnosis.waits import waits_for_its_gpu
from mmddp_guard.records.schema import Job, Record

# A rank that uses the CPU may be computing, so it gets this many times ``stall_timeout``.
SPIN_FACTOR = 6
_LONGEST_ADVISED = 10**9  # stall_timeout may be infinite


def is_stuck(record: Record, limit: float) -> bool:
    """Return whether the rank has been in one step, or idle, for ``limit`` seconds.

    A rank that works between steps is slow, not stuck.
    """
    seen = record.seen
    return (record.phase.in_step and seen.stage >= limit) or seen.idle >= limit


def loading_seconds(record: Record) -> float:
    """Return for how long the rank has waited for one batch."""
    seen = record.seen
    is_loading = seen.stack.via == 'DataLoader' or seen.activity == 'loading data'
    return min(seen.in_call, seen.waited) if is_loading else 0


def starved_seconds(record: Record) -> float:
    """Return for how long the rank has waited for one batch while no data has moved."""
    return min(loading_seconds(record), max(record.seen.without_io, record.seen.idle))


def has_spun_too_long(record: Record, job: Job) -> bool:
    return max(record.seen.spinning, starved_seconds(record)) >= SPIN_FACTOR * job.stall_timeout


def describe(record: Record, waited: float) -> list[str]:
    seen = record.seen
    if record.has_left:
        return ['has left the job']
    where = f'in {record.phase.name.lower()}' if record.phase.in_step else 'outside a step'
    if seen.stopped:
        doing = 'is stopped, by SIGSTOP or a debugger,'
    elif waits_for_its_gpu(record, max(waited / 3, 1)):
        doing = 'waits for its GPU'
    elif seen.idle >= min(waited, seen.quiet) / 2 > 0:
        doing = 'is idle'
    elif seen.in_call >= max(waited / 2, 1):
        doing = 'is loading one batch'
    else:
        doing = 'is working'
    notes = ', holding the GIL' if seen.holds_gil else ''
    if seen.lock_file:
        notes += f', and waits for the lock file {seen.lock_file}'
    lines = [f'{doing} {where}{notes}', *places.describe_site(seen.stack, callers=4)]
    in_worker = places.describe_site(seen.worker_stack, callers=4)
    return [*lines, "and the loader's worker is", *in_worker] if in_worker else lines


def fix(record: Record, job: Job) -> str:
    seen = record.seen
    seconds = 4 * max(round(min(job.stall_timeout, _LONGEST_ADVISED)), 1)
    longer = front_ends.setting(job.front_end, 'stall_timeout', seconds)
    if seen.lock_file:
        return f'a build that was killed left its lock behind. Delete {seen.lock_file}'
    if seen.stopped:
        return (
            'find what stopped this process: a debugger, `kill -STOP`, or a read from the terminal.'
        )
    if waits_for_its_gpu(record, max(seen.waited / 3, 1)):
        return (
            'a kernel or a collective at or before this line never ends. Rerun with '
            'CUDA_LAUNCH_BLOCKING=1 to get its own line, and look for Xid errors in dmesg.'
        )
    if seen.stack.via == 'DataLoader' and not seen.worker_stack.frames:
        return (
            'the data loader gave no batch. Check the storage, and run with num_workers=0 to see '
            'the line at which the data set blocks.'
        )
    if loading_seconds(record) and seen.idle >= loading_seconds(record) / 2:
        return 'the data set blocks at this line. Check the storage or the lock that it waits for.'
    if loading_seconds(record):
        return (
            'the data set computes, but returns no sample. If it retries until one is valid, it '
            'may reject them all: check that the annotations have the classes that you train. If '
            f'a batch may take this long, {longer}.'
        )
    if record.phase.in_step:
        return f'find what blocks this line. If a step may take this long, {longer}.'
    if seen.spinning >= SPIN_FACTOR * job.stall_timeout:
        return (
            f'for {places.seconds(seen.spinning)} this code has reached no new line and moved no '
            f'data, so look for a loop that never ends. If it only takes long, {longer}.'
        )
    return f'find what this line waits for. If such a wait is expected, {longer}.'


def what_would_stop_it(job: Job) -> str:
    idle, spinning = (places.seconds(n * job.stall_timeout) for n in (1, SPIN_FACTOR))
    return (
        f'The job stops only if that rank is idle or in one step for {idle}, or runs for '
        f'{spinning} without I/O, GPU work or a new line.'
    )

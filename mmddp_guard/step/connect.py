"""Connects a new guard to its peers and to a monitor, and agrees with them on what all can do."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Iterator, NamedTuple, Optional, Sequence

import torch
from torch.distributed import ProcessGroup

from mmddp_guard import backend
from mmddp_guard.comm import connection, rendezvous
from mmddp_guard.comm.channel import Channel, WaitPolicy
from mmddp_guard.comm.rendezvous import START_GOAL, CoordinatorAddress, StoreExchange
from mmddp_guard.options import RUN_VARIABLE, Options
from mmddp_guard.records.schema import RUN_COMMAND, Job, Phase
from mmddp_guard.tracing import startup
from mmddp_guard.tracing.steps import MessageTracer
from mmddp_guard.tracing.tracer import RankTracer
from mmddp_guard.wording import printable


class HostSettings(NamedTuple):
    """Holds what the core needs to know of a framework. ``Host`` explains each field.

    The defaults are those of a plain loop.
    """

    timeout_setting: str = Job({}).timeout_setting
    marks_steps: bool = True
    works_after_backward: bool = False
    front_end: str = Job({}).front_end


class Setup(NamedTuple):
    """Holds what a guard was given."""

    options: Options
    host: HostSettings
    work_dir: str | None
    logger: logging.Logger

    @property
    def front_end(self) -> str:
        """Where the user sets an option. The flags of ``run`` overrule any other place."""
        return RUN_COMMAND if RUN_VARIABLE in os.environ else self.host.front_end


class Peers(NamedTuple):
    """Holds a guard's links to its peers, and what they have agreed on.

    ``alarms`` is a second channel, on which a rank tells that its step has failed.
    """

    channel: Channel
    tracer: RankTracer | None
    skips: bool
    lockstep: bool = False
    alarms: Channel | None = None
    address: str = ''


class _Tracing(NamedTuple):
    has_tracer: bool
    coordinator: Optional[CoordinatorAddress]


class _Wishes(NamedTuple):
    lockstep: bool
    skips: bool


def connect(
    group: ProcessGroup | None,
    policy: WaitPolicy,
    setup: Setup,
    device: torch.device,
    repairs: bool,
) -> Peers:
    """Connect a new guard to its peers and to a monitor.

    Every rank of the group calls this, from the main thread.
    """
    options, ranks = setup.options, () if group is None else backend.group_ranks(group)
    skips = options.on_bad_step == 'skip' and repairs
    if group is None or len(ranks) == 1 or not connection.is_supported():
        startup.end()
        return Peers(Channel({}, policy), None, skips)
    exchange, nodes = startup.waiting_for_guards(ranks, lambda: _meet(ranks, policy))
    address = rendezvous.listening_address(policy.rank, nodes)
    startup.end()
    job = Job(
        rendezvous.node_names(nodes),
        float(options.warn_after),
        float(options.stall_timeout),
        timeout_setting=setup.host.timeout_setting,
        can_skip=repairs and setup.host.marks_steps,
        front_end=setup.front_end,
    )
    with contextlib.ExitStack() as on_error:
        channel = exchange.open_channel('channel', address, nodes)
        on_error.callback(channel.close)
        tracer = _find_or_start_tracer(channel, address, job, setup)
        # A rank without a tracer sees no collective, and the others would wait for it.
        wishes = _Wishes(options.lockstep and bool(tracer), skips and bool(tracer))
        lockstep, skips = map(all, zip(*channel.all_gather('wishes', wishes, START_GOAL).values()))
        if options.lockstep and not lockstep:
            setup.logger.warning(
                'mmddp_guard: lockstep is off: not every rank has it and a monitor.'
            )
        alarms = exchange.open_channel('alarms', address, nodes) if skips else None
        if skips:  # from here on, rank 0's store may go
            channel.all_gather('connected', True, START_GOAL)
        on_error.pop_all()
    if tracer is None:
        return Peers(channel, None, skips)
    tracer.note_earlier_collectives(group, torch.empty(0, device=device))
    if setup.host.works_after_backward:
        tracer.backward.next_phase = Phase.BETWEEN
    lockstep = lockstep and not tracer.has_lockstep
    if lockstep:
        tracer.has_lockstep = True
    channel.tracer = MessageTracer(tracer, exchange.name, ranks, group)
    return Peers(channel, tracer, skips, lockstep, alarms, address)


def _meet(
    ranks: Sequence[int], policy: WaitPolicy
) -> tuple[StoreExchange, dict[int, rendezvous.Node]]:
    store = backend.default_store()
    exchange = StoreExchange(store, ranks, policy)
    return exchange, exchange.meet(rendezvous.this_node(backend.store_host(store)))


def _find_or_start_tracer(
    channel: Channel, address: str, job: Job, setup: Setup
) -> RankTracer | None:
    """Return the process's tracer, starting one if need be.

    Whatever fails here, training goes on.
    """
    rank, in_use, first, link = channel.rank, RankTracer.in_use(), min(job.nodes), None
    if rank == first and in_use is None:
        with _warning_of_failure(rank):
            link = rendezvous.listen_for_monitors(rank, address, len(job.nodes))
    tracing = _Tracing(in_use is not None, None if link is None else link.coordinator)
    everyones = channel.all_gather('tracing', tracing, START_GOAL)
    coordinator = everyones[first].coordinator
    if coordinator is None or any(theirs.has_tracer for theirs in everyones.values()):
        if link is not None:
            link.socket.close()
        return in_use
    with _warning_of_failure(rank):
        link = link or rendezvous.connect_to_coordinator(rank, coordinator)
        return RankTracer(rank, job, link, setup.work_dir, _log_files(setup.logger))
    return None


@contextlib.contextmanager
def _warning_of_failure(rank: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        logging.getLogger('mmddp_guard').warning(
            'mmddp_guard: rank %d has no monitor (%s). Training goes on, but a hang or a crash '
            'may get no verdict.',
            rank,
            printable(str(error)),
        )


def _log_files(logger: logging.Logger | None) -> list[str]:
    """Return the paths of the logger's files.

    The monitor appends to these, since the rank may be dead by the time of the verdict.
    """
    import fcntl

    paths = []
    while logger is not None:
        for handler in getattr(logger, 'handlers', ()):
            if isinstance(handler, logging.FileHandler):
                paths.append(handler.baseFilename)
                # Else the rank's next line would overwrite a warning.
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    flags = fcntl.fcntl(handler.stream, fcntl.F_GETFL)  # type: ignore[arg-type]
                    fcntl.fcntl(handler.stream, fcntl.F_SETFL, flags | os.O_APPEND)  # type: ignore[arg-type]
        logger = logger.parent if getattr(logger, 'propagate', False) else None
    return list(dict.fromkeys(paths))

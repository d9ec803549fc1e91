"""Ties a guard's steps, messages and reductions to the watch on its rank."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Any, Iterator

from mmddp_guard.diagnosis.records import Job
from mmddp_guard.diagnosis.wording import printable
from mmddp_guard.failsafe import failsafe
from mmddp_guard.options import Options
from mmddp_guard.step.audit import Audit, LateAudit, Lockstep
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.rendezvous import Gathering
from mmddp_guard.watch import meeting, startup
from mmddp_guard.watch.gradients import ReducerTraffic
from mmddp_guard.watch.watch import Watch
from mmddp_guard.watch.witness import ChannelWitness

_logger = logging.getLogger('mmddp_guard')

# A process has one watch, which its guards share.
_overseers: list[Oversight] = []


def start_watch(
    rank: int, gathering: Gathering, options: Options, work_dir: Any, logger: logging.Logger
) -> Watch | None:
    """All gathered ranks call this. Whatever fails here, training goes on."""
    startup.end()
    shared = _overseers[0].watch if _overseers else None
    first = min(gathering.nodes)
    own, offer = None, 'watched' if shared else None
    if rank == first and shared is None:
        with _warning_of_failure(rank):
            own = meeting.invite(rank, gathering.address, len(gathering.nodes))
    offers = gathering.board.share('watch', offer if own is None else own.invitation)
    if 'watched' in offers.values() or offers[first] is None:
        if own is not None and own.link is not None:
            own.link.close()
        return shared
    with _warning_of_failure(rank):
        own = own or meeting.attend(rank, meeting.Invitation(*offers[first]))
        job = Job(gathering.nodes, float(options.warn_after), float(options.stall_timeout))
        folder = None if work_dir is None else os.path.abspath(os.fspath(work_dir))
        return Watch(rank, job, own, folder, _log_files(logger))
    return None


@contextlib.contextmanager
def _warning_of_failure(rank: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        _logger.warning(
            'mmddp_guard: rank %d has no monitor (%s). Training goes on, but a hang or a crash '
            'may get no verdict.',
            rank,
            printable(str(error)),
        )


def _log_files(logger: Any) -> list[str]:
    """The monitor appends to these, since the rank may be dead by the time of the verdict."""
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


class Oversight:
    """Without a ``watch`` it records nothing, and still sends the messages that peers expect."""

    def __init__(self, watch: Watch | None, channel: Channel, name: str, group: Any = None) -> None:
        self.watch = watch
        self.audit = Audit(channel)
        self._channel, self._late_audit = channel, LateAudit(channel)
        self._calls_at_reduction: dict[str, int] | None = None
        self._fits = True
        self._traffic: ReducerTraffic | None = None
        self._lockstep: Lockstep | None = None
        if watch is not None:
            _overseers.append(self)
            ranks = sorted([channel.rank, *channel.peers])
            channel.witness = ChannelWitness(watch, name, ranks, group)
            watch.probe.channels.append(channel.severed)
            watch.backwards.listeners.append(self.after_votes)

    def use_lockstep(self) -> None:
        if self.watch is not None and self.watch.recorder.gate is None:
            self._lockstep = self.watch.recorder.gate = Lockstep(self._channel)

    def follow(self, ddp: Any, steps_run: Any) -> None:
        if self.watch is not None:
            self._traffic = ReducerTraffic(self.watch.backwards, ddp, steps_run)
            self.watch.backwards.followed.append(self._traffic)

    # The next six make this a reduction's observer.

    def armed(self) -> None:
        if self._traffic is not None:
            self._traffic.armed = True

    def first_ready(self) -> None:
        if self._traffic is not None:
            self._traffic.begin()

    def all_ready(self) -> None:
        if self._traffic is not None:
            self._traffic.all_ready()

    def before_vote(self) -> None:
        traffic = self._traffic
        self.audit.post(*(({}, '') if traffic is None else (traffic.begin(), traffic.lane)))

    def after_votes(self) -> None:
        self.audit.check()

    def reduced(self) -> None:
        if self._traffic is not None and self.watch is not None:
            self._traffic.end()
            self._calls_at_reduction, self._fits = self.watch.recorder.calls(), True

    @failsafe('collectives that do not fit may go unnoticed', lambda _: False)
    def before_update(self) -> bool:
        """Returns whether every collective since the reduction is known to fit."""
        earlier, self._calls_at_reduction = self._calls_at_reduction, None
        if self.watch is None or earlier is None or earlier == self.watch.recorder.calls():
            return self._fits
        recorder = self.watch.recorder
        late = {n: t for n, t in recorder.tally(keep=True).items() if t.calls != earlier.get(n, 0)}
        checks = [
            self._late_audit.check(lane, recorder.members(lane), late[lane])
            for lane in sorted(late)
        ]
        self._fits = all(checks)
        return self._fits

    def audit_without_reduction(self) -> None:
        """Where no vote follows backward, the tallies travel with the losses."""
        self.audit.post({} if self.watch is None else self.watch.recorder.tally())

    @contextlib.contextmanager
    def recovering(self, step: int) -> Iterator[None]:
        """The calls that bring a failed step to its end are on record, but not compared."""
        if self.watch is None:
            raise RuntimeError('a rank without a watch cannot drop a step')
        recorder, journal = self.watch.recorder, self.watch.journal
        journal.set_recovering(step, True)
        gate, recorder.gate = recorder.gate, None
        self.audit.forget()
        yield
        recorder.skip_unseen()
        recorder.tally()
        if self._lockstep is not None:
            self._lockstep.forget()
        recorder.gate, self._calls_at_reduction = gate, None
        journal.set_recovering(step, False)

    def go_alone(self) -> None:
        """Under ``join()`` the ranks exchange nothing."""
        self.audit = Audit(Channel({}, self._channel.patience))
        if self.watch is not None:
            self.watch.recorder.give_up_order()

    def close(self, at_exit: bool) -> None:
        """The last guard takes the watch with it."""
        watch = self.watch
        if watch is None or self not in _overseers:
            return
        _overseers.remove(self)
        watch.backwards.listeners.remove(self.after_votes)
        if self._traffic is not None:
            watch.backwards.followed.remove(self._traffic)
        if self._lockstep is not None:
            watch.recorder.gate = None
        watch.probe.channels.remove(self._channel.severed)
        self._channel.witness = None
        if at_exit:
            watch.endings.at_exit()
        elif not _overseers:
            watch.close()

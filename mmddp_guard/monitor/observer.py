"""Keeps the record of one rank up to date, from its journal and from outside."""

from __future__ import annotations

import dataclasses
import signal
import time

from mmddp_guard.diagnosis import crash
from mmddp_guard.diagnosis.waits import SETTLED_AFTER, may_be_waiting
from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor import proc
from mmddp_guard.monitor.idleness import Idleness
from mmddp_guard.monitor.proc import FATAL, REQUESTS, STACKS, RankProcess
from mmddp_guard.records import rank_states
from mmddp_guard.records.ring import JournalReader
from mmddp_guard.records.schema import (
    ABORTS,
    INTERRUPTED,
    RAISED,
    Ending,
    Observation,
    Record,
    Site,
)
from mmddp_guard.records.stacks import parse_dump, site_of

# Enough to tell a stack to `explain` if the job is killed later.
_FIRST_STACK_AFTER = 1.0
_STACK_EVERY = 2.0  # keeps `status` up to date
_DUMP_SECONDS = 0.3
_RECENT_ENTRIES = 48


class RankObserver:
    """Keeps one rank's record up to date.

    It counts only the time that ``tick`` is given, so a suspended job does not age.
    """

    def __init__(self, config: m.Config, rank: m.MessageConnection) -> None:
        self.process = RankProcess(config.pid, config.dumps, config.exit_signal)
        self.seen = Observation()
        self._journal = JournalReader(config.journal, config.rank)
        self._config, self._rank, self._job = config, rank, config.job
        self._record: Record | None = None
        self.progress, self._stage = -1, self._journal.stage
        self.timings, self._place = self._journal.timings, self._journal.place
        self._raised_after_sigterm: bool | None = None
        self._idleness, self._is_receiving = Idleness(), False
        self._next_sample = self._next_stack = 0.0
        self._question: tuple[int, float] | None = None  # the progress and the quiet at asking

    def tick(self, seconds: float) -> None:
        self.process.check()
        self._catch_up()
        seen, death = self.seen, self.process.death
        if death is not None:
            if seen.death is None:
                self.seen = seen._replace(death=death, stopped=False, stack=self._last_stack())
            return
        stopped = seen.quiet > 0.2 and proc.is_stopped(self.process.pid)
        if seen.stopped and not stopped:  # resumed, and not to blame for the time before
            self._idleness.clear()
            seen = seen._replace(stage=0, idle=0, without_io=0, spinning=0)
        self.seen = seen._replace(
            quiet=seen.quiet + seconds,
            waited=seen.waited if stopped else seen.waited + seconds,
            stage=seen.stage + seconds,
            in_phase=seen.in_phase + seconds,
            stopped=stopped,
        )
        self._sample()

    def _catch_up(self) -> None:
        progress, stage = self._journal.progress, self._journal.stage
        if progress == self.progress:
            return
        self.progress, self._record = progress, None
        has_left = self._journal.is_urgent
        kept = self.seen if has_left else Observation(death=self.seen.death)
        place = self._journal.place
        self.seen = kept._replace(
            stage=self.seen.stage if stage == self._stage else 0.0,
            in_phase=self.seen.in_phase if place == self._place else 0.0,
        )
        self._stage, self._place, self._is_receiving = stage, place, False
        self._idleness.clear()
        self._next_sample, self._next_stack = (
            0.2,
            min(_FIRST_STACK_AFTER, self._shortest_timeout / 4),
        )

    @property
    def _shortest_timeout(self) -> float:
        return min(self._job.warn_after, self._job.stall_timeout)

    def _sample(self) -> None:
        quiet = self.seen.quiet
        if quiet >= self._next_sample:
            self._next_sample = quiet + min(max(self._shortest_timeout / 16, 0.1), 2)
            usage = proc.usage(
                self.process.pid, self._config.training_thread, [self._config.client_thread]
            )
            if usage is not None:
                idleness = self._idleness
                idleness.add(quiet, usage, self._is_receiving)
                self.seen = self.seen._replace(
                    idle=idleness.idle_seconds(),
                    without_io=idleness.seconds_without_io(),
                    spinning=idleness.spinning_seconds(),
                )
        if quiet >= max(self._next_stack, SETTLED_AFTER):
            self._next_stack = quiet + min(quiet, _STACK_EVERY)
            self.probe(device=False)

    def record(self) -> Record:
        self.process.check()
        self.tick(0)
        if self._record is None:
            self._record = self._journal.read()
            if self._journal.progress != self.progress:  # it moved on while we read
                return dataclasses.replace(self._record, seen=Observation(death=self.seen.death))
        seen = self.seen._replace(signalled_at=self.process.signalled_at())
        ending = self._record.ending
        # It has outlived a SIGTERM, and so saw its loader's workers or its peers end.
        if ending is not None and ending.how == RAISED and self.process.signalled_at('SIGTERM'):
            self._raised_after_sigterm = self._raised_after_sigterm is not False
        elif ending is not None and ending.how == RAISED:
            self._raised_after_sigterm = False
        ending = Ending(INTERRUPTED) if self._raised_after_sigterm else ending
        return dataclasses.replace(self._record, seen=seen, ending=ending)

    def recent_record(self) -> Record:
        """Return the record, with only its newest entries while the rank moves.

        Reading all takes long.
        """
        if self.seen.quiet >= SETTLED_AFTER or self.seen.death or self._journal.is_urgent:
            return self.record()
        return dataclasses.replace(self._journal.read(_RECENT_ENTRIES), seen=self.seen)

    def rank_state(self, step: int) -> bytes:
        descriptor = self._config.rank_states
        return b'' if descriptor is None else rank_states.read(descriptor, step)

    @property
    def steps_run(self) -> int:
        return self._stage[0]

    @property
    def has_left(self) -> bool:
        """Return whether the rank has ended, or has found a fault itself."""
        return self.seen.death is not None or self._journal.is_urgent

    def heartbeat(self) -> m.Heartbeat:
        is_urgent = self.has_left
        in_step = self._stage[1] and not is_urgent
        if not is_urgent and self.seen.quiet < SETTLED_AFTER:
            return m.Heartbeat(in_step)
        record = self.record()
        lanes = record.lanes.values()
        aborts = [(lane.timeout or 0) / 4 for lane in lanes if lane.on_timeout == ABORTS]
        return m.Heartbeat(
            in_step,
            progress=self.progress,
            urgent=is_urgent,
            dead=self.seen.death is not None,
            waiting=may_be_waiting(record) and not self.seen.stopped,
            overdue=self.seen.quiet >= min([self._shortest_timeout / 2, *aborts]),
            failed=is_urgent and self._has_failed(record),
        )

    def _has_failed(self, record: Record) -> bool:
        """Return whether the rank has left by a fault of its own, and not after a SIGTERM."""
        if record.finding or record.objection or self._raised_after_sigterm is False:
            return not crash.has_follow_on_error(record)
        if self.process.signalled_at('SIGTERM') is not None or crash.has_follow_on_error(record):
            return False
        return record.ending is None or record.failure is not None or bool(record.ending.status)

    @property
    def awaits_reply(self) -> bool:
        can_answer = self.seen.death is None and not self.seen.stopped and not self._rank.ended
        return self._question is not None and can_answer and not self.seen.holds_gil

    def probe(self, device: bool) -> None:
        if self._question is None and not self._rank.ended:
            self._question = self.progress, self.seen.waited
            is_long = self.seen.waited >= self._job.stall_timeout
            self._rank.post(m.ProbeRequest(self.progress, device, is_long, self._shortest_timeout))

    def take_reply(self, reply: m.ProbeReply) -> None:
        self._question = None
        self._catch_up()
        if reply.progress != self.progress or self.seen.death is not None:
            return
        # The training thread's wake-ups tell nothing of what a worker receives.
        self._is_receiving = reply.is_receiving and not reply.worker_stack.frames
        device = reply.device
        self._idleness.note_stack(self.seen.quiet, reply.stack, reply.batches)
        if reply.is_receiving:
            self._idleness.note_receiving(self.seen.quiet)
        self.seen = self.seen._replace(
            stack=reply.stack,
            lock_file=reply.lock_file,
            activity=reply.activity,
            severed=reply.severed,
            in_call=reply.in_call,
            nccl_error=reply.nccl_error,
            holds_gil=False,
            worker_stack=reply.worker_stack,
        )
        if device is not None:
            self.seen = self.seen._replace(device_pending=device.pending, device_stuck=device.stuck)
            if device.worked:
                self._idleness.clear()

    def dump_stack(self, is_last_chance: bool) -> None:
        """Get the stack of a rank that does not answer, by a signal that C code handles.

        That is safe only while its frames stand still. The signal goes to our own thread: in the
        rank's it would cut a system call short, and so change the run.
        """
        if (
            self._question is None
            or self._config.stack_signal is None
            or self.seen.death is not None
        ):
            return
        if self.seen.stopped:
            # It must be woken to dump. The signal's handler never returns, so it cannot train on.
            if is_last_chance and self._config.halting_signal is not None:
                self._dump(self._config.training_thread, wake=True)
            return
        progress, asked_at = self._question
        unanswered = self.seen.waited - (asked_at if progress == self.progress else 0)
        is_due = is_last_chance or unanswered >= min(1, self._shortest_timeout / 2)
        if is_due and not self.seen.holds_gil and self._config.client_thread is not None:
            dump = self._dump(self._config.client_thread, wake=False)
            self.seen = self.seen._replace(holds_gil=bool(dump))
            if self.seen.stack.via == 'synchronize' or f' in {m.DEVICE_PROBE}' in dump:
                self.seen = self.seen._replace(device_pending=float(2**20))

    def _dump(self, thread: int | None, wake: bool) -> str:
        process = self.process
        start = size = process.dump_size(STACKS)
        number = (self._config.halting_signal if wake else self._config.stack_signal) or 0
        is_sent = process.send(number, thread)
        if wake:
            if not is_sent:  # the guard was made in a thread that has ended
                process.send(number)
            process.send(signal.SIGCONT)
        deadline = time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.01)
            previous, size = size, process.dump_size(STACKS)
            if start < previous == size:
                break
        if wake:
            process.send(signal.SIGSTOP)
        dump = process.dump(STACKS, start)
        self.seen = self.seen._replace(stack=self._site_in(dump) or self.seen.stack)
        return dump

    def _site_in(self, dump: str) -> Site | None:
        stack = parse_dump(dump, self._config.python_thread)
        return site_of(stack, depth=8) if stack else None

    def _last_stack(self) -> Site:
        sites = (self._site_in(self.process.dump(name)) for name in (FATAL, *REQUESTS))
        return next(filter(None, sites), self.seen.stack)

    def ignores_ctrl_c(self) -> bool:
        """Return whether the rank is still blocked in compiled code where SIGINT reached it."""
        signalled_at = self.process.signalled_at('SIGINT')
        if signalled_at is None or self.seen.stopped or self.seen.death is not None:
            return False
        age = time.time() - signalled_at
        if age < 2 or self.seen.quiet < age - 0.5:
            return False
        same_line = self._site_in(self.process.dump('SIGINT')) == self.seen.stack
        self.probe(device=False)
        is_blocked = may_be_waiting(self.record()) or self.seen.idle >= age
        return age >= 3 and same_line and is_blocked

"""Keeps the record of one rank up to date, from its journal and from outside."""

from __future__ import annotations

import dataclasses
import signal
import time

from mmddp_guard.diagnosis import codec
from mmddp_guard.diagnosis.records import (
    ABORTS,
    INTERRUPTED,
    RAISED,
    Ending,
    Job,
    Observation,
    Record,
    Site,
)
from mmddp_guard.diagnosis.waits import SETTLED_AFTER, may_be_waiting
from mmddp_guard.watch.dumps import FATAL, REQUESTS, STACKS
from mmddp_guard.watch.journal import JournalReader
from mmddp_guard.watch.monitor import proc
from mmddp_guard.watch.monitor.idleness import Idleness
from mmddp_guard.watch.monitor.process import RankProcess
from mmddp_guard.watch.sites import parse_dump, site_of
from mmddp_guard.watch.wire import Message, Wire

# Enough to tell a stack to `explain` if the job is killed later.
_FIRST_STACK_AFTER = 1.0
_STACK_EVERY = 2.0  # keeps `status` up to date
_DUMP_SECONDS = 0.3
_GLIMPSED_ENTRIES = 48


class Lookout:
    """Counts only the time that ``tick`` is given, so a suspended job does not age."""

    def __init__(self, brief: Message, job: Job, rank: Wire) -> None:
        self.process = RankProcess(brief['pid'], brief['dumps'])
        self.seen = Observation()
        self._journal = JournalReader(brief['journal'], brief['rank'])
        self._rank, self._job = rank, job
        self._trainer_in_dumps, self._signal = brief['thread'], brief['signal']
        self._trainer, self._liaison = brief['trainer'], brief['liaison']  # as Linux knows them
        self._record: Record | None = None
        self.progress, self._stage = -1, self._journal.stage
        self.timings, self._place = self._journal.timings, self._journal.place
        self._raised_after_sigterm: bool | None = None
        self._idleness, self._is_receiving = Idleness(), False
        self._halting_signal = brief['halting_signal']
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
            seen = seen._replace(stage=0, idle=0)
        self.seen = seen._replace(
            quiet=seen.quiet + seconds,
            waited=seen.waited + seconds * (not stopped),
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
        has_left = self._journal.calls_for_attention
        kept = self.seen if has_left else Observation(death=self.seen.death)
        place = self._journal.place
        self.seen = kept._replace(
            stage=self.seen.stage * (stage == self._stage),
            in_phase=self.seen.in_phase * (place == self._place),
        )
        self._stage, self._place, self._is_receiving = stage, place, False
        self._idleness.clear()
        self._next_sample, self._next_stack = 0.2, min(_FIRST_STACK_AFTER, self._patience / 4)

    @property
    def _patience(self) -> float:
        return min(self._job.warn_after, self._job.stall_timeout)

    def _sample(self) -> None:
        quiet = self.seen.quiet
        if quiet >= self._next_sample:
            self._next_sample = quiet + min(max(self._patience / 16, 0.1), 2)
            usage = proc.usage(self.process.pid, self._trainer, [self._liaison])
            if usage is not None:
                self._idleness.add(quiet, usage, self._is_receiving)
                self.seen = self.seen._replace(idle=self._idleness.seconds())
        if quiet >= max(self._next_stack, SETTLED_AFTER):
            self._next_stack = quiet + min(quiet, _STACK_EVERY)
            self.ask(device=False)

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

    def glimpse(self) -> Record:
        """The record, but only its newest entries while the rank moves. Reading all takes long."""
        if self.seen.quiet >= SETTLED_AFTER or self.seen.death or self._journal.calls_for_attention:
            return self.record()
        return dataclasses.replace(self._journal.read(_GLIMPSED_ENTRIES), seen=self.seen)

    def pulse(self) -> Message:
        """Enough for the leader to know when to ask for the record."""
        attention = self.seen.death is not None or self._journal.calls_for_attention
        pulse: Message = {'type': 'pulse', 'in_step': self._stage[1] and not attention}
        if attention or self.seen.quiet >= SETTLED_AFTER:
            record = self.record()
            lanes = record.lanes.values()
            aborts = [(lane.timeout or 0) / 4 for lane in lanes if lane.on_timeout == ABORTS]
            pulse.update(
                progress=self.progress,
                attention=attention,
                dead=self.seen.death is not None,
                waiting=may_be_waiting(record) and not self.seen.stopped,
                overdue=self.seen.waited >= min([self._patience / 2, *aborts]),
            )
        return pulse

    @property
    def awaits_answer(self) -> bool:
        can_answer = self.seen.death is None and not self.seen.stopped and not self._rank.ended
        return self._question is not None and can_answer and not self.seen.holds_gil

    def ask(self, device: bool) -> None:
        if self._question is None and not self._rank.ended:
            self._question = self.progress, self.seen.waited
            question = {'id': self.progress, 'device': device, 'patience': self._patience}
            is_long = self.seen.waited >= self._job.stall_timeout
            self._rank.send({'type': 'probe', 'all_streams': is_long, **question})

    def take_answer(self, answer: Message) -> None:
        self._question = None
        self._catch_up()
        if answer['id'] == self.progress and self.seen.death is None:
            self._is_receiving = answer['receives']
            if answer.get('device_worked'):
                self._idleness.clear()
            self.seen = self.seen._replace(
                stack=codec.site(answer['stack']),
                lock_file=answer['lock_file'],
                activity=answer['activity'],
                severed=tuple(answer['severed']),
                device_pending=answer.get('device_pending', self.seen.device_pending),
                device_stuck=answer.get('device_stuck', self.seen.device_stuck),
                in_call=answer['in_call'],
                nccl_error=answer.get('nccl_error', ''),
                holds_gil=False,
            )

    def insist(self, before_the_end: bool) -> None:
        """Get the stack of a rank that does not answer, by a signal that C code handles.

        That is safe only while its frames stand still. The signal goes to our own thread: in the
        rank's it would cut a system call short, and so change the run.
        """
        if self._question is None or self._signal is None or self.seen.death is not None:
            return
        if self.seen.stopped:
            # It must be woken to dump. The signal's handler never returns, so it cannot train on.
            if before_the_end and self._halting_signal is not None:
                self._dump(self._trainer, wake=True)
            return
        progress, asked_at = self._question
        unanswered = self.seen.waited - (asked_at if progress == self.progress else 0)
        is_due = before_the_end or unanswered >= min(1, self._patience / 2)
        if is_due and not self.seen.holds_gil and self._liaison is not None:
            dump = self._dump(self._liaison, wake=False)
            self.seen = self.seen._replace(holds_gil=bool(dump))
            if self.seen.stack.via == 'synchronize' or ' in _device_pending' in dump:
                self.seen = self.seen._replace(device_pending=float(2**20))

    def _dump(self, thread: int | None, wake: bool) -> str:
        process = self.process
        start = size = process.dump_size(STACKS)
        number = self._halting_signal if wake else self._signal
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
        stack = parse_dump(dump, self._trainer_in_dumps)
        return site_of(stack, depth=8) if stack else None

    def _last_stack(self) -> Site:
        sites = (self._site_in(self.process.dump(name)) for name in (FATAL, *REQUESTS))
        return next(filter(None, sites), self.seen.stack)

    def ignores_ctrl_c(self) -> bool:
        """Whether it is still on the line at which SIGINT reached it, blocked in compiled code."""
        signalled_at = self.process.signalled_at('SIGINT')
        if signalled_at is None or self.seen.stopped or self.seen.death is not None:
            return False
        age = time.time() - signalled_at
        if age < 2 or self.seen.quiet < age - 0.5:
            return False
        same_line = self._site_in(self.process.dump('SIGINT')) == self.seen.stack
        self.ask(device=False)
        is_blocked = may_be_waiting(self.record()) or self.seen.idle >= age
        return age >= 3 and same_line and is_blocked

"""One rank under watch: its journal, its monitor, and how it leaves."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any, Callable, Sequence

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import codec
from mmddp_guard.diagnosis.records import (
    BUFFERS,
    CLOSED,
    FINISHED,
    RAISED,
    Batch,
    Call,
    Ending,
    Finding,
    Job,
    Phase,
    State,
)
from mmddp_guard.errors import DisagreementError, GuardError
from mmddp_guard.patching import Patches
from mmddp_guard.watch import facts
from mmddp_guard.watch.dumps import Dumps
from mmddp_guard.watch.endings import Endings
from mmddp_guard.watch.failures import Failures
from mmddp_guard.watch.gradients import Backwards
from mmddp_guard.watch.journal import JournalWriter, Note
from mmddp_guard.watch.liaison import Liaison
from mmddp_guard.watch.meeting import Meeting
from mmddp_guard.watch.probe import Probe
from mmddp_guard.watch.recorder import Recorder
from mmddp_guard.watch.wire import Message

# Far beyond the second that a verdict takes. It only keeps a frozen monitor from holding a rank.
_VERDICT_SECONDS = 20


class Watch:
    """Raises ``OSError`` if there is no memory for the journal, or no process for the monitor.

    Args:
        work_dir: None puts the records in a temporary folder, kept only if a message names it.
        log_files: The host's, to which warnings and the verdict are added.
    """

    def __init__(
        self,
        rank: int,
        job: Job,
        meeting: Meeting,
        work_dir: str | None = None,
        log_files: Sequence[str] = (),
    ) -> None:
        self.journal = JournalWriter()
        self._failures = Failures(self.journal)
        self.recorder = Recorder(self.journal, self._failures, rank)
        self.backwards = Backwards(self.recorder, sorted(job.nodes))
        self.probe = Probe(self.recorder)
        self.endings = Endings(self._failures, self.leave, lambda: self._liaison.stopping)
        self.patches = Patches()
        self._job, self._pid = job, os.getpid()
        self._has_left = False
        self._open_steps = 0
        self.run = meeting.invitation.run
        self.rescuers: list[Callable[[Message], Message]] = []

        self.recorder.extends_timeouts = not job.starting
        self.timeout_setting, self.can_skip = job.timeout_setting, job.can_skip
        self._dumps = Dumps(with_endings=not job.starting, may_save=work_dir is not None)
        brief = {
            **meeting.invitation._asdict(),
            'rank': rank,
            'pid': self._pid,
            'thread': threading.get_ident(),
            'job': codec.plain(job),
            'journal': self.journal.descriptor,
            'dumps': self._dumps.files,
            'signal': self._dumps.signal,
            'halting_signal': self._dumps.halting_signal,
            'defers_sigterm': self._dumps.defers_sigterm,
            'link': None if meeting.link is None else meeting.link.fileno(),
            'work_dir': work_dir,
            'log_files': list(log_files),
            'facts': facts.of_this_rank(),
        }
        descriptors = [self.journal.descriptor, *self._dumps.files.values()]
        descriptors += [] if meeting.link is None else [meeting.link.fileno()]
        try:
            self._liaison = Liaison(
                brief,
                descriptors,
                self.probe,
                self._rescue,
                self._dumps.allow_sigterm,
                self.recorder.restore_timeouts,
            )
        except BaseException:
            self._dumps.close()
            raise
        finally:
            os.close(self.journal.descriptor)
            if meeting.link is not None:
                meeting.link.close()
        _watches.append(self)
        self.recorder.install(self.patches)
        if not job.starting:
            self.backwards.install(self.patches)
            self.endings.install(self.patches)
            torch_compat.intercept_shutdown(self.patches, self.close)

    def set_timeout_setting(self, name: str) -> None:
        self.timeout_setting = name
        self._liaison.send({'type': 'job', 'changes': {'timeout_setting': name}})

    def rule_out_skipping(self) -> None:
        self.can_skip = False
        self._liaison.send({'type': 'job', 'changes': {'can_skip': False}})

    def note_earlier_collectives(self, group: Any, tensor: Any) -> None:
        """Those from before this watch may still be on the GPU, and hang the first step."""
        self.recorder.track_of(group)
        track = self.recorder.track('before the guard', sorted(self._job.nodes), group)
        if track is not None:
            ticket = self.recorder.enter(
                track, self.recorder.known(Call(BUFFERS)), State.WAITING, tensor
            )
            self.recorder.finish(ticket)

    def begin_step(self, batch: Batch) -> None:
        """The steps of several guards may nest. The outermost counts."""
        self._open_steps += 1
        if self._open_steps == 1:
            self.recorder.trainer = threading.get_ident()
            self.recorder.let_go()
            self.recorder.sums.forget()
            self.probe.forget()
            self._failures.begin_step()
            self.endings.begin_step()
            self.journal.write_batch(batch)
            self.journal.begin_step(batch.step)

    def describe_batch(self, batch: Batch) -> None:
        self.journal.write_batch(batch._replace(step=self.journal.step))

    def end_step(self, error: BaseException | None) -> None:
        self._open_steps -= 1
        if isinstance(error, Exception) and not self._has_left:
            self._failures.note(error, ends_step=True)
            for traffic in self.backwards.followed:
                traffic.fail()
        elif isinstance(error, SystemExit):
            self.endings.note_exit_from_step(error)
        if not self._open_steps:
            self.journal.enter(Phase.BETWEEN)

    def report(self, error: GuardError) -> None:
        """The ranks cannot go on together. Returns once the verdict is out."""
        if isinstance(error, DisagreementError):
            self.journal.write(Note.OBJECTION, error.reason)
        else:
            self._failures.note(error)
        self._liaison.will_raise = True
        if not self._has_left and not self._liaison.stopping:
            if not isinstance(error, DisagreementError):
                self._declare(Ending(RAISED))
            self._liaison.await_answer(_VERDICT_SECONDS)
        self._liaison.will_raise = False

    def submit(self, finding: Finding) -> bool:
        """Have the monitors publish this rank's own verdict. Returns whether they did."""
        if self._has_left:
            return False
        paragraphs = [[line[:300] for line in lines[:40]] for lines in finding.paragraphs]
        self.journal.write(Note.FINDING, finding._replace(paragraphs=paragraphs))
        self._liaison.will_raise = True
        self._liaison.await_answer(_VERDICT_SECONDS)
        self._liaison.will_raise = False
        return self._liaison.stopping

    def _rescue(self, question: Message) -> Message:
        """Of several guards' models, one alone would not resume the run."""
        if len(self.rescuers) == 1:
            return self.rescuers[0](question)
        return {'type': 'offered', 'offer': None}

    def leave(self, ending: Ending) -> None:
        """Stays until it is known that no rank misses this one. A verdict ends the process."""
        if os.getpid() != self._pid:
            return
        if not self._has_left and ending.how in (CLOSED, FINISHED) and not self._failures.has_noted:
            self._await_the_gpu()
        if not self._has_left and not self._liaison.stopping:
            self._declare(ending)
            self._liaison.await_answer(_VERDICT_SECONDS)
        if self._liaison.stopping:
            self._liaison.await_answer(_VERDICT_SECONDS)  # this rank may be the one that saves
        if self._liaison.stopping and ending.how != CLOSED:
            self._liaison.exit()
        if not self._liaison.stopping:
            self._dismantle()

    def _await_the_gpu(self) -> None:
        """A collective keeps the lifted timeout that it was launched with, so we see it out."""
        recorder, liaison = self.recorder, self._liaison
        with contextlib.suppress(RuntimeError):  # a broken context
            streams = list(recorder.streams.values()) if recorder.extends_timeouts else []
            events = [torch_compat.mark_stream(stream.device, stream) for stream in streams]
            while (
                recorder.extends_timeouts
                and not liaison.stopping
                and not all(e.query() for e in events)
            ):
                time.sleep(0.002)

    def exit_during_start_up(self, error: BaseException) -> None:
        """The monitor stays, in case that another rank waits for this one."""
        self._failures.note(error)
        self._declare(Ending(RAISED))

    def close(self) -> None:
        if self._job.starting:
            self._dismantle()
        else:
            self.endings.at_close()

    def _declare(self, ending: Ending) -> None:
        self._has_left, self.recorder.active = True, False
        if ending.how == FINISHED and not self._open_steps:
            self._failures.forget()
        self.journal.write(Note.ENDING, ending)

    def _dismantle(self) -> None:
        if self not in _watches:
            return
        _watches.remove(self)
        self.recorder.active = False
        self.recorder.restore_timeouts()
        self.recorder.sums.forget()
        self.recorder.ends = None
        self.probe.forget()
        self.patches.undo()
        self._liaison.finish(quit_now=self._job.starting)
        self._dumps.close()

    def _abandon_in_child(self) -> None:
        self.recorder.active = False
        self._liaison.abandon_in_child()
        self._dumps.close()
        self.patches.undo()


_watches: list[Watch] = []


def _abandon_in_child() -> None:
    while _watches:
        _watches.pop()._abandon_in_child()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_abandon_in_child)

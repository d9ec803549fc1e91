"""Traces one rank: its journal, its monitor, and how it leaves."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import threading
import time
from typing import Callable, Sequence

import torch
import torch.distributed as dist

from mmddp_guard import backend
from mmddp_guard.backend import worker_deaths
from mmddp_guard.backend.events import Order, TorchEvents
from mmddp_guard.comm.channel import Channel
from mmddp_guard.comm.rendezvous import MonitorLink
from mmddp_guard.errors import DisagreementError, GuardError, failsafe
from mmddp_guard.monitor import messages as m
from mmddp_guard.patching import Patches
from mmddp_guard.records.rank_states import RankStateWriter
from mmddp_guard.records.ring import JournalWriter, Note
from mmddp_guard.records.schema import (
    BUFFERS,
    CLOSED,
    FINISHED,
    RAISED,
    Batch,
    Call,
    Ending,
    Finding,
    Job,
    Objection,
    Phase,
    SaveOffer,
    State,
)
from mmddp_guard.tracing import workers
from mmddp_guard.tracing.client import MonitorClient, Probe
from mmddp_guard.tracing.exits import ExceptionLog, ExitHooks
from mmddp_guard.tracing.recorder import Recorder
from mmddp_guard.tracing.signals import StackDumps
from mmddp_guard.tracing.sigterm import SigtermHandler
from mmddp_guard.tracing.steps import BackwardTracer, StepTracer

Saver = Callable[['m.OfferRequest | m.SaveRequest | m.Resume'], 'm.Offered | m.Saved']
_SEVERAL = 'several guarded models are trained, and one alone would not resume the run'

_PACKAGES = ('torch', 'mmcv', 'mmengine', 'mmdet', 'mmseg', 'mmrotate', 'transformers')
_SETTINGS = ('NCCL_', 'TORCH_NCCL_', 'GLOO_', 'CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS')


class RankTracer:
    """Traces one rank. A process has one tracer, which its guards share.

    Raises ``OSError`` if there is no memory for the journal, or no process for the monitor.

    Args:
        work_dir: None puts the records in a temporary folder, kept only if a message names it.
        log_files: The host's, to which warnings and the verdict are added.

    Attributes:
        is_kept: It stays when its last guard leaves, for the next one.
        has_lockstep: One of the guards compares each collective. A second need not.
    """

    def __init__(
        self,
        rank: int,
        job: Job,
        link: MonitorLink,
        work_dir: str | None = None,
        log_files: Sequence[str] = (),
    ) -> None:
        self.job, self.run, self.has_lockstep = job, link.coordinator.run, False
        self.is_kept = False
        self._guards: list[StepTracer] = []
        self._channels: dict[StepTracer, Channel] = {}
        self._savers: dict[StepTracer, Saver] = {}
        self._pid, self._has_left, self._open_steps = os.getpid(), False, 0
        self._patches = Patches()
        self.journal = JournalWriter()
        self._rank_states = RankStateWriter()
        self._failures = ExceptionLog(self.journal)
        self.recorder: Recorder = Recorder(self.journal, self._failures, rank)
        self.recorder.extends_timeouts = not job.starting
        self.backward = BackwardTracer(self.recorder, sorted(job.nodes), self._guards)
        self._probe = Probe(self.recorder)
        self._exits = ExitHooks(self._failures, self.leave, self._is_ending)
        self._dumps = dumps = StackDumps(not job.starting)
        self._sigterm = None if job.starting else SigtermHandler(dumps.files['SIGTERM'])
        config = m.Config(
            rank=rank,
            pid=self._pid,
            job=job,
            run=self.run,
            coordinator=link.coordinator.rank,
            token=link.coordinator.endpoint.token,
            link=link.socket.fileno(),
            journal=self.journal.descriptor,
            dumps=dumps.files,
            python_thread=threading.get_ident(),
            stack_signal=dumps.signal,
            halting_signal=dumps.halting_signal,
            defers_sigterm=self._sigterm is not None and self._sigterm.defers,
            work_dir=work_dir,
            log_files=tuple(log_files),
            facts=_facts_of_this_rank(),
            exit_signal=dumps.exit_signal,
            rank_states=self._rank_states.descriptor,
        )
        try:
            self._client = MonitorClient(config, self)
        except BaseException:
            self._close_signals()
            self._rank_states.close()
            raise
        finally:
            os.close(self.journal.descriptor)
            link.socket.close()
        _tracers.append(self)
        self._patches.on_undo(self._rank_states.close)
        self.recorder.install(self._patches)
        workers.install(self._patches)
        if self._sigterm is not None:
            worker_deaths.excuse_sigterm(self._patches, self._sigterm.comes_soon)
        if not job.starting:
            self.backward.install(self._patches)
            self._exits.install(self._patches)
            TorchEvents.next_batch.listen(self._patches, Order.TRACER, self._probe.count_batch)
            TorchEvents.shutdown.listen(self._patches, Order.TRACER, lambda _: self.close())

    @staticmethod
    def in_use() -> RankTracer | None:
        return next((tracer for tracer in _tracers if tracer._guards or tracer.is_kept), None)

    @staticmethod
    def end_if_unused(at_exit: bool) -> None:
        """End a tracer that was kept for a guard that has not come."""
        tracer = RankTracer.in_use()
        if tracer is not None and not tracer._guards:
            tracer.is_kept = False
            tracer._end(at_exit)

    def _end(self, at_exit: bool) -> None:
        if at_exit:
            self._exits.at_exit()
        elif not (self._guards or self.is_kept):
            self.close()

    def attach(self, guard: StepTracer, channel: Channel, saver: Saver) -> None:
        self.is_kept = False
        self._guards.append(guard)
        self._channels[guard] = channel
        self._savers[guard] = saver

    def detach(self, guard: StepTracer, at_exit: bool) -> None:
        """Remove a guard from the tracer.

        The last guard takes the tracer with it. Until then it may be the one that saves.
        """
        self._guards.remove(guard)
        del self._channels[guard]
        try:
            self._end(at_exit)
        finally:
            del self._savers[guard]

    def note_earlier_collectives(self, group: dist.ProcessGroup, tensor: torch.Tensor) -> None:
        """Record a wait for the collectives from before this tracer.

        They may still be on the GPU, and hang the first step.
        """
        self.recorder.lane_of(group)
        lane = self.recorder.lane('before the guard', sorted(self.job.nodes), group)
        if lane is not None:
            entry = self.recorder.enter(
                lane, self.recorder.known(Call(BUFFERS)), State.WAITING, tensor
            )
            self.recorder.finish(entry)

    def begin_step(self, batch: Batch) -> None:
        """Record the start of a step.

        The steps of several guards may nest. The outermost counts.
        """
        self._open_steps += 1
        if self._open_steps == 1:
            self.recorder.training_thread = threading.get_ident()
            self.recorder.release_work()
            self.recorder.all_reduces.begin_step(batch.step)
            self._probe.forget()
            self._failures.begin_step()
            self._exits.begin_step()
            self.journal.write_batch(batch)
            self.journal.begin_step(batch.step)
            if self._sigterm is not None and self._sigterm.follow_program():
                self._client.tell(m.HandlerChanged(self._sigterm.defers))

    def pause_if_asked(self, step: int) -> None:
        """Wait at the beginning of this step, if the job is to be saved there after a SIGTERM."""
        self._client.gate.pass_through(step)

    def note_unfinished(self, path: str) -> None:
        """Have the monitor remove this file if the rank dies."""
        self._client.tell(m.Writing(path))

    def end_step(self, error: BaseException | None) -> None:
        self._open_steps -= 1
        if isinstance(error, Exception) and not self._has_left:
            self._failures.note(error, ends_step=True)
            for guard in self._guards:
                guard.fail_reduction()
        elif isinstance(error, SystemExit):
            self._exits.note_exit_from_step(error)
        if not self._open_steps:
            self.journal.enter(Phase.BETWEEN)

    def keep_rank_state(self, step: int, data: bytes) -> None:
        """Keep this rank's own state after ``step`` for a checkpoint, even if the rank is killed.

        The last three steps are kept. More than 2 MiB is not.
        """
        self._rank_states.keep(step, data)

    def report(self, error: GuardError) -> None:
        """Report that the ranks cannot go on together, and return once the verdict is out."""
        if isinstance(error, DisagreementError):
            self.journal.write(Note.OBJECTION, Objection(error.reason, error.fix))
        else:
            self._failures.note(error)
        self._client.will_raise = True
        if not self._has_left and not self._client.stopping:
            if not isinstance(error, DisagreementError):
                self._declare(Ending(RAISED))
            self._client.await_answer()
        self._client.will_raise = False

    def submit(self, finding: Finding) -> bool:
        """Have the monitors publish this rank's own verdict. Returns whether they did."""
        if self._has_left:
            return False
        paragraphs = [[line[:300] for line in lines[:40]] for lines in finding.paragraphs]
        self.journal.write(Note.FINDING, finding._replace(paragraphs=paragraphs))
        self._client.will_raise = True
        self._client.await_answer()
        self._client.will_raise = False
        return self._client.stopping

    # The next six answer the monitor, on the client's threads.

    def probe(self, request: m.ProbeRequest) -> m.ProbeReply:
        channels = list(self._channels.values())
        return self._probe.answer(
            request, {peer for channel in channels for peer in channel.severed()}
        )

    def save(self, request: m.OfferRequest | m.SaveRequest) -> m.Offered | m.Saved:
        """Pass a checkpoint request to the one guard whose model is trained."""
        savers = dict(self._savers)
        trained = [saver for guard, saver in savers.items() if guard.has_updates]
        if savers and len(trained) <= 1:
            return [*trained, *savers.values()][0](request)
        return m.Offered(SaveOffer(obstacle=_SEVERAL if savers else 'the guard had been closed'))

    def resume(self) -> None:
        for saver in list(self._savers.values()):
            saver(m.Resume())

    def has_pending_sigterm(self) -> bool:
        return self._sigterm is not None and self._sigterm.is_pending

    def allow_sigterm(self) -> None:
        if self._sigterm is not None:
            self._sigterm.allow()

    def on_monitor_end(self) -> None:
        self.allow_sigterm()
        self.recorder.restore_timeouts()

    def _is_ending(self) -> bool:
        return self._client.stopping or self.has_pending_sigterm()

    @failsafe('a crash may get no verdict', lambda self, _: self._uninstall())
    def leave(self, ending: Ending) -> None:
        """Declare how this rank ends, and wait until it is known that no rank misses it.

        A verdict ends the process.
        """
        if os.getpid() != self._pid:
            return
        if not self._has_left and ending.how in (CLOSED, FINISHED) and not self._failures.has_noted:
            self._await_the_gpu()
        if not self._has_left and not self._client.stopping:
            self._declare(ending)
            self._client.await_answer()
        if self._client.stopping:
            self._client.await_answer()  # this rank may be the one that saves
        if self._client.stopping and ending.how != CLOSED:
            self._client.exit()
        if not self._client.stopping:
            self._uninstall()

    def _await_the_gpu(self) -> None:
        """Wait for the queued collectives, which keep the extended timeout of their launch."""
        recorder, client = self.recorder, self._client
        with contextlib.suppress(RuntimeError):  # a broken context
            streams = list(recorder.streams.values()) if recorder.extends_timeouts else []
            marks = (backend.accelerator_of(s.device).record_event(s) for s in streams if s)
            events = list(filter(None, marks))
            while (
                recorder.extends_timeouts
                and not client.stopping
                and not all(e.query() for e in events)
            ):
                time.sleep(0.002)

    def exit_during_start_up(self, error: BaseException) -> None:
        """Record that this rank has raised during start-up.

        The monitor stays, in case that another rank waits for this one.
        """
        self._failures.note(error)
        self._declare(Ending(RAISED))

    def close(self) -> None:
        if self.job.starting:
            self._uninstall()
        else:
            self._exits.at_close()

    def _declare(self, ending: Ending) -> None:
        self._has_left, self.recorder.active = True, False
        if ending.how == FINISHED and not self._open_steps:
            self._failures.forget()
        self.journal.write(Note.ENDING, ending)

    def _uninstall(self) -> None:
        if self not in _tracers:
            return
        _tracers.remove(self)
        self.recorder.active = False
        self.recorder.restore_timeouts()
        self.recorder.all_reduces.forget()
        self.recorder.ends = None
        self._probe.forget()
        self._patches.undo()
        self._client.finish(quit_now=self.job.starting)
        self._close_signals()

    def _close_signals(self) -> None:
        if self._sigterm is not None:
            self._sigterm.close()
        self._dumps.close()

    def _abandon_in_child(self) -> None:
        self.recorder.active = False
        self._client.abandon_in_child()
        self._close_signals()
        self._patches.undo()


_tracers: list[RankTracer] = []


def _abandon_in_child() -> None:
    while _tracers:
        _tracers.pop()._abandon_in_child()


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_abandon_in_child)


def _facts_of_this_rank() -> dict[str, str]:
    facts = {'Python': platform.python_version(), 'kernel': platform.release()}
    facts['CPU cores'] = str(os.cpu_count())
    for name in filter(sys.modules.get, _PACKAGES):
        facts[name] = str(getattr(sys.modules[name], '__version__', ''))
    with contextlib.suppress(Exception):
        facts['backend'] = str(dist.get_backend())
        facts.update(backend.device_facts())
    settings = sorted(name for name in os.environ if name.startswith(_SETTINGS))
    return {**facts, **{name: os.environ[name][:200] for name in settings[:50]}}

"""Builds the parts of one guard, connects them, and takes them apart again."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Sequence

from torch import nn
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import RepairOff, attribution
from mmddp_guard.backend.events import Order, TorchEvents
from mmddp_guard.checkpoint.abort import CollectiveAborter
from mmddp_guard.checkpoint.capture import Capturer
from mmddp_guard.checkpoint.format import CheckpointFormat, PlainCheckpoints
from mmddp_guard.checkpoint.progress import HistoryWriter
from mmddp_guard.checkpoint.rank_state import RankStateKeeper
from mmddp_guard.checkpoint.saver import EmergencySaver
from mmddp_guard.checks import CHECKS
from mmddp_guard.checks.base import CheckContext
from mmddp_guard.comm.channel import WaitPolicy
from mmddp_guard.errors import GuardError
from mmddp_guard.patching import Patches
from mmddp_guard.records.history import History
from mmddp_guard.state import Updates, Weights
from mmddp_guard.step.batches import BatchTracker
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.bugs import BugHandler
from mmddp_guard.step.collectives import CollectiveCheck
from mmddp_guard.step.comparisons import Comparisons
from mmddp_guard.step.connect import Setup, connect
from mmddp_guard.step.controller import StepController, StepParts
from mmddp_guard.step.drop.dropper import Dropper, StepDropper
from mmddp_guard.step.listener import Listener, Listeners
from mmddp_guard.step.losses import LossExchange
from mmddp_guard.step.modes import ModeWatcher
from mmddp_guard.step.record import Progress
from mmddp_guard.step.reporting import Reporter
from mmddp_guard.step.reports import ReportExchange
from mmddp_guard.step.routine import RepairLog, SpoiltStatistics
from mmddp_guard.step.saves import SaveWatcher
from mmddp_guard.step.stop import Stopper
from mmddp_guard.step.sync.base import SyncContext
from mmddp_guard.step.sync.choice import choose_sync, why_repair_is_off
from mmddp_guard.step.update import UpdateGate
from mmddp_guard.tracing.steps import StepTracer

_LAST_STEP_SECONDS = 10
_IN_A_GRAPH = (
    'mmddp_guard: a backward or an update was captured in a CUDA graph. It is left as it is, so '
    'its replays are not guarded: nothing in them is repaired or checked for NaN.'
)


class Assembly:
    """The parts of one guard. Every rank of the model's group makes one, at the same point.

    Args:
        host_listeners: They get each event first.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        setup: Setup,
        checkpoint_format: CheckpointFormat | None,
        host_listeners: Sequence[Listener],
    ) -> None:
        backend.hide_from_compiler()
        wrapper, optimizers = backend.uncompiled(model), []  # type: ignore[var-annotated]
        weights, progress = Weights(wrapper, optimizers), Progress()
        reporter, group = Reporter(setup, progress, wrapper), backend.group_of(wrapper)
        ranks, rank = backend.ranks_and_own_rank(group)
        repair_off = why_repair_is_off(wrapper, len(ranks))
        policy = WaitPolicy(
            rank,
            setup.options.warn_after,
            getattr(backend.group_timeout(group), 'seconds', None),
            functools.partial(backend.is_timeout_extended, group),
        )
        weights.accelerator.prepare_for_questions()
        peers = self._peers = connect(group, policy, setup, weights.device, repair_off is None)
        channel, trace = peers.channel, StepTracer(peers.tracer)
        stopper = Stopper(rank, peers.tracer, setup, progress, can_skip=repair_off is None)
        bugs = BugHandler(channel, reporter)
        self.listeners = Listeners(reporter, stopper, bugs)
        context = self.context = SyncContext(
            weights,
            Updates(weights, optimizers, optimizer),
            progress,
            channel,
            trace,
            CollectiveCheck(channel, trace.recorder),
            LossExchange(
                channel, functools.partial(self.listeners.emit, Listener.on_logged_values)
            ),
            reporter,
            stopper,
            bugs,
            Patches(),
        )
        self._history = History(setup.work_dir, stopper.run, rank)
        self._buffers = BufferCopier(weights.module, may_drop=peers.skips)
        saving = checkpoint_format or PlainCheckpoints(weights.module, context.updates)
        capturer = Capturer(context, setup.work_dir, self._buffers, saving.recipe)
        aborter = CollectiveAborter(context, setup.options.on_bad_step)
        self._saver = EmergencySaver(
            context, setup, self._buffers, saving, capturer, aborter, peers.address
        )
        if peers.tracer is not None:
            peers.tracer.attach(trace, channel, self._saver.answer)
        try:
            self.listeners.add(host_listeners)
            self._build_step(setup, repair_off)
            self.listeners.add([capturer, aborter, self._saver])
            self.listeners.add([HistoryWriter(context, self._history)])
            if saving.keeps_rank_state:
                saving.keeper = RankStateKeeper(context, peers.tracer, self._buffers)
                self.listeners.add([saving.keeper])
            self._subscribe()
            context.updates.follow(optimizer)
            reporter.start_clock(trace.recorder)
            # Where steps are inferred, a framework's own guard may yet take over.
            if setup.host.marks_steps or repair_off is RepairOff.UNKNOWN_TORCH:
                reporter.announce(repair_off, self.controller.on_bad_step)
        except BaseException:
            context.patches.undo()
            self._disconnect(at_exit=False, seconds=0)
            raise

    def _build_step(self, setup: Setup, repair_off: RepairOff | None) -> None:
        context, buffers, listeners = self.context, self._buffers, self.listeners
        weights, updates, progress, channel = context[:4]
        options, marks_steps, skips = setup.options, setup.host.marks_steps, self._peers.skips
        updates.has_other_scaler = repair_off is RepairOff.DEEPSPEED or hasattr(
            updates.given_optimizer, '_amp_stash'
        )
        self.batches = BatchTracker(context.trace, context.patches)
        self._dropper = (
            StepDropper(context, self._peers, buffers, marks_steps) if skips else Dropper()
        )
        self._reports = ReportExchange(
            weights, updates, channel, context.losses, context.stopper, options.on_bad_step
        )
        parts = StepParts(
            context,
            choose_sync(context, repair_off, may_drop=skips),
            self._dropper,
            self._reports,
            self.batches,
            buffers,
            listeners,
            options.on_bad_step,
            marks_steps,
        )
        controller = self.controller = StepController(parts)
        self._modes = ModeWatcher(context, controller)
        self.comparisons = Comparisons(context, listeners, options.drift_interval, marks_steps)
        checked = CheckContext(
            options,
            marks_steps,
            weights,
            updates,
            progress,
            channel,
            context.trace.recorder,
            context.patches,
            self._history,
        )
        listeners.add([RepairLog(context, controller), SpoiltStatistics(context, buffers)])
        listeners.add([*(check(checked) for check in CHECKS), self.comparisons])

    def _subscribe(self) -> None:
        context, controller, patches = self.context, self.controller, self.context.patches
        controller.sync.install(controller)
        attribution.install(patches)
        TorchEvents.backward.subscribe(patches, Order.STEP, controller.on_backward)
        UpdateGate(*context[:3], context.reporter, controller, patches)
        SaveWatcher(context, self.listeners)
        TorchEvents.training_captured.listen(patches, Order.STEP, self._mention_cuda_graph)
        for event in (TorchEvents.collective, TorchEvents.ddp_broadcast):
            event.listen(patches, Order.STEP, context.bugs.contain(self._before_collective))
        if self._peers.lockstep and context.trace.recorder is not None:
            compare = context.bugs.contain(context.collectives.compare_launch)
            context.trace.recorder.launches.listen(patches, Order.STEP, compare)

    def _mention_cuda_graph(self, _: None) -> None:
        self.context.reporter.warn(_IN_A_GRAPH, topic=_IN_A_GRAPH)

    def _before_collective(self, _: object) -> None:
        """Finish exchanging the losses of earlier steps, ahead of this collective.

        Otherwise an operator could hold the GIL while it waits for the collective, and block our
        sending thread. A peer that waits for those losses would then never reach the collective.
        """
        step, recorder = self.context.progress.step, self.context.trace.recorder
        if (
            self.context.losses.is_pending
            and recorder is not None
            and recorder.on_training_thread()
        ):
            self.context.losses.collect(step.run - 1 if step.is_open else step.run)

    def catch_up(self) -> None:
        """Act on what the program has done since the guard's last call."""
        self.controller.finish_deferred_reduction()
        self.context.bugs.run(self._modes.catch_up)

    def finish(self) -> None:
        """Run the last checks, after a run without an error."""
        # Whoever still holds unread log_vars gets this error when reading them.
        with contextlib.suppress(GuardError):
            self.controller.finish_deferred_reduction()
            self.context.bugs.run(self.context.losses.collect)
        self.controller.finish_run()

    def close(self, at_exit: bool) -> None:
        """Undo every patch, and disconnect. It waits for no peer without a limit."""
        context = self.context
        has_failed = sys.exc_info()[0] is not None or hasattr(sys, 'last_value')
        context.patches.undo()
        self._reports.forget()
        self.controller.sync.local_gradient = None  # a forked worker must never free its event
        try:
            self.listeners.emit(Listener.before_close, context.progress.step)
            context.reporter.end_run()
            self._dropper.end_run(context.progress.step.run)
        finally:
            self._disconnect(
                at_exit, 0 if has_failed or context.bugs.is_disabled else _LAST_STEP_SECONDS
            )

    def _disconnect(self, at_exit: bool, seconds: float) -> None:
        context, tracer = self.context, self._peers.tracer
        try:
            if tracer is not None:  # first: the monitors must learn why, ahead of the peers
                if self._peers.lockstep:
                    tracer.has_lockstep = False
                tracer.detach(context.trace, at_exit)
            context.losses.close(seconds)
        finally:
            self._saver.close()
            for channel in filter(None, (context.channel, self._peers.alarms)):
                channel.close()

"""The protocol of one training step, on every rank.

=================  ================================================================================
begin_step         Write the step to the journal. Copy the buffers, for a rollback or a checkpoint.
(forward)          Name the batch, and keep it for a replay. DDP's ``prepare_for_backward`` is
                   postponed. SyncBN-like layers are recorded.
on_losses          Send this rank's losses to the peers, without waiting.
before_backward    Prepare the reducer, unless its buckets must be held for backward's collectives.
                   Add SyncBN layers that only other ranks' losses use to this backward.
(backward)         After the last SyncBN layer, release the buckets that were held.
after_backward     Finish the checks of earlier steps. Vote: tell the peers which parameters got no
                   gradient. Mark those as ready, so that DDP finishes. Restore the gradients that
                   no rank had. Then ``decide``. FSDP2 has no buckets and no vote: each of its units
                   is repaired just before its reduce-scatter.
decide             All ranks commit the step, drop it or stop, by what all of them have seen. Under
                   ``no_sync``, or where a bad update can be undone, the losses are judged later.
before_update      Compare the collectives since backward and, in doubt, the learning rates. Check
                   the gradients for NaN. On a GPU, queue that check and copy the weights instead.
after_update       Note that the weights are those of a completed step. If the gradients were not
                   averaged, compare them.
end_step           Log repairs, check the sampling, and now and then compare the ranks' weights.
=================  ================================================================================

Torch's calls arrive through ``TorchEvents``, the parameters' hooks and ``OptimizerGate``. No other
part calls back into the controller. Every rank launches the same collectives in the same order, and
nothing here uses a process group in a healthy step.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import traceback
from typing import Callable, Iterator, Mapping, Sequence, TypeVar, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Event, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.comm.channel import VOTES, WaitPolicy
from mmddp_guard.diagnosis.repairs import Repair
from mmddp_guard.errors import (
    GuardError,
    PeerDisabled,
    StepDropped,
    is_the_jobs,
    report_bug,
)
from mmddp_guard.patching import Patches
from mmddp_guard.records import store
from mmddp_guard.recovery.checkpoint import EmergencySaver
from mmddp_guard.recovery.skip import DropLog, StepSkipper
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.state import Progress, Step, TrainingState, Updates, Weights
from mmddp_guard.step.backward import GradientRepair
from mmddp_guard.step.batches import BatchTracker
from mmddp_guard.step.connect import Setup, connect
from mmddp_guard.step.consistency import ConsistencyCheck
from mmddp_guard.step.drop import FailedStep
from mmddp_guard.step.finite import FiniteChecker
from mmddp_guard.step.fsdp import FsdpRepair
from mmddp_guard.step.loss_values import Value
from mmddp_guard.step.losses import MOST_PENDING, Exchange, HostCopier, LogVars, LossExchange
from mmddp_guard.step.messages import StepCounts, Vote
from mmddp_guard.step.optimizer import OptimizerGate
from mmddp_guard.step.reducer import ReducerDriver, SavedGradients, Votes
from mmddp_guard.step.reporting import Reporter
from mmddp_guard.step.sampling import SamplingCheck
from mmddp_guard.step.settings import DIGEST, SettingsCheck
from mmddp_guard.step.static_graph import StaticGraphCheck
from mmddp_guard.step.update_queue import UpdateQueue
from mmddp_guard.step.weights import WeightChecker
from mmddp_guard.tracing import calls
from mmddp_guard.tracing.recorder import Launch
from mmddp_guard.tracing.steps import StepTracer

_Method = TypeVar('_Method', bound=Callable[..., object])
_LAST_STEP_SECONDS = 10


def _entry_point(
    instead: Callable[..., object] = lambda *_: None, is_for_votes: bool = False
) -> Callable[[_Method], _Method]:
    """After a bug of ours on any rank, the guard is disabled, and this call does ``instead``.

    The votes go on even then, unless the bug is in them, so that the gradients stay exact.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(self: StepController, *args: object, **kwargs: object) -> object:
            try:
                if not (self._has_stopped_voting if is_for_votes else self.is_disabled):
                    return method(self, *args, **kwargs)
            except (Exception, PeerDisabled) as error:
                if is_the_jobs(error) or backend.is_out_of_memory(error):
                    raise
                self._disable(error, is_for_votes)
            return instead(self, *args)

        return cast(_Method, call)

    return decorate


class StepController:
    """One model's steps. ``Guard`` is its public face.

    Attributes:
        repair: None where DDP's reducer is not driven by the guard.
        fsdp: The same for FSDP2.
        obstacle: Why gradients are not repaired, if so. Some causes can come and go.
        reduced, update_due: For a host that has to infer where steps begin and end.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, setup: Setup) -> None:
        backend.hide_from_compiler()
        self._wrapper = wrapper = backend.uncompiled(model)
        self._setup, self._patches = setup, Patches()
        self.is_disabled = self._has_stopped_voting = self._has_vote_bug = self._is_decided = False
        self._reduced_at, self._digest = 0, b''
        self._has_announced = self._in_backward = False
        self.reduced: Event[None, None] = Event()
        self.update_due: Event[None, bool] = Event()
        group = backend.group_of(wrapper)
        ranks, self.rank = backend.ranks_and_own_rank(group)
        is_ddp = isinstance(wrapper, DistributedDataParallel)
        self.obstacle = backend.obstacle_to_repair(model) if is_ddp or len(ranks) > 1 else None
        self.progress, self.updates = Progress(), Updates()
        self._weights = Weights(wrapper, self.updates.optimizers)
        self._state = TrainingState(self._weights, self.updates, self.progress)
        self.report = Reporter(setup, self.progress, group)
        policy = WaitPolicy(
            self.rank,
            setup.options.warn_after,
            getattr(backend.group_timeout(group), 'seconds', None),
            functools.partial(backend.is_timeout_extended, group),
        )
        self._peers = peers = connect(group, policy, setup, self._weights.device, not self.obstacle)
        self._channel, self.trace = peers.channel, StepTracer(peers.tracer)
        run = store.new_name() if peers.tracer is None else peers.tracer.run
        self._saver = EmergencySaver(
            self._state, setup.work_dir, setup.host.checkpoint_format, run, peers.address
        )
        self.capturer = self._saver.capturer
        if peers.tracer is not None:
            peers.tracer.attach(self.trace, self._channel, self._saver.answer)
        try:
            self._build_parts(setup, optimizer, repairs=is_ddp and self.obstacle is None)
            self._subscribe()
            self.report.start_clock(self.trace.recorder)
            if setup.host.marks_steps:  # else a framework's own guard may yet take over
                self._announce()
        except BaseException:
            self._patches.undo()
            self._disconnect(False, lambda: None)
            raise

    @contextlib.contextmanager
    def step(self, detail: str) -> Iterator[None]:
        """A drop travels as ``StepDropped``, so that every rank leaves the step's code alike."""
        self.progress.begin_step(detail)
        self.trace.begin_step(self.progress.batch)
        self.skipper.is_void = self.optimizer_gate.is_skipping = False
        error = None
        try:
            self.begin_step()
            try:
                yield
                self._finish_step()
            except (Exception, StepDropped) as raised:
                if not self._drop_step(raised):
                    raise
            else:
                if self._setup.host.marks_steps:
                    self.check_weights_if_due()
        except (Exception, SystemExit) as raised:
            error = raised
            self._note_crash(raised)
            raise
        finally:
            self.trace.end_step(error)
            del error  # it would keep the step's tensors, through this frame
            ended, self.progress.in_step = self.progress.now, False
            self.end_step(ended)

    @_entry_point()
    def begin_step(self) -> None:
        self.report.debug('begin')
        self._is_decided = self.batches.has_forward = False
        if not self._has_announced:
            self._announce()
        if self.repair is not None:
            self.repair.begin_step(hold=self._keeps_nan_from_comm_hook)
        self._saver.begin_step()
        self.skipper.begin_step(last_had_backward=self.finite.has_seen_backward)
        self.finite.begin_step()
        if self.progress.steps_run == 1 and self._peers.tracer is not None:
            self.report.announce_timeout()

    def _note_crash(self, error: BaseException) -> None:
        """A single process has no monitor, which would ask for the capture."""
        if isinstance(error, Exception) and not isinstance(error, (GuardError, StopIteration)):
            self.capturer.note_error(error)
            if self._peers.tracer is None:
                self._saver.capture(self.capturer.request(f'raised {type(error).__name__}', True))

    # Forward.

    def _find_batch(self, arguments: Callable[[], backend.Arguments | None]) -> None:
        if self.progress.in_step and not self.batches.has_forward:
            self._sampling.begin_forward(*self.batches.find(arguments))

    def _on_forward(self, proceed: Proceed, call: TorchCall) -> object:
        """Of any DDP model. Another's buckets are collectives in backward that we never see."""
        repair = cast(GradientRepair, self.repair)
        is_own = repair.reducer.owns(call.args[0])
        if torch.is_grad_enabled() and not is_own:
            repair.reducer.hold_from_now_on()
            self.skipper.meets_other_model = True
        elif torch.is_grad_enabled() and self.skipper.has_peers:
            # Another pass in the same step: the peers will wait for this rank again.
            self._is_decided &= self.skipper.is_updating
        if is_own and torch.is_grad_enabled():
            self._unaveraged.has_seen_forward = True
            self._find_batch(backend.forward_arguments)
        return proceed(call)

    def _on_unrepaired_forward(self, call: TorchCall) -> None:
        is_own = call.args[0] is getattr(self._weights.ddp, 'reducer', None)
        if is_own and torch.is_grad_enabled():
            self._find_batch(backend.forward_arguments)

    def _on_fsdp_forward(self, call: TorchCall) -> None:
        is_own = backend.starting_fsdp_root(call.args[0]) is self._wrapper
        if is_own and torch.is_grad_enabled() and self.progress.in_step:
            self._is_decided &= self.skipper.is_updating
            self._find_batch(lambda: call.args[2:4])  # type: ignore[arg-type,return-value]

    def _on_fsdp_unit(self, proceed: Proceed, call: TorchCall) -> object:
        fsdp = cast(FsdpRepair, self.fsdp)
        if call.name == 'post_backward':
            self._before_reduce_scatter(fsdp, call.args[0])
        with fsdp.naming_collectives(call.args[0]):
            return proceed(call)

    @_entry_point()
    def _before_reduce_scatter(self, fsdp: FsdpRepair, unit: backend.FsdpUnit) -> None:
        fsdp.before_reduce_scatter(unit)

    @_entry_point()
    def _on_collective(self, repair: GradientRepair, call: TorchCall) -> None:
        self._before_communication(call)
        if call.name != backend.MONITORED_BARRIER:
            is_pairwise = call.name in backend.POINT_TO_POINT
            repair.note_collective(call.args[0], is_pairwise)
            if repair.reducer.is_prepared and self.trace.in_backward and not is_pairwise:
                # So the order on record is the same, whichever parameter a rank reaches first.
                self.trace.begin_reduction(self.progress.steps_run)

    @_entry_point()
    def _on_launch(self, launch: Launch) -> None:
        self._consistency.before_launch(launch)
        self.skipper.note_launch(launch)

    def _on_forward_end(self, proceed: Proceed, call: TorchCall) -> None:
        """Unlike ``no_sync``, postponing ``prepare_for_backward`` keeps the buffer broadcast."""
        reducer = cast(GradientRepair, self.repair).reducer
        is_ddps_call = reducer.owns(call.args[0]) and not reducer.is_preparing
        if is_ddps_call:
            self._note_repairs(reducer.take_repairs())
        if not (is_ddps_call and reducer.postpone(*call.args[:2])):
            proceed(call)

    # Losses.

    def on_losses(self, values: Mapping[str, Value], lacks_graph: bool) -> dict[str, float]:
        """Each value's mean over the ranks that have it. Reading the result waits for them."""
        self.capturer.note_autocast()
        wait = functools.partial(self.collect_losses, self.progress.steps_run)
        exchange = Exchange(LogVars.pending(values, wait), self.progress.now, True)
        self._send_losses(exchange, lacks_graph and self.obstacle is None)
        return exchange.log_vars

    @_entry_point(lambda self, keys: {self.rank: keys})
    def gather_keys(self, keys: tuple[str, ...]) -> dict[int, tuple[str, ...]]:
        exchange = Exchange(LogVars.pending(dict.fromkeys(keys, 0.0)), self.progress.now, False)
        self._send_losses(exchange, False)
        self.collect_losses()
        return {self.rank: keys} if self.is_disabled else exchange.keys_by_rank()

    @_entry_point()
    def _send_losses(self, exchange: Exchange, lacks_graph: bool) -> None:
        if self.obstacle is not None and self.progress.in_step:
            self._consistency.post()  # no vote will follow backward
        with self._losses.lock:
            pending = self._losses.pending
            if len(pending) >= MOST_PENDING or (pending and not self.progress.in_step):
                self.collect_losses(pending[0].run)
            self.finite.expect_losses(exchange)
            self._losses.start(exchange, self._place(), lacks_graph)
        self.report.debug('sent the losses %s', list(exchange.log_vars.local))

    @_entry_point()
    def collect_losses(self, up_to: float = math.inf) -> None:
        """Wait for those of the first ``up_to`` steps."""
        with self._losses.lock:
            for exchange in iter(lambda: self._losses.finish(up_to), None):
                self.finite.read(exchange)
                if exchange.is_training:
                    self._sampling.note_losses(exchange.batch_hashes())
                self._note_repairs(exchange.repairs(), exchange.step)

    def _keep_batch(self, step: Step) -> None:
        if not self.finite.has_kept_batch:
            self.finite.has_kept_batch = True
            self.trace.keep_batch(step.batch)

    def _note_repairs(self, repairs: Sequence[Repair], step: Step | None = None) -> None:
        self.report.note_repairs(repairs, step)
        if not self.progress.in_step:
            self._log_repairs(self._losses.pending)

    @_entry_point()
    def _log_repairs(self, awaited: Sequence[Step]) -> None:
        self.report.log_repairs(awaited, self.obstacle, self.skipper.log.count, self.trace.recorder)

    def _place(self, reduces_again: bool = False) -> int:
        """A number that is equal on ranks which are at the same point of training."""
        progress, reducer = self.progress, self.repair and self.repair.reducer
        count, is_owed = (reducer.count, reducer.is_owed) if reducer else (0, False)
        flags = reduces_again << 2 | (is_owed and progress.in_step) << 1 | progress.in_step
        return (progress.steps_run % 2**24 << 32 | count % 2**32) << 3 | flags

    # Backward.

    def _on_backward(self, proceed: Callable[[Backward], None], call: Backward) -> None:
        self.finite.note_backward()
        repair = self.repair
        if self._in_backward or (repair is not None and repair.in_backward):
            proceed(call)  # a reentrant checkpoint, or our own call
        elif repair is None:
            self._backward_without_buckets(proceed, call)
        else:
            if repair.is_deferred and not repair.brings_missing_gradients(call):
                self.finish_deferred_reduction()
            with repair.running_backward():
                proceed(self.before_backward(repair, call))
                self.after_backward(repair, call)
        if self.obstacle is not None and self.trace.has_ended_backward:
            self._check_collectives()

    def _backward_without_buckets(
        self, proceed: Callable[[Backward], None], call: Backward
    ) -> None:
        static_graph, self._in_backward = self._static_graph, True
        try:
            proceed(call)
        except RuntimeError:
            finding = static_graph and static_graph.find_added(self.progress, call.roots)
            if finding:
                self._stopper.stop(finding)
            raise
        finally:
            self._in_backward = False
        if static_graph is not None:
            static_graph.end_backward()
        if self.fsdp is not None and self.fsdp.has_run:
            self._after_fsdp_backward(self.fsdp)

    @_entry_point()
    def _after_fsdp_backward(self, fsdp: FsdpRepair) -> None:
        self._consistency.post()
        self._consistency.check()
        self._note_repairs(fsdp.end_backward())
        self._is_decided = False
        self.decide(may_ask=True)
        self.reduced.emit(None, lambda _: None)

    @_entry_point(lambda self, repair, call: call)
    def before_backward(self, repair: GradientRepair, call: Backward) -> Backward:
        """Returns the backward to run."""
        reducer = repair.reducer
        if reducer.is_owed and not (reducer.is_prepared or repair.must_hold):
            reducer.prepare()
        if reducer.is_owed:
            self.report.debug(
                'backward, with buckets %s', 'overlapping' if reducer.is_prepared else 'held'
            )
        return repair.begin_backward(call)

    @_entry_point()
    def _on_gradient_ready(self, is_last: bool) -> None:
        """For the first and the last parameter, in autograd's thread."""
        if cast(GradientRepair, self.repair).reducer.is_prepared:
            self.trace.begin_reduction(self.progress.steps_run)
            if is_last:
                self.finite.check_local_gradients(clear_nan=False)
                self.trace.wait_for_reduction()

    @_entry_point()
    def _release_buckets(self) -> None:
        """After the last SyncBN layer's backward, in autograd's thread."""
        self.report.debug('SyncBN is done, so the buckets overlap with the rest of backward')
        self.trace.begin_reduction(self.progress.steps_run)
        cast(GradientRepair, self.repair).reducer.release()

    def after_backward(self, repair: GradientRepair, call: Backward) -> None:
        """Inside ``backward()``, so unscaling, clipping and the optimizer see final gradients."""
        if self._is_time_to_reduce(repair, call):
            self._reduce(repair)

    @_entry_point(
        lambda self, repair, call: repair.is_due_unguarded(self.finish_deferred_reduction, call)
    )
    def _is_time_to_reduce(self, repair: GradientRepair, call: Backward) -> bool:
        reducer = repair.reducer
        if not repair.end_backward(call):
            return False  # another model's
        if repair.needs_second_reduction():
            with self._losses.lock:  # raises unless all ranks do this
                exchange = Exchange(LogVars.pending({}), self.progress.now, False)
                self._losses.start(exchange, self._place(reduces_again=True))
            self.collect_losses()
            reducer.reopen()
        if not reducer.is_owed:
            self.report.debug('gradients stay on this rank')
            reducer.keep_local()
        elif repair.is_last_backward(call):
            return True
        elif not call.retain_graph:
            self.report.debug('some gradients are missing, and another backward may bring them')
            repair.defer(self.finish_deferred_reduction)
        return False

    def finish_deferred_reduction(self) -> None:
        """Something needs the gradients, or this rank is about to communicate."""
        if self.repair is not None and self.repair.is_deferred_by_this_thread:
            with self.repair.running_backward(), backend.outside_inference_mode():
                self._reduce(self.repair)

    def _reduce(self, repair: GradientRepair) -> None:
        reducer = repair.reducer
        # Before the vote. Peers need it for their next update, so none passes one that we undo.
        self._check_earlier_steps(min(self._reduced_at, self.progress.steps_run - 1))
        self._reduced_at = self.progress.steps_run
        self._before_vote(repair)
        vote, saved = self._send_vote(reducer)
        # If all ranks hold, none is blocked in its reducer. Hearing from them first means that our
        # buckets cannot pair up with some other collective of theirs.
        votes = self._collect_votes(vote) if reducer.must_hold else None
        reducer.note_votes(votes or {})
        if not reducer.has_launched_all:
            self.trace.wait_for_reduction()
        reducer.launch_remaining_buckets()
        self._after_buckets(repair)
        self._commit(reducer, votes or self._collect_votes(vote), saved)
        self._after_reduction(reducer)

    @_entry_point()
    def _before_vote(self, repair: GradientRepair) -> None:
        repair.begin_reduction()
        clears_nan = self._keeps_nan_from_comm_hook and not repair.reducer.is_prepared
        self.finite.check_local_gradients(clears_nan)
        repair.reducer.has_voted = True  # once the reduction is on record, there is no way back
        self._consistency.post(*self.trace.begin_reduction(self.progress.steps_run))

    @_entry_point(lambda *_: (Vote(), {}), is_for_votes=True)
    def _send_vote(self, reducer: ReducerDriver) -> tuple[Vote, SavedGradients]:
        vote = reducer.cast_vote()
        saved = reducer.save_gradients(vote)
        self.report.debug('reducing, with %d parameters unused on this rank', len(vote.idle))
        self._digest = self._settings.digest()
        self._channel.post(VOTES, self._digest + vote.encode())
        return vote, saved

    @_entry_point(lambda *_: {}, is_for_votes=True)
    def _collect_votes(self, own: Vote) -> Votes:
        replies = self._channel.collect(VOTES, 'to finish backward')
        self._check_collectives()
        self._settings.note_digests({self._digest, *(it.payload[: DIGEST.size] for it in replies)})
        votes = {it.senders: Vote.decode(it.payload[DIGEST.size :]) for it in replies}
        return {1 << self.rank: own, **votes}

    @_entry_point()
    def _after_buckets(self, repair: GradientRepair) -> None:
        self.trace.end_reduction()
        self._consistency.note_reduction()
        repair.end_reduction()

    @_entry_point(
        lambda self, reducer, _, old: self._has_vote_bug and reducer.commit_without_votes(old),
        is_for_votes=True,
    )
    def _commit(self, reducer: ReducerDriver, votes: Votes, old: SavedGradients) -> None:
        reducer.commit(votes, old)

    @_entry_point()
    def _after_reduction(self, reducer: ReducerDriver) -> None:
        if self.progress.in_step:
            self._is_decided = False
            self.decide(may_ask=True, is_reduced=True)
            if self.skipper.ends_dropped_window:
                self._may_update()  # ahead of the clipping, whose norm the hosts log
        else:
            self._note_repairs(reducer.take_repairs())
        self.reduced.emit(None, lambda _: None)

    @_entry_point()
    def _check_collectives(self) -> None:
        self._consistency.check()

    @property
    def _keeps_nan_from_comm_hook(self) -> bool:
        """A communication hook may keep what it is given, as PowerSGD's does its errors."""
        ddp = self._weights.ddp
        return self.skipper.is_on and ddp is not None and backend.has_comm_hook_with_state(ddp)

    # Commit, drop or stop.

    @_entry_point()
    def decide(self, may_ask: bool = False, is_reduced: bool = False) -> None:
        """Raises unless every rank's step is good so far.

        ``may_ask``: all ranks are known to come here, so they can exchange a message.
        """
        if self._is_decided or not self.progress.in_step:
            return
        if self._may_postpone(may_ask) and self.finite.postpone():
            self.report.debug('the losses are judged later')
            self._is_decided = True
            return
        self._check_earlier_steps()
        marks_steps = self._setup.host.marks_steps
        # A shard's NaN shows on its rank alone. A script's ranks may differ in micro-batches.
        always_asks = (self._peers.skips or self.fsdp is not None) and (may_ask or marks_steps)
        causes = self.finite.find_causes(may_ask, always_asks)
        if causes:
            self.report.debug('not finite on ranks %s', list(causes))
            self.trace.describe_batch(self.progress.batch)
            self.weight_checker.require_finite()
        if self.skipper.is_on and not marks_steps:
            if may_ask:
                self.skipper.drop_at_update(causes)
            self._is_decided = True
            return
        if causes and self.skipper.is_on:
            self.skipper.drop_for(causes)
        is_sure_to_see_update = not marks_steps or (causes and self._saver.sees_updates())
        self.finite.stop_or_go_on(causes, is_reduced, bool(is_sure_to_see_update))
        self._is_decided = True

    @property
    def _may_check_later(self) -> bool:
        """Whether the check for NaN may be read in a later step.

        Not if steps can be dropped, which must be decided within the step. Nor without votes, which
        keep the peers from running ahead.
        """
        is_held_back = not (self._peers.skips or self.obstacle or self.fsdp)
        return self._setup.host.marks_steps and is_held_back

    def _may_postpone(self, precedes_update: bool) -> bool:
        if not self._may_check_later:
            return False
        if precedes_update:
            gains = self._queue.is_in_use or (self._weights.is_on_device and self.finite.is_scaled)
        else:
            gains = self._weights.is_on_device or bool(self._channel.peers)
        return gains and self._saver.sees_updates()

    @_entry_point()
    def _check_earlier_steps(self, up_to: float = math.inf) -> None:
        """Wait for the losses of the first ``up_to`` steps, and for the last update's check."""
        queued = self._queue.check
        self.collect_losses(up_to if queued is None else max(up_to, queued.step.run))
        check = self._queue.take()
        if check is not None:  # first, since it says nothing of a NaN in a later step
            self._judge_losses(check.step.run)
            self.finite.finish_check(check)
            self._saver.unchecked = None
        self._judge_losses(math.inf)

    def _judge_losses(self, up_to: float) -> None:
        with self._losses.lock:
            has_fault = self.finite.judge_postponed(up_to)
        if has_fault:
            self.weight_checker.require_finite()

    def _check_last_update(self, _: TorchCall) -> None:
        """Before a save, or the end of the job. While an exception unwinds, nothing waits."""
        is_due = self._queue.check is not None and sys.exc_info()[0] is None
        if is_due and self.weight_checker.is_training_thread:
            self._check_earlier_steps(0)

    def _before_communication(self, call: TorchCall) -> None:
        """Finish exchanging the losses of earlier steps, ahead of this collective.

        Otherwise an operator could hold the GIL while it waits for the collective, and block our
        sending thread. A peer that waits for those losses would then never reach the collective.
        """
        if self._unaveraged.found is not None:
            self._unaveraged.note_collective(calls.tensors_in(call.args))
        if self.finite.is_behind and self.weight_checker.is_training_thread:
            self.collect_losses(self.progress.steps_run - self.progress.in_step)

    # The update. OptimizerGate calls these.

    def before_update(self) -> bool:
        """Before the gradients are unscaled or used. False leaves the update out."""
        return self.update_due.emit(None, lambda _: self._may_update())

    @_entry_point(lambda self: self._reduce_unguarded() or True)
    def _may_update(self) -> bool:
        self._require_reduced()
        finding = self._static_graph and self._static_graph.find_missing(self.progress)
        if finding:
            self._stopper.stop(finding)
        if self._queue.check is not None:
            self._check_earlier_steps(0)
        self.decide(may_ask=not self._is_unreduced)
        self.progress.fits = self._consistency.check_since_reduction()
        allowed = self.skipper.may_update()
        self.report.debug('update' if allowed else 'no update: a step of this window was dropped')
        if allowed:
            self._settings.before_update()
        else:
            self.finite.forget()
        return allowed

    @_entry_point(lambda *_: False)
    def queue_check(self, optimizer: Optimizer) -> bool:
        """Instead of ``check_gradients``. Returns whether the update may go ahead unchecked."""
        is_queued = self._may_check_later and self._queue.begin(optimizer, self._copier)
        if is_queued and self._queue.turns_out_bad(0):
            self._check_earlier_steps(0)  # which stops the job
        return is_queued

    @_entry_point()
    def queue_undo(self) -> None:
        self._queue.queue_undo()

    def check_unless_undo_is_queued(self) -> None:
        """Wait for the check, unless the GPU undoes a bad update by itself.

        The wait is short, since the check ran during ``optimizer.step()``.
        """
        if not self._queue.undoes_itself:
            self._check_earlier_steps(0)

    @_entry_point()
    def check_gradients(self, optimizer: Optimizer) -> None:
        """At the last moment, since a wrapper or a hook may deal with a NaN by itself."""
        if not (self.skipper.is_on and self.progress.in_step):
            if not self.finite.is_scaled and self.finite.is_behind:
                self._check_earlier_steps()
            self.finite.check_update(optimizer)

    @_entry_point(lambda *_: False)
    def would_refuse(self, optimizer: Optimizer) -> bool:
        is_checked = self.skipper.is_on and self.progress.in_step
        return not is_checked and self.finite.would_refuse(optimizer)

    @_entry_point()
    def on_update_start(self) -> None:
        if self.repair is not None:
            self._unaveraged.before_update()
        self._saver.before_update(self._queue.update)

    @_entry_point()
    def after_update(self) -> None:
        is_counted = self.repair is not None and self.obstacle is None
        self.progress.note_update(self.reductions if is_counted else None)
        self.progress.is_local |= self._is_unreduced
        self._saver.after_update()

    @_entry_point()
    def check_averaging(self) -> None:
        if self.repair is not None and self.obstacle is None:
            self._unaveraged.after_update(self.repair.reducer.has_local_gradients)

    @_entry_point()
    def on_update_undone(self) -> None:
        self._saver.note_weights()

    @_entry_point()
    def on_endless_overflow(self) -> None:
        self.finite.stop_for_overflow()

    @property
    def has_new_gradients(self) -> bool:
        return self.finite.has_seen_backward and self.progress.updated_at != self.progress.steps

    @property
    def reductions(self) -> int:
        return 0 if self.repair is None else self.repair.reducer.count

    @property
    def _is_unreduced(self) -> bool:
        """Without repair: the peers are still in backward, and DDP is about to raise here."""
        ddp = self._weights.ddp
        return bool(self.obstacle) and ddp is not None and backend.has_unfinished_reduction(ddp)

    def _require_reduced(self) -> None:
        self.finish_deferred_reduction()
        if self.repair is not None and not self.is_disabled:
            self.repair.require_reduced()

    # The end of the step.

    @_entry_point(lambda self: self._reduce_unguarded())
    def _finish_step(self) -> None:
        self._require_reduced()
        self._consistency.check()
        self.decide()
        if self._queue.check is None and not self.finite.is_behind:
            self.collect_losses()
        elif self._queue.check is None or self._queue.turns_out_bad(0):
            self._check_earlier_steps(0)  # those whose logs have been read

    @_entry_point(lambda *_: False)
    def _drop_step(self, error: BaseException) -> bool:
        """Returns whether all ranks have dropped the step. If not, the error stands."""
        skipper = self.skipper
        if not skipper.accepts(error, peers_may_be_updating=self._is_decided):
            return False
        self.report.debug('dropping, after %s', type(error).__name__)
        if not skipper.has_dropped_already:
            # Else the traceback keeps the step's activations, and memory stays short.
            traceback.clear_frames(error.__traceback__)
            skipper.count_drop(self._failed_step.leave())
        skipper.roll_back()
        self.capturer.write_drop(skipper.causes, error, skipper.log.count)
        self.finite.forget()
        self.report.forget_step()
        return True

    @_entry_point(lambda self, _: self.repair and self.repair.end_step())
    def end_step(self, step: Step) -> None:
        self._note_repairs([] if self.repair is None else self.repair.end_step(), step)
        is_behind = self.finite.is_behind or self._queue.check is not None
        self.capturer.end_step(is_checked=not is_behind)
        self._sampling.end_step(self.batches.has_forward)
        self.batches.loaders.wants_hashes = self._sampling.wants_samples
        if self.trace.recorder is not None:
            self.trace.recorder.all_reduces.keeps_earlier = is_behind
        if self.repair is not None and self.report.is_time_to_name_unused:
            self.report.name_unused(self.repair.reducer)
        self.report.debug('dropped' if self.skipper.is_void else 'end')

    # Between steps.

    @_entry_point()
    def catch_up(self) -> None:
        """With what the program has done since our last call: a backward, or a change of mode."""
        self.finish_deferred_reduction()
        ddp, channel, progress = self._weights.ddp, self._channel, self.progress
        if self.repair is not None and ddp is not None and self.obstacle is None:
            self.obstacle = backend.reducer_mode(ddp)
            if self.obstacle is not None:
                self._check_earlier_steps()
                self.skipper.turn_off()
                self.report.announce_obstacle(self.obstacle)
        is_joining = backend.is_joining(self._wrapper)
        if is_joining and channel.peers:  # ranks leave one by one, so they exchange nothing
            self.collect_losses()
            self._consistency.check()
            if self.trace.recorder is not None:
                self.trace.recorder.give_up_order()
            channel.suspend()
            self._losses.abandon()
        elif channel.is_suspended and not is_joining:
            self.collect_losses()
            channel.resume()
            self._losses.abandon()
            own = StepCounts(progress.steps, progress.steps_run)
            counts = channel.all_gather('after join', own, 'to leave join()')
            progress.steps, progress.steps_run = map(max, zip(*counts.values()))
            if self.repair is not None and ddp is not None and self.obstacle == 'join()':
                self.obstacle = backend.reducer_mode(ddp)
                self.repair.reset(must_hold=True)

    @_entry_point()
    def check_weights(self) -> None:
        self._check_earlier_steps()
        self.report.debug("comparing the ranks' weights")
        self.weight_checker.compare()

    def check_weights_if_due(self) -> None:
        if self.weight_checker.take_turn(self._setup.options.drift_interval):
            self.check_weights()

    @_entry_point(lambda self, topic, text, goal: {self.rank: text})
    def gather(self, topic: str, text: str, goal: str) -> dict[int, str]:
        """Every rank must call it. ``goal`` ends the sentence "waited for rank 1 ..."."""
        return self._channel.all_gather(topic, text, goal)

    @_entry_point(lambda self: self._reduce_unguarded())
    def finish_run(self) -> None:
        # Whoever still holds unread log_vars gets this error when reading them.
        with contextlib.suppress(GuardError):
            self.finish_deferred_reduction()
            self.collect_losses()
        if self._queue.check is not None or (self.finite.is_behind and not self._losses.pending):
            self._check_earlier_steps()
        if self.progress.updates:
            self.weight_checker.require_finite(on_all_ranks=True)
            self._unaveraged.stop_if_apart()

    # Setting up, and closing.

    def _announce(self) -> None:
        self._has_announced = True
        self.report.announce(self.obstacle, self.skipper.is_on)

    def _build_parts(self, setup: Setup, optimizer: Optimizer | None, repairs: bool) -> None:
        peers, channel, patches = self._peers, self._channel, self._patches
        weights, state, warn = self._weights, self._state, self.report.warn
        stopper = Stopper(self.rank, peers.tracer, self._saver, setup.logger, not self.obstacle)
        self._stopper = stopper
        self.repair: GradientRepair | None = None
        if repairs and weights.ddp is not None:
            self.repair = GradientRepair(
                weights.ddp, channel, patches, self._on_gradient_ready, self._release_buckets
            )
            self.trace.follow(weights.ddp)
        self.fsdp = (
            FsdpRepair(weights.module, channel, self.trace.recorder) if weights.has_units else None
        )
        self._static_graph: StaticGraphCheck | None = None
        if self.obstacle == 'static_graph' and weights.ddp is not None:
            self._static_graph = StaticGraphCheck(weights.ddp, self.rank, patches)
        sees_forward = weights.ddp is not None or self.fsdp is not None
        self.batches = BatchTracker(self.progress, self.trace, self.capturer, patches, sees_forward)
        self._sampling = SamplingCheck(channel, self.progress, warn)
        self._settings = SettingsCheck(state, channel, stopper, setup.host.marks_steps)
        self._copier = HostCopier()
        self._losses = LossExchange(channel, self._copier, self._keep_batch)
        self._consistency = ConsistencyCheck(channel, self.trace.recorder, peers.lockstep)
        self.finite = FiniteChecker(state, channel, stopper, warn)
        self.finite.has_scaler = hasattr(optimizer, '_amp_stash') or self.obstacle == 'DeepSpeed'
        self._queue = UpdateQueue(state, self.finite, self._saver, setup.host)
        self.weight_checker = WeightChecker(state, channel, stopper, warn)
        self.weight_checker.install(patches, self.trace.recorder)
        self._unaveraged = self.weight_checker.unaveraged
        drop_log = DropLog(warn, stopper.folder, writes=self.report.is_first)
        self.skipper = StepSkipper(state, stopper, drop_log, peers.skips)
        if peers.alarms is not None and self.trace.recorder is not None:
            self.skipper.connect(channel, peers.alarms, self.trace.recorder, patches)
        if self.fsdp is not None and not self.fsdp.can_reset:
            self.skipper.obstacle_to_exceptions = "this torch's FSDP2 cannot leave a step half-way"
        self._failed_step = FailedStep(
            self.progress,
            self.skipper,
            self.repair,
            self.fsdp,
            channel,
            self._losses,
            self._consistency,
            self.trace,
        )
        self.optimizer_gate = OptimizerGate(self.updates, self, patches)
        self.optimizer_gate.follow(optimizer, always_steps=True)

    def _subscribe(self) -> None:
        patches, recorder = self._patches, self.trace.recorder
        TorchEvents.backward.subscribe(patches, Order.STEP, self._on_backward)
        TorchEvents.save.listen(patches, Order.STEP, self._check_last_update)
        TorchEvents.destroy_group.listen(patches, Order.STEP, self._check_last_update)
        TorchEvents.join_exit.subscribe(patches, Order.STEP, _on_join_exit)
        if self.repair is not None:
            TorchEvents.rebuild_buckets.subscribe(patches, Order.STEP, self._on_forward)
            on_collective = functools.partial(self._on_collective, self.repair)
            TorchEvents.collective.listen(patches, Order.STEP, on_collective)
            TorchEvents.ddp_broadcast.listen(patches, Order.STEP, self._before_communication)
            TorchEvents.prepare_for_backward.subscribe(patches, Order.STEP, self._on_forward_end)
        elif self._weights.ddp is not None:
            TorchEvents.rebuild_buckets.listen(patches, Order.STEP, self._on_unrepaired_forward)
        if self.fsdp is not None:
            TorchEvents.fsdp_forward.listen(patches, Order.STEP, self._on_fsdp_forward)
            TorchEvents.fsdp_unshard.subscribe(patches, Order.STEP, self._on_fsdp_unit)
            TorchEvents.fsdp_reduce.subscribe(patches, Order.STEP, self._on_fsdp_unit)
        if recorder is not None and (self._peers.lockstep or self._peers.alarms):
            recorder.launches.listen(patches, Order.STEP, self._on_launch)

    def close(self, at_exit: bool) -> None:
        """It waits for no peer without a limit."""
        has_failed = sys.exc_info()[0] is not None or hasattr(sys, 'last_value')
        seconds = 0 if has_failed or self.is_disabled else _LAST_STEP_SECONDS
        # A script may end without close(), while its GPU is still at work.
        with contextlib.suppress(Exception):  # the verdict is out, or the GPU is broken
            if seconds and self._queue.turns_out_bad(seconds):
                self._check_earlier_steps(0)
        self._patches.undo()
        self._queue.forget()
        self.finite.forget()
        try:
            self._log_repairs(())
            self.report.end_run(None if self.repair is None else self.repair.reducer)
            self.skipper.log.end_run(self.progress.steps_run)
        finally:
            self._disconnect(at_exit, functools.partial(self._losses.close, seconds))
            self._copier.close()

    def _disconnect(self, at_exit: bool, finish: Callable[[], None]) -> None:
        tracer = self._peers.tracer
        try:
            if tracer is not None:  # first: the monitors must learn why, ahead of the peers
                tracer.has_lockstep &= not self._peers.lockstep
                tracer.detach(self.trace, self._saver.answer, at_exit)
            finish()
        finally:
            self._saver.close()
            for channel in filter(None, (self._channel, self._peers.alarms)):
                channel.close()

    # After a bug of ours.

    def _disable(self, error: BaseException, stops_voting: bool) -> None:
        """Buckets are held from now on, which fits whatever a peer does that has yet to hear."""
        was_disabled, self.is_disabled = self.is_disabled, True
        self._has_stopped_voting |= stops_voting
        self._has_vote_bug |= stops_voting and not isinstance(error, PeerDisabled)
        self._channel.resume()  # after join(), the votes must go on
        self._channel.announce_disabled(stops_voting)
        self.trace.stop_following()
        self._saver.give_up()
        self.skipper.turn_off()
        lost = 'only hangs and crashes are still caught, and each rank logs its own losses'
        if not isinstance(error, PeerDisabled):
            report_bug(lost, error)
        elif not was_disabled:
            self.report.warn(f'mmddp_guard: the guard on another rank has failed, so {lost}.')

    def _reduce_unguarded(self) -> None:
        """Where a disabled guard has left gradients for a backward that never came."""
        if self.repair is not None and self.repair.has_unreduced_gradients:
            with self.repair.running_backward():
                self._reduce(self.repair)


def _on_join_exit(proceed: Proceed, call: TorchCall) -> object:
    result = proceed(call)
    backend.note_end_of_join(call.args[0])
    return result

"""With ``on_bad_step='skip'``: whether a step can be dropped, and which updates that costs."""

from __future__ import annotations

import collections
import json
import os
from typing import Callable, Mapping, NoReturn

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, TorchCall, TorchEvents
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis import drops
from mmddp_guard.diagnosis.drops import Cause, Drop, DropLimit
from mmddp_guard.errors import GuardError, StepDropped
from mmddp_guard.patching import Patches
from mmddp_guard.records import store
from mmddp_guard.recovery.snapshots import Rollback
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.recovery.zero_fill import CannotZeroFill, CatchUp, FailureReport, ZeroFiller
from mmddp_guard.state import TrainingState
from mmddp_guard.tracing import exits
from mmddp_guard.tracing.recorder import Launch, Recorder
from mmddp_guard.wording import counted, printable


class StepSkipper:
    """Every rank reaches the same decisions, from the same reports.

    Attributes:
        obstacle: why the open step could not be dropped, if so. A host may set it.
        obstacle_to_exceptions: the same for a step that raised, in the whole run.
        ends_window: whether the open step has an update. A host sets it, since it knows.
        meets_other_model: another DDP model trains too, and its reducer cannot be reached.
        is_void: the latest step was dropped, or lies in the window of one that was.
        has_dropped_already: the ranks dropped an earlier step of this window, and only its update
            is left out now.
    """

    def __init__(self, state: TrainingState, stopper: Stopper, log: DropLog, is_on: bool) -> None:
        self.log, self.obstacle = log, ''
        self.ends_window: bool | None = None
        self.is_void = self.is_updating = self.has_dropped_already = False
        self.meets_other_model = self._was_dropped = False
        self._entered_no_sync = self._has_seen_no_sync = False
        (self._weights, self._updates, self._progress), self._stopper = state, stopper
        self._rollback = Rollback(state.weights.module, state.weights.trained) if is_on else None
        self._window, self._limit = AccumulationWindow(), DropLimit()
        self._causes: Mapping[int, Cause] = {}
        self._catch_up: CatchUp | None = None
        self._ddps = [] if state.weights.ddp is None else backend.ddp_parts(state.weights.ddp)
        self._before_update: Mapping[int, Cause] = {}
        self.obstacle_to_exceptions = ''

    def connect(
        self, channel: Channel, alarms: Channel, recorder: Recorder, patches: Patches
    ) -> None:
        def note_no_sync(call: TorchCall) -> None:
            self._entered_no_sync |= call.args[0] in self._ddps

        self._catch_up = CatchUp(channel, alarms, ZeroFiller(recorder, self._weights))
        patches.on_undo(self._catch_up.close)
        TorchEvents.no_sync.listen(patches, Order.STEP, note_no_sync)

    @property
    def is_on(self) -> bool:
        return self._rollback is not None

    @property
    def has_peers(self) -> bool:
        return self._catch_up is not None

    def turn_off(self) -> None:
        self._rollback = self._catch_up = None

    @property
    def _accumulates(self) -> bool | None:
        """Whether the open step runs without a reduction. None if no step ever has."""
        if not (self._ddps and self.has_peers):
            return None
        is_local = self._entered_no_sync or not self._ddps[0].require_backward_grad_sync
        return is_local if is_local or self._has_seen_no_sync else None

    def begin_step(self, last_had_backward: bool) -> None:
        window, rollback = self._window, self._rollback
        if not (last_had_backward or self._was_dropped):
            window.leave_out_step()
        self.obstacle, self.ends_window, self._causes = '', None, {}
        self.is_updating = self.has_dropped_already = self._was_dropped = False
        if rollback is not None:
            if rollback.begin_step() and not window.is_empty:
                window.close()  # an optimizer that the guard was not given has stepped
            if window.is_empty or not self._updates.optimizers:
                rollback.snapshot()
        window.begin_step()
        self.is_void = window.is_dropped
        if self._catch_up is not None:
            self._catch_up.begin_step()
            self._has_seen_no_sync, self._entered_no_sync = self._accumulates is not None, False

    def note_launch(self, launch: Launch) -> None:
        if self._catch_up is not None:
            self._catch_up.note(launch)

    @property
    def ends_dropped_window(self) -> bool:
        return bool(self.ends_window) and self._window.is_dropped

    def may_update(self) -> bool:
        """Raises ``StepDropped`` instead of returning False, where the step can be left."""
        causes, self._before_update = self._before_update, {}
        if causes and self._progress.in_step and not self.is_updating:
            self._causes, self.ends_window = causes, True
            raise StepDropped
        if self._progress.in_step and self.has_peers and self._entered_no_sync:
            self._window.restart()  # the step has its micro-batches inside
        if self._window.close():
            self.is_updating = True
            return True
        self.is_void = self.has_dropped_already = True
        if self._progress.in_step and not self.obstacle:
            raise StepDropped
        self._restore()
        return False

    def drop_for(self, causes: Mapping[int, Cause]) -> NoReturn:
        """For a NaN, which all ranks have heard of."""
        self._causes = causes
        if self._why_not():
            self._refuse(self._why_not())
        raise StepDropped

    def drop_at_update(self, causes: Mapping[int, Cause]) -> None:
        """After each reduction of a script, whose lines cannot be skipped.

        It sees its gradients as stock gives them, and may deal with a NaN by itself.
        """
        self._before_update = causes and (self._before_update or causes)
        if causes and self._rollback is not None:
            self._rollback.restore_buffers()

    @property
    def causes(self) -> Mapping[int, Cause]:
        """Of the step that is being dropped."""
        return self._causes

    def accepts(self, error: BaseException, peers_may_be_updating: bool) -> bool:
        """Whether this ends the step with a drop. Stops the job if it should and cannot."""
        if not self.is_on or isinstance(error, StepDropped):
            return self.is_on
        if isinstance(error, (GuardError, StopIteration)) or exits.is_follow_on(error):
            return False
        failure = exits.describe(error, self._progress.steps)
        self._causes, reason = {self._stopper.rank: drops.cause_of(failure)}, self._why_not()
        reason = reason or self.obstacle_to_exceptions
        if drops.breaks_the_device(failure) or self._weights.accelerator.has_broken_context():
            reason = 'the CUDA context is broken'
        elif drops.is_from_nccl(failure):
            reason = 'NCCL has failed on this rank'
        elif peers_may_be_updating and self.has_peers:
            reason = reason or 'the other ranks had gone on to their update'
        if reason and self.has_peers:
            self._refuse(reason)
        if reason:
            self.log.warn(f'mmddp_guard: {self._progress.label} cannot be dropped: {reason}.')
        return not reason

    def _why_not(self) -> str:
        if self.is_updating:
            return "the optimizer's update had begun"
        if self.has_peers and self.meets_other_model:
            return 'a second DDP model takes part'
        return self.obstacle

    def _refuse(self, reason: str) -> NoReturn:
        progress = self._progress
        causes = self._causes or {self._stopper.rank: Cause(drops.EXCEPTION, 'had to give up')}
        if not self.is_updating and not self._weights.accelerator.has_broken_context():
            self._restore()  # for the emergency checkpoint
        self._stopper.stop(drops.cannot_drop(progress.steps, progress.label, causes, reason))

    def give_up(self, must_hold: bool = False, lost_its_wait: bool = False) -> FailureReport:
        """Returns this rank's report, which the peers get too."""
        batch = self._progress.batch._replace(images=self._progress.batch.images[:256])
        edited = '' if self._rollback is None else self._rollback.edited_parameter()
        state = dict(self._causes), batch, self._accumulates, edited
        report = FailureReport(*state, must_hold, lost_its_wait)
        if self._catch_up is not None:
            self._catch_up.give_up(report)
        return report

    def catch_up(
        self, reports: dict[int, FailureReport], flush_reducer: Callable[[], None]
    ) -> None:
        """Adds every other rank's report, once it has given up."""
        try:
            if self._catch_up is not None:
                self._catch_up.run(reports, flush_reducer)
        except CannotZeroFill as error:
            self._causes = _causes_in(reports)
            self._refuse(str(error))

    def count_drop(self, reports: Mapping[int, FailureReport]) -> None:
        """Stops the job if the step has changed a weight, or if too many have been dropped."""
        progress, self._causes = self._progress, _causes_in(reports)
        edited = next(filter(None, (reports[rank].edited for rank in sorted(reports))), '')
        if edited:
            self._refuse(f'{edited} was changed inside the step, ahead of the update')
        drop = Drop(progress.steps, self._causes, {r: own.batch for r, own in reports.items()})
        exceeded = self._limit.spend(progress.steps_run)
        if exceeded:
            self.log.record(drop)
            self._restore()
            self._stopper.stop(drops.over_budget(drop, progress.label, exceeded, self.log.path))
        self.log.note(drop, progress.label)
        # A rank that raised may not have come as far as the others.
        further = [r for r in reports if r not in self._causes or not self._causes[r].failure]
        local = {reports[rank].accumulates for rank in further or reports} - {None}
        closes = True not in local if local else None
        self._window.drop(closes if self.ends_window is None else self.ends_window)

    def roll_back(self) -> None:
        self._restore()
        self.is_void = self._was_dropped = True

    def _restore(self) -> None:
        if self._rollback is not None:
            self._rollback.restore()


def _causes_in(reports: Mapping[int, FailureReport]) -> dict[int, Cause]:
    causes = {rank: cause for r in sorted(reports) for rank, cause in reports[r].causes.items()}
    return dict(sorted(causes.items()))


class AccumulationWindow:
    """Counts the steps between two updates.

    A plain loop does not say whether the dropped step would have ended its window. That is then
    worked out at the next update, from the usual length of the windows so far.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._sizes: collections.Counter[int] = collections.Counter()
        self._dropped_at: int | None = None
        self._drop_closed_it: bool | None = None

    @property
    def is_empty(self) -> bool:
        """No step has left anything in the gradients or the buffers since the last update."""
        return self._steps == (self._dropped_at or 0)

    @property
    def is_dropped(self) -> bool:
        return self._dropped_at is not None and self._drop_closed_it is False

    def begin_step(self) -> None:
        if self._drop_closed_it:
            self._open()
        self._steps += 1

    def leave_out_step(self) -> None:
        """It had no backward, as in a validation."""
        self._steps = max(self._steps - 1, 0)

    def restart(self) -> None:
        """The open step has turned out to be the first of a window."""
        self._open()
        self._steps = 1

    def drop(self, closes: bool | None) -> None:
        self._dropped_at, self._drop_closed_it = self._steps, closes

    def close(self) -> bool:
        """An update is due. Returns whether it may take place."""
        steps, dropped_at, closed_it = self._steps, self._dropped_at, self._drop_closed_it
        self._open()
        if dropped_at is None:
            self._sizes[steps] += bool(steps)
            return True
        since = steps - dropped_at
        if not since or closed_it is not None:
            return False
        usual = max(+self._sizes, key=lambda size: (self._sizes[size], size), default=0)
        if not usual:
            return dropped_at % since == 0
        return since >= usual or dropped_at % usual == 0

    def _open(self) -> None:
        self._steps, self._dropped_at, self._drop_closed_it = 0, None, None


class DropLog:
    """Every rank knows of every drop, so only one ``writes``. ``path`` is empty until it has."""

    def __init__(
        self, warn: Callable[[str], None], folder: Callable[[], str], writes: bool
    ) -> None:
        self.path = ''
        self.warn, self._folder, self._writes = warn, folder, writes
        self._kinds: set[tuple[str, str]] = set()
        self.count = 0
        self._told_disk = False

    def note(self, drop: Drop, label: str) -> None:
        text = drop.describe(label, in_full=not drop.kinds <= self._kinds)
        self._kinds |= drop.kinds
        self.count += 1
        self.record(drop)
        if self.count == 1 and self.path:
            text += f'\n  Dropped steps are listed in {printable(self.path)}'
        self.warn(text)

    def record(self, drop: Drop) -> None:
        if not self._writes:
            return
        try:
            path = os.path.join(self._folder(), store.DROPS)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, 'a', encoding='utf-8') as file:
                file.write(''.join(json.dumps(row) + '\n' for row in drop.rows()))
            self.path = path
        except OSError as error:
            if not self._told_disk:
                self._told_disk = True
                reason = printable(str(error))
                self.warn(f'mmddp_guard: dropped steps are in this log only: {reason}.')

    def end_run(self, steps: int) -> None:
        if self.count:
            where = printable(f' See {self.path}') if self.path else ''
            self.warn(f'mmddp_guard: dropped {self.count} of {counted(steps, "step")}.{where}')

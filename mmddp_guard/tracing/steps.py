"""Writes steps, backward passes, DDP's reductions and the guard's own waits to the journal."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.backend.events import Backward, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.diagnosis.digests import CollectiveDigest
from mmddp_guard.errors import GuardError, Protocol, failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records.ring import Note
from mmddp_guard.records.schema import GRADIENTS, REBUILD, Awaiting, Batch, Call, Phase, State
from mmddp_guard.tracing import calls
from mmddp_guard.tracing.calls import LaneState
from mmddp_guard.tracing.recorder import OpenEntry, Recorder

_UNTRACED = 'a hang or a crash may get no verdict'


class ProcessTracer(Protocol):
    """What a guard's tracers need of the one ``RankTracer`` of their process."""

    recorder: Recorder

    def begin_step(self, batch: Batch) -> None: ...

    def end_step(self, error: BaseException | None) -> None: ...

    def report(self, error: GuardError) -> None: ...

    def pause_if_asked(self, step: int) -> None: ...

    def note_unfinished(self, path: str) -> None: ...


class StepTracer:
    """Writes one guard's part of the journal. Without a ``tracer`` it records nothing.

    DDP launches its buckets from C++, where no patch sees them. So a whole reduction is one entry,
    and the controller says when the first bucket may leave and when the last one has.
    """

    def __init__(self, tracer: ProcessTracer | None) -> None:
        self.tracer, self.recorder = tracer, None if tracer is None else tracer.recorder
        self.ddp: DistributedDataParallel | None = None
        self.has_updates = False  # a frozen teacher's guard has none, and so nothing to save
        self._parts: list[DistributedDataParallel] = []
        self._lane: LaneState | None = None
        self._entry: OpenEntry | None = None
        self._digests: dict[str, CollectiveDigest] = {}
        self._reductions = 0
        self._waits_since: float | None = None
        self._rebuild_is_due = False

    def follow(self, ddp: DistributedDataParallel) -> None:
        """Trace the reductions of this model, whose reducer the controller drives."""
        if self.recorder is not None:
            self._parts = backend.ddp_parts(ddp)
            self.ddp, self._lane = ddp, self.recorder.lane_of(self._parts[0].process_group)
            self._parameter = next(ddp.parameters())

    def owns(self, reducer: object) -> bool:
        return self.ddp is not None and any(part.reducer is reducer for part in self._parts)

    @failsafe(_UNTRACED)
    def begin_step(self, batch: Batch) -> None:
        if self.tracer is not None:
            self.tracer.begin_step(batch)

    def note_resumed(self, step: int) -> None:
        """Record the step of a checkpoint, so that a fault before the next one comes after it."""
        if self.recorder is not None:
            self.recorder.journal.set_step(step)

    def describe_batch(self, batch: Batch) -> None:
        if self.recorder is not None:
            self.recorder.journal.write_batch(batch._replace(step=self.recorder.journal.step))

    def keep_all_reduces(self, keeps: bool) -> None:
        """Keep the all-reduces of earlier steps while a NaN may yet be found in those."""
        if self.recorder is not None:
            self.recorder.all_reduces.keeps_earlier = keeps

    def enter(self, phase: Phase) -> None:
        if self.recorder is not None and self.recorder.on_training_thread():
            self.recorder.journal.enter(phase)

    @failsafe(_UNTRACED)
    def end_step(self, error: BaseException | None) -> None:
        if self.tracer is not None:
            self.tracer.end_step(error)

    @property
    def in_backward(self) -> bool:
        return self.recorder is not None and self.recorder.in_backward

    @property
    def has_ended_backward(self) -> bool:
        """Return whether this is the training thread, and not inside an outer backward."""
        recorder = self.recorder
        return recorder is not None and recorder.on_training_thread() and not recorder.in_backward

    def begin_reduction(self, steps_run: int) -> tuple[dict[str, CollectiveDigest], str]:
        """Record a reduction, and return what all groups had carried by then.

        That is the same on every rank.

        Also returns the name of DDP's group. ``steps_run`` is part of the entry, so that ranks in
        different steps do not fit.
        """
        recorder, lane = self.recorder, self._lane
        if recorder is None or lane is None:
            return {}, ''
        if self._entry is None and recorder.active:
            call, site = calls.reduction(steps_run), recorder.backward_site
            self._entry = recorder.enter(lane, call, State.FILLING, self._parameter, site)
            self._digests = recorder.digests()
            recorder.announce(self._entry, False)
        return self._digests, lane.name

    @failsafe(_UNTRACED)
    def wait_for_reduction(self) -> None:
        if self.recorder is not None and self._entry is not None:
            self.recorder.set_state(self._entry, State.WAITING)
            self._waits_since = time.perf_counter()

    def end_reduction(self) -> None:
        recorder, ddp = self.recorder, self.ddp
        if recorder is None or ddp is None:
            return
        if self._entry is not None:
            recorder.finish(self._entry)
        recorder.skip_unseen(self._lane)
        if self._waits_since is not None:
            recorder.journal.waited += time.perf_counter() - self._waits_since
        self._entry = self._waits_since = None
        self._reductions += 1
        self._rebuild_is_due = (
            self._reductions == 1 and self._parts[0] is ddp and not ddp.find_unused_parameters
        )

    def fail_reduction(self) -> None:
        if self.recorder is not None and self._entry is not None:
            self.recorder.set_state(self._entry, State.FAILED)
        self._entry = self._waits_since = None

    def rebuild_buckets(self, run: Callable[[], bool]) -> bool:
        """Run DDP's rebuild of its buckets, and record it when it is due.

        DDP asks in every forward, and broadcasts its new layout once.
        """
        recorder, lane = self.recorder, self._lane
        if not self._rebuild_is_due or lane is None or recorder is None or not recorder.active:
            return run()
        self._rebuild_is_due = False
        entry = recorder.enter(lane, recorder.known(Call(REBUILD)), State.WAITING)
        recorder.announce(entry, False)
        rebuilt = recorder.wait_in(entry, run)
        if not rebuilt:
            recorder.take_back(entry)
        return rebuilt

    @failsafe(_UNTRACED)
    def stop_following(self) -> None:
        """Leave DDP's reductions to DDP from now on."""
        entry, self._entry, self.ddp, self._lane = self._entry, None, None, None
        if self.recorder is not None:
            self.recorder.give_up_order()
            if entry is not None:
                self.recorder.finish(entry)

    @contextlib.contextmanager
    def leaving_failed_step(self, step: int) -> Iterator[None]:
        """Record the calls that bring a failed step to its end, without comparing them."""
        recorder = self.recorder
        if recorder is None:
            raise RuntimeError('a rank without a monitor cannot drop a step')
        recorder.journal.set_recovering(step, True)
        recorder.is_recovering = True
        yield
        recorder.skip_unseen()
        recorder.digests()
        recorder.is_recovering = False
        recorder.journal.set_recovering(step, False)


class MessageTracer:
    """Records a guard's own messages, so that a wait for one is seen like any other.

    ``name`` tells this guard's channel from another's, and is the same on every rank.
    """

    def __init__(
        self, tracer: ProcessTracer, name: str, ranks: Sequence[int], group: dist.ProcessGroup
    ) -> None:
        self._tracer, self._recorder = tracer, tracer.recorder
        self._name, self._ranks, self._group = name, ranks, group
        self._lanes: dict[str, LaneState | None] = {}

    def _lane(self, topic: str) -> LaneState | None:
        if topic not in self._lanes:
            name = f'{self._name}: {topic}'
            self._lanes[topic] = self._recorder.lane(name, self._ranks, self._group)
        return self._lanes[topic]

    def posted(self, topic: str) -> None:
        lane = self._lane(topic)
        if lane is not None:
            self._recorder.journal.count(lane.index)

    def waiting(self, topic: str, goal: str, numbers: Mapping[int, int]) -> None:
        recorder, lane = self._recorder, self._lane(topic)
        if lane is not None and (recorder.in_backward or recorder.on_training_thread()):
            recorder.count_unseen()
            needs = tuple(numbers.items())[:1024]
            note = Awaiting(lane.name, goal, needs, recorder.sites.here().site)
            recorder.journal.write(Note.AWAITING, note)

    def waited(self) -> None:
        self._recorder.journal.write(Note.AWAITING, None)

    def spent(self, seconds: float) -> None:
        recorder = self._recorder
        if recorder.in_backward or recorder.on_training_thread():
            recorder.journal.waited += seconds

    def failed(self, error: GuardError) -> None:
        self._tracer.report(error)


class BackwardTracer:
    """Marks the backward phase, and the reductions of the DDP models that no guard repairs.

    Whether a backward reaches such a model is not known. So its entries show who waits for whom,
    and their order proves nothing.

    Attributes:
        next_phase: the one that follows a backward inside a step.
    """

    def __init__(
        self, recorder: Recorder, ranks: Sequence[int], guards: Sequence[StepTracer]
    ) -> None:
        self.next_phase = Phase.UPDATE
        self._recorder, self._ranks, self._guards = recorder, ranks, guards
        self._other_is_prepared = False

    def install(self, patches: Patches) -> None:
        TorchEvents.rebuild_buckets.subscribe(patches, Order.TRACER, self._on_rebuild)
        TorchEvents.prepare_for_backward.listen(patches, Order.TRACER, self._on_prepare)
        TorchEvents.backward.subscribe(patches, Order.TRACER, self._on_backward)

    def _guard_of(self, reducer: object) -> StepTracer | None:
        return next((guard for guard in self._guards if guard.owns(reducer)), None)

    def _on_rebuild(self, proceed: Proceed, call: TorchCall) -> object:
        run, guard = functools.partial(proceed, call), self._guard_of(call.args[0])
        self._recorder.count_unseen()
        try:
            return guard.rebuild_buckets(run) if guard and torch.is_grad_enabled() else run()
        finally:
            self._recorder.skip_unseen()

    def _on_prepare(self, call: TorchCall) -> None:
        guard = self._guard_of(call.args[0])
        if guard is None or guard.ddp is None or backend.reducer_mode(guard.ddp) is not None:
            self._other_is_prepared = True

    def _on_backward(self, proceed: Callable[[Backward], None], call: Backward) -> None:
        recorder, journal = self._recorder, self._recorder.journal
        if recorder.in_backward or not recorder.active or not recorder.on_training_thread():
            return proceed(call)
        recorder.backward_site, phase = recorder.sites.here(), journal.phase
        journal.enter(Phase.BACKWARD if phase.in_step else phase)
        recorder.count_unseen()
        recorder.in_backward = True
        try:
            entry = self._enter_other_models()
            return (
                proceed(call) if entry is None else recorder.wait_in(entry, lambda: proceed(call))
            )
        finally:
            recorder.in_backward = False
            recorder.skip_unseen()
            journal.enter(self.next_phase if phase.in_step else phase)

    def _enter_other_models(self) -> OpenEntry | None:
        is_prepared, self._other_is_prepared = self._other_is_prepared, False
        recorder = self._recorder
        lane = recorder.lane('other reducers', self._ranks) if is_prepared else None
        if lane is None:
            return None
        recorder.mark_unordered(lane)
        call = recorder.known(Call(GRADIENTS))
        return recorder.enter(lane, call, State.WAITING, site=recorder.backward_site)

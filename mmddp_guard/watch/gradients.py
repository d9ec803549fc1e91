"""Puts DDP's reducers in the journal. They launch from C++, where no patch sees them."""

from __future__ import annotations

import functools
import time
from typing import Any, Callable, Sequence

import torch

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.records import GRADIENTS, REBUILD, Call, Phase, State
from mmddp_guard.diagnosis.tally import Tally
from mmddp_guard.patching import Patches
from mmddp_guard.watch import calls
from mmddp_guard.watch.recorder import Recorder, Ticket


class ReducerTraffic:
    """One guarded model's reductions, each as a single entry in its group's lane.

    The guard says when the first bucket may leave, and when the last one has.

    Args:
        steps_run: Part of the entry, so that ranks in different steps do not fit.
    """

    def __init__(self, backwards: Backwards, ddp: Any, steps_run: Callable[[], int]) -> None:
        self._recorder = backwards.recorder
        self._ddp, self._steps_run = ddp, steps_run
        self._track = self._recorder.track_of(ddp.process_group)
        self._tensor = next(ddp.parameters())
        self._ticket: Ticket | None = None
        self._tallies: dict[str, Tally] = {}
        self._reductions = 0
        self._waits_since: float | None = None
        self._rebuild_due = False
        self.armed = False

    @property
    def lane(self) -> str:
        return '' if self._track is None else self._track.name

    @property
    def calls(self) -> int:
        return 0 if self._track is None else self._track.calls

    def owns(self, reducer: Any) -> bool:
        return reducer is self._ddp.reducer

    def is_followed(self) -> bool:
        return torch_compat.reducer_mode(self._ddp) is None

    def begin(self) -> dict[str, Tally]:
        """Returns what all groups had carried at that point, which is the same on every rank."""
        recorder = self._recorder
        if self._ticket is None and self._track is not None and recorder.active:
            call = calls.reduction(self._steps_run())
            site = recorder.backward_site
            self._ticket = recorder.enter(self._track, call, State.FILLING, self._tensor, site)
            self._tallies = recorder.tally()
            recorder.announce(self._ticket, False)
        return self._tallies

    def all_ready(self) -> None:
        if self._ticket is not None:
            self._recorder.set_state(self._ticket, State.WAITING)
            self._waits_since = time.perf_counter()

    def end(self) -> None:
        if self._ticket is not None:
            self._recorder.finish(self._ticket)
        self._recorder.skip_unseen(self._track)
        if self._waits_since is not None:
            self._recorder.journal.waited += time.perf_counter() - self._waits_since
        self._ticket, self.armed, self._waits_since = None, False, None
        self._reductions += 1
        self._rebuild_due = self._reductions == 1 and not self._ddp.find_unused_parameters

    def fail(self) -> None:
        if self._ticket is not None:
            self._recorder.set_state(self._ticket, State.FAILED)
        self._ticket, self.armed, self._waits_since = None, False, None

    def rebuild(self, run: Callable[[], Any]) -> Any:
        """DDP asks in every forward, and broadcasts its new layout once."""
        recorder, track = self._recorder, self._track
        if not (self._rebuild_due and track is not None and recorder.active):
            return run()
        self._rebuild_due = False
        ticket = recorder.enter(track, recorder.known(Call(REBUILD)), State.WAITING)
        recorder.announce(ticket, False)
        rebuilt = recorder.wait_in(ticket, run)
        if not rebuilt:
            recorder.take_back(ticket)
        return rebuilt


class Backwards:
    """Marks the backward phase, and the reductions of the DDP models that no guard repairs.

    Whether a backward reaches such a model is not known. So its entries go in a loose lane, where
    they show who waits for whom, and prove nothing.

    Attributes:
        after: the phase that follows a backward inside a step.
    """

    def __init__(self, recorder: Recorder, ranks: Sequence[int]) -> None:
        self.recorder, self._ranks = recorder, ranks
        self.after = Phase.UPDATE
        self.followed: list[ReducerTraffic] = []
        self.listeners: list[Callable[[], None]] = []
        self._other_is_armed = False
        recorder.before_launch_in_backward = self._begin_armed

    def install(self, patches: Patches) -> None:
        torch_compat.intercept_backward(patches, self._backward)
        torch_compat.intercept_reducers(patches, self._prepare, self._rebuild)

    def _begin_armed(self) -> None:
        """Keeps the order on record the same, whichever parameter a rank reaches first."""
        for traffic in self.followed:
            if traffic.armed:
                traffic.begin()

    def _prepare(self, reducer: Any) -> None:
        if not any(traffic.owns(reducer) and traffic.is_followed() for traffic in self.followed):
            self._other_is_armed = True

    def _rebuild(self, run: Callable[[], Any], reducer: Any) -> Any:
        for traffic in self.followed:
            if traffic.owns(reducer) and torch.is_grad_enabled():
                run = functools.partial(traffic.rebuild, run)
        self.recorder.count_unseen()
        try:
            return run()
        finally:
            self.recorder.skip_unseen()

    def _backward(self, run: Any, roots: Any, gradients: Any, retain_graph: bool) -> None:
        recorder, journal = self.recorder, self.recorder.journal
        if recorder.in_backward or not recorder.active or not recorder.on_trainer():
            run(roots, gradients)
            return
        recorder.backward_site, phase = recorder.sites.here(), journal.phase
        journal.enter(Phase.BACKWARD if phase.in_step else phase)
        recorder.count_unseen()
        recorder.in_backward = True
        try:
            ticket = self._enter_other_models()
            if ticket is None:
                run(roots, gradients)
            else:
                recorder.wait_in(ticket, lambda: run(roots, gradients))
        finally:
            recorder.in_backward = False
            recorder.skip_unseen()
            journal.enter(self.after if phase.in_step else phase)
        for listener in self.listeners:
            listener()

    def _enter_other_models(self) -> Ticket | None:
        armed, self._other_is_armed = self._other_is_armed, False
        track = self.recorder.track('other reducers', self._ranks) if armed else None
        if track is None:
            return None
        self.recorder.loosen(track)
        return self.recorder.enter(
            track,
            self.recorder.known(Call(GRADIENTS)),
            State.WAITING,
            site=self.recorder.backward_site,
        )

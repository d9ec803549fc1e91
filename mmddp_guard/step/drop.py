"""Takes this rank out of a step that all ranks drop, whichever point of it each has reached."""

from __future__ import annotations

from typing import NamedTuple

from mmddp_guard.comm.channel import Channel
from mmddp_guard.recovery.skip import StepSkipper
from mmddp_guard.recovery.zero_fill import FailureReport
from mmddp_guard.state import Progress
from mmddp_guard.step.backward import GradientRepair
from mmddp_guard.step.consistency import ConsistencyCheck
from mmddp_guard.step.fsdp import FsdpRepair
from mmddp_guard.step.losses import LossExchange
from mmddp_guard.tracing.steps import StepTracer


class FailedStep(NamedTuple):
    """The parts in which a step that ends half-way leaves collectives or messages open."""

    progress: Progress
    skipper: StepSkipper
    repair: GradientRepair | None
    fsdp: FsdpRepair | None
    channel: Channel
    losses: LossExchange
    consistency: ConsistencyCheck
    trace: StepTracer

    def leave(self) -> dict[int, FailureReport]:
        """Each rank joins the collectives that its peers have launched, until all have given up."""
        skipper, repair, rank = self.skipper, self.repair, self.channel.rank
        if not skipper.has_peers:
            reports = {rank: skipper.give_up()}
            if repair is not None:
                repair.reset_alone()
        else:
            with self.trace.leaving_failed_step(self.progress.steps):
                with self.losses.lock:
                    self.losses.abandon()
                if repair is None:
                    reports = {rank: skipper.give_up()}
                    skipper.catch_up(reports, lambda: None)
                else:
                    reports = self._catch_up_with_buckets(repair)
                self.channel.forget_failed_step()
                self.consistency.forget()
        if self.fsdp is not None:
            self.fsdp.reset()
        return reports

    def _catch_up_with_buckets(self, repair: GradientRepair) -> dict[int, FailureReport]:
        skipper, reducer = self.skipper, repair.reducer

        def flush_reducer() -> None:
            self.trace.begin_reduction(self.progress.steps_run)
            reducer.flush()
            self.trace.end_reduction()

        with repair.running_backward():
            has_begun = reducer.has_begun
            if has_begun:  # the peers must know that this rank will reduce
                self.trace.begin_reduction(self.progress.steps_run)
            reports = {
                self.channel.rank: skipper.give_up(reducer.must_hold, reducer.has_launched_all)
            }
            if has_begun:
                flush_reducer()
            skipper.catch_up(reports, flush_reducer)
            if any(report.lost_its_wait for report in reports.values()):
                # That rank's reducer still expects gradients. Only a whole reduction ends that.
                flush_reducer()
            repair.reset(must_hold=any(report.must_hold for report in reports.values()))
        return reports

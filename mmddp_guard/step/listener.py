"""How checks, saving and hosts follow a step without being part of it."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, NamedTuple, Optional, Union

from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import PeerDisabled, is_the_jobs, report_bug
from mmddp_guard.records.schema import Finding
from mmddp_guard.step.batches import Forward
from mmddp_guard.step.bugs import POSSIBLE_BUGS, BugHandler
from mmddp_guard.step.decide import Decision
from mmddp_guard.step.losses import Exchange
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.reporting import Reporter
from mmddp_guard.step.stop import Stopper


class Advice(NamedTuple):
    """A warning that the first rank logs. Of those with one ``topic``, only the first is logged."""

    text: str
    topic: str = ''


class PreventedDrift(NamedTuple):
    """A ``drift`` finding that comes before the weights differ, so that they can be saved."""

    finding: Finding


Result = Union[Advice, Finding, PreventedDrift]
Results = Optional[Iterable[Result]]


class Listener:
    """Gets the record of each step. A method may yield advice, or a finding that stops the job.

    The methods stand in the order of a step. They run on every rank, unless they say otherwise.

    Attributes:
        lost: What the user loses after a bug in this listener. None means that other ranks wait
            for its messages, so a bug disables the whole guard.
    """

    lost: str | None = None

    def begin_step(self, step: StepRecord) -> Results:
        """Run before the step's first forward."""
        return None

    def on_batch(self, step: StepRecord, batch: object) -> Results:
        """Run if the loop or the host hands the step's batch over."""
        return None

    def on_forward(self, step: StepRecord, first: Forward | None) -> Results:
        """Run as a forward with gradients begins. ``first`` is given once in a step."""
        return None

    def on_losses(self, step: StepRecord) -> Results:
        """Run when this rank's losses are there, which is usually still under autocast."""
        return None

    def on_logged_values(self, exchange: Exchange) -> Results:
        """Run when all ranks' losses have come. That may be some steps later, on any thread."""
        return None

    def after_reduction(self, step: StepRecord) -> Results:
        """Run inside ``backward()``, once the gradients are averaged."""
        return None

    def before_update(self, step: StepRecord) -> Results:
        """Run before the gradients are unscaled or applied. A rank may leave an update out."""
        return None

    def digest(self) -> int:
        """Return a hash that travels with this rank's report before an update."""
        return 0

    def on_unequal_digests(self, step: StepRecord, round_number: int) -> Results:
        """Run before an update for which the ranks' digests differ."""
        return None

    def on_excused_nan(self, step: StepRecord, decision: Decision) -> Results:
        """Run if training goes on although something was not finite."""
        return None

    def after_update(self, step: StepRecord) -> Results:
        """Run after each optimizer's step."""
        return None

    def after_drop(
        self, step: StepRecord, causes: Mapping[int, Cause], error: BaseException | None
    ) -> Results:
        """Run after the rollback. ``causes`` is empty if only an update was left out."""
        return None

    def finish_step(self, step: StepRecord) -> Results:
        """Run at the end of a step that was neither dropped nor left by an error."""
        return None

    def on_error(self, step: StepRecord, error: BaseException) -> Results:
        """Run on a rank whose step an error leaves."""
        return None

    def end_step(self, step: StepRecord) -> Results:
        """Run after every step, however it ended."""
        return None

    def note_weights(self, step: StepRecord) -> Results:
        """Run when the weights are those that a later ``compare_weights`` is about."""
        return None

    def compare_weights(self, step: StepRecord) -> Results:
        """Run when all ranks are known to come here, so that they may wait for each other."""
        return None

    def before_validation(self, step: StepRecord) -> Results:
        """Run as a validation begins, if the host knows of it."""
        return None

    def before_save(self, step: StepRecord) -> Results:
        """Run on a rank that is about to save the model."""
        return None

    def after_save(self, step: StepRecord, path: str) -> Results:
        """Run on a rank that has saved the model to this file."""
        return None

    def finish_run(self, step: StepRecord) -> Results:
        """Run when the guard is closed after a run without an error."""
        return None

    def before_close(self, step: StepRecord) -> Results:
        """Run last of all, however the run has ended. It must not wait for another rank."""
        return None


class Listeners:
    """Passes each event to the listeners, logs their advice, and stops the job for a finding.

    A disabled guard passes on nothing.
    """

    def __init__(self, reporter: Reporter, stopper: Stopper, bugs: BugHandler) -> None:
        self._reporter, self._stopper, self._bugs = reporter, stopper, bugs
        self._by_event: dict[str, list[Listener]] = {}

    def add(self, listeners: Iterable[Listener]) -> None:
        """Add these after the earlier ones, each for the events that it overrides."""
        for listener in listeners:
            for name, default in vars(Listener).items():
                if callable(default) and getattr(type(listener), name) is not default:
                    self._by_event.setdefault(name, []).append(listener)

    def emit(self, event: Callable[..., Results], *arguments: object) -> None:
        """Call the method ``event`` of every listener, and act on what it yields."""
        for listener in self._by_event.get(event.__name__, ()):
            if self._bugs.is_disabled:
                return
            try:
                for result in getattr(listener, event.__name__)(*arguments) or ():
                    self._act_on(result)
            except POSSIBLE_BUGS as error:
                self._handle(listener, error)

    def digest(self) -> int:
        """Return the listeners' digests as one number."""
        digests = []
        for listener in self._by_event.get(Listener.digest.__name__, ()):
            try:
                digests.append(listener.digest())
            except Exception as error:
                self._handle(listener, error)
        return hash(tuple(digests))

    def _act_on(self, result: Result) -> None:
        if isinstance(result, Advice):
            self._reporter.warn(result.text, result.topic)
        elif isinstance(result, PreventedDrift):
            self._stopper.stop(result.finding, before_drift=True)
        else:
            self._stopper.stop(result)

    def _handle(self, listener: Listener, error: BaseException) -> None:
        if listener.lost is None or isinstance(error, PeerDisabled) or is_the_jobs(error):
            self._bugs.handle(error)
        else:
            report_bug(listener.lost, error)

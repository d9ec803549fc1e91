"""Finds updates on gradients that nothing has averaged, and proves that they part the ranks."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, TorchCall, TorchEvents
from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.comm import timed
from mmddp_guard.diagnosis.averaging import Reason, Unaveraged, describe_unreduced
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Site
from mmddp_guard.step.batches import Forward
from mmddp_guard.step.listener import Advice, Result, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.tracing import calls
from mmddp_guard.wording import indented

_TOPIC = 'after update'
_MOST_UPDATES = 32
_UNCHECKED = 'gradients that were not averaged are noticed only as drift'


class _AfterUpdate(NamedTuple):
    """Checksums of the parameters that DDP reduces, or 0, and of those that nothing reduces."""

    number: int
    hardware: str
    reduced: int
    unreduced_at_first: int
    unreduced: int


class AveragingCheck(Check):
    """A loop may average its gradients itself, so only different weights are proof.

    They are compared after the 1st, 2nd, 4th, ... update in doubt, and never in a usual run.
    """

    lost = _UNCHECKED

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._found: Unaveraged | None = None  # unless the weights may have been averaged since
        self._watching = Patches()
        context.patches.on_undo(self._watching.undo)
        self._reason, self._has_warned = Reason.NO_FORWARD, False  # if a backward came now
        self._number = self._doubts = self._optimizers = self._unreduced_at_first = 0
        self._seconds, self._unreduced_updates = timed.SECONDS, 0
        self._unreduced: dict[str, Tensor] = {}
        self._sent: dict[int, tuple[_AfterUpdate, Unaveraged | None]] = {}

    def after_reduction(self, step: StepRecord) -> Results:
        self._unreduced_updates, self._reason = 0, Reason.SECOND_BACKWARD
        return None

    def on_forward(self, step: StepRecord, first: Forward | None) -> Results:
        self._reason = Reason.NO_SYNC
        if self._found is None or self._found.reason is not Reason.SECOND_BACKWARD:
            return None
        return self.before_save(step)  # which is no form of local SGD, so nothing will mend it

    def before_update(self, step: StepRecord) -> Iterator[Result]:
        context = self.context
        self._notice_averaging()
        self._unreduced_updates += 1
        # Inferred steps have their comparison at a reduction, which such a loop never reaches.
        is_overdue = self._unreduced_updates > context.options.drift_interval
        if is_overdue and not context.marks_steps and self._found is not None:
            yield self._found.finding(step.number, step.when)
        is_ddp = context.channel.peers and context.weights.are_replicated
        if is_ddp and self._optimizers != len(context.updates.optimizers):
            self._optimizers = len(context.updates.optimizers)
            self._unreduced = self._unreduced_parameters()
            self._unreduced_at_first = backend.fingerprint(self._unreduced.items())

    def after_update(self, step: StepRecord) -> Iterator[Result]:
        weights, channel = self.context.weights, self.context.channel
        reason, self._reason = self._reason, Reason.NO_FORWARD
        self._number += 1
        is_local = self.context.progress.update.has_local_gradients and not self._has_warned
        has_unreduced = bool(self._unreduced) and self._number <= _MOST_UPDATES
        if not (is_local or has_unreduced) or not channel.peers:
            return
        self._doubts += 1
        if self._doubts & (self._doubts - 1) or not weights.has_equal_gradients:
            return
        reduced = ((n, p) for n, p in weights.shared() if n in weights.reduced and p.requires_grad)
        checksums = _AfterUpdate(
            self._number,
            weights.accelerator.name(),
            backend.fingerprint(reduced) if is_local else 0,
            self._unreduced_at_first,
            backend.fingerprint(self._unreduced.items()),
        )
        recorder = self.context.recorder
        site = recorder.backward_site.site if recorder and recorder.backward_site else Site()
        cause = Unaveraged(step.label, reason, site) if is_local else None
        self._sent[self._number] = checksums, cause
        channel.post(_TOPIC, codec.dumps(checksums), number=self._number)
        yield from self._compare(self._seconds)

    def compare_weights(self, step: StepRecord) -> Results:
        self._forget()  # the check for drift has come first, and found no reason to stop
        return None

    def before_save(self, step: StepRecord) -> Iterator[Result]:
        if self._sent and not self._has_warned and self.context.channel.peers:
            yield from self._compare(0)
        self._notice_averaging()
        if self._found is not None:
            yield self._found.finding(step.number, step.when)

    def finish_run(self, step: StepRecord) -> Results:
        return self.before_save(step)

    def _compare(self, seconds: float) -> Iterator[Advice]:
        """Compare with the answers that have come. One rank may train alone, so late ones count."""
        channel = self.context.channel
        replies = channel.collect_within(seconds, _TOPIC)
        is_complete = sum(reply.senders for reply in replies) == channel.peers
        self._seconds = timed.SECONDS if is_complete else 0
        for payload in {reply.payload for reply in replies}:
            theirs = codec.loads(_AfterUpdate, payload)
            ours, cause = self._sent.get(theirs.number, (None, None))
            if ours is None or ours.hardware != theirs.hardware:  # which may round differently
                continue
            if cause and theirs.reduced not in (0, ours.reduced) and not self._has_warned:
                self._found, self._has_warned = cause, True
                for event in (TorchEvents.collective, TorchEvents.ddp_broadcast):
                    event.listen(self._watching, Order.STEP, self._on_collective)
                if cause.reason is not Reason.SECOND_BACKWARD:  # whose verdict follows at once
                    yield Advice(indented(cause.warning()))
            were_equal = ours.unreduced_at_first == theirs.unreduced_at_first
            if self._unreduced and were_equal and ours.unreduced != theirs.unreduced:
                names = [name for name, p in self._unreduced.items() if p.grad is not None]
                yield Advice(indented(describe_unreduced(names or list(self._unreduced))))
                self._unreduced = {}

    def _forget(self) -> None:
        self._found = None
        self._watching.undo()

    def _notice_averaging(self) -> None:
        marks = self.context.updates.marks
        if self._found is not None and (marks.versions_differ() or marks.values_differ()):
            self._forget()

    @failsafe(_UNCHECKED)
    def _on_collective(self, call: TorchCall) -> None:
        """Notice a collective on the weights. A broadcast leaves the sender's as they were."""
        plain = list(filter(backend.has_own_data, self.context.weights.parameters))
        addresses, size = set(map(Tensor.data_ptr, plain)), sum(map(Tensor.numel, plain))
        for tensor in filter(backend.has_own_data, calls.tensors_in(call.args)):
            if tensor.data_ptr() in addresses or tensor.numel() >= size:
                self._forget()

    def _unreduced_parameters(self) -> dict[str, Tensor]:
        """Return the optimizers' parameters that DDP neither reduces nor was told to ignore."""
        weights = self.context.weights
        names = {id(p): name for name, p in weights.module.named_parameters()}
        meant = {*getattr(weights.ddp, 'parameters_to_ignore', ()), *weights.reduced}
        found = {}
        for number, group in enumerate(weights.groups()):
            for at, p in enumerate(group['params']):
                outside = f'(outside the model).param_groups[{number}][{at}] of {list(p.shape)}'
                name = names.get(id(p), outside)
                if name not in meant and p.requires_grad and backend.has_own_data(p):
                    found[name] = p
        return found

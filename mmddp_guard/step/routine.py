"""The listeners that every guard has: the log of repairs, and spoilt statistics."""

from __future__ import annotations

import logging
from typing import Iterator, Mapping

from mmddp_guard.diagnosis import repairs as wording
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.controller import StepController
from mmddp_guard.step.decide import Decision, Excuse
from mmddp_guard.step.listener import Advice, Listener, Result, Results
from mmddp_guard.step.losses import Exchange
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext
from mmddp_guard.wording import by_module

# A run can take days, so what is said of the whole run does not wait for its end.
_SUM_UP_AFTER = 200
_NO_OPTIMIZER = (
    'mmddp_guard: no optimizer has stepped so far, so the gradients are not checked for NaN, and '
    'there will be no emergency checkpoint.'
)


class RepairLog(Listener):
    """Logs each step's repairs once all of them are known, and what nobody has used."""

    lost = 'repairs are not logged'

    def __init__(self, context: SyncContext, controller: StepController) -> None:
        self._context, self._controller, self._reporter = context, controller, context.reporter

    def begin_step(self, step: StepRecord) -> Results:
        if step.run == 1:
            self._reporter.announce(self._controller.sync.repair_off, self._controller.on_bad_step)
            if self._context.trace.recorder is not None:
                self._reporter.announce_heartbeat()
        return None

    def on_logged_values(self, exchange: Exchange) -> Results:
        self._reporter.note_repairs(exchange.repairs(), exchange.step)
        return self.after_reduction(self._context.progress.step)

    def after_reduction(self, step: StepRecord) -> Results:
        if not step.is_open:
            self._log(self._context.losses.awaited_steps)
        return None

    def after_drop(
        self, step: StepRecord, causes: Mapping[int, Cause], error: BaseException | None
    ) -> Results:
        self._reporter.forget_repairs(step)
        return None

    def end_step(self, step: StepRecord) -> Iterator[Result]:
        self._log(self._context.losses.awaited_steps)
        if step.run == _SUM_UP_AFTER:
            yield from self._name_unused(step)
            if not self._context.updates.optimizers:
                yield Advice(_NO_OPTIMIZER, 'no optimizer')

    def before_close(self, step: StepRecord) -> Results:
        self._log([])
        return self._name_unused(step)

    def _log(self, awaited: list[StepRecord]) -> None:
        is_exact = self._controller.sync.repair_off is None
        self._reporter.log_repairs(awaited, is_exact, self._context.trace.recorder)

    def _name_unused(self, step: StepRecord) -> list[Advice]:
        names = self._controller.sync.never_used_parameters()
        steps = step.run or self._context.progress.update.total
        return [Advice(wording.describe_never_used(names, steps), 'never used')] if names else []


class SpoiltStatistics(Listener):
    """Puts back the buffers that a NaN has reached in a step whose update was left out.

    A loss scaler keeps a NaN from the weights, but not from BatchNorm's running statistics.
    """

    lost = 'a NaN may stay in the running statistics'

    def __init__(self, context: SyncContext, buffers: BufferCopier) -> None:
        self._context, self._buffers, self._count = context, buffers, 0

    def on_excused_nan(self, step: StepRecord, decision: Decision) -> Results:
        snapshot = self._buffers.snapshot
        if snapshot is None or decision.excuse is Excuse.ONLY_WARNS:
            return None
        restored = snapshot.restore_spoilt()
        if not restored:
            return None
        self._count += 1
        if self._count & (self._count - 1) == 0:
            prefixes = {part: name for name, part in self._context.weights.module.named_modules()}
            names = [f'{prefixes.get(part, "")}.{name}'.lstrip('.') for part, name in restored]
            # Not the host's logger, which hides warnings on every rank but the first.
            logging.getLogger('mmddp_guard').warning(
                'mmddp_guard: rank %d put back statistics and other buffers that had become NaN '
                'by %s. So far: %d.\n  %s',
                self._context.channel.rank,
                step.label,
                self._count,
                '\n  '.join(by_module(names, 6)),
            )
        return None

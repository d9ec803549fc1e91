"""Follows DDP's ``join()``, under which ranks leave one by one and so can exchange nothing."""

from __future__ import annotations

from mmddp_guard import backend
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.step.controller import StepController
from mmddp_guard.step.messages import StepCounts
from mmddp_guard.step.sync.base import SyncContext


class ModeWatcher:
    """Notices the modes of DDP that a program switches on after the guard was made."""

    def __init__(self, context: SyncContext, controller: StepController) -> None:
        self._context, self._controller = context, controller
        TorchEvents.join_exit.subscribe(context.patches, Order.STEP, _on_join_exit)

    def catch_up(self) -> None:
        """Act on what the program has switched since the guard's last call."""
        context, controller, channel = self._context, self._controller, self._context.channel
        is_joining = backend.is_joining(context.weights.wrapper)
        if channel.is_suspended and not is_joining:
            self._meet_again()
        was_off = controller.sync.repair_off
        controller.sync.notice_mode()
        repair_off = controller.sync.repair_off
        if was_off is None and repair_off is not None:
            context.losses.collect()
            controller.stop_dropping()
            context.reporter.announce_repair_off(repair_off)
        if is_joining and channel.peers:
            context.losses.collect()
            context.collectives.check()
            if context.trace.recorder is not None:
                context.trace.recorder.give_up_order()
            channel.suspend()
            context.losses.abandon()

    def _meet_again(self) -> None:
        """Resume the messages, and go on from the number of the rank that made the most steps."""
        context, step = self._context, self._controller.record
        context.losses.collect()
        context.channel.resume()
        context.losses.abandon()
        counts = StepCounts(step.number, step.run)
        everyones = context.channel.all_gather('after join', counts, 'to leave join()')
        number, run = map(max, zip(*everyones.values()))
        self._controller.amend(number=number, run=run)


def _on_join_exit(proceed: Proceed, call: TorchCall) -> object:
    result = proceed(call)
    backend.note_end_of_join(call.args[0])
    return result

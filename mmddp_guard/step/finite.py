"""Finds out whether any rank's loss or gradients are not finite, and what follows from that."""

from __future__ import annotations

import collections
import functools
import math
import operator
from concurrent.futures import Future
from typing import Callable, Mapping, NamedTuple, NoReturn, Sequence, SupportsFloat

import torch
from torch import Tensor
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.bitmask import Mask, mask_of, numbers_in, size_of
from mmddp_guard.comm.channel import Channel, by_rank
from mmddp_guard.diagnosis import drops, nonfinite
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Finding
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.state import Step, TrainingState
from mmddp_guard.step.loss_values import TOTAL, as_tensor
from mmddp_guard.step.losses import Exchange, HostCopier
from mmddp_guard.step.messages import BadGradients
from mmddp_guard.wording import name_ranks, printable

_TOPIC, _GRADIENTS = 'status', 'gradients'
_BLAME_SECONDS = 3.0
_UNCHECKED = 'a NaN may reach the weights'
_FROM_A_FINITE_LOSS = Cause(drops.GRADIENT, 'had gradients that are not finite, from a finite loss')
_AFTER_BACKWARD = Cause(drops.GRADIENT, 'had gradients that became NaN or infinite after backward')


class _Fault(NamedTuple):
    step: Step
    causes: Mapping[int, Cause]


class _Own(NamedTuple):
    step: Step
    values: Mapping[str, SupportsFloat]


class QueuedCheck(NamedTuple):
    """The check before an update, which the host has not waited for.

    Attributes:
        on_device, is_good: Whether this rank may keep the update.
        exchanges: The losses of its step, if those were not known either.
        local_flags: For each backward since the update before, this rank's own gradients.
    """

    step: Step
    on_device: Tensor
    is_good: Future[bool]
    exchanges: Sequence[Exchange]
    local_flags: Sequence[list[Tensor]]


class FiniteChecker:
    """A loss counts once a backward has followed it: a loop may skip a NaN by itself.

    Attributes:
        has_scaler: a host sets it for a loss scaler that the guard would not see.
        has_seen_backward: in the latest step.
        has_kept_batch: the journal has this rank's first batch whose NaN is still to be judged.
    """

    def __init__(
        self, state: TrainingState, channel: Channel, stopper: Stopper, warn: Callable[[str], None]
    ) -> None:
        self.has_scaler = self.has_seen_backward = self.has_kept_batch = False
        self._weights, self._updates, self._progress = state
        self._channel, self._stopper, self._warn = channel, stopper, warn
        self._parsed: list[Exchange] = []
        self._used: list[Exchange] = []
        self._postponed: collections.deque[Exchange] = collections.deque()
        # Of the step's latest backward: the losses, and this rank's gradients before the average.
        self._latest_postponed: tuple[list[Exchange], list[Tensor] | None] = ([], None)
        self._own_parsed: _Own | None = None
        self._own_used: collections.deque[_Own] = collections.deque(maxlen=256)
        self._flags: list[Tensor] | None = None
        self._flags_since_update: collections.deque[list[Tensor]] = collections.deque(maxlen=256)
        self._causes: Mapping[int, Cause] = {}
        self._unless_skipped: _Fault | None = None  # the verdict, if the NaN reaches an update
        self._forbids_update = self._told_skipped = False
        self._streak = self._streak_at = self._overflows = 0
        self._told: set[str] = set()

    @property
    def is_scaled(self) -> bool:
        return self.has_scaler or self._updates.scaler is not None

    def begin_step(self) -> None:
        self._parsed, self._used, self._own_parsed, self._flags = [], [], None, None
        self.has_seen_backward, self._latest_postponed = False, ([], None)
        self.has_kept_batch &= bool(self._postponed or self._unless_skipped)

    def forget(self) -> None:
        self.begin_step()
        self._own_used.clear()
        self._flags_since_update.clear()
        self._postponed.clear()

    def expect_losses(self, exchange: Exchange) -> None:
        if exchange.is_training:
            self._parsed.append(exchange)

    def note_own(self, values: Mapping[str, SupportsFloat]) -> None:
        """A total that a user's parser made, and that no message has carried."""
        if torch.is_grad_enabled():
            kept = {k: v.detach() if isinstance(v, Tensor) else v for k, v in values.items()}
            self._own_parsed = _Own(self._progress.now, kept)

    def drop_own(self) -> None:
        """It was only a part of a total that a message carries."""
        self._own_parsed = None

    def note_backward(self) -> None:
        self.has_seen_backward = True
        self._used += self._parsed
        self._own_used += [] if self._own_parsed is None else [self._own_parsed]
        self._parsed, self._own_parsed = [], None

    @failsafe(_UNCHECKED)
    def check_local_gradients(self, clear_nan: bool) -> None:
        """They are complete, and DDP has yet to write the averages over them. Does not wait."""
        if not self.is_scaled and self._flags is None:
            self._flags = tensors.start_finite_check(self._weights.gradients())
            self._flags_since_update.append(self._flags)
            if clear_nan and not all(map(bool, self._flags)):
                for gradient in filter(backend.has_own_data, self._weights.gradients()):
                    gradient.zero_()

    def postpone(self) -> bool:
        """Leave this step's losses to ``judge_postponed``, if they alone tell all ranks enough."""
        used = self._used
        if self._own_used or not used or any(exchange.total is None for exchange in used):
            return False
        self._postponed += used
        self._latest_postponed, self._used, self._flags = (used, self._flags), [], None
        return True

    @property
    def is_behind(self) -> bool:
        return bool(self._postponed)

    def judge_postponed(self, up_to: float) -> bool:
        """Those of the first ``up_to`` steps that have come. Returns whether one was not finite."""
        faults: dict[int, _Fault] = {}
        while self._postponed and self._postponed[0].losses:
            if self._postponed[0].step.run > up_to:
                break
            exchange = self._postponed.popleft()
            if exchange.causes:
                faults.setdefault(exchange.step.run, _Fault(exchange.step, exchange.causes))
            else:
                self._causes = {}
        for fault in faults.values():
            self._causes = fault.causes
            if self.is_scaled:
                self._count_overflow(fault)
            elif self._unless_skipped is None:
                self._unless_skipped = fault
        return bool(faults)

    def find_causes(self, may_ask: bool, always_asks: bool) -> dict[int, Cause]:
        """The same on every rank. All must call it, and with the same arguments."""
        used, self._used, gradients_matter = self._used, [], not self.is_scaled
        self._flags = self._flags if gradients_matter else None
        causes = {rank: cause for exchange in used for rank, cause in exchange.causes.items()}
        has_total = any(TOTAL in own.keys for exchange in used for own in exchange.losses)
        # What a user's parser logs may be a mean already, or not be the total at all.
        known = {} if self._own_used else causes
        if always_asks:
            return self._ask(self._gradient_cause() if gradients_matter else None, known)
        if causes != known or (may_ask and not has_total):
            return self._ask(None, known)
        if has_total:
            self._own_used.clear()
        suspects = _lacking_keys(used) if may_ask and gradients_matter and not causes else {}
        return suspects if suspects and not self.has_finite_gradients() else causes

    @failsafe(_UNCHECKED, lambda *_: True)
    def has_finite_gradients(self, optimizer: Optimizer | None = None) -> bool:
        return tensors.are_finite(self._weights.gradients(optimizer))

    def _gradient_cause(self) -> Cause | None:
        self.check_local_gradients(clear_nan=False)
        flags, self._flags = self._flags, None
        if all(map(bool, flags or ())):
            return None
        return nonfinite.IN_A_SHARD if self._weights.has_units else _FROM_A_FINITE_LOSS

    def _ask(self, of_gradients: Cause | None, known: Mapping[int, Cause]) -> dict[int, Cause]:
        used = list(self._own_used)
        self._own_used.clear()
        own = next(filter(None, map(self._own_cause, used)), of_gradients)
        self._channel.post(_TOPIC, b'' if own is None else codec.dumps(own))
        replies = self._channel.collect(_TOPIC, 'to finish backward')
        given = by_rank(reply for reply in replies if reply.payload)
        causes = {peer: codec.loads(Cause, data) for peer, data in given.items()}
        causes.update({} if own is None else {self._channel.rank: own})
        causes.update(known)
        # One rank's NaN loss may have reached the others' gradients.
        of_losses = {rank: cause for rank, cause in causes.items() if cause.kind == drops.LOSS}
        return dict(sorted((of_losses or causes).items()))

    def _own_cause(self, own: _Own) -> Cause | None:
        """Reading a part waits for the GPU, so the total comes first."""
        if math.isfinite(own.values.get(TOTAL, 0)):
            return None
        cause = nonfinite.loss_cause({key: float(value) for key, value in own.values.items()})
        progress = self._progress
        if cause is None or own.step.number == progress.steps:
            return cause
        progress.batch = progress.batch._replace(images=own.step.batch.images)
        return cause._replace(what=f'{cause.what} in step {own.step.number}, of the same update')

    def read(self, exchange: Exchange) -> None:
        """Once its losses have come."""
        if not exchange.are_losses:
            return
        if exchange.keys_differ:
            keys = dict.fromkeys(key for own in exchange.losses for key in own.keys if TOTAL in key)
            for own in exchange.losses:
                lacking = [key for key in keys if key not in own.keys]
                exchange.missing.update(
                    dict.fromkeys(numbers_in(own.ranks * bool(lacking)), lacking)
                )
        for own in exchange.losses:
            for rank in numbers_in(own.ranks) if own.nonfinite else ():
                values = dict(zip(own.keys, own.nonfinite))
                cause = nonfinite.loss_cause(values, exchange.missing.get(rank, ()))
                if cause is not None:
                    exchange.causes[rank] = cause
                if cause is None or not exchange.is_training:
                    self._mention(rank, values)

    @failsafe('a logged value that is not finite goes unmentioned')
    def _mention(self, rank: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            if not math.isfinite(value) and key not in self._told and len(self._told) < 100:
                self._told.add(key)
                self._warn(
                    f'mmddp_guard: {name_ranks([rank])} had {printable(key)} = {value}. It feeds '
                    'no gradient, so training goes on. This is said once for each key.'
                )

    def stop_or_go_on(
        self, causes: Mapping[int, Cause], is_reduced: bool, will_see_update: bool
    ) -> None:
        """For a step that is not dropped. If the update will be seen, the verdict waits for it."""
        self._causes, fault = causes, _Fault(self._progress.now, causes)
        if causes and self.is_scaled:
            self._count_overflow(fault)
        elif causes:
            if not will_see_update:
                self._stop(self._unless_skipped or fault)
            self._unless_skipped = self._unless_skipped or fault
            # With finite gradients, an update is not the loop's own remedy for a NaN.
            self._forbids_update = is_reduced and self.has_finite_gradients()
        elif self._unless_skipped is not None and self.has_finite_gradients():
            self._go_on_after_nan()

    def _finding(self, fault: _Fault) -> Finding:
        size = size_of(self._channel.peers) + 1
        return nonfinite.in_step(fault.step.number, fault.step.label, fault.causes, size)

    def _stop(self, fault: _Fault) -> NoReturn:
        self._stopper.stop(self._finding(fault), fault.step.batch)

    def check_update(self, optimizer: Optimizer) -> None:
        """Waits for the device."""
        if self.is_scaled:
            return
        if self._unless_skipped is not None:
            if self._forbids_update or not self.has_finite_gradients(optimizer):
                self._stop(self._unless_skipped)
            self._go_on_after_nan()
        step, flags = self._step_of_update, self._take_local_flags()
        if not self.has_finite_gradients(optimizer):
            self._report(step, _first_bad(flags), is_refused=True)
            self._stop(_Fault(step, self._blame(step, flags)))

    @property
    def _step_of_update(self) -> Step:
        return self._progress.now._replace(label=self._progress.label)

    def _take_local_flags(self) -> list[list[Tensor]]:
        flags = list(self._flags_since_update)
        self._flags_since_update.clear()
        return flags

    def queue_check(self, optimizer: Optimizer, copier: HostCopier) -> QueuedCheck | None:
        """What ``check_update`` decides, computed on the GPU. None if that cannot be done."""
        if self._forbids_update:
            return None
        final = tensors.start_finite_check(self._weights.gradients(optimizer))
        exchanges, own = self._latest_postponed[0], self._latest_postponed[1] or []
        totals = [exchange.total for exchange in exchanges if exchange.total is not None]
        device = self._weights.device
        if not final or any(flag.device != device for flag in (*final, *own)):
            return None
        losses = [tensors.is_finite(as_tensor(total, device).to(device)) for total in totals]
        has_losses = functools.reduce(operator.and_, losses or final)
        is_good = functools.reduce(operator.and_, final)
        if losses and own:
            # A NaN loss passes only if the loop has mended the gradients that it gave.
            is_good = is_good & (has_losses >= functools.reduce(operator.and_, own))
        step, flags = self._step_of_update, self._take_local_flags()

        def report(answers: list[float]) -> bool:
            """On the copier's thread, so the peers learn of it whatever this rank's loop does."""
            if not (answers[0] and answers[1]):
                read = iter(answers[2:])
                local = [[next(read) for _ in each] for each in flags]
                self._report(step, _first_bad(local), is_refused=not answers[0])
            return bool(answers[0])

        answer = copier.read([is_good, has_losses, *(f for each in flags for f in each)], report)
        return QueuedCheck(step, is_good, answer, exchanges, flags)

    def finish_check(self, check: QueuedCheck) -> None:
        """Once its losses have been judged, and a bad update has been undone."""
        fault, guilty = self._unless_skipped, [r for own in check.exchanges for r in own.causes]
        if not check.is_good.result():
            if fault is None:
                causes = _lacking_keys(check.exchanges) or self._blame(
                    check.step, check.local_flags
                )
                fault = _Fault(check.step, causes)
            self._stop(fault)
        if fault is not None:
            reports = self._reports(check.step, mask_of(guilty))
            if any(report.is_refused for report in reports.values()):
                self._stop(fault)
            self._go_on_after_nan()

    def _report(self, step: Step, first: int, is_refused: bool) -> None:
        own = BadGradients(step.run, first, is_refused)
        self._channel.post(_GRADIENTS, codec.dumps(own), is_urgent=True)

    def _reports(self, step: Step, ranks: Mask) -> dict[int, BadGradients]:
        """Averaged gradients bring all ranks to send one, and others may not."""
        read, channel = functools.partial(codec.loads, BadGradients), self._channel
        replies = channel.collect_within(
            _BLAME_SECONDS,
            _GRADIENTS,
            lambda data: read(data).run < step.run,
            ranks & channel.peers,
        )
        return {peer: read(data) for peer, data in by_rank(replies).items()}

    def _blame(self, step: Step, flags: Sequence[list[Tensor]]) -> dict[int, Cause]:
        """The ranks whose own gradients were the first not to be finite."""
        firsts = {rank: own.first for rank, own in self._reports(step, self._channel.peers).items()}
        firsts[self._channel.rank] = _first_bad(flags)
        earliest = min(firsts.values())
        ranks = [rank for rank in sorted(firsts) if firsts[rank] == earliest]
        if earliest == len(flags):
            return dict.fromkeys(ranks, _AFTER_BACKWARD)
        is_vague = len(ranks) > 1 and getattr(self._weights.ddp, 'gradient_as_bucket_view', False)
        return dict.fromkeys(ranks, nonfinite.MAYBE_AVERAGED if is_vague else _FROM_A_FINITE_LOSS)

    def would_refuse(self, optimizer: Optimizer) -> bool:
        return not (self.is_scaled or self.has_finite_gradients(optimizer))

    def _go_on_after_nan(self) -> None:
        fault, self._unless_skipped, self._forbids_update = self._unless_skipped, None, False
        self.has_kept_batch = False
        if fault is not None and not self._told_skipped:
            self._told_skipped = True
            text = 'It reached no update, so training goes on. This is said once.'
            self._warn(printable(f'mmddp_guard: {self._finding(fault).summary}. {text}'))

    def _count_overflow(self, fault: _Fault) -> None:
        """The scaler skips the update. Warnings come at growing intervals."""
        step, causes = fault
        self._streak = self._streak + 1 if self._streak_at == step.run - 1 else 1
        self._streak_at, self._overflows = step.run, self._overflows + 1
        if self._streak >= nonfinite.MOST_OVERFLOWS:
            self.stop_for_overflow(step)
        if self._overflows & (self._overflows - 1) == 0:
            rank = min(causes)
            images = [path for path, _ in step.batch.images] * (rank == self._channel.rank)
            self._warn(
                printable(
                    f'mmddp_guard: {name_ranks([rank])} {causes[rank].what} at '
                    f'{step.label}{"".join(f", {path}" for path in images[:4])}. The '
                    f'loss scaler skips such steps. So far: {self._overflows}.'
                )
            )

    def stop_for_overflow(self, step: Step | None = None) -> NoReturn:
        step = step or self._step_of_update
        self._stopper.stop(nonfinite.no_recovery(step.number, step.label, self._causes), step.batch)


def _first_bad(flags: Sequence[Sequence[object]]) -> int:
    return next((at for at, own in enumerate(flags) if not all(map(bool, own))), len(flags))


def _lacking_keys(exchanges: Sequence[Exchange]) -> dict[int, Cause]:
    """A missing key can be the symptom of a NaN on that rank."""
    text = 'had no value for {}, and the gradients are not finite'
    missing = {rank: keys for exchange in exchanges for rank, keys in exchange.missing.items()}
    return {r: Cause(drops.GRADIENT, text.format(', '.join(missing[r]))) for r in sorted(missing)}

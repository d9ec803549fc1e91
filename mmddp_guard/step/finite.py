"""Finds out whether any rank's loss or gradients are not finite, and what follows from that."""

from __future__ import annotations

import collections
import math
from typing import Callable, Mapping, NoReturn, SupportsFloat

import torch
from torch import Tensor
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.comm.channel import Channel
from mmddp_guard.diagnosis import drops, nonfinite
from mmddp_guard.diagnosis.drift import DuplicateBatches
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Finding
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.state import TrainingState
from mmddp_guard.step.loss_values import TOTAL
from mmddp_guard.step.messages import Losses
from mmddp_guard.wording import name_ranks, printable

_TOPIC, _GRADIENTS = 'status', 'gradients'
_BLAME_SECONDS = 3.0
_UNCHECKED = 'a NaN may reach the weights'
_FROM_A_FINITE_LOSS = Cause(drops.GRADIENT, 'had gradients that are not finite, from a finite loss')
_AFTER_BACKWARD = Cause(drops.GRADIENT, 'had gradients that became NaN or infinite after backward')


class _Exchange:
    """One round of losses. Its fields are filled once the peers' values have come."""

    def __init__(self) -> None:
        self.causes: dict[int, Cause] = {}
        self.missing: dict[int, list[str]] = {}
        self.has_total = False


class FiniteChecker:
    """A loss counts once a backward has followed it: a loop may skip a NaN by itself.

    Attributes:
        has_scaler: a host sets it for a loss scaler that the guard would not see.
        has_seen_backward: in the latest step.
    """

    def __init__(
        self, state: TrainingState, channel: Channel, stopper: Stopper, warn: Callable[[str], None]
    ) -> None:
        self.has_scaler = self.has_seen_backward = False
        self._weights, self._updates, self._progress = state
        self._channel, self._stopper, self._warn = channel, stopper, warn
        self._awaited: tuple[_Exchange, bool] | None = None  # and whether it is for training
        self._parsed: list[_Exchange] = []
        self._used: list[_Exchange] = []
        self._own_parsed: Mapping[str, SupportsFloat] | None = None
        self._own_used: collections.deque[Mapping[str, SupportsFloat]] = collections.deque(
            maxlen=256
        )
        self._flags: list[Tensor] | None = None
        self._flags_since_update: collections.deque[list[Tensor]] = collections.deque(maxlen=256)
        self._causes: Mapping[int, Cause] = {}
        self._unless_skipped: Finding | None = None  # the verdict, if the NaN reaches an update
        self._forbids_update = self._told_skipped = False
        self._streak = self._streak_at = self._overflows = 0
        self._told: set[str] = set()
        self._duplicates = DuplicateBatches()

    @property
    def _is_scaled(self) -> bool:
        return self.has_scaler or self._updates.scaler is not None

    def begin_step(self) -> None:
        self._parsed, self._used, self._own_parsed, self._flags = [], [], None, None
        self.has_seen_backward, self._causes = False, {}

    def forget(self) -> None:
        self.begin_step()
        self._own_used.clear()
        self._flags_since_update.clear()

    def expect_losses(self, are_losses: bool) -> None:
        """The next ``read`` is of losses, or else only of keys."""
        exchange, is_training = _Exchange(), self._progress.in_step and torch.is_grad_enabled()
        self._awaited = (exchange, is_training) if are_losses else None
        if are_losses and is_training:
            self._parsed.append(exchange)

    def note_own(self, values: Mapping[str, SupportsFloat]) -> None:
        """A total that a user's parser made, and that no message has carried."""
        if torch.is_grad_enabled():
            self._own_parsed = {
                key: value.detach() if isinstance(value, Tensor) else value
                for key, value in values.items()
            }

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
        if not self._is_scaled and self._flags is None:
            self._flags = tensors.start_finite_check(self._weights.gradients())
            self._flags_since_update.append(self._flags)
            if clear_nan and not all(map(bool, self._flags)):
                for gradient in filter(backend.has_own_data, self._weights.gradients()):
                    gradient.zero_()  # type: ignore[union-attr]

    def _blame_for_gradients(self, optimizer: Optimizer) -> dict[int, Cause]:
        """Just before an update. Empty if its gradients are finite, which waits for the device."""
        flags, self._flags_since_update = self._flags_since_update, collections.deque(maxlen=256)
        if self.has_finite_gradients(optimizer):
            return {}
        first = next((at for at, own in enumerate(flags) if not all(map(bool, own))), len(flags))
        # Averaged gradients bring all ranks here, and others may not.
        self._channel.post(_GRADIENTS, codec.dumps(first))
        replies = self._channel.collect_within(_BLAME_SECONDS, _GRADIENTS, lambda _: False)
        firsts = {
            self._channel.rank: first,
            **{peer: codec.loads(int, own) for peer, own in replies.items()},
        }
        earliest = min(firsts.values())
        ranks = [rank for rank in sorted(firsts) if firsts[rank] == earliest]
        if earliest == len(flags):
            return dict.fromkeys(ranks, _AFTER_BACKWARD)
        is_vague = len(ranks) > 1 and getattr(self._weights.ddp, 'gradient_as_bucket_view', False)
        return dict.fromkeys(ranks, nonfinite.MAYBE_AVERAGED if is_vague else _FROM_A_FINITE_LOSS)

    def find_causes(self, may_ask: bool, always_asks: bool) -> dict[int, Cause]:
        """The same on every rank. All must call it, and with the same arguments."""
        used, self._used, gradients_matter = self._used, [], not self._is_scaled
        self._flags = self._flags if gradients_matter else None
        causes = {rank: cause for exchange in used for rank, cause in exchange.causes.items()}
        has_total = any(exchange.has_total for exchange in used)
        # What a user's parser logs may be a mean already, or not be the total at all.
        known = {} if self._own_used else causes
        if always_asks:
            return self._ask(self._gradient_cause() if gradients_matter else None, known)
        if causes != known or (may_ask and not has_total):
            return self._ask(None, known)
        if has_total:
            self._own_used.clear()
        missing = {rank: keys for exchange in used for rank, keys in exchange.missing.items()}
        is_suspect = missing and may_ask and gradients_matter and not causes
        if is_suspect and not self.has_finite_gradients():
            return {
                rank: Cause(
                    drops.GRADIENT,
                    f'had no value for {", ".join(keys)}, and the gradients are not finite',
                )
                for rank, keys in missing.items()
            }
        return causes

    @failsafe(_UNCHECKED, lambda *_: True)
    def has_finite_gradients(self, optimizer: Optimizer | None = None) -> bool:
        return tensors.are_finite(self._weights.gradients(optimizer))

    def _gradient_cause(self) -> Cause | None:
        self.check_local_gradients(clear_nan=False)
        flags, self._flags = self._flags, None
        if all(map(bool, flags or ())):
            return None
        return _FROM_A_FINITE_LOSS

    def _ask(self, of_gradients: Cause | None, known: Mapping[int, Cause]) -> dict[int, Cause]:
        used = list(self._own_used)
        self._own_used.clear()
        floats = ({key: float(value) for key, value in values.items()} for values in used)
        own = next(filter(None, map(nonfinite.loss_cause, floats)), of_gradients)
        self._channel.post(_TOPIC, b'' if own is None else codec.dumps(own))
        replies = self._channel.collect(_TOPIC, 'to finish backward')
        causes = {peer: codec.loads(Cause, reply) for peer, reply in replies.items() if reply}
        causes.update({} if own is None else {self._channel.rank: own})
        causes.update(known)
        # One rank's NaN loss may have reached the others' gradients.
        of_losses = {rank: cause for rank, cause in causes.items() if cause.kind == drops.LOSS}
        return dict(sorted((of_losses or causes).items()))

    def read(self, losses: Mapping[int, Losses]) -> None:
        if self._awaited is None:
            return
        (exchange, is_training), self._awaited = self._awaited, None
        exchange.has_total = any(TOTAL in own.keys for own in losses.values())
        if len({own.keys for own in losses.values()}) > 1:
            keys = dict.fromkeys(key for rank in sorted(losses) for key in losses[rank].keys)
            for rank, own in losses.items():
                lacking = [key for key in keys if TOTAL in key and key not in own.keys]
                exchange.missing.update({rank: lacking} if lacking else {})
        for rank, own in sorted(losses.items()):
            if not math.isfinite(sum(own.values)):
                values = dict(zip(own.keys, own.values))
                cause = nonfinite.loss_cause(values, exchange.missing.get(rank, ()))
                if cause is not None:
                    exchange.causes[rank] = cause
                if cause is None or not is_training:
                    self._mention(rank, values)
        if is_training:
            warning = self._duplicates.warning(
                {r: own.batch or own.values for r, own in losses.items()}
            )
            if warning:
                self._warn(warning)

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
        self._causes = causes
        if causes and self._is_scaled:
            self._count_overflow(causes)
        elif causes:
            finding = self._finding(causes)
            if not will_see_update:
                self._stopper.stop(finding)
            self._unless_skipped = self._unless_skipped or finding
            # With finite gradients, an update is not the loop's own remedy for a NaN.
            self._forbids_update = is_reduced and self.has_finite_gradients()
        elif self._unless_skipped is not None and self.has_finite_gradients():
            self._go_on_after_nan()

    def _finding(self, causes: Mapping[int, Cause]) -> Finding:
        progress, size = self._progress, len(self._channel.peers) + 1
        return nonfinite.in_step(progress.steps, progress.label, causes, size)

    def check_update(self, optimizer: Optimizer) -> None:
        if self._is_scaled:
            return
        if self._unless_skipped is not None:
            if self._forbids_update or not self.has_finite_gradients(optimizer):
                self._stopper.stop(self._unless_skipped)
            self._go_on_after_nan()
        causes = self._blame_for_gradients(optimizer)
        if causes:
            self._stopper.stop(self._finding(causes))

    def would_refuse(self, optimizer: Optimizer) -> bool:
        return not (self._is_scaled or self.has_finite_gradients(optimizer))

    def _go_on_after_nan(self) -> None:
        finding, self._unless_skipped = self._unless_skipped, None
        if finding is not None and not self._told_skipped:
            self._told_skipped = True
            text = 'It reached no update, so training goes on. This is said once.'
            self._warn(printable(f'mmddp_guard: {finding.summary}. {text}'))

    def _count_overflow(self, causes: Mapping[int, Cause]) -> None:
        """The scaler skips the update. Warnings come at growing intervals."""
        progress = self._progress
        self._streak = self._streak + 1 if self._streak_at == progress.steps_run - 1 else 1
        self._streak_at, self._overflows = progress.steps_run, self._overflows + 1
        if self._streak >= nonfinite.MOST_OVERFLOWS:
            self.stop_for_overflow()
        if self._overflows & (self._overflows - 1) == 0:
            rank = min(causes)
            images = [path for path, _ in progress.batch.images] * (rank == self._channel.rank)
            self._warn(
                printable(
                    f'mmddp_guard: {name_ranks([rank])} {causes[rank].what} at '
                    f'{progress.label}{"".join(f", {path}" for path in images[:4])}. The '
                    f'loss scaler skips such steps. So far: {self._overflows}.'
                )
            )

    def stop_for_overflow(self) -> NoReturn:
        progress = self._progress
        self._stopper.stop(nonfinite.no_recovery(progress.steps, progress.label, self._causes))

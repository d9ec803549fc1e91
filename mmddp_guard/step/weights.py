"""Checks the weights now and then, and before they are saved: are they finite, and equal?"""

from __future__ import annotations

import functools
import logging
import os
import threading
from typing import Any, Callable

from torch import nn

from mmddp_guard.backend import tensors
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.bitmask import mask_of, numbers_in
from mmddp_guard.comm.channel import Channel, by_rank
from mmddp_guard.diagnosis import drift, nonfinite
from mmddp_guard.errors import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records import codec
from mmddp_guard.recovery.stop import Stopper
from mmddp_guard.state import TrainingState
from mmddp_guard.step.messages import Fingerprint, FiniteWeights, NormStatistics
from mmddp_guard.step.unaveraged import UnaveragedCheck
from mmddp_guard.tracing.all_reduces import WeightAveraging
from mmddp_guard.tracing.recorder import Recorder
from mmddp_guard.wording import by_module, indented

_DEEPEST = 4
_FINITE, _NORMS = 'finite weights', 'norm statistics'
_MOST_NORM_RANKS, _MOST_CHANNELS = 8, 2048
_MAX_NORM = (
    'mmddp_guard: with max_norm, each rank changes these weights by itself, so they are left out '
    'of the comparison between ranks:'
)
_GOAL = 'to compare its weights'
_logger = logging.getLogger('mmddp_guard')


class WeightChecker:
    """Says nothing while all is well."""

    def __init__(
        self, state: TrainingState, channel: Channel, stopper: Stopper, warn: Callable[[str], None]
    ) -> None:
        self.unaveraged = UnaveragedCheck(state, channel, stopper, warn)
        self._weights, _, self._progress = state
        self._channel, self._stopper, self._warn = channel, stopper, warn
        self._saver, self._compared_at = stopper.saver, 0
        self._equal_at: int | None = None
        self._finite_checks = 0
        self._averaging: WeightAveraging | None = None
        self._told: set[str] = set()
        self._owner = os.getpid(), threading.get_ident()

    def install(self, patches: Patches, recorder: Recorder | None) -> None:
        TorchEvents.save.subscribe(patches, Order.STEP, self._on_save)
        if recorder is not None:
            self._averaging = recorder.all_reduces.follow(self._weights.module)

    def take_turn(self, interval: int) -> bool:
        """Whether a further multiple of ``interval`` steps has been reached."""
        earlier, self._compared_at = (
            self._compared_at,
            max(self._compared_at, self._progress.steps_run),
        )
        return self._compared_at // interval > earlier // interval

    def require_finite(self, on_all_ranks: bool = False) -> None:
        """Needs no other rank. If all call it, it can tell which of them are affected."""
        progress, channel, names = self._progress, self._channel, self._diverged_parameters()
        self._finite_checks += on_all_ranks
        if on_all_ranks:
            channel.discard(_FINITE, self._is_stale)
            channel.post(_FINITE, codec.dumps(FiniteWeights(self._finite_checks, not names)))
        if names:
            replies = by_rank(
                channel.collect_within(2, _FINITE, self._is_stale) if on_all_ranks else ()
            )
            theirs = {peer: codec.loads(FiniteWeights, data) for peer, data in replies.items()}
            affected = [channel.rank, *(peer for peer in theirs if not theirs[peer].are_finite)]
            culprits = tuple(sorted(affected)) if len(affected) <= len(replies) else ()
            self._stopper.stop(nonfinite.in_weights(progress.steps, progress.when, names, culprits))

    def _is_stale(self, data: bytes) -> bool:
        return codec.loads(FiniteWeights, data).check < self._finite_checks

    @failsafe('weights that are not finite may be saved', lambda _: [])
    def _diverged_parameters(self) -> list[str]:
        return self._weights.diverged_parameters()

    @failsafe('drift goes unnoticed')
    def _fingerprint(self) -> int | None:
        return self._weights.fingerprint(with_frozen=True)

    def _say_once(self, key: str, lines: list[str]) -> None:
        if key not in self._told:
            self._told.add(key)
            self._warn(indented(lines))

    def compare(self) -> None:
        """Every rank must call it."""
        self.require_finite(on_all_ranks=True)
        self._mention_buffers()
        weights, progress = self._weights, self._progress
        if not (self._channel.peers and weights.are_replicated):
            return
        if weights.local_by_design:
            self._say_once('max_norm', [_MAX_NORM, *by_module(weights.local_by_design, 6)])
        may_differ = weights.has_own_reduction or bool(self._averaging and self._averaging.was_seen)
        answers = self._channel.all_gather(
            'weights', Fingerprint(self._fingerprint(), may_differ), _GOAL
        ).values()
        fingerprints = {fingerprint for fingerprint, _ in answers}
        if len(fingerprints) > 1 and None not in fingerprints:
            own = weights.summary(progress.updates, progress.local_updates)
            ranks = self._channel.all_gather('drift', own, _GOAL)
            names = drift.differing(ranks)
            reason = drift.harmless_reason(ranks, names, any(flag for _, flag in answers))
            if not reason:
                when, since = progress.when, self._equal_at
                self._stopper.stop(drift.explain(ranks, names, progress.steps, when, since))
            first, *rest = drift.describe(names)
            self._say_once(reason, [f'mmddp_guard: the ranks differ in {first}', *rest, reason])
        self._equal_at, self.unaveraged.found = progress.steps, None
        self._saver.format.note_equal()

    @failsafe("differences in BatchNorm's statistics go unmentioned")
    def compare_norm_statistics(self) -> None:
        """Before a validation. Only the first rank waits, and not for long."""
        channel, steps_run = self._channel, self._progress.steps_run
        first, *others = numbers_in(channel.peers | 1 << channel.rank)[:_MOST_NORM_RANKS]
        if 'norms' in self._told:
            channel.collect_within(0, _NORMS, lambda _: True)
        if 'norms' in self._told or not others or channel.rank not in (first, *others):
            return
        own = NormStatistics(steps_run, self._weights.local_norm_statistics(_MOST_CHANNELS))
        if own.channels and channel.rank != first:
            channel.post(_NORMS, codec.dumps(own), 1 << first, number=steps_run)
        elif own.channels:
            read = functools.partial(codec.loads, NormStatistics)
            replies = channel.collect_within(
                2, _NORMS, lambda data: read(data).steps_run < steps_run, mask_of(others)
            )
            ranks = {rank: read(data).channels for rank, data in by_rank(replies).items()}
            warning = drift.norm_warning({first: own.channels, **ranks})
            if warning:
                self._say_once('norms', [warning])

    @property
    def has_finite_buffers(self) -> bool:
        return not self._weights.nonfinite_buffers()

    @failsafe('buffers that are not finite go unmentioned')
    def _mention_buffers(self) -> None:
        """No reason to stop: under a scaler, a loss that is not finite only warns."""
        names = [] if 'buffers' in self._told else self._weights.nonfinite_buffers()
        if names:
            self._told.add('buffers')
            _logger.warning(
                'mmddp_guard: rank %d has buffers that are no longer finite, which spoils '
                "evaluation. on_bad_step='skip' prevents that.\n  %s",
                self._channel.rank,
                '\n  '.join(by_module(names, 6)),
            )

    @property
    def is_training_thread(self) -> bool:
        """And no emergency checkpoint is being written."""
        is_owner = self._owner == (os.getpid(), threading.get_ident())
        return is_owner and self._saver.saving_thread is None

    def _on_save(self, proceed: Proceed, call: TorchCall) -> object:
        _, args, kwargs = call
        content, target = (*args, *(kwargs.get(name) for name in ('obj', 'f')[len(args) :]))[:2]
        if self._saver.saving_thread == threading.get_ident() and args:
            return proceed(call._replace(args=(tensors.moved_to_host(content), *args[1:])))
        if not (
            self.is_training_thread and self._progress.steps_run and self._holds_the_model(content)
        ):
            return proceed(call)
        self.require_finite()
        self.unaveraged.stop_if_apart()
        result = proceed(call)
        if isinstance(target, (str, os.PathLike)) and not self.has_finite_buffers:
            self._saver.format.note_nonfinite(os.path.abspath(target))
        elif isinstance(target, (str, os.PathLike)):
            was_compared = self._equal_at == self._progress.steps
            self._saver.format.note_saved(os.path.abspath(target), was_compared)
        return result

    @failsafe('weights that are not finite may be saved', lambda *_: False)
    def _holds_the_model(self, content: object) -> bool:
        module = self._weights.module
        name = next((name for name, _ in module.named_parameters()), None)
        return name is not None and _holds(content, module, name, _DEEPEST)


def _holds(content: Any, module: nn.Module, name: str, depth: int) -> bool:
    """Runs none of the content's own code, which may raise."""
    if issubclass(type(content), nn.Module):
        return any(part is module for part in content.modules())
    return (
        depth > 0
        and issubclass(type(content), dict)
        and any(
            (isinstance(key, str) and f'.{key}'.endswith(f'.{name}'))
            or _holds(part, module, name, depth - 1)
            for key, part in dict.items(content)
        )
    )

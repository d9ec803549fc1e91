"""Checks the weights now and then, and before they are saved: are they finite, and equal?"""

from __future__ import annotations

import json
import logging
import os
import threading
from typing import Any, Callable

import torch
from torch import nn

from mmddp_guard.diagnosis import drift, nonfinite
from mmddp_guard.diagnosis.wording import by_module, printable
from mmddp_guard.failsafe import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.protection.progress import Progress
from mmddp_guard.protection.rescue import Rescue
from mmddp_guard.protection.stopper import Stopper
from mmddp_guard.step import tensors
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.weights import Weights

_DEEPEST = 4
_FINITE = 'finite weights'
_MAX_NORM = (
    'mmddp_guard: with max_norm, each rank changes these weights by itself, so they are left out '
    'of the comparison between ranks:'
)
_GOAL = 'to compare its weights'
_logger = logging.getLogger('mmddp_guard')


class Checkups:
    """Says nothing while all is well.

    Attributes:
        channel: replaced if the ranks stop exchanging messages.
        follows_steps: a host that calls ``compare_if_due`` at points of its own turns it off.
        has_averaged_weights: whether the weights themselves have been through an all-reduce.
    """

    def __init__(
        self,
        weights: Weights,
        channel: Channel,
        progress: Progress,
        stopper: Stopper,
        rescue: Rescue,
        warn: Callable[[str], None],
        interval: int,
    ) -> None:
        self.channel, self.follows_steps = channel, True
        self._weights, self._progress, self._warn = weights, progress, warn
        self._stopper, self._rescue = stopper, rescue
        self._interval = self._due_at = interval
        self._equal_at: int | None = None
        self._finite_checks = 0
        self.has_averaged_weights: Callable[[], bool] = lambda: False
        self._told: set[str] = set()
        self._owner = os.getpid(), threading.get_ident()

    def watch_saving(self, patches: Patches) -> None:
        patches.wrap(torch, 'save', self._save)

    def end_step(self) -> None:
        if self.follows_steps:
            self.compare_if_due()

    def compare_if_due(self) -> None:
        steps = self._progress.steps_run
        if steps >= self._due_at:
            self._due_at = (steps // self._interval + 1) * self._interval
            self.compare()

    def require_finite(self, on_all_ranks: bool = False) -> None:
        """Needs no other rank. If all call it, it can tell which of them are affected."""
        progress, channel, names = self._progress, self.channel, self._spoilt_parameters()
        self._finite_checks += on_all_ranks
        if on_all_ranks:
            channel.discard(_FINITE, self._is_stale)
            channel.post(_FINITE, json.dumps([self._finite_checks, bool(names)]).encode())
        if names:
            replies = channel.collect_within(2, _FINITE, self._is_stale) if on_all_ranks else {}
            spoilt = [channel.rank, *(peer for peer in replies if json.loads(replies[peer])[1])]
            culprits = tuple(sorted(spoilt)) if len(spoilt) <= len(replies) else ()
            self._stopper.stop(nonfinite.in_weights(progress.steps, progress.when, names, culprits))

    def _is_stale(self, data: bytes) -> bool:
        return bool(json.loads(data)[0] < self._finite_checks)

    @failsafe('weights that are not finite may be saved', lambda _: [])
    def _spoilt_parameters(self) -> list[str]:
        return self._weights.spoilt_parameters()

    @failsafe('drift goes unnoticed')
    def _fingerprint(self) -> int | None:
        return self._weights.fingerprint(with_frozen=True)

    def _say_once(self, key: str, lines: list[str]) -> None:
        if key not in self._told:
            self._told.add(key)
            self._warn('\n  '.join(map(printable, lines)))

    def compare(self) -> None:
        """Every rank must call it."""
        self.require_finite(on_all_ranks=True)
        self._mention_buffers()
        weights, progress = self._weights, self._progress
        if not (self.channel.peers and weights.are_replicated):
            return
        if weights.local_by_design:
            self._say_once('max_norm', [_MAX_NORM, *by_module(weights.local_by_design, 6)])
        may_differ = weights.has_own_reduction or self.has_averaged_weights()
        answers = self.share('weights', [self._fingerprint(), may_differ]).values()
        fingerprints = {fingerprint for fingerprint, _ in answers}
        if len(fingerprints) > 1 and None not in fingerprints:
            own = weights.account(progress.updates, progress.local_updates)
            ranks = {r: drift.Weights(*parts) for r, parts in self.share('drift', own).items()}
            names = drift.differing(ranks)
            excuse = drift.excuse(ranks, names, any(flag for _, flag in answers))
            if not excuse:
                when, since = progress.when, self._equal_at
                self._stopper.stop(drift.explain(ranks, names, progress.steps, when, since))
            first, *rest = drift.describe(names)
            self._say_once(excuse, [f'mmddp_guard: the ranks differ in {first}', *rest, excuse])
        self._equal_at = progress.steps
        self._rescue.host.note_equal()

    @property
    def has_finite_buffers(self) -> bool:
        return not self._weights.nonfinite_buffers()

    def are_equal(self, topic: str, value: Any) -> bool:
        """Whether all ranks give the same value. Every rank must call it."""
        return all(theirs == value for theirs in self.share(topic, value).values())

    def share(self, topic: str, value: Any) -> dict[int, Any]:
        """Every rank's value. Every rank must call it."""
        data = json.dumps(value).encode()
        self.channel.post(topic, data)
        replies = {self.channel.rank: data, **self.channel.collect(topic, _GOAL)}
        return {rank: json.loads(replies[rank]) for rank in sorted(replies)}

    @failsafe('buffers that are not finite go unmentioned')
    def _mention_buffers(self) -> None:
        """No reason to stop: under a scaler, a loss that is not finite only warns."""
        names = [] if 'buffers' in self._told else self._weights.nonfinite_buffers()
        if names:
            self._told.add('buffers')
            _logger.warning(
                'mmddp_guard: rank %d has buffers that are no longer finite, which spoils '
                "evaluation. on_bad_step='skip' prevents that.\n  %s",
                self.channel.rank,
                '\n  '.join(by_module(names, 6)),
            )

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        content, target = (*args, *(kwargs.get(name) for name in ('obj', 'f')[len(args) :]))[:2]
        if self._rescue.saving_thread == threading.get_ident() and args:
            return original(tensors.moved_to_host(content), *args[1:], **kwargs)
        is_users = self._owner == (os.getpid(), threading.get_ident())
        is_users = is_users and self._rescue.saving_thread is None
        if not (is_users and self._progress.steps_run and self._holds_the_model(content)):
            return original(*args, **kwargs)
        self.require_finite()
        result = original(*args, **kwargs)
        if isinstance(target, (str, os.PathLike)) and not self.has_finite_buffers:
            self._rescue.host.note_spoilt(os.path.abspath(target))
        elif isinstance(target, (str, os.PathLike)):
            was_compared = self._equal_at == self._progress.steps
            self._rescue.host.note_saved(os.path.abspath(target), was_compared)
        return result

    @failsafe('weights that are not finite may be saved', lambda *_: False)
    def _holds_the_model(self, content: Any) -> bool:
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

"""Makes ``self.log(sync_dist=True)`` work in a ``training_step`` where a key is missing."""

from __future__ import annotations

import functools
import json
import math
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from mmddp_guard.host import Host
from mmddp_guard.patching import Original

_TOPIC, _GOAL = 'logged keys', 'to log the same key'
_SHARED = ('on_step', 'on_epoch', 'add_dataloader_idx')
_LOCAL = ('prog_bar', 'logger', 'enable_graph')  # in which ranks may differ
_NEUTRAL = {'max': -math.inf, 'min': math.inf}


class _Log(NamedTuple):
    """Describes a call of ``log``.

    ``key`` has all that another rank needs to make the same call.
    """

    key: str
    run: Callable[[], object] = lambda: None


class SyncedLogs:
    """Keeps the ranks' calls of ``self.log(sync_dist=True)`` matched.

    Ahead of each all-reduce, the ranks tell each other its key. While those agree, all is stock.

    After the first that does not, they leave their calls to the end of ``training_step``. There a
    rank joins each that it lacks, with a value and a batch size that count for nothing. A key that
    is reduced only at the end of the epoch is logged at once, and compared there.
    """

    def __init__(self, host: Host, results: Any, reduce: Callable[..., Tensor]) -> None:
        self._host, self._results, self._reduce = host, results, reduce
        self._is_open = self._have_parted = False
        self._unsettled: list[_Log] = []
        self._values: dict[str, Tensor] = {}
        self._joined: set[str] = set()  # which this rank has never logged itself

    def begin_step(self, may_drop: bool) -> Callable[[], None]:
        """Begin a step, and return a function that takes back what the step has logged."""
        self._is_open, self._have_parted, self._unsettled, self._values = True, False, [], {}
        results = self._results
        earlier = (
            {key: (metric, dict(vars(metric))) for key, metric in results.items()}
            if may_drop
            else {}
        )

        def restore() -> None:
            self._is_open = False
            results.clear()
            for key, (metric, attributes) in earlier.items():
                results[key] = metric
                vars(metric).update(attributes)

        return restore

    def log(self, original: Original, results: Any, *args: Any, **kwargs: object) -> object:
        run = functools.partial(original, results, *args, **kwargs)
        is_synced = kwargs.get('sync_dist') and not kwargs.get('rank_zero_only')
        is_ours = self._is_open and results is self._results and len(args) == 3
        if not (is_ours and is_synced and kwargs.get('sync_dist_group') is None):
            return run()
        hook, name, value = args
        if not isinstance(value, Tensor):  # a torchmetrics object, which syncs by itself
            return run()
        self._values[name], entry = value.detach(), f'{hook}.{name}'
        if entry in self._joined and entry in results:  # Lightning refuses changed arguments
            self._joined.remove(entry)
            vars(results[entry].meta).update((key, kwargs[key]) for key in _LOCAL if key in kwargs)
        reduction = getattr(kwargs['reduce_fx'], '__name__', kwargs['reduce_fx'])
        how = {**{key: kwargs[key] for key in _SHARED if key in kwargs}, 'reduce_fx': reduction}
        key = json.dumps([hook, name, value.dtype is torch.float64, how])
        if not kwargs.get('on_step'):
            self._unsettled.append(_Log(key))
        elif self._have_parted or not self._agree(key):
            self._unsettled.append(_Log(key, run))
            return None
        return run()

    def _agree(self, text: str) -> bool:
        self._have_parted = len(set(self._host.gather(_TOPIC, text, _GOAL).values())) > 1
        return not self._have_parted

    def end_training_step(self) -> dict[str, Any]:
        """Settle the calls that were left over, and return this rank's values by name."""
        keys = [log.key for log in self._unsettled]  # one that is logged twice counts as two
        local_logs = {
            f'{keys[:at].count(key)} {key}': self._unsettled[at] for at, key in enumerate(keys)
        }
        text = json.dumps(list(local_logs))
        if self._have_parted or not self._agree(text):
            gathered = self._host.gather(_TOPIC, text, _GOAL)
            self._is_open = False
            self._settle(local_logs, [json.loads(gathered[rank]) for rank in sorted(gathered)])
        values, self._values, self._unsettled, self._is_open = self._values, {}, [], False
        return values

    def _settle(self, local_logs: dict[str, _Log], everyones: list[list[str]]) -> None:
        results = self._results
        for key in dict.fromkeys(key for theirs in everyones for key in theirs):
            hook, name, is_double, how = json.loads(key.partition(' ')[2])
            if key in local_logs:
                local_logs[key].run()
            else:
                self._join(hook, name, is_double, how)
            # At the end of the epoch, the ranks' all-reduces pair up in this dict's order.
            metric = results[f'{hook}.{name}'] = results.pop(f'{hook}.{name}')
            if how.get('on_step') and metric.meta.is_mean_reduction:
                metric._forward_cache *= len(everyones) / sum(key in theirs for theirs in everyones)

    def _join(self, hook: str, name: str, is_double: bool, how: dict[str, Any]) -> None:
        dtype, device = torch.float64 if is_double else None, self._host.guard.device
        value = torch.full((), _NEUTRAL.get(how['reduce_fx'], 0.0), dtype=dtype, device=device)
        known = self._results.get(f'{hook}.{name}')
        if known is None:
            self._joined.add(f'{hook}.{name}')
        local = {key: getattr(known.meta, key) for key in _LOCAL} if known is not None else {}
        synced = dict(sync_dist=True, sync_dist_fn=self._reduce, batch_size=0)
        self._results.log(hook, name, value, **how, **local, **synced)

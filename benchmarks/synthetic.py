"""``check``'s images and statistics, for a toolbox's own ``train.py``. A config imports this."""

import importlib

from mmddp_guard import hosts
from mmddp_guard.check import data, samples
from mmddp_guard.check.data import Targets
from mmddp_guard.check.models import FrozenStatistics

if hosts.has_mmcv1():
    from mmcv.runner import HOOKS, Hook
else:
    from mmengine import HOOKS
    from mmengine.hooks import Hook

RANKS = 2


@HOOKS.register_module()
class FrozenStatisticsHook(Hook):
    """The first batch is the same on both ranks, and so are the statistics."""

    def before_train_iter(self, runner, **_):
        if runner.iter == 0:
            FrozenStatistics().give_to(runner.model)


class SyntheticImages:
    """Rank 1 gets ``batches`` in turn, and rank 0 only ordinary ones. Do not shuffle it."""

    CLASSES, PALETTE = ('object',), None

    def __init__(self, targets, side, batches, **_):
        self._targets, self._side, self.metainfo = Targets(**targets), side, {}
        self._scenes = [
            scene
            for batch in batches
            for own in data.BATCHES[batch]
            for scene in (data.ORDINARY, own)
        ]

    def __len__(self):
        return len(self._scenes)

    def __getitem__(self, index):
        number = index // RANKS % 2  # the very images on which check found the difference
        picture = samples.Picture(self._targets, self._scenes[index], self._side, number)
        return (samples.for_mmcv1 if hosts.has_mmcv1() else samples.for_mmengine)(picture)


if hosts.has_mmcv1():
    for _toolbox in filter(hosts.is_installed, ('mmdet', 'mmseg')):
        _registry = importlib.import_module(f'{_toolbox}.datasets').DATASETS
        _registry.register_module(module=SyntheticImages)
else:
    importlib.import_module('mmengine').DATASETS.register_module(module=SyntheticImages)

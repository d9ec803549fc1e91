"""Builds an OpenMMLab model from the config that a capture holds."""

from __future__ import annotations

import importlib
import sys
import warnings
from typing import Any, Callable

from torch import nn

from mmddp_guard import hosts
from mmddp_guard.hosts import configs
from mmddp_guard.records.captures import CannotReplay, Recipe


def build(recipe: Recipe) -> tuple[nn.Module, Callable[[object, object], object]]:
    """Return the model, and the function that gives its losses on a batch."""
    is_mmcv1 = recipe.framework == 'mmcv'
    if not (hosts.has_mmcv1() if is_mmcv1 else hosts.is_installed('mmengine')):
        name = 'MMCV 1.x' if is_mmcv1 else 'MMEngine'
        raise CannotReplay(f'the run used {name}, which is not installed. Replay where you train.')
    library = importlib.import_module('mmcv' if is_mmcv1 else 'mmengine')
    sys.path += [path for path in ('', *recipe.import_path) if path not in sys.path]
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        config = library.Config.fromstring(recipe.config, '.py')
    for part in configs.dicts_in(config['model']):  # the capture has the weights
        part.update(dict.fromkeys({'pretrained', 'init_cfg'}.intersection(part)))
    if is_mmcv1:
        return _build_for_mmcv1(config), _losses_on_mmcv1
    return _build_for_mmengine(library, config, recipe), _losses_on_mmengine


def _build_for_mmengine(library: Any, config: Any, recipe: Recipe) -> Any:
    library.init_default_scope(config.get('default_scope') or 'mmengine')
    for name, value in recipe.counters.items():
        library.MessageHub.get_current_instance().update_info(name, value)
    if config.get('data_preprocessor') is not None:  # as the Runner does
        config.model.setdefault('data_preprocessor', config['data_preprocessor'])
    return library.MODELS.build(config.model)


def _build_for_mmcv1(config: Any) -> Any:
    names = ['mmseg'] if 'decode_head' in config.model else ['mmdet', 'mmrotate']
    *_, models = (importlib.import_module(f'{n}.models') for n in filter(hosts.is_installed, names))
    make = models.build_segmentor if names == ['mmseg'] else models.build_detector
    return make(config.model, config.get('train_cfg'), config.get('test_cfg'))


def _losses_on_mmengine(model: Any, batch: object) -> object:
    return model._run_forward(model.data_preprocessor(batch, True), mode='loss')


def _losses_on_mmcv1(model: Any, batch: Any) -> object:
    """Return an MMCV 1.x model's losses on ``batch``.

    A ``DataContainer`` holds one part for each GPU of the process.
    """
    return model(
        **{k: value._data[0] if hasattr(value, '_data') else value for k, value in batch.items()}
    )

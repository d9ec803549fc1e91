"""Builds an OpenMMLab model from the config that a capture holds."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any, Callable

from torch import nn

from mmddp_guard import hosts
from mmddp_guard.hosts import configs
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.captures import CannotReplay, Recipe
from mmddp_guard.replaying import config as config_text


def build(recipe: Recipe) -> tuple[nn.Module, Callable[[object, object], object]]:
    """Return the model, and the function that gives its losses on a batch."""
    is_mmcv1 = recipe.framework == 'mmcv'
    if not (hosts.has_mmcv1() if is_mmcv1 else hosts.is_installed('mmengine')):
        name = 'MMCV 1.x' if is_mmcv1 else 'MMEngine'
        raise CannotReplay(f'the run used {name}, which is not installed. Replay where you train.')
    library = importlib.import_module('mmcv' if is_mmcv1 else 'mmengine')
    config = library.Config(config_text.read(recipe.config))
    _import_custom_modules(config, recipe)
    for part in configs.dicts_in(config['model']):  # the capture has the weights
        part.update(dict.fromkeys({'pretrained', 'init_cfg'}.intersection(part)))
    if is_mmcv1:
        return _build_for_mmcv1(config), _losses_on_mmcv1
    return _build_for_mmengine(library, config, recipe), _losses_on_mmengine


def _import_custom_modules(config: Any, recipe: Recipe) -> None:
    """Import them from the user's own path. A folder that the capture names could hold anything."""
    sys.path.append('')
    for name in configs.imports_of(config):
        if name.startswith('mmddp_guard') or name.endswith('__main__'):
            continue
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            folders = [path for path in dict.fromkeys(recipe.import_path) if _has(path, name)]
            raise CannotReplay(
                f'the run imported {name}, and here there is no module {error.name}. Replay in the '
                'folder in which you train, or add that to PYTHONPATH.'
                + ''.join(f' The capture says that it was in {path}.' for path in folders[:1])
            ) from None


def _has(folder: str, module: str) -> bool:
    path = os.path.join(folder, module.partition('.')[0])
    return os.path.isdir(path) or os.path.isfile(f'{path}.py')


def _only_model_parts(find: Original, name: str) -> object:
    """Refuse a ``type`` such as 'os.system', which MMEngine would import and call."""
    found = find(name)
    roots = sys.modules['mmengine.registry']
    registries = [root for root in vars(roots).values() if isinstance(root, roots.Registry)]
    for registry in registries:
        registries += registry.children.values()
    is_registered = any(found in registry.module_dict.values() for registry in registries)
    is_part = isinstance(found, type) and (issubclass(found, nn.Module) or is_registered)
    return found if is_part else None


def _build_for_mmengine(library: Any, config: Any, recipe: Recipe) -> Any:
    library.init_default_scope(config.get('default_scope') or 'mmengine')
    for name, value in recipe.counters.items():
        library.MessageHub.get_current_instance().update_info(name, value)
    if config.get('data_preprocessor') is not None:  # as the Runner does
        config.model.setdefault('data_preprocessor', config['data_preprocessor'])
    registry, patches = sys.modules['mmengine.registry.registry'], Patches()
    with contextlib.ExitStack() as stack:
        stack.callback(patches.undo)
        if hasattr(registry, 'get_object_from_string'):
            patches.wrap(registry, 'get_object_from_string', _only_model_parts)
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

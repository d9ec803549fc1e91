"""Loads a config, builds its model without pretrained weights, and runs it as its trainer would."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import importlib
import inspect
import os
import random
import sys
import traceback
from types import ModuleType
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmddp_guard import hosts, loss_values
from mmddp_guard.check import samples
from mmddp_guard.check.data import Targets
from mmddp_guard.hosts import configs
from mmddp_guard.hosts.configs import WRAPPER, Config
from mmddp_guard.hosts.overrides import names_a_loss, stock_form
from mmddp_guard.hosts.parser import STOCK_MODULES, is_stock
from mmddp_guard.records.schema import TOTAL

_OTHER_GENERATION = (
    '{} is a config for {}, and this environment has {}. Run check where you would train it.'
)
_MAX_REGIONS = {'num': 16, 'max_per_img': 50, 'max_num': 50, 'max_num_grid': 4}
_SIZE_SETTINGS = ('img_size', 'input_size', 'crop_size', 'img_scale', 'scale', 'size')


class CannotCheck(Exception):
    """Raised when the check cannot give an answer.

    The text ends the sentence "could not tell: ...".
    """


class Loaded(NamedTuple):
    """Holds a loaded config, and what is known about it.

    ``is_imported`` is whether a training run would import the guard.
    """

    config: Any
    bases: list[Config]
    is_mmcv1: bool
    is_imported: bool
    is_pure_python: bool


def load(path: str, settings: Sequence[str] = ()) -> Loaded:
    if not os.path.isfile(path):
        raise CannotCheck(f'{path} is {"a folder" if os.path.isdir(path) else "missing"}.')
    is_mmcv1 = hosts.has_mmcv1()
    if not (is_mmcv1 or hosts.is_installed('mmengine')):
        raise CannotCheck('neither mmengine nor mmcv is installed. Run check where you train.')
    library = importlib.import_module('mmcv' if is_mmcv1 else 'mmengine')
    sys.path.insert(0, os.getcwd())  # as dist_train.sh does, for custom_imports
    try:
        with configs.noting_files(library.Config) as files:
            config = library.Config.fromfile(path, import_custom_modules=False)
        _require_generation(path, configs.looks_like_mmcv1(config), is_mmcv1)
        is_pure_python = getattr(library.Config, '_is_lazy_import', lambda _: False)(path)
        imports = {} if is_pure_python else dict(config.get('custom_imports') or {})
        if configs.imports_only_the_guard(config) and not is_pure_python:
            library.utils.import_modules_from_strings(**configs.lost_imports(files))
        modules = library.utils.import_modules_from_strings(**imports) if imports else []
        config.merge_from_dict(_parsed(library, settings))
        list(configs.dicts_in(dict(config)))  # makes a pure-Python config import what it names
    except CannotCheck:
        raise
    except (Exception, SystemExit) as error:
        if is_mmcv1 and ('::' in str(error) or "'mmengine" in str(error)):
            _require_generation(path, False, is_mmcv1)
        raise CannotCheck(
            f'{path} has an error{_line_in(path, error)}: {first_line(error)}'
        ) from None
    if not isinstance(config.get('model'), Mapping):
        raise CannotCheck(f'{path} defines no model.')
    modules = modules if isinstance(modules, list) else [modules]
    is_imported = any(map(_imports_the_guard, modules))
    return Loaded(config, files[:-1], is_mmcv1, is_imported, is_pure_python)


def _require_generation(path: str, wants_mmcv1: bool | None, is_mmcv1: bool) -> None:
    if wants_mmcv1 not in (None, is_mmcv1):
        names = ['MMEngine', 'MMCV 1.x'][:: 1 if is_mmcv1 else -1]
        raise CannotCheck(_OTHER_GENERATION.format(path, *names))


def _parsed(library: ModuleType, settings: Sequence[str]) -> dict[str, object]:
    for setting in settings:
        if '=' not in setting:
            raise CannotCheck(f'--cfg-options takes KEY=VALUE, not {setting!r}.')
    given = argparse.Namespace()
    library.DictAction([], 'settings')(None, given, settings)
    return dict(given.settings)


def _imports_the_guard(module: ModuleType) -> bool:
    try:
        return 'mmddp_guard' in module.__name__ or 'mmddp_guard' in inspect.getsource(module)
    except (AttributeError, OSError, TypeError):
        return False


def _line_in(path: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [
        frame.lineno for frame in frames if os.path.abspath(frame.filename) == os.path.abspath(path)
    ]
    return f' in line {lines[-1]}' if lines else ''


def first_line(error: BaseException) -> str:
    """Return an error's type and message in one line.

    A failed import is re-raised with advice, or with no text at all, so the first one is used.
    """
    while isinstance(error, ImportError) and isinstance(error.__context__, ImportError):
        error = error.__context__
    return f'{type(error).__name__}: {" ".join(str(error).split())[:300]}'


def seed(number: int = 0) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def sides_to_try(config: Mapping[str, object], targets: Targets) -> list[int]:
    """Return the image sizes to try, smallest first.

    Small images are quick. A model that refuses them gets the size that its config names.
    """
    size = configs.first([config['model'], configs.training_data(config)], *_SIZE_SETTINGS)
    while isinstance(size, (list, tuple)) and size:
        size = size[0] if isinstance(size[0], (list, tuple)) else min(size)
    small = (128, 256, 384) if targets.boxes else (64, 128, 256)
    return sorted({*small, size if isinstance(size, int) and size > small[0] else 512})


def light_model(config: Config, toolbox: str, side: int) -> object:
    """Return the model's settings, made cheap to run.

    They have no weights to load, no padding to the full size, and few regions.
    """
    model = copy.deepcopy(config['model'])
    for part in configs.dicts_in(model):
        for key in {'pretrained', 'teacher_ckpt'}.intersection(part):
            part[key] = False if part[key] is True else None
        if part.get('img_size'):  # a transformer that takes one size only
            part['img_size'] = side if isinstance(part['img_size'], int) else (side, side)
        inits = part.get('init_cfg') or []
        if any(configs.type_of(init).startswith('Pretrained') for init in configs.dicts_in(inits)):
            part['init_cfg'] = None
        teacher = part.get('teacher_config')
        if isinstance(teacher, str) and not os.path.exists(teacher):
            home = os.path.dirname(str(importlib.import_module(toolbox).__file__))
            part['teacher_config'] = teacher = os.path.join(home, '.mim', teacher)
        if isinstance(teacher, str):
            other = type(config).fromfile(teacher)  # type: ignore[attr-defined]
            part['teacher_config'] = {'model': light_model(other, toolbox, side)}
    second_stage = [(model.get('train_cfg') or {}).get(key) for key in ('rcnn', 'rpn_proposal')]
    for part in configs.dicts_in(second_stage):
        for key in set(_MAX_REGIONS).intersection(part):
            part[key] = min(part[key], _MAX_REGIONS[key])
    for part in configs.dicts_in(model.get('data_preprocessor')):
        for key in {'size', 'scale', 'random_size_range'}.intersection(part):
            part[key] = part[key] and (side, side)
    return model


class ModelUnderTest:
    """Builds a config's model, and batches for it."""

    def __init__(self, loaded: Loaded, targets: Targets, side: int, device: str) -> None:
        self._loaded, self._targets, self._side, self._device = loaded, targets, side, device
        self._model = self._build()
        self._statistics = FrozenStatistics()
        self._sums_loss_keys = False
        self._custom_step_total: Tensor | None = None

    def _build(self) -> Any:
        config, toolbox = self._loaded.config, self._targets.toolbox
        models = importlib.import_module(f'{toolbox}.models')
        settings = light_model(config, toolbox, self._side)
        seed()
        if self._loaded.is_mmcv1:
            build = models.build_segmentor if toolbox == 'mmseg' else models.build_detector
            model = build(settings, config.get('train_cfg'), config.get('test_cfg'))
        else:
            model = _build_for_mmengine(config, settings, toolbox)
        with contextlib.suppress(OSError):  # a file of weights that the code itself names
            model.init_weights()
        if hasattr(model, 'set_epoch'):
            model.set_epoch(0)
        model.to(self._device).train()
        # oneDNN's backward of a 1x1 convolution can hang on a tiny feature map.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        return model

    def fresh_model(self, is_frozen: Callable[[nn.Module], bool] = lambda _: False) -> Any:
        """Return a new copy of the model, with the layers for which ``is_frozen`` in eval mode.

        Each batch starts from the same state, as Python counters may decide on collectives.
        """
        try:
            model = copy.deepcopy(self._model)
        except Exception:
            model = self._build()
        for layer in filter(is_frozen, model.modules()):
            layer.training = False
        self._statistics.give_to(model)
        return model

    def batch(self, kinds: Sequence[tuple[str, int]]) -> Any:
        """Return the images of these kinds and numbers, as the framework's loader would."""
        images = [samples.Picture(self._targets, kind, self._side, n) for kind, n in kinds]
        if self._loaded.is_mmcv1:
            from mmcv.parallel import collate

            return collate(list(map(samples.for_mmcv1, images)), len(images))
        from mmengine.dataset import pseudo_collate

        return pseudo_collate(list(map(samples.for_mmengine, images)))

    def losses(self, model: Any, images: Sequence[tuple[str, int]], draw: int = 0) -> object:
        data = self.batch(images)
        seed(draw)
        if self._loaded.is_mmcv1:
            data = self._scattered(data)
            return self._run_custom_step(model, data) if _has_custom_step(model) else model(**data)
        return model._run_forward(model.data_preprocessor(data, True), mode='loss')

    def _scattered(self, data: Mapping[str, Any]) -> dict[str, object]:
        def moved(value: object) -> object:
            if isinstance(value, list):
                return list(map(moved, value))
            return value.to(self._device) if isinstance(value, torch.Tensor) else value

        return {key: moved(container.data[0]) for key, container in data.items()}

    def _run_custom_step(self, model: Any, data: Mapping[str, object]) -> Mapping[str, object]:
        """Run the user's ``train_step``, and return what it gave its loss parser."""
        parsed: dict[str, object] = {}

        def parse(losses: Mapping[str, object] | None) -> tuple[Tensor, dict[str, float]]:
            parsed.update(losses or {})
            means = loss_values.means_by_key(losses, 0)
            total = loss_values.as_tensor(loss_values.total_of(means), torch.device(self._device))
            return total, {key: float(mean) for key, mean in {**means, TOTAL: total}.items()}

        model._parse_losses = parse
        try:
            self._custom_step_total = model.train_step(data, None)[TOTAL]
        finally:
            del model._parse_losses
        return parsed or {TOTAL: self._custom_step_total}

    @property
    def has_unreachable_step(self) -> bool:
        """Return whether training may call a custom ``train_step`` that the check cannot run.

        MMEngine's usual wrapper bypasses a model's own ``train_step``. Others may call it.
        """
        wrapper = configs.type_of(self._loaded.config.get('model_wrapper_cfg'))
        is_usual = self._loaded.is_mmcv1 or wrapper in ('', 'MMDistributedDataParallel', WRAPPER)
        return not is_usual and _has_custom_step(self._model)

    def custom_total(self, model: nn.Module, losses: Any) -> object:
        """Return the total loss from a user's own parser or step, or None if there is neither.

        It is run as the guard runs it.
        """
        name = '_parse_losses' if self._loaded.is_mmcv1 else 'parse_losses'
        total, self._custom_step_total = self._custom_step_total, None
        if not hasattr(model, name) or is_stock(type(model), name):
            return total
        if names_a_loss(losses or {}):
            self._sums_loss_keys = True
        form = stock_form(losses or {}, torch.device(self._device), self._sums_loss_keys)
        parsed = getattr(model, name)(form)[0]
        return parsed if total is None else total


def _has_custom_step(model: nn.Module) -> bool:
    step = getattr(model, 'train_step', None)
    return step is not None and step.__module__ not in STOCK_MODULES


def _build_for_mmengine(config: Config, settings: Any, toolbox: str) -> object:
    from mmengine import MODELS, MessageHub
    from mmengine.model import convert_sync_batchnorm
    from mmengine.registry import init_default_scope

    init_default_scope(config.get('default_scope') or toolbox)
    for key, value in {'iter': 0, 'epoch': 0, 'max_iters': 1000, 'max_epochs': 12}.items():
        MessageHub.get_current_instance().update_info(key, value)
    if config.get('data_preprocessor') is not None:  # as the Runner does
        settings.setdefault('data_preprocessor', config['data_preprocessor'])
    model = MODELS.build(settings)
    return convert_sync_batchnorm(model, config['sync_bn']) if config.get('sync_bn') else model


class FrozenStatistics:
    """Sets frozen batch norms' variances from the first batch. They only rise, against overflow."""

    def __init__(self) -> None:
        self._variances: dict[str, Tensor] = {}

    def give_to(self, model: nn.Module) -> None:
        for name, layer in model.named_modules():
            if not layer.training and isinstance(getattr(layer, 'running_var', None), Tensor):
                layer.register_forward_pre_hook(functools.partial(self._set, name))

    def _set(self, name: str, layer: Any, inputs: Sequence[Tensor]) -> None:
        if name not in self._variances and inputs and inputs[0].numel():
            mean_square = inputs[0].detach().float().pow(2).mean()
            self._variances[name] = torch.max(layer.running_var, mean_square)
        layer.running_var = self._variances.get(name, layer.running_var)

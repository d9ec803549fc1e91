"""Redirects the places where OpenMMLab assumes a GPU. Each is patched when it is imported."""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Callable, Iterator

from mmddp_guard.patching import Original, Patches, when_imported

_TOOLBOXES = ('mmdet', 'mmseg', 'mmrotate')
# These count GPUs, or write device='cuda' in the middle of a function.
_NAME_A_GPU = ('mmcv.runner.dist_utils', 'mmcv.engine.test', 'mmdet.apis.test')


def move_to_cpu(patches: Patches) -> None:
    def on(module: str, patch: Callable[[Patches, Any], None]) -> None:
        when_imported(module, functools.partial(patch, patches))

    on('mmengine.device.utils', lambda patches, utils: patches.set(utils, 'DEVICE', 'cpu'))
    on('mmcv.ops.sync_bn', _use_cpu_sync_batchnorm)
    on('mmcv.parallel.distributed', _unpack_data_containers)
    on('mmcv.runner.base_runner', _resume_on_cpu)
    on('mmcv.runner.iter_based_runner', _resume_on_cpu)
    for name in _NAME_A_GPU:
        on(name, lambda patches, module: patches.set(module, 'torch', _TorchOnCpu()))
    on('__main__', _accept_cpu_in_build_ddp)  # test.py has imported it before its config
    for toolbox in _TOOLBOXES:
        on(f'{toolbox}.utils', _accept_cpu_in_build_ddp)
        on(f'{toolbox}.apis.train', _accept_cpu_in_build_ddp)
        for package in ('apis', 'core', 'engine', 'models'):
            on(f'{toolbox}.{package}', _default_to_cpu)


class _TorchOnCpu:
    """Stands in for ``torch`` in one module: a single "GPU", whose tensors land in main memory."""

    def __getattr__(self, name: str) -> object:
        if name == 'cuda':
            return _OneGpu()
        attribute = getattr(sys.modules['torch'], name)
        if name in ('tensor', 'full', 'zeros'):
            return lambda *args, **kwargs: attribute(*args, **{**kwargs, 'device': 'cpu'})
        return attribute


class _OneGpu:
    def __getattr__(self, name: str) -> object:
        return (lambda: 1) if name == 'device_count' else getattr(sys.modules['torch'].cuda, name)


def _use_cpu_sync_batchnorm(patches: Patches, module: Any) -> None:
    from mmddp_guard.cpu_mode import sync_batchnorm

    patches.set(module.SyncBatchNorm, 'forward', sync_batchnorm.forward)


def _unpack_data_containers(patches: Patches, module: Any) -> None:
    """Make MMCV's DDP wrapper scatter its batches to the CPU.

    MMCV 1.x unpacks a batch only while scattering it to a device. -1 stands for the CPU.
    """

    def construct(original: Original, wrapper: Any, *args: object, **kwargs: object) -> None:
        original(wrapper, *args, **kwargs)
        wrapper.device_ids = [-1]

    patches.wrap(module.MMDistributedDataParallel, '__init__', construct)


def _resume_on_cpu(patches: Patches, module: ModuleType) -> None:
    def resume(
        original: Original,
        runner: object,
        checkpoint: object,
        resume_optimizer: bool = True,
        *_: object,
        **__: object,
    ) -> object:
        return original(runner, checkpoint, resume_optimizer, map_location='cpu')

    patches.wrap(getattr(module, 'IterBasedRunner', module.BaseRunner), 'resume', resume)


def _accept_cpu_in_build_ddp(patches: Patches, module: object) -> None:
    def build_ddp(
        original: Original,
        model: object,
        device: str = 'cuda',
        *args: object,
        **kwargs: object,
    ) -> object:
        return original(model, 'cuda', *args, **kwargs)

    if hasattr(module, 'build_ddp'):
        patches.wrap(module, 'build_ddp', build_ddp)


def _default_to_cpu(patches: Patches, package: ModuleType) -> None:
    """Change each default argument ``'cuda'`` in ``package`` to ``'cpu'``.

    Anchors, points, seeds and pickled objects are made on ``device='cuda'`` by default.
    """
    for function in _functions_under(package.__name__):
        defaults = function.__defaults__ or ()
        if any(map(_is_cuda, defaults)):
            function.__defaults__ = tuple('cpu' if _is_cuda(v) else v for v in defaults)


def _is_cuda(value: object) -> bool:
    return isinstance(value, str) and value == 'cuda'


def _functions_under(package: str) -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if not f'{name}.'.startswith(f'{package}.'):
            continue
        for member in list(vars(module).values()):
            if getattr(member, '__module__', None) == name:
                members = vars(member).values() if inspect.isclass(member) else [member]
                yield from (inspect.unwrap(one) for one in members if inspect.isfunction(one))

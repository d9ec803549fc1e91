"""The examples in ``configs/`` load, keep their base's hooks, and build."""

import importlib
import runpy

import pytest

from tests.support import stack
from tests.toolboxes.models import TOOLBOXES

CONFIGS = stack.ROOT / 'configs'
EXAMPLES = [path for toolbox in TOOLBOXES for path in sorted((CONFIGS / toolbox).glob('*.py'))]
GUARD = {'type': 'DDPGuardHook'}

if stack.HAS_MMCV1:
    from mmcv import Config
    from mmcv.runner import HOOKS
else:
    from mmengine import HOOKS, MODELS, Config, DefaultScope


def base_of(path):
    if stack.HAS_MMCV1:
        return Config.fromfile(runpy.run_path(str(path))['_base_'])
    package, name = path.read_text().split("_base_ = '")[1].split("'")[0].split('::')
    return Config.fromfile(stack.folder(package) / '.mim' / 'configs' / name)


def types(hooks):
    return [hook['type'] for hook in hooks]


def test_every_toolbox_has_an_example_in_each_generation():
    names = {path.parent.name for path in CONFIGS.glob('*/*.py')}
    assert names == {'mmdet2', 'mmdet3', 'mmseg0', 'mmseg1', 'mmrotate0', 'mmrotate1'}


@pytest.mark.parametrize('path', EXAMPLES, ids=lambda path: f'{path.parent.name}/{path.name}')
def test_example(path):
    config = Config.fromfile(str(path))
    assert config.pretty_text  # train.py dumps it
    assert 'mmddp_guard.auto' in config.custom_imports.imports
    assert types(config.get('custom_hooks', ())) == types(base_of(path).get('custom_hooks', ()))
    assert type(HOOKS.build(GUARD)).__name__ == 'DDPGuardHook'

    models = importlib.import_module(f'{path.parent.name[:-1]}.models')
    if stack.HAS_MMCV1:
        model = (getattr(models, 'build_detector', None) or models.build_segmentor)(config.model)
    else:
        with DefaultScope.overwrite_default_scope(config.default_scope):
            model = MODELS.build(config.model)
    assert next(model.parameters()) is not None

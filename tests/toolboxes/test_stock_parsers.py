"""Only an untouched stock parser is replaced. One edited in the toolbox's source is an override."""

import importlib
import inspect
import textwrap

import pytest

from mmddp_guard.hosts.parser import is_stock
from tests.support import stack

if stack.HAS_MMCV1:
    NAME = '_parse_losses'
    BASES = ['mmdet.models.BaseDetector', 'mmseg.models.BaseSegmentor']
else:
    NAME, BASES = 'parse_losses', ['mmengine.model.BaseModel']


@pytest.mark.parametrize('path', BASES)
@pytest.mark.parametrize(
    ('old', 'new', 'stock'),
    [
        ('', '', True),
        ('loss_value.mean()', 'loss_value.mean( )', True),
        ('loss_value.mean()', 'loss_value.mean() * 0.5', False),
        ('loss_value.mean()', 'loss_value.sum()', False),
        ('loss_value.mean()', '-loss_value.mean()', False),
        ('loss_value.mean()', 'loss_value.mean().nan_to_num()', False),
        ("if 'loss' in", "if 'loss' not in", False),
        ("if 'loss' in", "if 'loss_cls' in", False),
    ],
)
def test_edited_source(path, old, new, stock, tmp_path):
    package, _, name = path.rpartition('.')
    base = getattr(importlib.import_module(package), name)
    source = textwrap.dedent(inspect.getsource(getattr(base, NAME)))
    assert old in source
    namespace = dict(vars(inspect.getmodule(base)))
    edited = tmp_path / 'base.py'
    edited.write_text(source.replace(old, new))
    exec(compile(edited.read_text(), str(edited), 'exec'), namespace)
    assert is_stock(base, NAME)
    assert is_stock(type('Edited', (), {NAME: namespace[NAME]}), NAME) == stock

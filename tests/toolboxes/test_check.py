"""``mmddp-guard check`` on stock configs and on a user's own model; the zoo and its proof."""

import importlib
import json
import re
import subprocess
import sys

import pytest

from mmddp_guard.check import report
from mmddp_guard.check.command import check
from tests.support import launch, stack
from tests.support.marks import slow
from tests.toolboxes.models import CENTERNET, MODELS, TOOLBOXES
from tests.toolboxes.running import tools_of

with_mmdet = pytest.mark.skipif(TOOLBOXES == ['mmrotate1'], reason='covered by the main stack')

OWN = """custom_imports = dict(imports=['tests.toolboxes.own_models'])
model = dict(type='OwnDetector')
"""


def _check_all(config, faults):
    importlib.import_module('mmdet.models')
    return {fault: check(config, [f'model.fault={fault or "sound"}']) for fault in faults}


def command(folder, *words):
    line = [sys.executable, '-m', 'mmddp_guard', 'check', *map(str, words)]
    return subprocess.run(line, cwd=folder, env=stack.environment(), capture_output=True, text=True)


@with_mmdet
def test_each_kind_of_finding(tmp_path):
    expected = {
        '': (0, None, []),
        'skipped': (1, 'change', ['collectives']),
        'skipped SyncBN': (1, 'change', ['collectives', 'parameters']),
        'raises': (1, 'skip', ['exception']),
        'segfault': (1, 'change', ['crash']),
        'divides': (1, 'skip', ['nonfinite']),
        'is None': (1, 'repaired', ['values', 'parameters']),
        'no graph': (1, 'repaired', ['synchronised layer', 'no graph', 'parameters']),
        'always NaN': (0, None, []),
        'always NaN and None': (1, 'repaired', ['values', 'parameters']),
        'always raises': (2, None, []),
        'CUDA op': (2, None, []),
        'stuck': (2, None, []),
    }
    (tmp_path / 'own.py').write_text(OWN)
    faults = [fault.replace(' ', '_') for fault in expected]
    (reports,) = launch.run(0, _check_all, str(tmp_path / 'own.py'), faults)
    reports = dict(zip(expected, reports.values()))
    assert {
        fault: (own['status'], own['remedy'], [finding['kind'] for finding in own['findings']])
        for fault, own in reports.items()
    } == expected
    texts = {fault: report.as_text(own) for fault, own in reports.items()}
    assert 'total = reduce_mean(total)  # <reduce>' in texts['skipped']
    assert 'run this SyncBN branch on every rank' in texts['skipped SyncBN']
    assert not any('_check_all' in text for text in texts.values())  # no line of the caller
    assert 'own_models.py:' in texts['raises']
    assert '\x1b' not in texts['raises']
    assert 'random weights, and is left out' in texts['always NaN']
    assert 'on an ordinary batch the model raises ValueError' in texts['always raises']
    assert 'needs a GPU' in texts['CUDA op']
    assert re.search(r'never got past \S+own_models.py:', texts['stuck'])


@with_mmdet
def test_whether_two_ranks_train_as_one_does(tmp_path):
    (tmp_path / 'own.py').write_text(OWN.replace('OwnDetector', 'OwnNormaliser'))
    (reports,) = launch.run(0, _check_all, str(tmp_path / 'own.py'), ['local', 'mean'])
    local, mean = reports['local'], reports['mean']
    assert local['status'] == mean['status'] == 0
    assert local['gradient_gap'] > 0 == mean['gradient_gap']
    assert [note['names'] for note in local['notes']] == [['loss_box']]
    assert 'reduce_mean on that number' in report.as_text(local)
    assert 'got the same gradients' in report.as_text(mean)


@with_mmdet
def test_a_models_own_parser_or_step_is_run(tmp_path):
    (tmp_path / 'own.py').write_text(OWN.replace('OwnDetector', 'OwnParser'))
    (reports,) = launch.run(0, _check_all, str(tmp_path / 'own.py'), ['lacks_a_key'])
    assert reports['lacks_a_key']['remedy'] == 'skip'
    assert "KeyError: 'loss_box'" in report.as_text(reports['lacks_a_key'])


@pytest.mark.slow
@pytest.mark.skipif('mmdet3' not in TOOLBOXES, reason='needs MMEngine')
def test_mistakes_in_a_pure_python_config(tmp_path):
    (tmp_path / 'base.py').write_text(
        'from mmengine.hooks import EMAHook\n'
        'from tests.toolboxes.own_models import OwnDetector\n'
        'model = dict(type=OwnDetector)\ncustom_hooks = [dict(type=EMAHook)]\n'
    )
    (tmp_path / 'own.py').write_text(
        'from mmengine.config import read_base\nwith read_base():\n    from .base import *\n'
        "custom_imports = dict(imports=['mmddp_guard'])\n"
        "custom_hooks = [dict(type='DDPGuardHook')]\n"
    )
    output = command(tmp_path, 'own.py').stdout
    assert 'so drops EMAHook. Write custom_hooks += [' in output
    assert 'A pure-Python config ignores custom_imports' in output


STOCK = {**MODELS, **({'CenterNet': CENTERNET} if 'mmdet3' in TOOLBOXES else {})}
STOCK = {name: model for name, model in STOCK.items() if not model.imports}
QUICK = ('mmdet3 RTMDet-Ins', 'mmseg0 FCN', 'mmrotate1 FCOS')


@pytest.mark.parametrize('name', [name if name in QUICK else slow(name) for name in STOCK])
def test_agrees_with_how_stock_trains(name, tmp_path):
    model = STOCK[name]
    result = command(tmp_path, tools_of(model).parent / 'configs' / model.base, '--json')
    remedy = 'skip' if model is CENTERNET else 'repaired' if model.stock_fails_with else None
    assert (result.returncode, json.loads(result.stdout)['remedy']) == (bool(remedy), remedy)
    assert list(tmp_path.iterdir()) == []


UNUSUAL_INPUTS = {
    'a shrunken semantic map': ('mmdet2', 'scnet/scnet_r50_fpn_1x_coco.py', 1),
    'video': ('mmdet3', 'masktrack_rcnn/*_r50_fpn_8xb1-12e_youtubevis2019.py', 0),
    'one image size only': ('mmseg1', 'beit/beit-base_*-640x640.py', 0),
}


@pytest.mark.slow
@pytest.mark.parametrize('kind', [k for k, own in UNUSUAL_INPUTS.items() if own[0] in TOOLBOXES])
def test_unusual_inputs_are_made_and_stay_small(kind, tmp_path):
    toolbox, pattern, status = UNUSUAL_INPUTS[kind]
    (config,) = (stack.folder(toolbox[:-1]) / '.mim/configs').glob(pattern)
    found = json.loads(command(tmp_path, config, '--json').stdout)
    assert (found['status'], found['reason']) == (status, '')
    assert found['image_size'] <= 128


@pytest.mark.slow
@with_mmdet
def test_set_up_mistakes_and_the_same_answer_twice(tmp_path):
    (tmp_path / 'base.py').write_text(f"{OWN}custom_hooks = [dict(type='EMAHook')]")
    (tmp_path / '我的 config.py').write_text(
        "_base_ = './base.py'\ncustom_hooks = [dict(type='DDPGuardHook', lock_step=True)]"
    )
    words = '我的 config.py', '--cfg-options', 'model.fault=divides'
    first, second = command(tmp_path, *words), command(tmp_path, *words)
    assert (first.returncode, first.stdout, first.stderr) == (1, second.stdout, '')
    for text in ('so drops EMAHook', 'nothing imports it', 'Did you mean lockstep?'):
        assert text in first.stdout


def _reasons(folder, names):
    return [report.as_text(check(str(folder / name))) for name in names]


@with_mmdet
def test_a_config_that_cannot_be_checked_gets_one_line(tmp_path):
    other = 'train_dataloader = dict(a=1)' if stack.HAS_MMCV1 else 'data = dict(train=dict())'
    files = {
        'missing.py': (None, 'is missing'),
        'syntax.py': ('model = dict(', 'has an error'),
        'name.py': ('model = undefined', 'undefined'),
        'other.py': (f"model = dict(type='ATSS')\n{other}", 'and this environment has'),
        'empty.py': ('', 'defines no model'),
        'type.py': ("model = dict(type='ATSS')\ncustom_hooks = 3", 'setting of the wrong type'),
        'imports.py': ("custom_imports = dict(imports=['nowhere'])", "named 'nowhere'"),
    }
    for name, (text, _) in files.items():
        if text is not None:
            (tmp_path / name).write_text(text)
    (texts,) = launch.run(0, _reasons, tmp_path, list(files))
    for text, (_, expected) in zip(texts, files.values()):
        assert text.startswith('mmddp-guard check: could not tell: ')
        assert expected in text
        assert '\n' not in text


@pytest.mark.slow
@pytest.mark.parametrize('family', ['yolox'] * ('mmdet2' in TOOLBOXES))
def test_the_zoo_and_its_proof(family, tmp_path):
    def run(module):
        line = [sys.executable, '-m', f'benchmarks.{module}', family, '--results', tmp_path]
        return subprocess.check_output(line, cwd=stack.ROOT, text=True)

    assert 'yolox' in run('zoo')
    assert 'of which 1 are done' in run('zoo')
    run('proof')
    proof = json.loads((tmp_path / 'mmdet2/yolox.json').read_text())['proof']
    assert proof['stock'].startswith(('fails', 'hangs'))
    assert (proof['finished'], proof['dropped']) == (True, 0)
    assert proof['repaired'] > 0


@pytest.mark.skipif('mmrotate0' not in TOOLBOXES, reason="needs the oneDNN of that stack's torch")
def test_model_on_which_onednn_loops_for_good():
    config = 'oriented_rcnn/oriented_rcnn_r50_fpn_1x_dota_le90.py'
    path = stack.folder('mmrotate') / '.mim/configs' / config
    assert launch.run(0, check, str(path))[0]['status'] == 0

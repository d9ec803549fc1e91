"""One verdict of each kind, in a real detector, through the unmodified ``dist_train.sh``."""

import pytest

from mmddp_guard.cli.main import main
from tests.support import verdicts
from tests.support.marks import cuts_the_link, slow
from tests.toolboxes.models import MODELS
from tests.toolboxes.running import MIDDLE, dist_train, log_file, with_faulty_head

LINES = {
    'mismatch': 'boxes = reduce_mean(boxes)',
    'crash': "raise IndexError('no box to pick')",
    'stall': 'time.sleep(10**6)',
    'transport': 'boxes = reduce_mean(boxes)',
}


@pytest.mark.parametrize(
    'kind',
    [
        'mismatch',
        'stall',
        slow('crash'),
        pytest.param('transport', marks=[pytest.mark.slow, *cuts_the_link]),
    ],
)
@pytest.mark.parametrize('name', [name for name in MODELS if name.endswith('ATSS')])
def test_verdict(name, kind, tmp_path, capsys):
    model = with_faulty_head(MODELS[name], kind)
    patience = dict(stall_timeout=5) if kind in ('stall', 'transport') else {}
    hooks = [dict(type='DDPGuardHook', **patience)]
    status, output = dist_train(tmp_path, model, [MIDDLE], custom_hooks=hooks)
    assert status != 0
    assert main(['explain', str(tmp_path / 'work')]) == 0, output[-6000:]
    (verdict,) = verdicts.stored_verdicts(tmp_path)
    text = verdict['text']
    assert (verdict['kind'], verdict['culprits']) == (kind, [1] * (kind != 'transport')), text
    assert 'step 2 (epoch 1, iteration 2)' in verdict['summary']
    assert LINES[kind] in text
    assert 'faulty_head.py:' in text
    if kind != 'transport':
        assert f"rank 1's batch had no ground truth: data/train/images/{MIDDLE}.png" in text
    assert output.count(text) == log_file(tmp_path).count(text) == 1
    assert capsys.readouterr().out == f'{text}\n\n{verdict["checkpoint"]["text"]}\n'
    assert main(['status', str(tmp_path / 'work')]) == 0
    assert capsys.readouterr().out.startswith(f'stopped by a verdict, {kind}')

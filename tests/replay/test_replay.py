"""``mmddp_guard.replay`` on plain loops."""

import io
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmddp_guard
from mmddp_guard.checkpoint import capture
from mmddp_guard.cli.main import main
from mmddp_guard.replaying import config as config_text
from tests.replay import job
from tests.scripts.loops import unedited
from tests.support import launch, loop, stack, toy, verdicts
from tests.views import browser

pytestmark = [
    pytest.mark.on_nccl('a capture copies its batch from the GPU'),
    pytest.mark.on_old_torch('old torch stores tensors and runs hooks differently'),
]

BAD = f'<b>{job.BAD_STEP}_{job.BAD_SAMPLE}.jpg'
STORED = Path(__file__).with_name('format1')


def line_of(tag):
    lines = Path(job.__file__).read_text().splitlines()
    return next(f'job.py:{at}' for at, line in enumerate(lines, 1) if f'# <{tag}>' in line)


def _replay(folder, fault, losses_of=None, typed=None):
    model = job.Detector(fault).to(launch.device())
    model.body[0].unlucky = -1.0
    if typed:
        sys.stdin = io.StringIO(typed)
    answer = mmddp_guard.replay(folder, model, losses_of, pdb=bool(typed))
    sys.stdout.flush()
    return answer


def replay(*args, **kwargs):
    (outcome,) = launch.attempt(0, _replay, *args, **kwargs)
    assert outcome.status == 0, outcome.output
    assert outcome.value['text'] in outcome.output
    return {**outcome.value, 'output': outcome.output}


@pytest.mark.parametrize(
    ('fault', 'module', 'phase', 'odd'),
    [
        ('log', 'body.0', 'forward', ''),
        ('overflow', 'body.0', 'forward', ''),
        ('backward', 'body.0', 'backward', ''),
        ('box', 'head', 'forward', 'a box without area: [2, 3, 2, 11]'),
        ('label', 'head', 'exception', 'a label out of range: 7, for 3 classes'),
        ('input', None, 'input', 'values that are not finite in its input'),
    ],
)
def test_the_module_the_line_and_the_sample(fault, module, phase, odd, tmp_path):
    assert verdicts.stop(tmp_path, 2, job.train, fault).verdict['culprits'] == [1]
    answer = replay(tmp_path / 'out', fault)
    found = [answer[key] for key in ('format', 'reproduced', 'module', 'phase', 'samples')]
    assert found == [1, True, module, phase, [BAD]], answer['text']
    assert (answer['step'], answer['rank']) == (job.BAD_STEP, 1)
    assert answer['oddities'] == {BAD: [odd] * bool(odd)}
    assert module is None or answer['line'].endswith(line_of(fault))


def test_the_random_state_and_a_modules_numbers_are_restored(tmp_path):
    verdicts.stop(tmp_path, 2, job.train, 'random')
    assert replay(tmp_path / 'out', 'random')['samples'] == [BAD]


def test_what_does_not_happen_again(tmp_path):
    verdicts.stop(tmp_path, 2, job.train, 'outside')
    answer = replay(tmp_path / 'out', '')
    assert [answer[key] for key in ('reproduced', 'module', 'samples')] == [False, None, []]
    assert 'hardware' in answer['text']


def losses_of(model, batch):
    return model(*batch)


def test_a_batch_that_the_loop_gives_in_one_process(tmp_path):
    verdicts.run(tmp_path, 0, job.train, 'log', gives_batch=True)
    answer = replay(tmp_path / 'out', 'log', losses_of)
    assert (answer['module'], answer['samples']) == ('body.0', [BAD])
    wrong = replay(tmp_path / 'out', 'log')
    assert wrong['reproduced'] is None
    assert 'Here the step raised TypeError' in wrong['reason']


@pytest.mark.parametrize('fault', ['log', 'label'])
def test_an_unedited_script(fault, tmp_path):
    verdicts.stop(tmp_path, 2, unedited, job.train, fault, [job.BAD_STEP], 5, False)
    assert replay(tmp_path / 'out', fault)['samples'] == [BAD]


def test_only_the_first_drops_are_captured(tmp_path):
    verdicts.finish(tmp_path, 2, job.train, 'label', [2, 4, 6, 8], 9, on_bad_step='skip')
    names = sorted(path.name for path in tmp_path.glob('**/*.capture'))
    assert names == [f'step{n}_{own}.capture' for n in (2, 4, 6) for own in ('rank1', 'weights')]
    assert replay(tmp_path / 'out', 'label')['samples'] == ['<b>6_2.jpg']


def test_a_process_that_catches_its_errors_stores_few_of_them(tmp_path):
    verdicts.run(tmp_path, 0, job.catch_errors)
    assert len(list(tmp_path.glob('**/*_weights.capture'))) == 4


def _replay_classifier(folder):
    return mmddp_guard.replay(folder, torch.nn.Linear(2, 2).to(launch.device()))


def test_a_loss_outside_the_model_is_not_blamed_on_the_hardware(tmp_path):
    verdicts.stop(tmp_path, 2, job.classify)
    (answer,) = launch.run(0, _replay_classifier, tmp_path / 'out')
    assert (answer['reproduced'], 'Pass losses_of' in answer['reason']) == (None, True)


def train_with_little_room():
    capture._MOST_WEIGHT_BYTES = 100
    job.train('log')


def test_a_capture_past_the_limit_says_so(tmp_path):
    assert verdicts.stop(tmp_path, 2, train_with_little_room).verdict['checkpoint']['saved']
    assert 'could not store the weights: it would take' in replay(tmp_path / 'out', 'log')['reason']


@pytest.fixture
def stored(tmp_path):
    """From `job.train('box')`, in format 1."""
    return Path(shutil.copytree(STORED, tmp_path / 'run'))


def test_a_stored_capture_opens_and_pdb_stops_at_the_line(stored):
    answer = replay(stored, 'box', typed='p sizes.min().item(), type(self).__name__\nc\n')
    assert (answer['module'], answer['samples']) == ('head', [BAD])
    assert "(-inf, 'Head')" in answer['output']


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as file:
        members = {own: file.read(own) for own in file.namelist()}
    members[name] = json.dumps(change(json.loads(members[name]))).encode()
    with zipfile.ZipFile(path, 'w') as file:
        for own, data in members.items():
            file.writestr(own, data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-200])


@pytest.mark.parametrize(
    ('name', 'damage', 'words'),
    [
        ('rank1', cut, 'step3_rank1.capture is cut off or damaged'),
        ('weights', cut, 'step3_weights.capture is cut off or damaged'),
        ('rank1', Path.unlink, 'there is no capture in'),
        ('weights', Path.unlink, 'step3_weights.capture is missing'),
        ('rank1', lambda p: rewrite(p, 'header.json', lambda h: {**h, 'format': 2}), 'Upgrade'),
        ('weights', lambda p: rewrite(p, 'content.json', lambda _: ['code']), 'damaged'),
    ],
)
def test_a_damaged_capture_gets_a_clear_message(name, damage, words, stored):
    damage(stored / f'step3_{name}.capture')
    answer = replay(stored, 'box')
    assert answer['reproduced'] is None
    assert words in answer['reason']


def _replay_another_model(folder):
    return mmddp_guard.replay(folder, toy.Net(toy.Setup()))['reason']


def test_another_model_is_refused(stored):
    assert 'another model than the run had' in launch.run(0, _replay_another_model, stored)[0]


def test_the_command_says_what_a_plain_loop_needs(stored, tmp_path, capsys):
    assert main(['replay', str(stored), '--json']) == 2
    assert 'mmddp_guard.replay(' in json.loads(capsys.readouterr().out)['reason']
    assert main(['replay', str(tmp_path / 'nowhere')]) == 2
    assert 'No such file' in capsys.readouterr().out


@pytest.mark.skipif(browser.CHROMIUM is None, reason='needs Chromium')
def test_the_report_shows_the_image_with_its_boxes(tmp_path):
    verdicts.stop(tmp_path, 2, job.train, 'box')
    page, words = tmp_path / 'page.html', ['report', str(tmp_path / 'out'), '-o']
    assert main([*words, str(page)]) == 0
    assert page.read_text().count('<figure>') == 4
    replay(tmp_path / 'out', 'box')
    assert main([*words, str(page)]) == 0
    seen = browser.visit(page)
    assert (seen.console, seen.requests, seen.dom.count('<figure>')) == ([], [], 1)
    assert seen.text_of('<figure>.*</figure>').strip() == BAD
    assert '<polygon points="2.0 3.0 2.0 3.0 2.0 11.0 2.0 11.0"' in seen.dom


class Regressor(torch.nn.Linear):
    def forward(self, x, labels=None):
        output = super().forward(x).mean()
        return output if labels is None else {'loss': output}


def regress(gives_batch):
    """The loop's loss uses a target that the model does not."""
    net = Regressor(2, 1)
    model, optimizer = loop.wrap(net), torch.optim.SGD(net.parameters(), 0.1)
    guard = mmddp_guard.Guard(model, optimizer, 'out')
    x = torch.ones(2, 2, device=launch.device())
    batch = {'x': x, 'labels': x * float('nan' if loop.rank() else 1)}
    with guard.step(batch=batch if gives_batch else None):
        output = model(**batch)['loss'] if gives_batch else model(x)
        guard.parse_losses({'loss': output - batch['labels'].mean()})[0].backward()
        optimizer.step()


def _replay_regressor(folder):
    return mmddp_guard.replay(folder, Regressor(2, 1).to(launch.device()))


@pytest.mark.parametrize(('gives_batch', 'words'), [(False, 'no dict'), (True, 'in labels')])
def test_a_nan_in_a_target_that_the_model_never_used(gives_batch, words, tmp_path):
    verdicts.stop(tmp_path, 2, regress, gives_batch)
    (answer,) = launch.run(0, _replay_regressor, tmp_path / 'out')
    assert answer['reproduced'] is None
    assert 'the loss could not be rebuilt' in answer['reason'] and words in answer['reason']


@pytest.mark.skipif(not stack.has('mmengine'), reason='needs MMEngine')
@pytest.mark.parametrize(
    'config',
    [
        "open('ran', 'w')\nmodel = dict(type='Nothing')",
        "model = dict(type=open('ran', 'w'))",
        "model = dict(type='os.mkdir', path='ran')",
        "model = dict(type='io.FileIO', file='ran', mode='w')",
        "model = dict(type='Nothing')\ncustom_imports = dict(imports=['beside_the_capture'])",
        "_base_ = ['run/beside_the_capture.py']\nmodel = dict(type='Nothing')",
    ],
)
def test_replay_runs_no_code_from_a_capture(config, stored, tmp_path):
    (stored / 'beside_the_capture.py').write_text("open('ran', 'w')")
    recipe = dict(framework='mmengine', config=config, import_path=[str(stored)])
    rewrite(stored / 'step3_rank1.capture', 'header.json', lambda h: {**h, 'recipe': recipe})
    (status,) = launch.run(0, _run_the_command, tmp_path, stored)
    assert (status, (tmp_path / 'ran').exists()) == (2, False)


def _run_the_command(folder, stored):
    os.chdir(folder)
    return main(['replay', str(stored)])


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda parts: st.lists(parts) | st.tuples(parts) | st.dictionaries(st.text(), parts),
        max_leaves=8,
    )
)
def test_a_printed_config_is_read_as_the_same_data(value):
    text = f'other = unknown()\nmodel = dict(value={value!r}, steps=range(0, 3))'
    assert config_text.read(text) == {'model': {'value': value, 'steps': range(3)}}

"""Every Python snippet of the manual runs on two ranks, and so do its commands."""

import os
import shlex
import shutil
import sys

import pytest
import torch
from mmengine.config import Config

from mmddp_guard import Guard, SampleDataParallel
from mmddp_guard.cli import guarded
from mmddp_guard.cli import main as command_line
from tests.docs import pages
from tests.huggingface import detectors
from tests.mmengine_host import job
from tests.replay.job import Detector
from tests.support import checks, launch, loop, stack, toy
from tests.support.launchers import Command

pytestmark = pytest.mark.gloo_only("the manual's commands are rehearsed on the CPU")

PLAN = toy.plan_with(toy.BACKGROUND, 2)
COMMANDS = [
    words
    for snippet in pages.snippets('bash')
    for words in (shlex.split(line, comments=True) for line in snippet.splitlines())
    if words
]


def as_a_config(snippet):
    with open(f'config{os.getpid()}.py', 'w') as file:
        file.write(snippet)
    config = Config.fromfile(file.name)
    own = {
        key: config[key]
        for key in ('custom_hooks', 'model_wrapper_cfg', 'ddp_guard')
        if key in config
    }
    if 'guard' in config.get('default_hooks', {}):
        own['default_hooks'] = config.default_hooks
    return job.train(toy.Setup(), PLAN, own if own or '.auto' in snippet else job.HOOK)


def as_a_loop(snippet):
    net = toy.Net(toy.Setup())
    ddp, optimizer = loop.wrap(net), torch.optim.SGD(net.parameters(), **toy.SGD)
    x = [toy.inputs(step, loop.rank(), torch.float64) for step in range(len(PLAN))]
    net.register_forward_pre_hook(lambda _, given: given[0])
    loader = [(own, batches[loop.rank()]) for own, batches in zip(x, PLAN)]
    exec(snippet, dict(ddp_model=ddp, optimizer=optimizer, loader=loader))
    return toy.weights_of(net)


def as_a_step(snippet):
    logs, guard = [], Guard(loop.wrap(torch.nn.Linear(1, 1)), on_bad_step='skip')
    for batch in ('no loss' if loop.rank() else 1.0, 2.0):
        exec(snippet, dict(guard=guard, model=lambda x: {'loss': x}, batch=batch, log=logs.append))
    guard.close()
    return [dict(own) for own in logs]


def with_a_loss_dict(snippet):
    names = dict(loss_dict={f'loss_{key}': torch.ones(()) for key in range(loop.rank() + 1)})
    exec(snippet, names)
    return list(names['loss_dict_reduced'])


def with_a_trainer(snippet):
    os.environ['LOCAL_WORLD_SIZE'] = '2'
    samples = [detectors.sample(index, 2 * (index > 0)) for index in range(4)]
    trainer = detectors.trainer(detectors.rt_detr(), samples, ddp_find_unused_parameters=False)
    names = dict(trainer=trainer, model=trainer.model, args=trainer.args)
    names.update(collate=detectors.collate, train_dataset=samples)
    exec(snippet, names)
    wrapped = names['trainer']._wrap_model(torch.nn.DataParallel(torch.nn.Linear(1, 1)), False)
    return isinstance(wrapped, SampleDataParallel)


def with_a_capture(snippet):
    shutil.copytree(stack.ROOT / 'tests/replay/format1', 'out')
    names = dict(model=Detector('box'))
    exec(snippet, names)
    return names['answer']['module']


@pytest.mark.parametrize('snippet', pages.snippets('python'), ids=lambda text: text.split()[-1])
def test_python(snippet):
    if 'custom_' in snippet or 'ddp_guard =' in snippet:
        checks.assert_matches_replay(launch.run(2, as_a_config, snippet), toy.Setup(), PLAN)
    elif 'replay(' in snippet:
        assert launch.run(0, with_a_capture, snippet) == ['head']
    elif 'trainer' in snippet:
        assert launch.run(2, with_a_trainer, snippet) == [True] * 2
    elif 'reduce_dict' in snippet:
        assert launch.run(2, with_a_loss_dict, snippet) == [['loss_0', 'loss_1']] * 2
    elif 'guard.dropped' in snippet:
        assert launch.run(2, as_a_step, snippet) == [[{'loss': 2.0}]] * 2
    else:
        for weights in launch.run(2, as_a_loop, snippet):
            checks.assert_close(weights, toy.replay(toy.Setup(), PLAN)[0])


@pytest.mark.parametrize('words', [w for w in COMMANDS if w[0] == 'mmddp-guard'], ids=' '.join)
def test_our_commands(words, tmp_path, monkeypatch):
    """Some have tests of their own, so only their words are checked here."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stack.ROOT / 'tests/unit/stored/format2', 'work_dirs/exp')
    if words[1] == 'run':
        flags, command = guarded.split(words[2:])
        guarded.parser_with_flags().parse_args(flags)
        assert command == words[words.index('--') + 1 :]
    elif words[1] in ('doctor', 'check', 'replay', 'demo'):
        assert command_line.parser().parse_args(words[1:]).command == words[1]
    else:
        assert command_line.main(words[1:]) == 0


@pytest.mark.slow
def test_the_command_for_an_unedited_script(tmp_path):
    (words,) = [w for w in COMMANDS if w[0] == 'torchrun' and 'mmddp_guard.run' in w]
    shutil.copy(stack.ROOT / 'tests/scripts/stacks_its_losses.py', tmp_path / 'train.py')
    torchrun = [sys.executable, '-m', 'torch.distributed.run', '--standalone']
    with Command([*torchrun, *words[1:], 'ours'], tmp_path) as run:
        assert (run.wait(), 'repaired 1 of 5 steps' in run.output) == (0, True)

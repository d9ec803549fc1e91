"""MMEngine's separate-module wrapper, which has a DDP for each submodule."""

import pytest
import torch
import torch.distributed as dist
from mmengine.model import BaseModel, MMSeparateDistributedDataParallel
from mmengine.optim import OptimWrapper, OptimWrapperDict
from torch import nn

from mmddp_guard import Guard
from tests.mmengine_host import job
from tests.support import hosted, launch, loop, mishaps, toy
from tests.support.checks import assert_close, assert_identical, assert_matches_replay
from tests.support.mishaps import Mishap
from tests.support.toy import HEALTHY, ROUGH, Setup

SEPARATE = {'model_wrapper_cfg': {'type': 'MMSeparateDistributedDataParallel'}}
PLAN = [batches for batches in ROUGH if all(batches)]


class Separate(BaseModel):
    """The toy model, with each head as a submodule that runs only if the batch has its loss."""

    def __init__(self, setup, plan):
        super().__init__()
        net = vars(self)['net'] = toy.Net(setup)
        self.setup, self.plan = setup, plan
        for name, part in dict(
            stem=net.stem, neck=net.neck, kernel=net.kernel, **net.heads
        ).items():
            self.add_module(name, part)

    def forward(self, step, mode):
        batch = self.plan[step][loop.rank()]

        def losses(x):
            shared = self.neck(self.stem(x))
            sources = {'loss_kernel': self.kernel(shared)}
            return {
                key: (getattr(self, key)(sources.get(key, shared)) - len(key) / 8).pow(2).mean()
                for key in batch
                if key in toy.HEADS
            }

        x = toy.inputs(step, loop.rank(), self.setup.dtype).to(launch.device())
        return mishaps.losses_with(mishaps.find(hosted.MISHAPS, step), self.net, losses, x)

    def train_step(self, data, optim_wrapper):
        loss, log_vars = self.parse_losses(self(**data, mode='loss'))
        optim_wrapper.update_params(loss)
        return log_vars


def without_accuracy(plan):
    return [[{k: form for k, form in own.items() if k != 'acc'} for own in row] for row in plan]


def train(setup, plan, config, bad=()):
    hosted.MISHAPS[:] = bad
    return job.train(setup, plan, {**SEPARATE, **config}, Separate)


@pytest.mark.parametrize('setup', [Setup(), Setup('torch')], ids=['plain', 'SyncBN'])
def test_a_rank_may_skip_a_whole_submodule(setup):
    plan = without_accuracy(PLAN)
    results = launch.run(3, train, setup, plan, job.HOOK)
    assert_matches_replay(results, setup, plan)
    assert 'loss_box.module: weight, bias' in results[0].messages[1]


@pytest.mark.slow
def test_that_fails_unguarded():
    outcomes = launch.attempt(3, train, Setup(), without_accuracy(PLAN), {}, group_timeout=5)
    assert any(outcome.status for outcome in outcomes)


@pytest.mark.parametrize('kind', ['nan', 'exception'])
def test_dropped_steps_leave_no_trace(kind):
    bad = [Mishap(2 * at, at % 3, kind, place) for at, place in enumerate(mishaps.PLACES)]
    plan, hook = (
        without_accuracy([[HEALTHY] * 3] * 10),
        dict(type='DDPGuardHook', on_bad_step='skip'),
    )
    expected, _ = toy.replay(Setup(), plan, omitted=range(0, 10, 2))
    for result in launch.run(3, train, Setup(), plan, {'custom_hooks': [hook]}, bad):
        assert_close(result.weights, expected)


def adversarial(guarded, finds_unused):
    """The generator's gradients come in the second backward, from a forward before the first."""
    torch.manual_seed(0)
    net = nn.Module()
    net.maker, net.judge = (
        nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9)) for _ in '12'
    )
    model = MMSeparateDistributedDataParallel(net, find_unused_parameters=finds_unused)
    own = {n: OptimWrapper(torch.optim.Adam(m.parameters())) for n, m in net.named_children()}
    wrappers, messages = OptimWrapperDict(**own), loop.Messages()
    guard = Guard(model, None, 'out') if guarded else None
    torch.manual_seed(dist.get_rank())
    for _ in range(4):
        with guard.step() if guard else torch.enable_grad():
            fake = net.maker(torch.randn(3, 9).to(launch.device()))
            net.judge.requires_grad_(True)
            wrappers['judge'].update_params(net.judge(fake.detach()).mean())
            net.judge.requires_grad_(False)
            wrappers['maker'].update_params(-net.judge.module(fake).mean())
    if guard:
        guard.close()
    return toy.weights_of(net), messages.lines


@pytest.mark.parametrize('finds_unused', [False, True])
def test_a_healthy_gan_is_bit_identical(finds_unused):
    stock, guarded = (launch.run(3, adversarial, on, finds_unused)[0] for on in (False, True))
    assert_identical(guarded[0], stock[0])
    assert guarded[1][1:] == ['mmddp_guard: repaired 0 of 4 steps.']

"""FSDP2 and ``ZeroRedundancyOptimizer``."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from mmddp_guard import Guard
from tests.scripts.loops import loss_of, unedited
from tests.support import launch, loop, mishaps, toy, verdicts
from tests.support.checks import assert_close, assert_identical, assert_matches_replay
from tests.support.marks import slow
from tests.support.mishaps import Mishap
from tests.support.toy import BACKGROUND, HEALTHY, Setup, plan_with, without

pytestmark = pytest.mark.on_nccl('FSDP2 and ZeRO use streams of their own')

needs_fsdp2 = pytest.mark.skipif(toy.TORCH < (2, 6), reason='needs fully_shard')
needs_zero = pytest.mark.skipif(toy.TORCH < (1, 12), reason='needs ZeroRedundancyOptimizer')
# The first step, one rank, and all ranks at once.
PLAN = [[BACKGROUND, HEALTHY, HEALTHY], [HEALTHY] * 3, [HEALTHY, without('loss_mask'), BACKGROUND]]
PLAN += [[BACKGROUND] * 3, [HEALTHY] * 3]


def sharded(setup, units=()):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    net = toy.Net(setup).to(launch.device())
    mesh = init_device_mesh(launch.device().type, (dist.get_world_size(),))
    for part in (net.stem, net.neck, *(net.heads[key] for key in units), net):
        fully_shard(part, mesh=mesh)
    return net


def whole(net):
    return {name: own.full_tensor().detach().cpu() for name, own in net.named_parameters()}


class FsdpJob(mishaps.MishapJob):
    def __init__(self, setup, bad=(), guarded=True, units=(), **options):
        super().__init__(setup, bad, guarded, net=sharded(setup, units), **options)

    def parallel(self, net):
        return net

    def forward(self, step, batch):
        self.net.set_requires_gradient_sync((step + 1) % self.setup.accumulate == 0)
        return super().forward(step, batch)

    def finish(self):
        self.close()
        return loop.Result(whole(self.net), self.logs, self.messages.lines)


def train_fsdp(setup, plan, *args, **kwargs):
    return FsdpJob(setup, *args, **kwargs).run(plan).finish()


@needs_fsdp2
@pytest.mark.parametrize('accumulate', [1, 2])
def test_fsdp2_is_repaired_exactly(accumulate):
    setup = Setup(accumulate=accumulate, no_sync=False)
    results = launch.run(3, train_fsdp, setup, PLAN)
    assert_matches_replay(results, setup, PLAN)
    assert 'heads.loss_box: weight, bias' in ''.join(results[0].messages) or accumulate > 1


@needs_fsdp2
@pytest.mark.slow
def test_that_fails_unguarded():
    outcomes = launch.attempt(3, unedited, fsdp_script, PLAN, guarded=False, group_timeout=5)
    assert any(outcome.status for outcome in outcomes)


def train_fsdp_both_ways(plan):
    return [train_fsdp(Setup(dtype=torch.float32), plan, (), on).weights for on in (False, True)]


@needs_fsdp2
def test_fsdp2_is_bit_identical_also_with_a_head_that_nobody_uses():
    plan = [[HEALTHY] * 3] * 2 + [[BACKGROUND] * 3] * 2
    for stock, guarded in launch.run(3, train_fsdp_both_ways, plan):
        assert_identical(guarded, stock)


@needs_fsdp2
@pytest.mark.parametrize('kind', ['nan', 'exception'])
def test_fsdp2_drops_steps(kind):
    if kind == 'exception' and toy.TORCH < (2, 14):
        pytest.skip('needs reset_iter_state')
    bad = [Mishap(2 * at, at % 3, kind, place) for at, place in enumerate(mishaps.PLACES[:4])]
    plan = [[HEALTHY] * 3] * 8
    expected, _ = toy.replay(Setup(), plan, omitted=(0, 2, 4, 6))
    for result in launch.run(3, train_fsdp, Setup(), plan, bad, on_bad_step='skip'):
        assert_close(result.weights, expected)


@needs_fsdp2
@pytest.mark.parametrize(
    'plan',
    [
        plan_with(without('loss_box'), 3),
        slow([[HEALTHY] * 3, [without('loss_box')] * 2 + [without('loss_mask')]]),  # of one size
    ],
)
def test_a_skipped_fsdp2_unit_is_named(plan, tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_fsdp, Setup(), plan, units=['loss_box', 'loss_mask'])
    assert stop.verdict['kind'] == 'mismatch'
    assert 'skipped the all_gather of the FSDP unit heads.loss_box' in stop.verdict['summary']
    assert 'fully_shard' in stop.verdict['fix']


def fsdp_script(plan, spoiled=None):
    net = sharded(Setup())
    optimizer = torch.optim.SGD(net.parameters(), **toy.SGD)
    for step, batches in enumerate(plan):
        loss = loss_of(net, step, batches[loop.rank()])
        (loss * (float('nan') if (step, loop.rank()) == spoiled else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(net)


@needs_fsdp2
def test_an_unedited_fsdp2_script_is_repaired_and_drops_a_nan():
    expected, _ = toy.replay(Setup(), PLAN, omitted=[1])
    for weights in launch.run(3, unedited, fsdp_script, PLAN, (1, 2), options=SKIP):
        assert_close(weights, expected)


@needs_fsdp2
def test_a_nan_stops_an_unedited_fsdp2_script(tmp_path):
    stop = verdicts.stop(tmp_path, 3, unedited, fsdp_script, PLAN, (1, 2))
    assert [stop.verdict[key] for key in ('kind', 'culprits', 'step')] == ['nonfinite', [2], 2]


def train_with_a_mesh_for_each_rank():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(launch.device().type, (2, 1), mesh_dim_names=('stage', 'shard'))
    net = fully_shard(torch.nn.Linear(2, 2).to(launch.device()), mesh=mesh['shard'])
    optimizer, x = torch.optim.SGD(net.parameters(), lr=0.1), torch.ones(2, device=launch.device())
    if loop.rank():
        dist.recv(x, 0)
    y = net(x)
    if not loop.rank():
        dist.send(y.detach(), 1)
    y.sum().backward()
    optimizer.step()


@needs_fsdp2
def test_the_stages_of_a_pipeline_are_left_alone(tmp_path):
    assert 'NOT guarded' in verdicts.finish(tmp_path, 2, unedited, train_with_a_mesh_for_each_rank)


def train_two_in_turn():
    nets = [sharded(Setup()) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters(), **toy.SGD) for net in nets]
    for step, batches in enumerate(PLAN):
        for net, optimizer in zip(nets, optimizers):
            loss_of(net, step, batches[loop.rank()]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return list(map(whole, nets))


@needs_fsdp2
def test_two_fsdp2_models_that_train_in_turn():
    for weights in launch.run(3, unedited, train_two_in_turn)[0]:
        assert_close(weights, toy.replay(Setup(), PLAN)[0])


SKIP = dict(on_bad_step='skip')


def zero_job(bad, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    job = mishaps.MishapJob(Setup(), bad, guarded=False)
    job.optimizer = ZeroRedundancyOptimizer(job.net.parameters(), torch.optim.SGD, **toy.SGD)
    job.guard = Guard(job.model, job.optimizer, 'out', **options)
    return job


def train_zero(bad, **options):
    return zero_job(bad, **options).run(PLAN).finish().weights


@needs_zero
def test_zero_is_repaired_and_drops_steps():
    bad = [Mishap(1, 2, 'nan', 'backward'), Mishap(3, 0, 'exception')]
    expected, _ = toy.replay(Setup(), PLAN, omitted=(1, 3))
    for weights in launch.run(3, train_zero, bad, **SKIP):
        assert_close(weights, expected)


def resume_zero(line):
    job = zero_job([])
    exec(line, {'torch': torch, 'model': job.model, 'optimizer': job.optimizer})
    return job.run(PLAN, start=2).finish().weights


@needs_zero
@pytest.mark.parametrize('bad', [Mishap(2, 0, 'exception'), Mishap(2, 1, 'nan', 'backward')])
def test_zero_resumes_from_the_emergency_checkpoint(bad, tmp_path):
    checkpoint = verdicts.stop(tmp_path, 3, train_zero, [bad]).verdict['checkpoint']
    assert checkpoint['step'] == 2, checkpoint
    for weights in launch.run(3, resume_zero, checkpoint['resume']):
        assert_close(weights, toy.replay(Setup(), PLAN)[0])


def lose_a_rank():
    job = zero_job([]).run(PLAN[:2])
    dist.barrier()
    if loop.rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    job.run(PLAN, start=2)


@needs_zero
def test_no_checkpoint_without_every_shard(tmp_path):
    checkpoint = verdicts.stop(tmp_path, 3, lose_a_rank).verdict['checkpoint']
    assert not checkpoint['saved']
    assert "rank 2 could not give its shard of ZeRO's state" in checkpoint['text']

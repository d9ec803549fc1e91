"""Healthy loops that the drawn programs do not cover. Each ends on stock's weights."""

import contextlib
import faulthandler
import io
import os
import signal
import socket
import subprocess
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.scripts.loops import unedited
from tests.support import clock, launch, toy, verdicts
from tests.support.job import Job, at, batch, mlp, nothing, ones, sgd, squares

needs_new_torch = pytest.mark.skipif(toy.TORCH < (2, 3), reason='needs a recent torch')


def skips_a_nan_after_backward(guarded):
    job = Job(guarded)
    return job.train(
        lambda model, step: squares(model, step) * (float('nan') if at(1, 3, step) else 1),
        before_update=lambda _: bool(nn.utils.clip_grad_norm_(job.net.parameters(), 1).isfinite()),
    ).finish()


class SkipsNan(torch.optim.SGD):
    def step(self):
        if all(p.grad.isfinite().all() for p in self.param_groups[0]['params']):
            super().step()


def optimizer_skips_a_nan(guarded):
    job = Job(guarded, optimizer=sgd(SkipsNan))
    return job.train(
        lambda m, step: squares(m, step) * (float('nan') if at(1, 3, step) else 1)
    ).finish()


def functional_collective_beside_a_send(guarded):
    from torch.distributed import _functional_collectives as functional

    def loss(model, step):
        functional.all_reduce(ones(2), 'sum', dist.group.WORLD).sum().item()
        if not dist.get_rank():
            sends.append(dist.isend(ones(1), 1))
        return squares(model, step)

    sends = []
    return (
        Job(guarded)
        .train(
            loss, after=lambda _: dist.recv(ones(1), 0) if dist.get_rank() else sends.pop().wait()
        )
        .finish()
    )


def local_sgd(guarded):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    job, averager = Job(guarded, drift_interval=7), PeriodicModelAverager(4, warmup_steps=3)
    job.model.register_comm_hook(hooks.PostLocalSGDState(None, own, 3), hooks.post_localSGD_hook)
    return job.train(
        steps=16, after=lambda _: averager.average_parameters(job.net.parameters())
    ).finish()


def embedding_with_max_norm(guarded):
    torch.manual_seed(0)
    job = Job(guarded, nn.Sequential(nn.Embedding(50, 8, max_norm=1.0), mlp()), drift_interval=2)
    return job.train(
        lambda model, step: model((batch(step) * 20).long().abs() % 50).pow(2).mean()
    ).finish()


def reduced(value):
    dist.all_reduce(value)
    return value


def branches_that_stand_in_for_each_other(guarded):
    def loss(model, step):
        total = squares(model, step)
        for level in range(2):
            if (level + dist.get_rank()) % 2:
                positives = reduced(ones())
                total = total / positives
            else:
                elsewhere = reduced(ones() - 1)
                total = total + elsewhere
        return total

    return Job(guarded).train(loss).finish()


def functional_collectives_pair_with_plain_ones(guarded):
    from torch.distributed import _functional_collectives as functional

    def reduce(step):
        if dist.get_rank() == step % 2:
            functional.all_reduce(ones(2), 'sum', dist.group.WORLD).sum().item()
        else:
            reduced(ones(2))

    return Job(guarded).train(before_update=reduce, after=reduce).finish()


def frozen_parameter_becomes_minus_infinity(guarded):
    net = mlp()
    net.logits = nn.Parameter(torch.zeros(4), requires_grad=False)
    job = Job(guarded, net).train(
        lambda model, step: (model(batch(step)) + net.logits).softmax(1)[:, 1].mean(),
        after=lambda step: step == 2 and net.logits.data[:1].fill_(float('-inf')),
    )
    torch.save(net.state_dict(), io.BytesIO())
    return job.finish()


def sparse_buffer(guarded):
    net = mlp()
    net.register_buffer('graph', torch.eye(4).to_sparse_csr())
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ['graph'])
    return Job(guarded, net, drift_interval=2, on_bad_step='skip').train().finish()


def waits_for_all_children(guarded):
    def reap(_):
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()

    return Job(guarded).train(after=reap).finish()


def downloads_slowly(guarded):
    def download(step):
        if at(0, 2, step):
            ours, theirs = socket.socketpair()
            # It stands for a server, so it is no descendant of the rank.
            sender = '(for i in $(seq 30); do echo data; sleep 0.2; done) &'
            subprocess.run(sender, shell=True, stdout=theirs)
            theirs.close()
            with clock.quick_meanwhile():
                while ours.recv(64):
                    pass

    return Job(guarded, **clock.QUICK).train(after=download if guarded else nothing).finish()


@pytest.mark.parametrize(
    'script',
    [
        skips_a_nan_after_backward,
        pytest.param(local_sgd, marks=needs_new_torch),
        optimizer_skips_a_nan,
        pytest.param(
            functional_collective_beside_a_send,
            marks=[needs_new_torch, pytest.mark.gloo_only('stock NCCL deadlocks')],
        ),
        embedding_with_max_norm,
        branches_that_stand_in_for_each_other,
        pytest.param(functional_collectives_pair_with_plain_ones, marks=needs_new_torch),
        frozen_parameter_becomes_minus_infinity,
        pytest.param(
            sparse_buffer, marks=[needs_new_torch, pytest.mark.gloo_only('needs cuSPARSE')]
        ),
        waits_for_all_children,
        downloads_slowly,
    ],
)
def test_ends_on_stocks_weights(script):
    assert launch.run(2, script, True) == launch.run(2, script, False)


def crash_with_own_faulthandler():
    with open(f'own{dist.get_rank()}', 'w') as file:
        faulthandler.enable(file)
        Job().train().finish()
        os.kill(os.getpid(), signal.SIGSEGV)


def test_users_faulthandler_keeps_its_file(tmp_path):
    verdicts.run(tmp_path, 2, crash_with_own_faulthandler)
    assert 'Segmentation fault' in (tmp_path / 'own0').read_text()


def wrap_again_and_again():
    depths = []

    def note_depth(_):
        depths.append(len(traceback.extract_stack()))

    for _ in range(6):
        job = Job(guarded=False)
        job.net.register_forward_pre_hook(lambda *_: note_depth(None))
        job.train(steps=1)
    return depths


def test_patches_of_freed_models_do_not_pile_up():
    for depths in launch.run(2, unedited, wrap_again_and_again):
        assert depths[-1] == depths[2]

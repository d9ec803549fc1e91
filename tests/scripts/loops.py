"""Training loops that know nothing of the guard. Each runs inside a rank."""

import contextlib
import gc
import math
import weakref

import torch
import torch.distributed as dist
from torch import nn

from tests.support import clock, toy
from tests.support.healthy import compute
from tests.support.launch import device
from tests.support.loop import rank, wrap

# A loop of its own needs a loss with a graph on every batch.
PLAN = [batches for batches in toy.ROUGH if all(batches)]


def unedited(loop, *args, guarded=True, options=None, **kwargs):
    """As ``mmddp_guard.run`` starts it, but in a rank that is ready."""
    if guarded:
        from mmddp_guard.hosts.script.models import Models

        Models('out', options or {}).install()
    return loop(*args, **kwargs)


def loss_of(model, step, batch=toy.HEALTHY):
    losses = model(toy.inputs(step, rank(), torch.float64).to(device()), batch)
    return toy.plain_total(toy.means_of(losses))


def plain(setup, plan=PLAN, after_step=None, spoil=None):
    net = toy.Net(setup)
    model = wrap(net, find_unused_parameters=setup.find_unused)
    optimizer = torch.optim.SGD(net.parameters(), **toy.SGD)
    scaler = torch.amp.GradScaler(device().type, init_scale=1024.0) if setup.scaler else None
    for step, batches in enumerate(plan):
        updates = (step + 1) % setup.accumulate == 0
        with contextlib.nullcontext() if updates else model.no_sync():
            loss = loss_of(model, step, batches[rank()]) / setup.accumulate
            loss = loss * math.nan if spoil == (step, rank()) else loss
            (scaler.scale(loss) if scaler else loss).backward()
        if updates and scaler:
            scaler.step(optimizer)
            scaler.update()
        elif updates:
            optimizer.step()
        if updates:
            toy.zero_grad(net, setup)
        if after_step:
            after_step(step, model)
    return toy.weights_of(net)


def _pair():
    net = toy.Net(toy.Setup())
    return net, torch.optim.SGD(net.parameters(), **toy.SGD)


def uneven_micro_batches():
    net, optimizer = _pair()
    model = wrap(net)
    for step in range(4):
        with model.no_sync():
            for extra in range(rank() + step % 2):
                loss_of(model, 10 + extra).backward()
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return toy.weights_of(net)


def rank_0_validates_with_gradients_on():
    net, optimizer = _pair()
    model = wrap(net)
    for step in range(6):
        model.train()
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank() == 0 and step > 1:
            model.train(step % 2 == 0)
            loss_of(model, 99)
        dist.barrier()
    return toy.weights_of(net)


def trains_in_eval_mode():
    net, optimizer = _pair()
    model = wrap(net).eval()
    for step in range(4):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return toy.weights_of(net)


def skips_a_nan_by_itself():
    net, optimizer = _pair()
    model = wrap(net)
    for step in range(4):
        (loss_of(model, step) * (math.nan if (step, rank()) == (1, 1) else 1)).backward()
        if all(torch.isfinite(p.grad).all() for p in net.parameters()):
            optimizer.step()
        for parameter in net.parameters():
            parameter.grad = None
    return toy.weights_of(net)


def rank_0_trains_on_alone():
    net, optimizer = _pair()
    model = wrap(net)
    for step in range(3):
        loss_of(model, step).backward()
        optimizer.step()
    for step in range(3 if rank() == 0 else 0):
        loss_of(net, step).backward()
        optimizer.step()
    dist.barrier()
    return toy.weights_of(net)


def adversarial():
    torch.manual_seed(0)
    maker, judge = (wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double()) for _ in range(2))
    optimizers = [torch.optim.SGD(model.parameters(), **toy.SGD) for model in (judge, maker)]
    torch.manual_seed(rank())
    for _ in range(4):
        fake = maker(torch.randn(3, 4).double().to(device()))
        optimizers[0].zero_grad()
        judge(fake.detach()).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        (-judge(fake).mean()).backward()
        optimizers[1].step()
    return toy.weights_of(nn.ModuleList([maker, judge]))


def in_stages():
    """Each stage wraps the module again, with another part frozen and a new optimizer."""
    net, _ = _pair()
    for frozen in (net.neck, net.stem):
        net.requires_grad_(True)
        frozen.requires_grad_(False)
        model = wrap(net)
        optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], **toy.SGD)
        for step in range(3):
            loss_of(model, step).backward()
            optimizer.step()
            toy.zero_grad(net, toy.Setup())
    return toy.weights_of(net)


def sharpness_aware():
    """Each rank climbs along its own gradient first, so the weights differ until the update."""
    net, optimizer = _pair()
    model = wrap(net)
    for step in range(3):
        with model.no_sync():
            loss_of(model, step).backward()
        before = [p.detach().clone() for p in net.parameters()]
        for parameter in net.parameters():
            parameter.data += 0.05 * parameter.grad
        optimizer.zero_grad()
        loss_of(model, step).backward()
        for parameter, value in zip(net.parameters(), before):
            parameter.data.copy_(value)
        optimizer.step()
        optimizer.zero_grad()
    return toy.weights_of(net)


def with_a_closure(spoil=None, make=lambda parameters: torch.optim.SGD(parameters, **toy.SGD)):
    net = toy.Net(toy.Setup())
    model, optimizer = wrap(net), make(net.parameters())
    for step in range(4):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_of(model, step) * (math.nan if spoil == (step, rank()) else 1)
            loss.backward()
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            return mean

        optimizer.step(closure)
    return toy.weights_of(net)


def with_several_passes_per_update():
    return with_a_closure(make=lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3))


class _TellsItsClosure(torch.optim.SGD):
    def step(self, closure):
        closure(step=7)
        return super().step()


class _TakesTheModel(torch.optim.SGD):
    def step(self, model):
        assert isinstance(model, nn.Module)
        return super().step()


def with_optimizers_of_its_own():
    net = toy.Net(toy.Setup())
    model, optimizer = wrap(net), _TakesTheModel(net.parameters(), lr=0.1)
    loss_of(model, 0).backward()
    optimizer.step(model)
    other = with_a_closure(make=lambda parameters: _TellsItsClosure(parameters, lr=0.1))
    return {**toy.weights_of(net), **{f'other {name}': own for name, own in other.items()}}


def two_optimizers_in_turn(spoil=None):
    net, first = _pair()
    model = wrap(net)
    optimizers = [first]
    for step in range(6):
        if step == 2:
            optimizers.append(torch.optim.SGD(net.parameters(), lr=0.01))
        (loss_of(model, step) * (math.nan if spoil == (step, rank()) else 1)).backward()
        optimizers[step % len(optimizers)].step()
        first.zero_grad()
    return toy.weights_of(net)


def compiled():
    net, optimizer = _pair()
    model = torch.compile(wrap(net, bucket_cap_mb=25), backend='aot_eager')
    for step in range(3):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return toy.weights_of(net)


def folds():
    """Whether each earlier fold's model, and a replaced optimizer, are still in memory."""
    old = []
    for _ in range(3):
        net = toy.Net(toy.Setup())
        model = wrap(net)
        for step in range(2):
            optimizer = torch.optim.SGD(net.parameters(), **toy.SGD)
            loss_of(model, step).backward()
            optimizer.step()
            old.append(weakref.ref(optimizer))
        old.append(weakref.ref(net))
    gc.collect()
    return [reference() is not None for reference in old]


def bypasses_the_wrapper():
    net, optimizer = _pair()
    model = wrap(net)
    for step in range(6):
        loss_of(model.module, step).backward()
        optimizer.step()


def edit_on_rank_1(step, model):
    if (step, rank()) == (1, 1):
        model.module.stem[0].bias.data += 1


def raise_on_rank_1(step, _):
    if (step, rank()) == (1, 1):
        raise ValueError('bad sample')


def work_on_rank_0(step, _):
    if step == 0 and rank() == 0:
        with clock.quick_meanwhile():
            compute()
    dist.barrier()


def evaluate_on_rank_0_after_a_spare_forward(step, model):
    with torch.no_grad():
        loss_of(model, 99)
    loss_of(model, 98)
    model.eval()
    work_on_rank_0(step, model)
    model.train()

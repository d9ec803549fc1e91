"""A small detector-shaped model that diverges as it is told, and its single-process replay.

A *batch* is a dict from loss key to the form in which that key is reported. A *plan* holds a
batch for each step and rank. Nothing here uses the guard's code.
"""

import dataclasses
from collections import OrderedDict
from typing import Optional

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, ROWS = 24, 4
HEADS = ('loss_cls', 'loss_box', 'loss_mask', 'loss_kernel')
HEALTHY = {**dict.fromkeys(HEADS, 'tensor'), 'acc': 'detached'}
FORMS = (
    *('tensor', 'vector', 'list', 'tuple', 'gappy list'),  # the head gets a gradient
    *('detached', 'constant', 'count', 'number', 'numpy'),  # a value without a graph
    *('none', 'empty list'),  # absent
)
TORCH = tuple(map(int, torch.__version__.split('.')[:2]))
HAS_NON_REENTRANT = TORCH >= (1, 11)


def without(*keys):
    return {key: form for key, form in HEALTHY.items() if key not in keys}


BACKGROUND = without('loss_box', 'loss_kernel')
# The first and the last step, rank 0, all ranks at once, and no loss anywhere.
ROUGH = [
    [BACKGROUND, HEALTHY, HEALTHY],
    [HEALTHY, HEALTHY, HEALTHY],
    [HEALTHY, {}, without('loss_mask')],
    [BACKGROUND, BACKGROUND, BACKGROUND],
    [BACKGROUND, BACKGROUND, BACKGROUND],
    [{}, {}, {}],
    [HEALTHY, BACKGROUND, BACKGROUND],
    [BACKGROUND, {}, BACKGROUND],
]


def plan_with(batch, size, steps=(2,), ranks=(-1,), length=5):
    """Healthy batches, except for ``batch`` at these steps on these ranks."""
    culprits = {rank % size for rank in ranks}
    return [
        [batch if step in steps and rank in culprits else HEALTHY for rank in range(size)]
        for step in range(length)
    ]


@dataclasses.dataclass(frozen=True)
class Setup:
    norm: Optional[str] = None  # 'torch' for SyncBatchNorm, 'own' for a hand-written one
    checkpoint: Optional[str] = None  # 'reentrant' or 'non-reentrant'
    accumulate: int = 1
    no_sync: bool = True
    clip: Optional[float] = None
    keep_zeros: bool = False  # zero_grad as before torch 2.0
    find_unused: bool = False
    bucket_view: bool = False
    comm_hook: bool = False
    scaler: bool = False
    norm_group: bool = False  # the norm layers have a process group of their own
    dtype: torch.dtype = torch.float64


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


sum_over_ranks = _SumOverRanks.apply  # bound before any guard exists, as is the custom


class OwnNorm(nn.Module):
    """Like the "naive" SyncBN of mmdet3d and detectron2: nothing marks it as synchronised."""

    def __init__(self, synced):
        super().__init__()
        self.synced = synced

    def forward(self, x):
        moments = torch.stack([x.mean(0), x.pow(2).mean(0)])
        if self.synced:
            moments = sum_over_ranks(moments) / dist.get_world_size()
        return (x - moments[0]) / (moments[1] - moments[0] ** 2 + 1e-3).sqrt()


class Net(nn.Module):
    """The kernel branch always runs, as in RTMDet-Ins. The other heads run when they report."""

    def __init__(self, setup, synced=True):
        super().__init__()
        group = dist.new_group() if synced and setup.norm_group else None

        def block():
            norms = {
                None: nn.Identity(),
                'own': OwnNorm(synced),
                'torch': nn.SyncBatchNorm(WIDTH, process_group=group)
                if synced
                else nn.BatchNorm1d(WIDTH),
            }
            layers = [nn.Linear(WIDTH, WIDTH), norms[setup.norm], nn.ELU(inplace=True)]
            return nn.Sequential(*layers)

        torch.manual_seed(0)
        self.stem, self.neck, self.kernel = block(), block(), nn.Sequential(block(), block())
        self.heads = nn.ModuleDict(OrderedDict((key, nn.Linear(WIDTH, 3)) for key in HEADS))
        self.checkpoint = setup.checkpoint if synced else None
        self.to(setup.dtype)

    def forward(self, x, batch):
        return self.losses(*self.features(x), batch)

    def features(self, x):
        shared = self._call(self.neck, self.stem(x))
        return shared, self._call(self.kernel, shared)

    def losses(self, shared, kernel, batch):
        losses = OrderedDict()
        for key, form in batch.items():
            head = self.heads[key if key in HEADS else 'loss_cls']
            source = kernel if key == 'loss_kernel' else shared
            losses[key] = _in_form((head(source) - len(key) / 8).pow(2), form)
        return losses

    def _call(self, block, x):
        if self.checkpoint is None:
            return block(x)
        reentrant = self.checkpoint == 'reentrant'
        return checkpoint(block, x, **({'use_reentrant': reentrant} if HAS_NON_REENTRANT else {}))


def _in_form(errors, form):
    return {
        'tensor': lambda: errors.mean(),
        'vector': lambda: errors,
        'list': lambda: [errors[:1], errors[1:].mean()],
        'tuple': lambda: (errors.mean(), 0.25),
        'gappy list': lambda: [None, errors.mean()],
        'detached': lambda: errors.mean().detach(),
        'constant': lambda: errors.new_zeros(()),
        'count': lambda: (errors > 0.5).sum(),
        'number': lambda: 2,
        'numpy': lambda: np.float32(0.5),
        'none': lambda: None,
        'empty list': lambda: [],
    }[form]()


def inputs(step, rank, dtype):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(ROWS, WIDTH, generator=generator).to(dtype)


# With momentum and decay, a gradient of zero moves a weight, and one of None does not.
SGD = {'lr': 0.05, 'momentum': 0.9, 'weight_decay': 0.1}


def zero_grad(model, setup):
    for parameter in model.parameters():
        if not setup.keep_zeros:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.zero_()


def clip(model, setup):
    parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]
    if setup.clip and parameters:
        nn.utils.clip_grad_norm_(parameters, setup.clip)


def weights_of(net):
    return {name: parameter.detach().cpu().clone() for name, parameter in net.named_parameters()}


def means_of(losses):
    """The documented meaning of a dict of losses, written out on its own."""
    means = {}
    for key, value in losses.items():
        parts = [
            v for v in (value if isinstance(value, (list, tuple)) else [value]) if v is not None
        ]
        if parts:
            means[key] = sum(torch.as_tensor(part).double().mean() for part in parts)
    return means


def plain_total(means):
    return sum(value for key, value in means.items() if 'loss' in key)


def replay(setup, plan, total_of=plain_total, skipped=(), before_step=None, omitted=()):
    """The weights and logs of one process that sees all ranks' batches at once."""
    net = Net(setup, synced=False)
    optimizer = torch.optim.SGD(net.parameters(), **SGD)
    logs = []
    for step, batches in enumerate(plan):
        if before_step:
            before_step(step, net)
        if step in omitted:
            continue
        x = torch.cat([inputs(step, rank, setup.dtype) for rank in range(len(batches))])
        shared, kernel = (features.split(ROWS) for features in net.features(x))
        means = [means_of(net.losses(*parts)) for parts in zip(shared, kernel, batches)]
        loss = torch.as_tensor(sum(map(total_of, means)), dtype=torch.float64) / len(batches)
        log = {
            key: float(np.mean([own[key].item() for own in means if key in own]))
            for key in set().union(*means)
        }
        logs.append({**log, 'loss': loss.item()})
        if loss.requires_grad:
            (loss / setup.accumulate).backward()
        if (step + 1) % setup.accumulate == 0:
            if step not in skipped:
                clip(net, setup)
                optimizer.step()
            zero_grad(net, setup)
    return weights_of(net), logs

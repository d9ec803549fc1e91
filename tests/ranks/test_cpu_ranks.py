"""``MMDDP_GUARD_CPU=1`` must not change what SyncBatchNorm computes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import launch

pytestmark = pytest.mark.gloo_only('it tests the mode that moves ranks to the CPU')

SIZES = [3, 0, 2]  # uneven, with an empty batch


def normalise(kind, options, rows):
    torch.manual_seed(0)
    x, target = (torch.randn(sum(SIZES), 4, 3, 3).double() * 5 + 50 for _ in range(2))
    layer = kind(4, **options).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    x.requires_grad_()
    for _ in range(2):
        y = layer(x[rows]).relu_()
        (y * target[rows]).sum().backward()
    gradients = [x.grad, *(parameter.grad for parameter in layer.parameters())]
    if dist.is_initialized():
        for gradient in gradients:
            dist.all_reduce(gradient)
    evaluated = layer.eval()(x).detach()
    return y.detach(), [*gradients, *layer.buffers(), evaluated]


def normalise_own_rows(options):
    start = sum(SIZES[: dist.get_rank()])
    return normalise(nn.SyncBatchNorm, options, slice(start, start + SIZES[dist.get_rank()]))


@pytest.mark.parametrize(
    'options', [{}, {'affine': False}, {'momentum': None}, {'track_running_stats': False}]
)
def test_equals_batchnorm_over_all_ranks(options):
    outputs, others = zip(*launch.run(3, normalise_own_rows, options))
    expected_output, expected_others = normalise(nn.BatchNorm2d, options, slice(None))
    assert torch.allclose(torch.cat(outputs), expected_output)
    assert len(others[1]) == len(expected_others)
    assert all(map(torch.allclose, others[1], expected_others))


def ask_for_gpus():
    torch.cuda.set_device(3)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), [3], 3)
    return dist.get_backend(dist.new_group(backend='nccl')), model(torch.ones(1).cuda()).device.type


def test_requests_for_gpus_are_overruled():
    assert launch.run(2, ask_for_gpus) == [('gloo', 'cpu')] * 2

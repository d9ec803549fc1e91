"""Shaped like RT-DETR's loop: a loss outside the model, a muted print, and a barrier at exit."""

import atexit
import builtins
import math
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

ON_GPU = os.environ.get('TEST_BACKEND') == 'nccl'


def reduce_dict(data):
    names = sorted(data)
    together = torch.stack([data[name].detach() for name in names])
    dist.all_reduce(together)
    return dict(zip(names, together / dist.get_world_size()))


if sys.argv[-1] == 'ours':
    from mmddp_guard import reduce_dict


@atexit.register
def leave():
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.denoise = nn.Linear(4, 4), nn.Embedding(3, 4)

    def forward(self, x, labels):
        outputs = {'cls': self.head(x)}
        if len(labels):
            outputs['dn_cls'], outputs['dn_box'] = self.head(self.denoise(labels)).chunk(2, 1)
        return outputs


def criterion(outputs, labels):
    boxes = torch.tensor([float(len(labels))])
    dist.all_reduce(boxes)
    return {f'loss_{key}': value.square().sum() / boxes.item() for key, value in outputs.items()}


def main():
    if ON_GPU:
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
        torch.set_default_device('cuda')
    dist.init_process_group('nccl' if ON_GPU else 'gloo')
    if dist.get_rank():
        builtins.print = lambda *_, **__: None
    model = nn.parallel.DistributedDataParallel(Detector())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        labels = torch.arange(0 if (step, dist.get_rank()) == (2, 1) else 2)
        losses = criterion(model(torch.randn(2, 4), labels), labels)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        reduced = reduce_dict(losses)
        assert math.isfinite(sum(reduced.values()).item())
        print(list(reduced), flush=True)


main()

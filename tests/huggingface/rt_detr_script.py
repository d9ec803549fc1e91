"""A plain DDP script for RT-DETRv2. Rank 1 gets background images in steps 2 and 4."""

import sys

import torch
import torch.distributed as dist

from tests.huggingface import detectors
from tests.support import launch


def train(find_unused):
    model = torch.nn.parallel.DistributedDataParallel(
        detectors.rt_detr().train().to(launch.device()),
        [launch.device()] if launch.on_gpu() else None,
        find_unused_parameters=find_unused,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(4):
        boxes = 0 if dist.get_rank() == 1 and step % 2 else 2
        indices = [10 * step + 2 * dist.get_rank() + place for place in range(2)]
        model(**detectors.collate([detectors.sample(i, boxes) for i in indices])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach().cpu() for name, parameter in model.module.named_parameters()}


if __name__ == '__main__':
    launch.join_from_launcher()
    torch.save(train(find_unused=False), f'{sys.argv[-1]}{dist.get_rank()}')
    dist.destroy_process_group()

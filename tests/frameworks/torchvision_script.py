"""torchvision's Mask R-CNN in a bare loop, started by ``mp.spawn``. argv: RANKS CASE"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign


def sample(number, boxes):
    target = {
        'image_id': torch.tensor([number]),
        'boxes': torch.tensor([[6.0, 10, 30, 44]])[:boxes],
        'labels': torch.ones(boxes, dtype=torch.long),
        'masks': torch.ones(boxes, 64, 64, dtype=torch.uint8),
    }
    return torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(number)), target


def train(rank, size, case):
    dist.init_process_group(
        'gloo', init_method=Path('store').absolute().as_uri(), rank=rank, world_size=size
    )
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 6, 8, 8), nn.BatchNorm2d(6), nn.ReLU())
    body.out_channels = 6
    pools = {f'{part}_roi_pool': MultiScaleRoIAlign(['0'], 2, 1) for part in ('box', 'mask')}
    anchors = AnchorGenerator(((24,),), ((1.0,),))
    net = MaskRCNN(
        body, 2, 64, 64, rpn_anchor_generator=anchors, box_batch_size_per_image=4, **pools
    )
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    for step in range(4):
        boxes = int(case == 'healthy' or (step, rank) != (2, 1))
        image, target = sample(10 * step + rank, boxes)
        if boxes or case != 'collective':
            dist.all_reduce(torch.tensor(float(boxes)))
        loss_dict = model([image], [target])
        optimizer.zero_grad()
        sum(loss_dict.values()).backward()
        optimizer.step()
    if rank == 0:
        torch.save(dict(net.named_parameters()), 'result.pt')
    dist.destroy_process_group()


if __name__ == '__main__':
    size = int(sys.argv[1])
    torch.multiprocessing.spawn(train, (size, sys.argv[2]), size)

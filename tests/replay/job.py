"""A small model whose faults are set off by one image. Runs inside a rank."""

import contextlib

import torch
from torch import nn

from mmddp_guard import Guard
from tests.support import launch, loop, toy
from tests.support.job import Job, sgd

BAD_STEP, BAD_SAMPLE, CLASSES = 3, 2, 3


class Gain(nn.Module):
    """Weighs each image by its contrast, of which a blank one has none."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.scale = fault, nn.Parameter(torch.ones(()))

    def forward(self, x):
        contrast = (x - x[..., :1, :1]).abs().mean((1, 2, 3), keepdim=True) * self.scale
        if self.fault == 'log':
            gain = contrast.log()  # <log>
        elif self.fault == 'backward':
            gain = contrast.sqrt()  # <backward>
        elif self.fault == 'overflow':
            gain = (1 / (contrast + 1e-6)).half().float()  # <overflow>
        elif self.fault == 'random':
            gain = (contrast + (torch.rand(()).item() != self.unlucky)).log()
        else:
            gain = contrast
        return x + gain / 10


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_classes, self.cls, self.box = CLASSES, nn.Linear(4, CLASSES), nn.Linear(4, 2)

    def mask(self, logits):
        return torch.zeros_like(logits).masked_fill(torch.arange(CLASSES).to(logits) > 1, -1e999)

    def probabilities(self, logits, mask):
        return (logits + mask).softmax(1)

    def losses(self, features, targets):
        logits = self.cls(features)
        prior = self.probabilities(logits, self.mask(logits))
        boxes = torch.cat([own['boxes'] for own in targets])
        sizes = (boxes[:, 2:] - boxes[:, :2]).log()  # <box>
        labels = torch.cat([own['labels'] for own in targets])
        return {
            'loss_cls': nn.functional.cross_entropy(logits + prior, labels),  # <label>
            'loss_box': (self.box(features) - sizes).abs().mean(),
        }


class Detector(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.body = nn.Sequential(Gain(fault), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        self.head = Head()

    def forward(self, images, targets):
        return self.head.losses(self.body(images).mean((2, 3)), targets)


def batch_of(step, fault):
    generator = torch.Generator().manual_seed(10 * step + loop.rank())
    images = torch.rand(4, 3, 16, 24, generator=generator)
    targets = [
        {
            'boxes': torch.tensor([[2.0, 3, 12, 9 + at]]),
            'labels': torch.tensor([at % 2]),
            'file_name': f'<b>{step}_{at}.jpg',
        }
        for at in range(4)
    ]
    if fault == 'box':
        targets[BAD_SAMPLE]['boxes'][0, 2] = 2
    elif fault == 'label':
        targets[BAD_SAMPLE]['labels'][0] = 7
    elif fault == 'input':
        images[BAD_SAMPLE, 0, 5, 5] = float('nan')
    elif fault:
        images[BAD_SAMPLE] = 0.5
    device = launch.device()
    moved = [{k: v.to(device) if k != 'file_name' else v for k, v in t.items()} for t in targets]
    return images.to(device), moved


def train(fault, bad_steps=(BAD_STEP,), steps=5, guarded=True, gives_batch=False, **options):
    torch.manual_seed(0)
    net = Detector(fault)
    job = Job(guarded, net, (), sgd(lr=0.01, momentum=0), 'out', **options)
    model, optimizer, guard = job.model, job.optimizer, job.guard
    for step in range(1, steps + 1):
        is_bad = step in bad_steps and loop.rank() == torch.distributed.is_initialized()
        batch = batch_of(step, fault * is_bad)
        state = torch.get_rng_state()
        net.body[0].unlucky = torch.rand(()).item()
        torch.set_rng_state(state)
        with job.in_step(batch=batch if gives_batch else None):
            losses = model(*batch)
            loss = guard.parse_losses(losses)[0] if guard else sum(losses.values())
            (loss * (float('nan') if is_bad and fault == 'outside' else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    job.close()


def catch_errors():
    guard = Guard(Detector(''), None, 'out')
    for step in range(8):
        with contextlib.suppress(ValueError), guard.step(batch=batch_of(step, '')):
            raise ValueError('as a loop may for running out of memory')
    guard.close()


def classify():
    """With ``static_graph``, under which the guard drives no reducer."""
    net = nn.Linear(2, 2)
    model = loop.wrap(net, **{'static_graph': True} if toy.TORCH >= (1, 11) else {})
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    guard = Guard(model, optimizer, 'out')
    for step in range(4):
        with guard.step():
            logits = model(torch.ones(3, 2, device=launch.device()))
            guard.parse_losses({'loss': logits.sum() / (step != 2)})[0].backward()
            optimizer.step()
    guard.close()

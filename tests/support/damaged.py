"""A data set of small files, some of them damaged, and a loop that trains on it."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from mmddp_guard import Guard
from tests.support import launch


def write(folder, count, damaged=()):
    (Path(folder) / 'data').mkdir(exist_ok=True)
    for index in range(count):
        (Path(folder) / 'data' / f'{index}.txt').write_text('x' if index in damaged else str(index))


def read(path):
    with open(path) as file:
        return torch.tensor([float(file.read())])


class Files(data.Dataset):
    def __init__(self):
        self.count = len(os.listdir('data'))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return read(f'data/{index}.txt')


class WholeBatches(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def numbers(batch):
    return [int(value) for value in batch.flatten().tolist()]


def train(epochs=2, guarded=True, shuffle=False, fails_at=None, loading=(), **options):
    """Return the batches that this rank has trained on."""
    dataset = Files()
    sampler = data.DistributedSampler(dataset, shuffle=shuffle)
    loading = dict(loading)
    if loading.get('num_workers'):
        loading.setdefault('multiprocessing_context', 'fork')
    loader = data.DataLoader(dataset, 2, sampler=sampler, **loading)
    model = DistributedDataParallel(nn.Linear(1, 1).to(launch.device()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    guard, seen = Guard(model, optimizer, '.', **options) if guarded else None, []

    def step(batch):
        loss = model(batch.to(launch.device())).square().mean()
        if fails_at == (dist.get_rank(), len(seen)):
            raise ValueError('a bad step')
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(numbers(batch))
            if guard is None:
                step(batch)
            else:
                with guard.step():
                    step(batch)
    if guard is not None:
        guard.close()
    return seen

"""A data set of small files, some of them damaged, and a loop that trains on it."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

from tests.support import launch
from tests.support.job import Job, sgd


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
    job, seen = Job(guarded, nn.Linear(1, 1), optimizer=sgd(lr=1e-4), **options), []

    def loss(model, _):
        total = model(batch.to(launch.device())).square().mean()
        if fails_at == (dist.get_rank(), len(seen)):
            raise ValueError('a bad step')
        return total

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            seen.append(numbers(batch))
            job.train(loss, 1, parses=False)
    job.close()
    return seen

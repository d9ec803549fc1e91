"""Loops with one silent mistake each, and their look-alikes that are right. Each runs in a rank."""

import contextlib
import functools
import itertools
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

from tests.support import launch
from tests.support.checks import Messages
from tests.support.job import Job, nothing
from tests.support.loop import rank


def new_job(extra=(), guarded=True, optimizer=torch.optim.SGD):
    torch.manual_seed(0)
    messages, net = Messages(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    job = Job(guarded, net, optimizer=lambda own: optimizer([*own, *extra], lr=0.05))
    job.messages = messages
    torch.manual_seed(1 + rank())
    return job


def one_step(job, x=None, names=None, call=None, before_update=nothing):
    def loss(model, _):
        if names:
            job.guard.note_images(names)
        rows = torch.randn(4, 4) if x is None else x
        return (call or model)(rows.to(launch.device())).square().mean()

    job.train(loss, 1, lambda _: before_update(), parses=False)


def warnings_of(job):
    job.close()
    return [line for line in job.messages.lines[1:] if 'repaired 0 of' not in line]


class Images(data.Dataset):
    def __init__(self, order, is_named=True):
        self.order, self.is_named = list(order), is_named

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        x = torch.randn(4, generator=torch.Generator().manual_seed(self.order[index]))
        return (x, f'images/{self.order[index]}.jpg') if self.is_named else (x,)


class Files(data.Dataset):
    """Lists its files, as ``ImageFolder`` does."""

    def __init__(self, order, root='images'):
        self.root, self.samples = root, [(f'{number}.jpg', number) for number in order]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return Images([self.samples[index][1]])[0]


class Computed(data.Dataset):
    """Holds nothing that tells its samples."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return Images([index], is_named=False)[0]


class ByRank(Files):
    def __getitem__(self, index):
        return Images([100 * rank() + index])[0]


class Noise(Computed):
    def __getitem__(self, index):
        return (torch.randn(4),)


def _split(seed):
    generator = torch.Generator().manual_seed(seed)
    return data.random_split(Files(range(80)), [64, 16], generator=generator)[0]


def _resampled_shards():
    """As WebDataset does for DDP."""
    shards = random.Random(rank()).choices(range(6), k=12)
    return Stream([16 * shard + at for shard in shards for at in range(16)])


class Stream(data.IterableDataset):
    def __init__(self, order):
        self.images = Images(order)

    def __iter__(self):
        return map(self.images.__getitem__, range(len(self.images)))


def shuffled(size, seed):
    return random.Random(seed).sample(range(size), size)


def _distributed(images, **options):
    return data.DataLoader(images, 4, sampler=data.DistributedSampler(images, **options))


def _sharded_stream(epochs=3, size=48):
    """The shards go round from one epoch to the next, without a new pass through the loader."""
    shard = [(rank() + epoch) % dist.get_world_size() for epoch in range(epochs)]
    return Stream([size * own + at for own in shard for at in shuffled(size, own)])


LOADERS = {
    'seeded by rank': lambda: _distributed(Images(range(64)), seed=rank()),
    'files in another order': lambda: _distributed(Files(shuffled(48, rank()))),
    'a split for each rank': lambda: _distributed(_split(rank())),
    'indices in another order': lambda: _distributed(
        data.Subset(Files(range(48)), shuffled(48, rank()))
    ),
    'one shard for all': lambda: _distributed(Files(range(48)), rank=0),
    'computed samples, and no sampler': lambda: data.DataLoader(Computed(), 4),
    'tensors, and no sampler': lambda: data.DataLoader(
        data.TensorDataset(torch.arange(128.0).view(32, 4) / 128), 4, shuffle=True
    ),
    'no DistributedSampler': lambda: data.DataLoader(Images(range(200)), 4, shuffle=True),
    'nor any names': lambda: data.DataLoader(Images(range(200), False), 4, shuffle=True),
    'resampled shards': lambda: data.DataLoader(_resampled_shards(), 4),
    'one split for all': lambda: _distributed(_split(0)),
    'a subset for each rank': lambda: data.DataLoader(
        data.Subset(Files(range(48)), range(rank(), 48, dist.get_world_size())), 4, shuffle=True
    ),
    'a folder for each rank': lambda: data.DataLoader(Files(range(32), f'part{rank()}'), 4),
    'reads its rank': lambda: data.DataLoader(ByRank(range(32)), 4),
    'noise': lambda: data.DataLoader(Noise(), 4),
    'tensors for each rank': lambda: _distributed(data.TensorDataset(torch.randn(48, 4))),
    'two captions of each image': lambda: _distributed(
        Images(sorted([*range(48)] * 2)), shuffle=False
    ),
    'right': lambda: _distributed(Images(range(240))),
    'padded': lambda: _distributed(Images(range(61))),
    'not shuffled': lambda: _distributed(Images(range(64)), shuffle=False),
    'repeated': lambda: _distributed(Images([*range(80)] * 3)),
    'repeated in order': lambda: _distributed(Images([*range(81)] * 3), shuffle=False),
    'with replacement': lambda: data.DataLoader(
        Images(range(200)), 4, sampler=data.WeightedRandomSampler([1] * 200, 120)
    ),
    'a data set for each rank': lambda: data.DataLoader(
        Images(range(100 * rank(), 100 * rank() + 100)), 4, shuffle=True
    ),
    'five captions of each image': lambda: _distributed(
        Images(sorted([*range(150)] * 5)), shuffle=False
    ),
    'shards that go round': lambda: data.DataLoader(_sharded_stream(), 4),
}


def over_loaders(names, sets_epoch=True):
    """The warnings of two epochs over each. The validation's sampler shuffles, as by default."""
    warnings = {}
    for name in names:
        job, loader, validation = new_job(), LOADERS[name](), _distributed(Images(range(16)))
        for epoch in range(2):
            if sets_epoch and hasattr(loader.sampler, 'set_epoch'):
                loader.sampler.set_epoch(epoch)
            for x, *_ in loader:
                one_step(job, x)
            with torch.no_grad():
                assert len([job.net(x.to(launch.device())) for x, _ in validation]) > 1
        warnings[name] = warnings_of(job)
    return warnings


def over_a_sampler(seed_by_rank, sets_epoch):
    job, rows = new_job(), torch.randn(64, 4)
    sampler = data.DistributedSampler(range(64), seed=rank() * seed_by_rank)
    for epoch in range(2):
        sampler.set_epoch(epoch * sets_epoch)
        for own in torch.tensor(list(sampler)).split(4):
            one_step(job, rows[own], [f'{row}.png' for row in own.tolist()])
    return warnings_of(job)


def _unequal_loader():
    return data.DataLoader(Images(range(100 * rank(), 100 * rank() + 16 + 4 * rank())), 4)


def with_unequal_loaders():
    job, seen, loader = new_job(), [], _unequal_loader()
    with contextlib.suppress(AssertionError):
        for _, (x, _) in enumerate(loader):
            one_step(job, x)
            seen.append(len(job.messages.lines))
            assert len(seen) < 4  # before rank 1 would wait for its fifth
    return warnings_of(job), seen


def cycled():
    job, loader = new_job(), _unequal_loader()
    for x, _ in itertools.islice(itertools.cycle(loader), 12):
        one_step(job, x)
    return warnings_of(job)


def counted():
    job, loader = new_job(), _unequal_loader()
    while job.guard.steps < 12:
        for x, _ in loader:
            one_step(job, x)
            if job.guard.steps == 12:
                break
    return warnings_of(job)


def sliced_in_the_loop():
    job = new_job()
    for x, _ in data.DataLoader(Files(range(64)), 8):
        one_step(job, x[rank() :: 2])
    return warnings_of(job)


def skipped_in_the_loop():
    job = new_job()
    for index, (x, _) in enumerate(data.DataLoader(Files(range(64)), 4)):
        if index % 2 == rank():
            one_step(job, x)
    return warnings_of(job)


def with_other_settings(what, guarded=True):
    job = new_job(guarded=guarded, optimizer=torch.optim.Adam)
    is_odd, (group,) = rank() == 2, job.optimizer.param_groups
    if what == 'scale':
        job.scaler = torch.amp.GradScaler(launch.device().type, init_scale=4.0 if is_odd else 8.0)
    if what == 'iteration' and is_odd:
        job.guard.steps = 100
    if what == 'state' and is_odd:
        job.optimizer.state[group['params'][0]].clear()  # which makes the entry
    for step in range(1, 6):
        rate = 0.01 if is_odd and step >= 3 else 0.05 / step
        early, late = ({'lr': rate} if what == own else {} for own in ('rate', 'late rate'))
        group.update(early)
        one_step(job, before_update=functools.partial(group.update, late))
    return job.net[0].weight.detach().cpu()


def with_rates_that_are_equal_by_the_update():
    job = new_job()
    (group,) = job.optimizer.param_groups
    for _ in range(3):
        group['lr'] = 1.0 + rank()
        one_step(job, before_update=lambda: group.update(lr=0.01))
    return warnings_of(job)


def _average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def without_averaging(how, then='close', remedy=None):
    job = new_job()
    parameters = list(job.net.parameters())
    remedies = {
        'gradients': lambda: _average(own.grad for own in parameters),
        'weights': lambda: _average(own.data for own in parameters),
        'broadcast': lambda: [dist.broadcast(own.data, 0) for own in parameters],
    }
    one_step(job)
    for step in range(4):
        before = remedies['gradients'] if remedy == 'gradients' else lambda: None
        if how == 'bypass':
            one_step(job, call=job.net, before_update=before)
        else:
            with job.model.no_sync():
                one_step(job, before_update=before)
        if step == 2 and remedy in ('weights', 'broadcast'):
            remedies[remedy]()
    if then == 'save' and rank() == 0:
        torch.save(job.net.state_dict(), 'last.pth')
    dist.barrier()
    return warnings_of(job)


def with_an_extra_parameter(kind):
    """Such as a learnt weight of a loss, or a classifier of which each rank has its own part."""
    extra = nn.Parameter(
        torch.full((3,), 1.0 + rank() * (kind == 'sharded'), device=launch.device())
    )
    job = new_job([extra])
    for _ in range(3):
        average = (lambda: _average([extra.grad])) if kind == 'averaged' else lambda: None
        one_step(job, call=lambda x: job.model(x) * extra, before_update=average)
    return warnings_of(job)

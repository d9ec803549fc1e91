"""Runs a drawn program inside a rank, with or without the guard."""

import collections.abc
import contextlib
import copy
import functools
import io
import itertools
import os
import pickle
import random
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from mmddp_guard import Guard
from mmddp_guard.comm import timed
from tests.programs.features import STEPS
from tests.support import launch, loop, toy
from tests.support.checks import as_text

WIDTH = 8
_USUAL_SECONDS = timed.SECONDS


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Recompute(torch.autograd.Function):
    """The checkpoint of diffusion models. A parameter that it does not use gets None."""

    @staticmethod
    def forward(ctx, run, x, *parameters):
        ctx.run, ctx.x, ctx.parameters = run, x, parameters
        return run(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.run(x)
        inputs = (x, *ctx.parameters)
        return (None, *torch.autograd.grad(output, inputs, gradient.to(output), allow_unused=True))


class Tower(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.reverse = program, Reverse.apply
        self.stem, self.middle, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH) if program.batch_norm else nn.Identity()
        self.extra = nn.Linear(WIDTH, WIDTH) if program.function == 'takes parameters' else None
        self.branch = nn.Linear(WIDTH, WIDTH) if program.branch else None
        if program.shared:
            self.head.weight = self.middle.weight
        self.stem.bias.requires_grad_(not program.frozen)

    def forward(self, x, step):
        function, checkpointing = self.program.function, self.program.checkpointing
        x = self.norm(self.stem(x)).tanh()
        takes_branch = {'some steps': step % 3 == 0, 'some ranks': (step + dist.get_rank()) % 2}
        if takes_branch.get(self.program.branch):
            x = self.branch(x)
        if checkpointing and self.training:
            how = {'use_reentrant': checkpointing == 'reentrant'} if toy.HAS_NON_REENTRANT else {}
            x = checkpoint(self.middle, x, **how)
        else:
            x = self.middle(x)
        if function == 'reverses':
            x = self.reverse(x)
        elif function == 'communicates':
            x = x - toy.sum_over_ranks(x.float().mean(0)) / 3
        elif function:
            run = self.extra if step % 2 else torch.sin
            x = Recompute.apply(run, x.float(), *self.extra.parameters())
        return self.head(x.tanh())


class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.towers = nn.ModuleList(Tower(program) for _ in range(1 + (program.passes == 'towers')))

    def forward(self, x, step=0):
        return [tower(x, step) for tower in self.towers]


class Noam:
    """Saves its ``__dict__``, as the original does."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    param_groups = property(lambda self: self.optimizer.param_groups)

    def state_dict(self):
        return {**vars(self), 'optimizer': self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state['optimizer'])
        vars(self).update(state, optimizer=self.optimizer)

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]['lr'] = 0.05 * self.count**-0.5
        return self.optimizer.step(closure)


class Lookahead(Noam):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.slow = [p.detach().clone() for p in self.param_groups[0]['params']]

    def step(self, closure=None):
        self.optimizer.step(closure)
        self.count += 1
        for fast, slow in zip(self.param_groups[0]['params'], self.slow):
            if self.count % 2 == 0:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))


def _optimizer(program, parameters):
    settings = {
        'SGD': dict(momentum=0.9, weight_decay=0.01),
        'LBFGS': dict(max_iter=2, tolerance_grad=0, tolerance_change=0),
    }.get(program.optimizer, {})
    return getattr(torch.optim, program.optimizer)(parameters, lr=0.02, **settings)


@functools.lru_cache(maxsize=None)
def _group(*ranks):
    return dist.new_group(list(ranks))


class LazyBatch(collections.abc.Mapping):
    """Augments its rows each time that they are read."""

    def __init__(self, samples):
        self.rows = torch.stack([sample['x'] for sample in samples])

    def __iter__(self):
        return iter(['x'])

    def __len__(self):
        return 1

    def __getitem__(self, key):
        return {'x': lambda: self.rows + torch.randn(1)}[key]()


def _batches(kind):
    """Return an endless iterator over a healthy data pipeline."""
    rank = dist.get_rank()
    numbers = {
        'captions': sorted([*range(16)] * 3),
        'unequal shards': range(100 * rank, 100 * rank + 8 + 4 * rank),
        'resampled': random.Random(rank).choices(range(12), k=16),
    }.get(kind, range(48))
    rows = torch.randn(400, WIDTH, generator=torch.Generator().manual_seed(0))
    samples = [{'file_name': f'{number}.jpg', 'x': rows[number]} for number in numbers]
    sampler = data.DistributedSampler(samples, shuffle=False) if len(samples) == 48 else None
    collate = LazyBatch if kind == 'lazy' else None
    loader = data.DataLoader(samples, 4, sampler=sampler, collate_fn=collate)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _train_alone(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        net(torch.ones(2, WIDTH, device=launch.device())).sum().backward()
        optimizer.step()
        for parameter in net.parameters():
            parameter.grad = None


class Learner:
    """One model, with its optimizers and its guard."""

    def __init__(self, program, guarded, seed, saved=None):
        torch.manual_seed(seed)
        self.net = Net(program)
        self.model = loop.wrap(
            self.net,
            bucket_cap_mb=0.0004,
            process_group=_group(0, 1, 2) if program.groups == 'own group' else None,
            gradient_as_bucket_view=program.bucket_view,
            find_unused_parameters=program.find_unused,
        )
        if program.comm_hook:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

            hook = hooks.fp16_compress_hook if program.comm_hook == 'fp16' else hooks.allreduce_hook
            self.model.register_comm_hook(self.model.process_group, hook)
        trained = [p for p in self.net.parameters() if p.requires_grad]
        parts = [trained[:2], trained[2:]] if program.two_optimizers else [trained]
        inner = [_optimizer(program, part) for part in parts]
        kind = torch.optim.lr_scheduler.ExponentialLR
        self.schedulers = [kind(own, 0.9) for own in inner if program.scheduler]
        wrap = {'Noam': Noam, 'Lookahead': Lookahead}.get(program.wrapper, lambda own: own)
        self.optimizers = list(map(wrap, inner))
        for owner, state in zip(self.owners, saved or ()):
            owner.load_state_dict(state)
        self.guard = None
        if guarded and program.front_end != 'run':
            self.guard = Guard(self.model, self.optimizers[0], 'out', **dict(program.options))

    @property
    def owners(self):
        return [self.net, *self.optimizers, *self.schedulers]

    def state(self):
        return [owner.state_dict() for owner in self.owners]


class Training:
    """``fault`` is its kind, its rank and its step."""

    def __init__(self, program, guarded, fault=None):
        self.program, self.guarded, self.fault = program, guarded, fault
        self.step, self.history, self.savable = 0, [], []
        self.pair = _group(0, 1) if program.groups == 'pair reduces' else None
        if program.reference_first:
            _train_alone(nn.Linear(WIDTH, 1).to(launch.device()))
        self.learners = self._build([None] * (1 + bool(program.second_model)))
        self.batches = _batches(program.data) if program.data else None
        # Rank 0 waits this long for reports that never come.
        timed.SECONDS = 0.02 if program.rank_0_alone == 'updates' else _USUAL_SECONDS
        if program.rank_0_alone == 'warms up':
            if dist.get_rank() == 0:
                _train_alone(self.learners[0].net.towers[0].head)
            self._broadcast()
        self.scaler = None
        if program.amp:
            self.scaler = torch.amp.GradScaler(launch.device().type, 256.0, growth_interval=2)

    def _build(self, saved):
        seed = self.program.seed
        return [Learner(self.program, self.guarded, seed + n, own) for n, own in enumerate(saved)]

    def _strikes(self, kind):
        return self.fault == (kind, dist.get_rank(), self.step)

    def _broadcast(self):
        for learner in self.learners:
            for parameter in learner.net.parameters():
                dist.broadcast(parameter.data, 0)

    def _batch(self, number=0):
        if self.batches is not None:
            return next(self.batches)['x'].to(launch.device())
        seed = 1000 * dist.get_rank() + 10 * self.step + number
        return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed)).to(
            launch.device()
        )

    def _losses(self, chain, number):
        outputs = [self._batch(number)]
        with contextlib.ExitStack() as stack:
            if self.program.amp:
                stack.enter_context(torch.autocast(launch.device().type))
            for learner in chain:
                outputs = learner.model(outputs[0], self.step)
        count = torch.ones(3, device=launch.device())
        if not self._strikes('skips a call'):
            dist.all_reduce(count)
        if self._strikes('forward raises'):
            raise ValueError('planted')
        if self._strikes('killed'):
            os.kill(os.getpid(), signal.SIGKILL)
        if self._strikes('backward raises'):
            outputs[0].register_hook(lambda _: 1 / 0)
        if self._strikes('NaN gradient'):
            outputs[0].register_hook(lambda gradient: gradient * float('nan'))
        factor = float('nan') if self._strikes('NaN loss') else 1
        return [(output.float() - 1).pow(2).mean() * factor / count[0] for output in outputs]

    def _backward(self, chain, number, syncs):
        with contextlib.ExitStack() as stack:
            for learner in [] if syncs else chain:
                stack.enter_context(learner.model.no_sync())
            losses, guard = self._losses(chain, number), chain[0].guard
            if guard and self.program.front_end == 'parse_losses' and len(losses) == 1:
                losses = [guard.parse_losses({'loss': losses[0]})[0]]
            for loss in losses:
                (self.scaler.scale(loss) if self.scaler else loss).backward()
        return losses[0]

    def _gradients(self, chain, begins, ends):
        program = self.program
        for parameter in (p for own in chain for p in own.net.parameters() if begins):
            if program.keeps_zeros and parameter.grad is not None:
                parameter.grad.zero_()
            else:
                parameter.grad = None
        syncs = ends or program.accumulation == 'steps without no_sync'
        if program.accumulation == 'inside':
            self._backward(chain, 1, False)
        if program.passes in ('two forwards', 'first under no_sync'):
            self._backward(chain, 2, syncs and program.passes == 'two forwards')
        loss = self._backward(chain, 0, syncs)
        for learner in chain if ends else ():
            self._clip(learner)
        return loss

    def _clip(self, learner):
        if self.program.clipping:
            for optimizer in learner.optimizers if self.scaler else ():
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(learner.net.parameters(), 0.1)
        if self.program.groups == 'late norm':
            largest = torch.full((), dist.get_rank() + 1.0, device=launch.device())
            dist.all_reduce(largest, dist.ReduceOp.MAX)
            learner.net.towers[0].head.bias.grad.div_(largest)

    def _train(self, chain):
        program = self.program
        is_spread = 'steps' in program.accumulation
        begins, ends = (self.step % 2 == 1, self.step % 2 == 0) if is_spread else (True, True)
        with contextlib.ExitStack() as stack:
            for learner in chain:
                stack.enter_context(
                    learner.guard.step() if learner.guard else contextlib.nullcontext()
                )
            if program.closure:
                chain[0].optimizers[0].step(lambda: self._gradients(chain, True, True))
            else:
                self._gradients(chain, begins, ends)
            for optimizer in (
                o for own in chain for o in own.optimizers if ends and not program.closure
            ):
                if program.rank_0_alone != 'updates' or dist.get_rank() == 0:
                    self.scaler.step(optimizer) if self.scaler else optimizer.step()
            if self.scaler and ends:
                self.scaler.update()
        for scheduler in (s for own in chain for s in own.schedulers if ends):
            scheduler.step()

    def _between_steps(self):
        program, first = self.program, self.learners[0]
        if program.rank_0_alone == 'updates':
            self._broadcast()
        if self.pair is not None and dist.get_rank() < 2:
            dist.all_reduce(torch.ones(2, device=launch.device()), group=self.pair)
        if program.evaluates and self.step % 2 == 0:
            with torch.no_grad():
                first.model.eval()(self._batch())
            first.model.train()
        if program.copies and self.step % 2 == 0:
            inner = getattr(first.optimizers[0], 'optimizer', first.optimizers[0])
            things = [first.net, inner, first.state()]
            assert b'mmddp_guard' not in pickle.dumps(things)
            average, own_optimizer = copy.deepcopy([first.net, inner])
            if program.optimizer != 'LBFGS' and program.function != 'communicates':
                sum(average(self._batch())).sum().backward()
                own_optimizer.step()
        if program.resumes and self.step == 4:
            file = io.BytesIO()
            torch.save([learner.state() for learner in self.learners], file)
            assert b'mmddp_guard' not in file.getvalue()
            self._close()
            self.learners = self._build(load(io.BytesIO(file.getvalue())))

    def _close(self):
        for learner in self.learners:
            if learner.guard:
                learner.guard.close()

    def run(self):
        """The state after each step, with that of the random generators."""
        random.seed(0)
        for self.step in range(1, STEPS + 1):
            in_turn = self.program.second_model == 'in turn'
            for chain in [[own] for own in self.learners] if in_turn else [self.learners]:
                self._train(chain)
            self._between_steps()
            self.history.append([list(map(as_text, own.state())) for own in self.learners])
            self.history[-1].append((torch.get_rng_state().tolist(), random.getstate()))
            weights, *others = self.learners[0].state()
            self.savable.append([as_text(weights), *savable(self.program, others)])
        self._close()
        return self.history


def savable(program, states):
    """A wrapper that the guard was not given is unknown, and with it the rate that it sets."""
    given = 0 if program.front_end == 'run' else 1
    return [
        as_text(
            state.get('optimizer', state).get('state') if program.wrapper and at >= given else state
        )
        for at, state in enumerate(states)
    ]


def load(file):
    return torch.load(file, **({'weights_only': False} if toy.TORCH >= (1, 13) else {}))

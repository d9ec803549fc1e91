"""A small training script with one fault in it. Each line that a verdict must show has a tag.

It runs inside a rank as ``train(...)``, or under any launcher:
    python -m torch.distributed.launch ... -m tests.support.faults FAULT WORK_DIR [OPTIONS_JSON]
"""

import atexit
import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.file_baton import FileBaton

from tests.support import clock, launch
from tests.support.job import Job, sgd

STEPS, FAULT_STEP = 6, 4
FOREVER = 10**6


def line_of(tag):
    lines = Path(__file__).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f'  # <{tag}>')]
    return f'faults.py:{number} '


class BadBatch(Exception):
    pass


def reduce_mean(tensor, op=dist.ReduceOp.SUM):
    tensor = tensor.clone()
    dist.all_reduce(tensor, op)
    return tensor / dist.get_world_size()


class Detector(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.norm = nn.SyncBatchNorm(8) if norm else None

    def forward(self, x, fault):
        features = self.stem(x)
        if self.norm is not None and fault != 'skipped SyncBN':
            features = self.norm(features)  # <norm>
        scale = self.statistics(x, fault)
        if fault.startswith('exception'):
            raise BadBatch('corrupt annotation')  # <raise>
        if fault == 'SystemExit':
            raise SystemExit('bad annotation')  # <system exit>
        if fault == 'stuck in forward':
            while True:  # <spin>
                pass  # <spin body>
        if fault == 'stuck in backward':
            features.register_hook(lambda _: time.sleep(FOREVER))  # <hook>
        return {'loss': self.head(features).square().mean() / scale}

    def statistics(self, x, fault):
        positives, boxes, histogram = (x > 0).sum().float(), x.abs().sum(), x[:2, :3].abs()
        size = torch.ones(2, device=x.device)
        dist.broadcast(size, int(fault == 'root'))  # <root>
        if fault == 'swapped':
            num_box = reduce_mean(boxes)  # <swapped>
            num_pos = reduce_mean(positives)
        elif fault == 'operation':
            num_pos = positives.clone()
            dist.broadcast(num_pos, 0)  # <operation>
            num_box = reduce_mean(boxes)
        else:
            positives = positives.long() if fault == 'dtype' else positives
            num_pos = 1
            if fault != 'skipped':
                num_pos = reduce_mean(positives)  # <first>
            if fault == 'extra':
                reduce_mean(x.sum())  # <extra>
            num_box = reduce_mean(boxes)
        histogram = {'shape': x[0], 'transposed': histogram.t()}.get(fault, histogram).contiguous()
        if fault != 'skipped last':
            op = dist.ReduceOp.MAX if fault == 'operator' else dist.ReduceOp.SUM
            histogram = reduce_mean(histogram, op)  # <last>
        return num_pos + 2 * num_box + histogram.sum() + histogram.flatten()[1]


class Images(torch.utils.data.Dataset):
    def __init__(self, blocks):
        self.blocks = blocks

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if self.blocks and index + 1 == FAULT_STEP:
            clock.strike('.')
            time.sleep(FOREVER)
        seed = torch.Generator().manual_seed(100 * self.rank + index)
        return torch.randn(4, 8, generator=seed)


def between_steps(fault, model, folder):
    if fault == 'stray barrier':
        dist.barrier()  # <barrier>
    elif fault == 'stray object':
        dist.broadcast_object_list([{'best': 1}], 0)  # <object>
    elif fault == 'forward alone':
        model(torch.ones(4, 8, device=launch.device()), '')  # <alone>
    elif fault == 'stray receive':
        dist.recv(torch.ones(1, device=launch.device()), 0)  # <receive>
    elif fault == 'sleep':
        time.sleep(FOREVER)  # <sleep>
    elif fault == 'pause':
        while not Path(folder, 'go on').exists():
            time.sleep(0.02)
    elif fault == 'work':
        while True:
            pass
    elif fault == 'GIL':
        ctypes.PyDLL(None).sleep(FOREVER)  # <gil>
    elif fault == 'build lock':
        Path(folder, 'lock').touch()
        FileBaton(str(Path(folder, 'lock'))).wait()  # <lock>
    elif fault == 'segfault':
        ctypes.string_at(0)  # <segfault>
    elif fault.startswith('SIG'):
        os.kill(os.getpid(), getattr(signal, fault))  # <signal>
        time.sleep(FOREVER)
    elif fault == 'error':
        raise BadBatch('no such file')  # <error>
    elif fault == 'exit':
        sys.exit(3)  # <exit>
    elif fault == 'built-in exit':
        exit(3)  # <built-in exit>
    elif fault == 'quiet exit':
        sys.exit()  # <quiet exit>


def rarely(fault, active, value, group):
    """Calls between backward and the update, which only these faults' jobs make."""
    if fault == 'late operator':
        return reduce_mean(value, dist.ReduceOp.MAX if active else dist.ReduceOp.SUM)  # <late>
    if fault == 'late swap':
        order = (total_of, largest_of)[:: -1 if active else 1]
        return {part: part(value) for part in order}[total_of]
    if fault == 'skipped in a handler':
        try:
            raise KeyError('as on every step')
        except KeyError:
            if not active:
                reduce_mean(value)  # <handler>
    elif fault == 'skipped in a sub-group' and dist.get_rank() and not active:
        dist.all_reduce(value, group=group)  # <sub-group>
    return 0


def total_of(value):
    return reduce_mean(value)  # <total>


def largest_of(value):
    return reduce_mean(value.abs() + 1)


def train(fault, folder, culprits=(2,), guarded=True, workers=0, at=FAULT_STEP, **options):
    rank = dist.get_rank()
    Path(folder, f'pid{rank}').write_text(str(os.getpid()))
    group = dist.new_group([1, 2]) if 'sub-group' in fault else None
    net = Detector(norm='SyncBN' in fault or fault == 'forward alone')
    job = Job(guarded, net, optimizer=sgd(lr=0.1, momentum=0), **{'work_dir': folder, **options})
    model, optimizer, guard = job.model, job.optimizer, job.guard
    if fault == 'exception, barrier at exit':
        atexit.register(dist.barrier)
    images = Images(blocks=fault == 'loader' and rank in culprits)
    images.rank = rank
    workers = workers or int(fault == 'loader')
    forking = {'multiprocessing_context': 'fork'} if workers else {}
    loader = torch.utils.data.DataLoader(images, None, num_workers=workers, **forking)
    with contextlib.ExitStack() as on_the_way_out:
        if fault == 'exception, barrier in finally':
            on_the_way_out.callback(dist.barrier)
        if fault == 'exception, close in finally' and guard:
            on_the_way_out.callback(guard.close)
        for step, x in enumerate(loader, 1):  # <loader>
            active = fault if rank in culprits and step == at else ''
            if active:
                clock.strike(folder)
            if active.startswith('fewer batches'):
                break
            between_steps(active, model, folder)
            swallowed = [BadBatch] if fault == 'exception swallowed' else []
            with contextlib.suppress(*swallowed), job.in_step():
                if guard:
                    guard.note_images([f'train/{rank}_{step}.jpg'], [not active])
                losses = model(x.to(launch.device()), active)
                if active == 'continue':
                    continue
                loss, log_vars = guard.parse_losses(losses) if guard else (losses['loss'], {})
                if fault == 'skipped last':
                    dict(log_vars)  # as MMCV 1.x does
                optimizer.zero_grad()
                if active != 'no backward':
                    loss.backward()  # <backward>
                damping = rarely(fault, active, x.sum(0).to(launch.device()), group)
                optimizer.param_groups[0]['lr'] = 0.1 / (
                    1 + float(torch.as_tensor(damping).abs().sum())
                )
                optimizer.step()
                Path(folder, f'updated{rank}').write_text(str(step))
    if fault == 'fewer batches, then a barrier':
        dist.barrier()  # <epoch end>
    if guard:
        guard.close()  # <close>
    total = sum(parameter.double().sum().item() for parameter in net.parameters())
    Path(folder, f'sum{rank}').write_text(repr(total))
    return total


if __name__ == '__main__':
    launch.join_from_launcher()
    given = [argument for argument in sys.argv[1:] if not argument.startswith('--local')]
    is_restart = os.environ.get('TORCHELASTIC_RESTART_COUNT', '0') != '0'
    train('' if is_restart else given[0], given[1], **json.loads(given[2] if given[2:] else '{}'))

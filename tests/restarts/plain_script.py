"""A plain loop that resumes with the lines of docs/unattended.md. argv: [CASE]"""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import mmddp_guard
from tests.restarts import running
from tests.support import launch, stack

STEPS = 8


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, step, rank):
    x = torch.arange(3.0, dtype=torch.float64).add(step + 3 * rank).sin()
    return (model(x.to(next(model.parameters()).device)) - 1).square().sum()


def uninterrupted():
    model, optimizer = new_model()
    for step in range(STEPS):
        optimizer.zero_grad()
        ((loss_of(model, step, 0) + loss_of(model, step, 1)) / 2).backward()
        optimizer.step()
    return model.state_dict()


def leave_a_stopped_worker():
    """No monitor knows of it: it is no child of the rank by the time that one looks."""
    if running.start_number():
        pid = Path(f'worker{dist.get_rank()}').read_text()
        state = Path(f'/proc/{pid}/stat')
        assert not state.exists() or ') Z' in state.read_text(), 'the worker is still there'
    elif not os.fork():
        if not os.fork():
            os.setsid()
            os.closerange(3, 1024)
            Path(f'worker{dist.get_rank()}').write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        os._exit(0)
    else:
        os.wait()


def main(case=''):
    on_gpu = launch.on_gpu()
    if on_gpu:
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
    dist.init_process_group('nccl' if on_gpu else 'gloo')
    if case == 'worker':
        leave_a_stopped_worker()
    if case == 'asks_twice':
        mmddp_guard.restart_checkpoint()
    model, optimizer = new_model()
    ddp_model = torch.nn.parallel.DistributedDataParallel(model.cuda() if on_gpu else model)
    names = dict(ddp_model=ddp_model, optimizer=optimizer, torch=torch, first_step=0)
    if case != 'forgetful':
        page = (stack.ROOT / 'docs/unattended.md').read_text(encoding='utf-8')
        exec(re.search(r'```py\n(.*?)```', page, re.S)[1], names)
    guard = mmddp_guard.Guard(ddp_model, optimizer, 'work_dirs') if case == 'guard' else None
    for step in range(names['first_step'], STEPS):
        with guard.step() if guard else contextlib.nullcontext():
            loss = loss_of(ddp_model, step, dist.get_rank())
            running.meet_fault(step + 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0 and (step + 1) % 4 == 0:
            state = {'model': model.state_dict(), 'optimizer': optimizer.state_dict()}
            torch.save({**state, 'step': step + 1}, 'last.tmp')
            os.replace('last.tmp', 'last.pth')
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), 'result.pt')  # weights alone, so never resumed from
    if guard:
        guard.close()
    dist.destroy_process_group()


if __name__ == '__main__':
    main(*sys.argv[1:])

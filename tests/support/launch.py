"""Runs a function on real, fresh rank processes."""

import collections
import datetime
import faulthandler
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mmddp_guard.comm import relay
from mmddp_guard.comm.rendezvous import reserve_port
from tests.support import clock, stack
from tests.support.processes import DEADLINE, assert_nothing_is_left

# Ranks are forked from a server that has done the slow imports, and nothing else.
os.environ.update(stack.environment())
_context = multiprocessing.get_context('forkserver')
_SLOW_IMPORTS = (  # those that a stack lacks are passed over
    'torch torch._dynamo hypothesis pytest mmengine.runner mmcv.runner matplotlib.figure '
    'matplotlib.backends.backend_agg torch.utils.cpp_extension mmddp_guard.guard '
    'transformers.trainer transformers.models.rt_detr_v2.modeling_rt_detr_v2'
).split()
_TOOLBOXES = ['mmdet.models', 'mmseg.models'] if 'mmdet2' in stack.TOOLBOXES else []
if os.environ.get('TEST_BACKEND') == 'nccl' and stack.major('torch') < 2:
    # These ask whether there is a GPU, after which that torch cannot use one in a forked process.
    _SLOW_IMPORTS, _TOOLBOXES = ['torch', 'hypothesis', 'pytest', 'mmddp_guard.guard'], []
_context.set_forkserver_preload([*_SLOW_IMPORTS, *_TOOLBOXES, 'tests.support.fork_server'])
_reservations = collections.deque()
# gloo says the first in the call that times out, and the second in every other pending call.
# Which of DDP's buckets is which is a matter of chance.
TIMED_OUT = 'Timed out|Application timeout caused pair closure|collective operation timeout'
TIMED_OUT += '|watchdog got stuck'


class Outcome(NamedTuple):
    status: int
    value: Any
    output: str


def on_gpu():
    return os.environ.get('TEST_BACKEND') == 'nccl'


def backend():
    return 'nccl' if on_gpu() else 'gloo'


def device():
    return torch.device('cuda', torch.cuda.current_device()) if on_gpu() else torch.device('cpu')


def free_port():
    """Stays reserved, or the ranks of a test beside this one could get it before rank 0 binds."""
    reservation = reserve_port()
    _reservations.append(reservation)
    if len(_reservations) > 32:
        _reservations.popleft().close()
    return reservation.getsockname()[1]


def run(size, function, *args, **kwargs):
    """Every rank's result of ``function(*args, **kwargs)``. Any other end fails the test."""
    outcomes = attempt(size, function, *args, **kwargs)
    assert all(outcome.status == 0 for outcome in outcomes), report(outcomes)
    assert_no_bug(report(outcomes))
    return [outcome.value for outcome in outcomes]


def attempt(size, function, *args, group_timeout=None, **kwargs):
    """Every rank's outcome. A size of 0 means one process without a process group.

    A ``group_timeout`` of None leaves torch's default.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        job = (size, port, group_timeout, folder, function, args, kwargs)
        ranks = [_context.Process(target=_rank, args=(r, *job)) for r in range(max(size, 1))]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + DEADLINE
        try:
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            hung = any(process.is_alive() for process in ranks)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if not hung:
            assert_nothing_is_left(folder)  # a monitor may still be writing there
        outcomes = [_outcome(folder, rank, p.exitcode) for rank, p in enumerate(ranks)]
    assert not hung, f'the ranks hung\n{report(outcomes)}'
    return outcomes


def assert_no_bug(output):
    """The guard survives its own bugs, so only its message shows one."""
    assert 'the guard has a bug' not in output or 'Error: planted' in output, output[-8000:]


def report(outcomes):
    return '\n'.join(f'--- rank {r}, status {o.status}\n{o.output}' for r, o in enumerate(outcomes))


def _outcome(folder, rank, status):
    result = folder / f'result{rank}'
    value = pickle.loads(result.read_bytes()) if result.exists() else None
    return Outcome(status, value, (folder / f'output{rank}').read_text(errors='replace'))


def _rank(rank, size, port, group_timeout, folder, function, args, kwargs):
    output = os.open(folder / f'output{rank}', os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(folder)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would make the rank ignore it
    faulthandler.dump_traceback_later(DEADLINE - 10, file=output)
    try:
        choose_device(rank, size)
        clock.install()
        if os.environ.get('TEST_RELAY'):
            relay_in_a_chain()
        if size:
            join(rank, size, port, group_timeout)
        value = function(*args, **kwargs)
        (folder / f'result{rank}').write_bytes(pickle.dumps(value))
        if size:
            dist.barrier()
    except BaseException:
        os.write(output, traceback.format_exc().encode())
        os._exit(1)  # at once: tearing down a broken group can block


def relay_in_a_chain():
    """Three ranks then have a root, a relay in the middle and a leaf."""
    relay.MOST_DIRECT, relay._CHILDREN = 0, 1


def choose_device(rank, size):
    if not on_gpu():
        from mmddp_guard import cpu_mode

        cpu_mode.enable()
        return
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f'rank{rank}', NCCL_IB_DISABLE='1')
        os.environ.setdefault('NCCL_SOCKET_IFNAME', 'lo')
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if size and 'SOFTGPU' in os.environ:
        import softgpu

        softgpu.use_only(torch.cuda.current_device())


def join(rank, size, port, group_timeout):
    os.environ.update(
        MASTER_ADDR='127.0.0.1',
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(device().index or 0),
        WORLD_SIZE=str(size),
        GLOO_SOCKET_IFNAME='lo',
    )
    os.environ.setdefault('TORCH_FR_BUFFER_SIZE', '4000')
    if group_timeout:  # else NCCL's watchdog lingers for a minute
        os.environ['TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC'] = '1'
        # The watchdog sees no timeout while the rank holds the driver's lock.
        os.environ['TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC'] = str(group_timeout)
    timeout = {'timeout': datetime.timedelta(seconds=group_timeout)} if group_timeout else {}
    dist.init_process_group(backend(), **timeout)


def join_from_launcher():
    if on_gpu():
        choose_device(int(os.environ['RANK']), int(os.environ['WORLD_SIZE']))
    dist.init_process_group(backend())

"""One process of the live probe. It checks every value: broken P2P can corrupt data silently."""

from __future__ import annotations

import faulthandler
import os
import statistics
import time
from typing import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from mmddp_guard import children

_LARGE = {'cuda': 2**24, 'cpu': 2**20}  # elements of four bytes
_ROUNDS = 5


def main(store: str, rank: int, size: int, card: int | None, seconds: float) -> None:
    def enter(stage: str) -> None:
        children.write_answer({'stage': stage})

    faulthandler.dump_traceback_later(seconds, exit=True)  # in case the parent is gone
    torch.set_num_threads(1)
    enter('start-up')
    try:
        device = torch.device('cpu') if card is None else torch.device('cuda', card)
        if card is not None:
            torch.cuda.set_device(device)
        backend = 'gloo' if card is None else 'nccl'
        dist.init_process_group(backend, f'file://{store}', rank=rank, world_size=size)
        result = _examine(device, rank, size, enter)
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        # NCCL puts the cause at the end, after "Last error:".
        message = lines[-1] if 'Last error:' in lines else lines[0] if lines else ''
        result = {'error': f'{type(error).__name__}: {message}'[:300]}
    children.write_answer(result)
    time.sleep(seconds)  # leaving would break the connections of peers that are not done
    os._exit(0)


def _pattern(length: int, rank: int) -> Tensor:
    """Return a tensor of small whole numbers, whose sums are exact.

    They differ by index and by rank.
    """
    return (torch.arange(length, dtype=torch.int32) % 251 + 1).float() * (rank + 1)


def _examine(
    device: torch.device, rank: int, size: int, enter: Callable[[str], None]
) -> dict[str, object]:
    def all_reduce(length: int) -> bool:
        tensor = _pattern(length, rank).to(device)
        dist.all_reduce(tensor)
        return torch.equal(tensor.cpu(), _pattern(length, size * (size + 1) // 2 - 1))

    def broadcast(length: int) -> bool:
        tensor = _pattern(length, rank).to(device)
        dist.broadcast(tensor, size - 1)
        return torch.equal(tensor.cpu(), _pattern(length, size - 1))

    def all_gather(length: int) -> bool:
        length = max(length // size, 1)
        parts = [torch.zeros(length, device=device) for _ in range(size)]
        dist.all_gather(parts, _pattern(length, rank).to(device))
        return all(torch.equal(part.cpu(), _pattern(length, r)) for r, part in enumerate(parts))

    large = _LARGE[device.type]
    for label, length in (('small', 8), ('large', large)):
        for check in (all_reduce, broadcast, all_gather):
            stage = f'a {label} {check.__name__}'
            enter(stage)
            if not check(length):
                return {'wrong': stage}
    enter('the timing')
    latency, duration = _seconds(1, device), _seconds(large, device)
    # The bus bandwidth of nccl-tests, which does not depend on the number of ranks.
    return {'latency': latency, 'bandwidth': 4 * large * 2 * (size - 1) / size / duration}


def _seconds(length: int, device: torch.device) -> float:
    tensor, times = torch.zeros(length, device=device), []
    for _ in range(_ROUNDS + 1):
        started = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # NCCL returns before it has finished
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])

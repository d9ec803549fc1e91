"""Asks torch what it was built for. Runs in a child, since starting CUDA may block."""

from __future__ import annotations

import contextlib
import faulthandler
import warnings

from mmddp_guard.doctor import children


def main(answer: str, seconds: float) -> None:
    faulthandler.dump_traceback_later(2 * seconds, exit=True)  # in case the parent is gone
    try:
        import torch

        from mmddp_guard import torch_compat
    except Exception as error:
        children.give(answer, {'error': f'torch cannot be imported: {error}'})
        return
    known = {'version': str(torch.__version__), 'cuda': torch.version.cuda}
    with contextlib.suppress(Exception):
        known['nccl'] = torch_compat.nccl_version()  # type: ignore[assignment]
    children.give(answer, {**known, 'error': 'starting CUDA did not end'})
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of a CUDA error
        warnings.simplefilter('always')
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        architectures = torch.cuda.get_arch_list() if gpus else None
    reason = str(caught[0].message) if caught else 'torch sees no GPU'
    reason = reason if torch.version.cuda else 'this torch was built without CUDA'
    found = {'gpus': gpus, 'architectures': architectures or None, 'error': '' if gpus else reason}
    children.give(answer, {**known, **found})

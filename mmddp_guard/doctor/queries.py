"""Asks the driver and torch about the GPUs. Runs in children, since either may hang."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import os
import warnings
from types import ModuleType
from typing import Any, Callable, Sequence

from mmddp_guard import children
from mmddp_guard.doctor.facts import Card, Link
from mmddp_guard.records.codec import Json

_PATHS = {0: 'same board', 10: 'PIX', 20: 'PXB', 30: 'PHB', 40: 'NODE', 50: 'SYS'}
_READ, _NVLINK = 0, 2  # the library's own constant for reading is a tuple, which ctypes refuses
_P2P_OK, _P2P_UNKNOWN = 0, 6


def query_cards(seconds: float) -> None:
    faulthandler.dump_traceback_later(2 * seconds, exit=True)  # in case the parent is gone
    try:
        import pynvml
    except ImportError:
        children.write_answer({'error': 'nvidia-ml-py is not installed'})
    else:
        children.write_answer(read(pynvml, os.environ.get('CUDA_VISIBLE_DEVICES')))


def read(nvml: ModuleType, visible: str | None) -> Json:
    def ask(name: str, *arguments: object) -> object:
        try:
            return _text(getattr(nvml, f'nvml{name}')(*arguments))
        except nvml.NVMLError:
            return None

    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        return {'error': f'the driver does not answer: {error}'}
    handles = [ask('DeviceGetHandleByIndex', index) for index in range(count)]
    cards = [Card() if handle is None else _card(ask, handle) for handle in handles]
    chosen = selected(visible, [card.uuid for card in cards])
    pairs = itertools.combinations(enumerate(handles[index] for index in chosen), 2)
    links = [_link(ask, (i, j), a, b) for (i, a), (j, b) in pairs]
    driver = ask('SystemGetDriverVersion')
    ask('Shutdown')
    return {'driver': driver, 'cards': [cards[index] for index in chosen], 'links': links}


def selected(visible: str | None, uuids: Sequence[str | None]) -> list[int]:
    """Return the indices of the GPUs that ``visible`` names.

    The list is read as CUDA reads it: up to the first entry that names no GPU.
    """
    if visible is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in map(str.strip, visible.split(',')):
        matches = [
            index
            for index, uuid in enumerate(uuids)
            if entry == str(index) or (entry.startswith('GPU-') and (uuid or '').startswith(entry))
        ]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _text(value: object) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _card(ask: Callable[..., Any], handle: object) -> Card:
    pci, mode = ask('DeviceGetPciInfo', handle), ask('DeviceGetVirtualizationMode', handle)
    width = [ask(f'DeviceGet{which}PcieLinkWidth', handle) for which in ('Curr', 'Max')]
    return Card(
        ask('DeviceGetName', handle),
        ask('DeviceGetUUID', handle),
        None if pci is None else _text(pci.busId).lower()[-12:],
        ask('DeviceGetCudaComputeCapability', handle),
        None if None in width else width,
        None if mode is None else mode != 0,
    )


def _link(ask: Callable[..., Any], indices: tuple[int, int], a: object, b: object) -> Link:
    if a is None or b is None:
        return Link(indices)

    def has(index: int) -> bool | None:
        status = ask('DeviceGetP2PStatus', a, b, index)
        return None if status in (None, _P2P_UNKNOWN) else bool(status == _P2P_OK)

    path = _PATHS.get(ask('DeviceGetTopologyCommonAncestor', a, b))
    return Link(indices, path, has(_NVLINK), has(_READ))


def query_torch(seconds: float) -> None:
    faulthandler.dump_traceback_later(2 * seconds, exit=True)  # in case the parent is gone
    try:
        import torch

        from mmddp_guard import backend
    except Exception as error:
        children.write_answer({'error': f'torch cannot be imported: {error}'})
        return
    known = {'version': str(torch.__version__), 'cuda': torch.version.cuda}
    with contextlib.suppress(Exception):
        known['nccl'] = backend.nccl_version()  # type: ignore[assignment]
    children.write_answer({**known, 'error': 'starting CUDA did not end'})
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of a CUDA error
        warnings.simplefilter('always')
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        architectures = torch.cuda.get_arch_list() if gpus else None
    reason = str(caught[0].message) if caught else 'torch sees no GPU'
    reason = reason if torch.version.cuda else 'this torch was built without CUDA'
    found = {'gpus': gpus, 'architectures': architectures or None, 'error': '' if gpus else reason}
    children.write_answer({**known, **found})

"""The real nvidia-ml-py, over a stand-in for the driver's C library."""

import ctypes
import os

import pynvml
import pytest

from mmddp_guard.doctor import queries, survey
from mmddp_guard.doctor.facts import Card, Link
from tests.support import processes

UUIDS = ['GPU-aa11', 'GPU-aa22', 'GPU-bb33']


def write(pointer, value):
    ctypes.c_int.from_address(pointer).value = value


def write_text(pointer, text):
    ctypes.memmove(pointer, text.encode() + b'\0', len(text) + 1)


def write_pci(card, pointer):
    pynvml.nvmlPciInfo_t.from_address(pointer).busId = b'00000000:0%d:0A.0' % card


# A card's handle is its index plus one.
FUNCTIONS = {
    'nvmlInitWithFlags': lambda flags: None,
    'nvmlShutdown': lambda: None,
    'nvmlSystemGetDriverVersion': lambda out, size: write_text(out, '525.85.05'),
    'nvmlDeviceGetCount_v2': lambda out: write(out, len(UUIDS)),
    'nvmlDeviceGetHandleByIndex_v2': lambda index, out: write(out, index % 2**32 + 1),
    'nvmlDeviceGetName': lambda card, out, size: write_text(out, 'RTX 4090'),
    'nvmlDeviceGetUUID': lambda card, out, size: write_text(out, UUIDS[card - 1]),
    'nvmlDeviceGetPciInfo_v3': write_pci,
    'nvmlDeviceGetCudaComputeCapability': lambda card, a, b: write(a, 8) or write(b, 9),
    'nvmlDeviceGetCurrPcieLinkWidth': lambda card, out: write(out, 8),
    'nvmlDeviceGetMaxPcieLinkWidth': lambda card, out: write(out, 16),
    'nvmlDeviceGetVirtualizationMode': lambda card, out: write(out, 0),
    'nvmlDeviceGetTopologyCommonAncestor': lambda a, b, out: write(out, 30),
    'nvmlDeviceGetP2PStatus': lambda a, b, index, out: write(out, 5 if index % 2**32 else 0),
}


class Driver:
    """Its functions are real C function pointers, so ctypes checks each argument."""

    def __init__(self, errors):
        self.errors = errors

    def __getattr__(self, name):
        if name not in FUNCTIONS or self.errors.get(name) == 'absent':
            raise AttributeError(name)
        body = FUNCTIONS[name]
        kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * body.__code__.co_argcount)
        callback = kind(lambda *values: self.errors.get(name) or body(*values) or 0)
        function = ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
        function.argtypes, function.callback = None, callback
        return function


@pytest.fixture
def read(monkeypatch):
    def with_driver(visible=None, **errors):
        monkeypatch.setattr(pynvml, 'nvmlLib', Driver(errors))
        monkeypatch.setattr(pynvml, '_nvmlGetFunctionPointer_cache', {})
        return queries.read(pynvml, visible)

    return with_driver


def test_facts_of_the_selected_cards(read):
    found = read('2,GPU-aa1')
    assert found['driver'] == '525.85.05'
    assert found['cards'] == [
        Card('RTX 4090', UUIDS[index], f'0000:0{index + 1}:0a.0', (8, 9), [8, 16], False)
        for index in (2, 0)
    ]
    assert found['links'] == [Link((0, 1), 'PHB', has_nvlink=False, claims_p2p=True)]


@pytest.mark.parametrize(
    'error', ['absent', pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_GPU_IS_LOST]
)
@pytest.mark.parametrize('name', [name for name in FUNCTIONS if name != 'nvmlShutdown'])
def test_each_call_may_fail(name, error, read):
    whole, found = read(), read(**{name: error})
    assert found != whole
    if name in ('nvmlInitWithFlags', 'nvmlDeviceGetCount_v2'):
        assert 'the driver does not answer' in found['error']
    else:
        for ours, right in zip(found['cards'] + found['links'], whole['cards'] + whole['links']):
            assert all(own in (None, value) for own, value in zip(ours, right))


@pytest.mark.parametrize(
    ('visible', 'expected'),
    [(None, [0, 1, 2]), ('', []), ('1, 0', [1, 0]), ('0,-1,2', [0]), ('GPU-aa', []), ('1,1', [1])],
)
def test_selection(visible, expected):
    assert queries.selected(visible, UUIDS) == expected


def test_driver_that_blocks(tmp_path, monkeypatch):
    (tmp_path / 'pynvml.py').write_text('import ctypes; ctypes.PyDLL(None).sleep(10**6)')
    monkeypatch.setenv('PYTHONPATH', str(tmp_path))
    monkeypatch.chdir(tmp_path)
    facts = survey.survey(with_torch=False, driver_seconds=1)
    assert (facts.cards, facts.driver_error) == (None, 'no answer came in 1 s')
    assert processes.processes_in(tmp_path) == [os.getpid()]

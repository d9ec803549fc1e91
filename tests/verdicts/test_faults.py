"""Each kind of fault on three ranks: the right kind, rank, step and line."""

import re
from typing import NamedTuple

import pytest

from tests.support import faults, verdicts
from tests.support.faults import FAULT_STEP, line_of
from tests.support.verdicts import QUICK


class Case(NamedTuple):
    kind: str
    tag: str
    words: str
    culprit: int = 2
    step: int = FAULT_STEP


BEFORE = FAULT_STEP - 1
CASES = {
    'skipped': Case('mismatch', 'first', 'rank 2 skipped all_reduce'),
    'skipped last': Case('mismatch', 'last', 'call reduce_mean on every rank'),
    'extra': Case('mismatch', 'extra', 'rank 2 alone called all_reduce'),
    'swapped': Case('mismatch', 'swapped', 'in another order'),
    'shape': Case('mismatch', 'last', 'all_reduce(float32[8])'),
    'transposed': Case('mismatch', 'last', 'the shape differs'),
    'dtype': Case('mismatch', 'first', 'all_reduce(int64[])'),
    'operation': Case('mismatch', 'operation', 'the operation differs'),
    'operator': Case('mismatch', 'last', 'op=max'),
    'root': Case('mismatch', 'root', 'root=1'),
    'skipped SyncBN': Case('mismatch', 'norm', 'run this SyncBN branch on every rank'),
    'stray barrier': Case('mismatch', 'barrier', 'alone called barrier()', 0, BEFORE),
    'stray object': Case('mismatch', 'object', 'inside broadcast_object_list', 0, BEFORE),
    'forward alone': Case('mismatch', 'alone', 'model.module', 0, BEFORE),
    'no backward': Case('mismatch', 'backward', 'backward()'),
    'fewer batches': Case('mismatch', 'close', 'ran out of batches'),
    'fewer batches, then a barrier': Case('mismatch', 'epoch end', 'number of batches', 2, BEFORE),
    'quiet exit': Case('mismatch', 'quiet exit', 'left the loop', 0),
    'exception swallowed': Case('mismatch', 'raise', 'abandoned the step'),
    'continue': Case('mismatch', 'backward', 'never leave a step early'),
    'exception': Case('crash', 'raise', 'BadBatch: corrupt annotation'),
    'exception, barrier at exit': Case('crash', 'raise', 'Traceback', 0),
    'exception, barrier in finally': Case('crash', 'raise', 'BadBatch'),
    'exception, close in finally': Case('crash', 'raise', 'BadBatch', 0),
    'error': Case('crash', 'error', 'no such file', 1, BEFORE),
    'exit': Case('crash', 'exit', 'status 3', 1, BEFORE),
    'SIGKILL': Case('crash', '', 'SIGKILL', 0, BEFORE),
    'SIGTERM': Case('crash', 'signal', 'SIGTERM', 2, BEFORE),
    'segfault': Case('crash', 'segfault', 'SIGSEGV', 2, BEFORE),
    'loader': Case('stall', 'loader', 'num_workers=0'),
    'GIL': Case('stall', 'gil', 'holding the GIL'),
    'SIGSTOP': Case('stall', 'signal', 'is stopped', 0),
    'build lock': Case('stall', 'lock', 'Delete '),
    'stuck in forward': Case('stall', 'spin( body)?', 'is working in forward'),
    'stuck in backward': Case('stall', 'hook', 'in backward'),
}


def check(stop, case):
    verdict = stop.verdict
    assert (verdict['kind'], verdict['culprits']) == (case.kind, [case.culprit]), stop.output
    assert case.words in stop.text, stop.output
    if case.tag:
        tags = {re.sub(r'\((.*)\)\?', ending, case.tag) for ending in ('', r'\1')}
        assert any(line_of(tag) in stop.text for tag in tags), stop.output
    assert verdict['step'] == case.step, stop.output
    assert verdict['format'] == 1
    assert verdict['fix'] and verdict['summary'] in stop.text.splitlines()[0]
    assert [entry['rank'] for entry in verdict['ranks']] == [0, 1, 2]


def stop_at(fault, folder, size=3, **options):
    options = {'culprits': [CASES[fault].culprit], **options}
    return verdicts.stop(folder, size, faults.train, fault, folder, **options)


def last_updates(folder):
    return {int(path.read_text()) for path in folder.glob('updated*')}


@pytest.mark.parametrize('fault', CASES)
def test_verdict(fault, tmp_path):
    case = CASES[fault]
    # The other kinds must not need a timeout: with the defaults, the deadline would catch them.
    stop = stop_at(fault, tmp_path, **(QUICK if case.kind == 'stall' else {}))
    check(stop, case)
    if fault != 'no backward':
        assert last_updates(tmp_path) == {BEFORE}
    if case.kind == 'stall':
        assert 'The job goes on waiting.' in stop.output
    if case.kind == 'crash':
        assert 'Connection' not in stop.output

"""Real probe processes, over gloo."""

import contextlib
import json
import os
import signal
import sys

import pytest

from tests.support import launch, processes, stack
from tests.support.launchers import Command
from tests.support.marks import slow, slow_on_new_torch

DOCTOR = [sys.executable, '-m', 'mmddp_guard', 'doctor']
JOB = [sys.executable, '-m', 'tests.doctor.job']


def broken(how, cure='NCCL_P2P_DISABLE'):
    path = os.pathsep.join(map(str, [stack.ROOT, stack.ROOT / 'tests/doctor/broken_node']))
    return {'PYTHONPATH': path, 'BROKEN': f'{how} {cure} 1'}


def doctor(folder, *flags, **environment):
    with Command([*DOCTOR, *flags], folder, **environment) as command:
        status = command.wait()
        assert processes.processes_in(folder) == []
    return status, command.output


def test_sound_node(tmp_path):
    status, output = doctor(tmp_path, '--json')
    found = json.loads(output)
    assert (status, found['status'], found['cure']) == (0, 'sound', [])
    assert found['probe']['first']['bandwidth'] > 0
    assert found['facts']['settings']['GLOO_SOCKET_IFNAME']['value'] == 'lo'


@slow_on_new_torch
def test_wrong_interface(tmp_path):
    status, output = doctor(tmp_path, GLOO_SOCKET_IFNAME='nosuch0')
    assert (status, output[:26]) == (1, 'mmddp-guard doctor: fault.')
    assert 'Your setting GLOO_SOCKET_IFNAME=nosuch0, in the environment, is at fault.' in output
    assert '    unset GLOO_SOCKET_IFNAME\n' in output


@slow_on_new_torch
@pytest.mark.parametrize(
    ('flags', 'words'), [([], 'there is no usable GPU'), (['--nproc=0'], 'whole number above 0')]
)
def test_could_not_tell(flags, words, tmp_path):
    status, output = doctor(tmp_path, *flags, MMDDP_GUARD_CPU='', CUDA_VISIBLE_DEVICES='')
    assert status == 2
    assert words in output


@slow_on_new_torch
@pytest.mark.parametrize(
    ('how', 'words'),
    [
        ('lie', 'got wrong values from a large all_reduce'),
        slow('crash', 'SIGSEGV in a small all_reduce'),
        slow('hang', 'hung for 10 s in a small all_reduce'),
    ],
)
def test_fault_leads_to_its_cure(how, words, tmp_path):
    status, output = doctor(tmp_path, '--json', **broken(how))
    found = json.loads(output)
    assert (status, found['cure']) == (1, ['export NCCL_P2P_DISABLE=1'])
    assert words in found['summary']
    assert found['probe']['bad_pairs'] == [[0, 1]]


@slow_on_new_torch
@pytest.mark.parametrize('number', [signal.SIGKILL, slow(signal.SIGINT), slow(signal.SIGTERM)])
def test_interrupted_doctor_ends_its_probe(number, tmp_path):
    with Command(DOCTOR, tmp_path, TMPDIR=str(tmp_path), **broken('hang')) as command:
        processes.wait_until(lambda: list(tmp_path.glob('*/0-1.json')), 'the probe ran')
        command.process.send_signal(number)
        assert command.wait() in (128 + number, -signal.SIGKILL)
        processes.assert_nothing_is_left(tmp_path)


def job(folder, nodes):
    """``nodes`` has the variables of each rank's node."""
    common = dict(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(launch.free_port()))
    with contextlib.ExitStack() as ranks:
        started = []
        for rank, node in enumerate(nodes):
            place = dict(
                RANK=rank,
                WORLD_SIZE=len(nodes),
                LOCAL_RANK=nodes[:rank].count(node),
                LOCAL_WORLD_SIZE=nodes.count(node),
                XDG_CACHE_HOME=folder / f'cache{nodes.index(node)}',
            )
            variables = {**common, **node, **{name: str(value) for name, value in place.items()}}
            started.append(ranks.enter_context(Command(JOB, folder, f'output{rank}', **variables)))
        assert [command.wait() for command in started] == [0] * len(nodes)
    results = [json.loads((folder / f'rank{rank}').read_text()) for rank in range(len(nodes))]
    return ''.join(command.output for command in started), results


CURED = [True, {'NCCL_P2P_DISABLE': '1'}]


@slow_on_new_torch
def test_cure_is_applied_and_remembered(tmp_path):
    output, results = job(tmp_path, [broken('lie')] * 2)
    assert results == [CURED] * 2
    assert output.count('probing this node') == 1
    assert output.count('set NCCL_P2P_DISABLE=1 for this job') == 1
    (memory,) = tmp_path.glob('cache0/mmddp_guard/*')
    written = memory.stat().st_mtime_ns
    assert job(tmp_path, [broken('lie')] * 2)[1] == [CURED] * 2
    assert memory.stat().st_mtime_ns == written


@pytest.mark.slow
def test_cure_never_overrides_a_file(tmp_path):
    (tmp_path / 'nccl.conf').write_text('NCCL_P2P_DISABLE=0\n')
    own = {'NCCL_CONF_FILE': str(tmp_path / 'nccl.conf')}
    output, results = job(tmp_path, [{**broken('lie'), **own}] * 2)
    assert results == [[True, own], [False, own]]
    assert 'yours are never overridden' in output


@pytest.mark.slow
def test_cure_of_one_node_reaches_all(tmp_path):
    output, results = job(tmp_path, [broken('lie'), broken('lie'), {}])
    assert results == [CURED] * 3
    assert "as rank 0's node needs it" in output

"""The monitor's parts that need no rank: its messages, its signals, and what counts as idle."""

import ast
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.comm.connection import frame
from mmddp_guard.diagnosis.judge import judge
from mmddp_guard.monitor import messages, proc
from mmddp_guard.monitor.idleness import Idleness
from mmddp_guard.monitor.proc import STACKS, RankProcess
from mmddp_guard.records.schema import Frame, Job, Observation, Record, Site
from mmddp_guard.tracing.signals import StackDumps
from tests.support.processes import wait_until


@pytest.mark.parametrize(
    'rubbish',
    [
        frame('Release', pickle.dumps(True)),
        frame('Release', b'[1]'),
        frame('Release', b'{}'),
        frame('Release', b'[' * 10**5),
        frame('os', b'{}'),
        b'x' * 3000,
    ],
    ids=len,
)
def test_connection_ends_at_anything_but_a_message(rubbish):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(frame('Release', b'{"final":true}') + rubbish)
        link, received = messages.MessageConnection(ours), []
        wait_until(lambda: received.extend(link.messages()) or link.ended, 'it had ended')
    assert received == [messages.Release(final=True)]


def idle_after(rates):
    """``rates`` gives the CPU seconds, bytes read, written, and written by the trainer."""
    idleness, totals = Idleness(), (0, 0, 0, 0)
    idleness.add(0, proc.Usage(*totals))
    for second, rate in enumerate(rates, 1):
        totals = tuple(map(sum, zip(totals, rate)))
        idleness.add(second, proc.Usage(*totals))
    return idleness.idle_seconds()


calm = st.tuples(st.floats(0, 0.019), st.integers(0, 200), st.integers(0, 9000), st.just(0))
busy = st.sampled_from([(0.05, 0, 0, 0), (0, 4096, 0, 0), (0, 0, 10**5, 0), (0, 0, 1, 1)])


@given(st.lists(calm, min_size=1, max_size=30), st.lists(busy, min_size=1, max_size=30))
def test_idle_is_little_cpu_and_no_data(rest, work):
    assert idle_after(rest) == len(rest)
    assert idle_after(work + rest) >= len(rest)
    assert idle_after(work[:1] * len(work)) == 0


def test_long_idleness_takes_bounded_memory():
    assert idle_after([(0, 0, 0, 0)] * 5000) == 5000


@pytest.mark.parametrize('struck', [False, True])
def test_out_of_memory_killer_is_named_when_the_kernel_counted_a_kill(struck, monkeypatch):
    """A test cannot make the kernel run out of memory, so only its counter is a stand-in."""
    dumps = StackDumps(watches_exits=False)
    with subprocess.Popen([sys.executable, '-c', 'input()'], stdin=subprocess.PIPE) as child:
        process, count = RankProcess(child.pid, dumps.files), proc.oom_kills()
        monkeypatch.setattr(proc, 'oom_kills', lambda: count + struck)
        child.send_signal(signal.SIGKILL)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        process.check()
    dumps.close()
    records = {0: Record(0), 1: Record(1, seen=Observation(death=process.death))}
    finding = judge(records, {}, Job({0: 'a', 1: 'a'})).verdict
    assert finding.summary.startswith('rank 1 was killed by SIGKILL')
    assert ('out-of-memory killer' in finding.summary) == struck


@pytest.mark.parametrize(('first', 'name'), [('Aborted', 'SIGABRT'), ('Segmentation', 'SIGSEGV')])
def test_a_segfault_while_the_stacks_of_an_abort_are_dumped(first, name):
    dumps = StackDumps(watches_exits=False)
    os.write(dumps.files[proc.FATAL], f'Fatal Python error: {first}'.encode())
    with subprocess.Popen([sys.executable, '-c', 'input()'], stdin=subprocess.PIPE) as child:
        process = RankProcess(child.pid, dumps.files)
        child.send_signal(signal.SIGSEGV)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        process.check()
    dumps.close()
    assert process.death.signal == name


# Each thread ends in a line that blocks in C: dumping frames that still move can crash.
MANY_THREADS = """import faulthandler, os, signal, sys, threading, time
faulthandler.register(signal.SIGUSR1, int(sys.argv[1]), all_threads=True)
def wait():
    names[threading.get_ident()] = int(os.readlink('/proc/thread-self').split('/')[-1])
    time.sleep(10**6)
names = {}
for _ in range(8):
    threading.Thread(target=wait, daemon=True).start()
while len(names) < 8:
    time.sleep(0.01)
os.write(1, b'%a\\n' % names)
os.read(0, 1)
"""


@pytest.fixture
def threaded_rank():
    dumps = StackDumps(watches_exits=False)
    file = dumps.files[STACKS]
    command = [sys.executable, '-c', MANY_THREADS, str(file)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file])
    with subprocess.Popen(command, **pipes) as child:
        process = RankProcess(child.pid, dumps.files)
        process.check = lambda: None  # it takes a rank that is not its parent for dead
        yield child, process, ast.literal_eval(child.stdout.readline().decode())
        child.kill()
    dumps.close()


def test_a_woken_rank_takes_the_signal_in_the_thread_that_is_named(threaded_rank):
    """Else the training thread runs on during the dump, and the verdict names a later line."""
    child, process, threads = threaded_rank
    for name, thread in threads.items():
        child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        dump = functools.partial(process.dump, STACKS, process.dump_size(STACKS))
        assert process.send(signal.SIGUSR1, thread)
        process.send(signal.SIGCONT)
        wait_until(lambda dump=dump: 'in <module>' in dump(), 'all stacks were written')
        assert f'Current thread {name:#018x}' in dump()


@pytest.mark.parametrize('has_tgkill', [True, False])
def test_a_thread_id_that_is_now_another_process_gets_no_signal(threaded_rank, has_tgkill):
    _, process, threads = threaded_rank
    if not has_tgkill:
        process._tgkill = None
    with subprocess.Popen(['cat'], stdin=subprocess.PIPE) as stranger:
        assert not process.send(signal.SIGUSR1, stranger.pid)
    assert stranger.returncode == 0
    assert process.send(signal.SIGUSR1, min(threads.values()))
    wait_until(lambda: 'in <module>' in process.dump(STACKS), 'its own thread took the signal')


def spinning_after(stacks, batches, cpu=1, trainer_cpu=1):
    idleness = Idleness()
    for second, (line, count) in enumerate(zip(stacks, batches)):
        idleness.add(second, proc.Usage(cpu * second, 0, 0, trainer_seconds=trainer_cpu * second))
        idleness.note_stack(second, Site((Frame('train.py', line, 'retry'),)), count)
    return idleness.spinning_seconds()


def test_spinning_is_the_cpu_on_known_lines_without_a_batch():
    assert spinning_after([1, 2] * 5, [0] * 10) == 8
    assert spinning_after(range(10), [0] * 10) == 0
    assert spinning_after([1] * 10, range(10)) == 0
    assert spinning_after([1] * 10, [0] * 10, trainer_cpu=0) == 0  # its children compute


def test_which_thread_aborted_in_a_dump_of_python_3_14(tmp_path):
    dump = "Fatal Python error: Aborted\n\nThread 0x1:\n\nCurrent thread's C stack trace:\n"
    for text, is_native in [(dump, True), (dump.replace('Thread 0x', 'Current thread 0x'), False)]:
        (tmp_path / 'dump').write_text(text)
        with (tmp_path / 'dump').open() as file:
            dumps = dict.fromkeys([proc.FATAL, *proc.REQUESTS], file.fileno())
            assert proc.RankProcess(os.getpid(), dumps)._death().in_native_thread is is_native

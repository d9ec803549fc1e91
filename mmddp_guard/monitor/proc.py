"""The rank's process, from Linux's /proc: its state, workers, stack dumps and death."""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import signal
import sys
import time
from typing import Callable, Collection, Mapping, NamedTuple

from mmddp_guard.records.schema import Death, ProcessId

FATAL = 'fatal'  # a segfault, an abort and the like
STACKS = 'stacks'  # asked for by the monitor
REQUESTS = tuple(name for name in ('SIGTERM', 'SIGHUP', 'SIGINT') if hasattr(signal, name))
_FATAL_SIGNALS = {
    'Segmentation fault': 'SIGSEGV',
    'Aborted': 'SIGABRT',
    'Bus error': 'SIGBUS',
    'Illegal instruction': 'SIGILL',
    'Floating': 'SIGFPE',
}
_LONGEST_DUMP = 2**18
_SHARED_MEMORY = ('torch', '__KMP_REGISTERED_LIB')  # OpenMP removes its file at a normal exit only
_TGKILL = {'x86_64': 234, 'aarch64': 131}  # glibc has no name for it before 2.30
# Threads of torch that chatter on their own while a rank does nothing.
_HOUSEKEEPING = ('pt_tcpstore', 'pt_nccl_')


class RankProcess:
    """Watches and signals a rank's process.

    Signals go only to the rank, and to workers that were seen to be its own.
    """

    def __init__(self, pid: int, dumps: Mapping[str, int], exit_signal: int | None = None) -> None:
        self.pid, self._dumps, self._exit_signal = pid, dumps, exit_signal
        self.death: Death | None = None
        self._command, self._birth, self._hung_up = command(pid), birth(pid), False
        self._workers: dict[int, str | None] = {}
        self._oom_kills = collections.deque([oom_kills()], maxlen=5)
        self._status: int | None = None
        self._was_terminated = False
        self._tgkill = _find_tgkill()  # now, as the disk that Python is on may be what hangs

    def scan(self) -> None:
        """Note the rank's workers and the count of out-of-memory kills.

        It is called every second. Once the rank is dead, its workers no longer show as its own.
        """
        if self.death is None and not self._is_gone():
            self._oom_kills.append(oom_kills())
            workers = {p: birth(p) for p in descendants(self.pid) if self._is_worker(p)}
            known = {pid: born for pid, born in self._workers.items() if born == birth(pid)}
            self._workers = {**known, **workers}

    def _is_gone(self) -> bool:
        return self._hung_up if self._birth is None else birth(self.pid) != self._birth

    def _is_worker(self, pid: int) -> bool:
        """Return whether the process is one of the rank's workers.

        The helpers that remove shared memory after the rank are not, nor are programs it has
        started.
        """
        line = command(pid)
        spawned = 'multiprocessing.spawn' in line or 'multiprocessing.forkserver' in line
        return spawned or (bool(line) and line == self._command)

    def check(self, hung_up: bool = False) -> None:
        """Check whether the rank has died, and note how.

        Its socket closes just before it dies, which is the moment to read its exit status.
        """
        deadline = time.monotonic() + (0.05 if hung_up else 0)
        self._hung_up = self._hung_up or hung_up
        while self.death is None:
            is_gone = self._is_gone()
            if is_gone or hung_up:
                status = wait_status(self.pid)
                self._status = self._status if status is None else status
            if is_gone or self._status:
                self.death = self._death()
            elif time.monotonic() >= deadline:
                return
            else:
                time.sleep(0.001)

    def _death(self) -> Death:
        status, name, fatal = self._status, '', self.dump(FATAL)
        if self._was_terminated:
            return Death(time.time(), 'SIGTERM')
        if status is not None and not os.WIFSIGNALED(status):
            return Death(time.time(), status=os.WEXITSTATUS(status))
        if status is not None:
            known = {member.value: member.name for member in signal.Signals}
            name = known.get(os.WTERMSIG(status), f'signal {os.WTERMSIG(status)}')
        else:  # its parent was quicker
            names = [name for text, name in _FATAL_SIGNALS.items() if f'error: {text}' in fatal]
            name = next(iter([*names, *filter(self.dump, REQUESTS)]), '')
        if name == 'SIGSEGV' and fatal.startswith('Fatal Python error: Aborted'):
            name = 'SIGABRT'  # faulthandler then crashed, on the stack of a thread that ran on
        out_of_memory = name in ('', 'SIGKILL') and oom_kills() > self._oom_kills[0]
        # From Python 3.14, "Current thread's C stack" follows for any thread.
        in_native_thread = bool(fatal) and 'Current thread 0x' not in fatal
        return Death(time.time(), name, None, out_of_memory, in_native_thread)

    def dump(self, name: str, start: int = 0) -> str:
        start = max(start, self.dump_size(name) - _LONGEST_DUMP)
        return os.pread(self._dumps[name], _LONGEST_DUMP, start).decode(errors='replace')

    def dump_size(self, name: str) -> int:
        return os.fstat(self._dumps[name]).st_size

    def clear_dump(self, name: str) -> None:
        os.lseek(self._dumps[name], 0, os.SEEK_SET)  # the rank shares this position
        os.ftruncate(self._dumps[name], 0)

    def signalled_at(self, *names: str) -> float | None:
        files = [os.fstat(self._dumps[name]) for name in names or REQUESTS]
        return min((file.st_mtime for file in files if file.st_size), default=None)

    def send(self, number: int, thread: int | None = None) -> bool:
        """Signal the rank or one of its threads, and return whether that worked.

        It is False if the rank or its thread has ended. That id may be another process's by now.
        """
        self.check()
        if self.death is not None or (thread and not has_thread(self.pid, thread)):
            return False
        if thread and self._tgkill is not None:
            return not self._tgkill(self.pid, thread, number)
        try:
            os.kill(thread or self.pid, number)
        except OSError:
            return False
        return True

    def kill(self) -> None:
        """End the rank. As PID 1, it gets no SIGKILL from inside its container."""
        self.send(self._exit_signal or signal.SIGKILL)

    def kill_for_sigterm(self) -> None:
        self._was_terminated = True
        self.kill()

    def kill_workers(self) -> None:
        """Kill the workers of a rank, and remove the shared memory that is left.

        This is for a rank that ended without the chance to stop its loader's workers.
        """
        workers = [pid for pid, born in self._workers.items() if born and born == birth(pid)]
        for pid in workers:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 0.5
        while any(map(birth, workers)) and time.monotonic() < deadline:
            time.sleep(0.005)
        for pid in (self.pid, *(pid for pid in self._workers if not birth(pid))):
            for owner in _SHARED_MEMORY:
                for path in glob.glob(f'/dev/shm/{owner}_{pid}_*'):
                    with contextlib.suppress(OSError):
                        os.unlink(path)


def _find_tgkill() -> Callable[[int, int, int], int] | None:
    """Return a function that signals one thread, if the system has one.

    ``kill`` only prefers a thread: in a stopped process, the first to wake takes the signal.
    """
    call = _TGKILL.get(os.uname().machine)
    if call is None or sys.platform != 'linux' or sys.maxsize < 2**32:
        return None
    try:
        import ctypes

        syscall = ctypes.CDLL(None).syscall
    except (ImportError, OSError):
        return None
    return lambda *arguments: syscall(*map(ctypes.c_long, (call, *arguments)))


def _read(path: str) -> str:
    try:
        with open(path, 'rb') as file:
            return file.read().decode(errors='replace')
    except OSError:
        return ''


def _stat(folder: str) -> list[str]:
    """Return the fields of a ``stat`` file, indexed as in proc(5)."""
    _, found, rest = _read(f'{folder}/stat').rpartition(')')
    return ['', '', '', *rest.split()] if found else []


def _listed(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def is_stopped(pid: int) -> bool:
    return _stat(f'/proc/{pid}')[3:4] in (['T'], ['t'])


def has_thread(pid: int, thread: int) -> bool:
    return os.path.exists(f'/proc/{pid}/task/{thread}')


def wait_status(pid: int) -> int | None:
    """Return the wait status of a process, or None.

    It is known from the moment a process starts to exit until its parent has reaped it.
    """
    stat = _stat(f'/proc/{pid}')
    if len(stat) <= 52 or stat[3] in 'Tt':
        return None
    return int(stat[52]) if int(stat[52]) or stat[3] == 'Z' else None


def birth(pid: int) -> str | None:
    """Return the start time, which tells a live process from a later one with the same id."""
    stat = _stat(f'/proc/{pid}')
    return stat[22] if stat and stat[3] != 'Z' else None


def identity(pid: int) -> ProcessId:
    """Return the ``ProcessId`` of a process. Its ``birth`` is empty once it has died."""
    try:
        namespace = os.readlink('/proc/self/ns/pid')
    except OSError:
        namespace = ''
    boot = _read('/proc/sys/kernel/random/boot_id').strip()
    return ProcessId(f'{boot} {namespace} {os.getuid()}', pid, birth(pid) or '')


def command(pid: int) -> str:
    return _read(f'/proc/{pid}/cmdline')


def oom_kills() -> int:
    """Return how often the kernel's out-of-memory killer has struck, within containers too."""
    counters = dict(line.split()[:2] for line in _read('/proc/vmstat').splitlines())
    return int(counters.get('oom_kill', 0))


def descendants(pid: int) -> list[int]:
    if os.path.exists(f'/proc/{pid}/task/{pid}/children'):
        children = _children
    else:
        by_parent: dict[int, list[int]] = {}
        for other in _listed('/proc'):
            with contextlib.suppress(IndexError):
                by_parent.setdefault(int(_stat(f'/proc/{other}')[4]), []).append(other)

        def children(pid: int) -> list[int]:
            return by_parent.get(pid, [])

    found = [pid]
    for parent in found:
        found += children(parent)
    return found[1:]


def _children(pid: int) -> list[int]:
    lists = (_read(f'/proc/{pid}/task/{task}/children') for task in _listed(f'/proc/{pid}/task'))
    return [int(child) for text in lists for child in text.split()]


class Usage(NamedTuple):
    """Holds counters of CPU and I/O use. The last three are the training thread's alone."""

    cpu_seconds: float
    bytes_read: float
    bytes_written: float
    trainer_wrote: float = 0
    trainer_wakeups: float = 0
    trainer_seconds: float = 0


def usage(pid: int, trainer: int | None, without_threads: Collection[int | None]) -> Usage | None:
    """Return the CPU and I/O use of a process and all its descendants, living or reaped."""
    process_usage = _usage(f'/proc/{pid}', with_reaped=True)
    if process_usage is None:
        return None
    # A rank that is PID 1 has inherited its monitor.
    children = (child for child in descendants(pid) if child != os.getpid())
    added = [process_usage, *(_usage(f'/proc/{child}', with_reaped=True) for child in children)]
    removed = [
        _usage(f'/proc/{pid}/task/{task}', with_reaped=False)
        for task in _listed(f'/proc/{pid}/task')
        if task in without_threads
        or _read(f'/proc/{pid}/task/{task}/comm').startswith(_HOUSEKEEPING)
    ]
    totals = (sum(u[i] for u in added if u) - sum(u[i] for u in removed if u) for i in range(3))
    thread = f'/proc/{pid}/task/{trainer}'
    trained = _usage(thread, with_reaped=False) or process_usage
    return Usage(*totals)._replace(
        trainer_wrote=trained.bytes_written,
        trainer_wakeups=_wakeups(thread),
        trainer_seconds=trained.cpu_seconds,
    )


def _usage(folder: str, with_reaped: bool) -> Usage | None:
    stat = _stat(folder)
    io = dict(line.split(': ') for line in _read(f'{folder}/io').splitlines())
    if not stat or 'rchar' not in io:
        return None
    ticks = sum(map(int, stat[14 : 18 if with_reaped else 16]))
    # The second of each pair counts mapped files, such as an LMDB.
    read = int(io['rchar']) + int(io.get('read_bytes', 0))
    written = int(io['wchar']) + int(io.get('write_bytes', 0))
    return Usage(ticks / os.sysconf('SC_CLK_TCK'), read, written)


class ThreadWork(NamedTuple):
    written: int = 0
    page_faults: int = 0
    ticks: int = 0
    wakeups: int = 0
    waits_for_disk: bool = False


def thread_work(pid: int, thread: int) -> ThreadWork:
    folder = f'/proc/{pid}/task/{thread}'
    stat, used = _stat(folder), _usage(folder, with_reaped=False)
    if not stat:
        return ThreadWork()
    return ThreadWork(
        0 if used is None else int(used.bytes_written),
        int(stat[10]) + int(stat[12]),
        int(stat[14]) + int(stat[15]),
        _wakeups(folder),
        stat[3] == 'D',
    )


def _wakeups(thread: str) -> int:
    rest = _read(f'{thread}/status').partition('\nvoluntary_ctxt_switches:')[2].split()
    return int(rest[0]) if rest else 0


def arguments(pid: int) -> list[str]:
    try:
        with open(f'/proc/{pid}/cmdline', 'rb') as file:
            return [os.fsdecode(word) for word in file.read().split(b'\0')[:-1]]
    except OSError:
        return []


def parent(pid: int) -> int:
    stat = _stat(f'/proc/{pid}')
    return int(stat[4]) if stat else 0

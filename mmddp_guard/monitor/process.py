"""The rank's process as its monitor knows it: its dumps, its death, and what it leaves behind."""

from __future__ import annotations

import collections
import contextlib
import glob
import os
import signal
import sys
import time
from typing import Callable, Mapping

from mmddp_guard.monitor import proc
from mmddp_guard.records.schema import Death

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


class RankProcess:
    """Signals go only to the rank, and to workers that were seen to be its own."""

    def __init__(self, pid: int, dumps: Mapping[str, int]) -> None:
        self.pid, self._dumps = pid, dumps
        self.death: Death | None = None
        self._command, self._birth, self._hung_up = proc.command(pid), proc.birth(pid), False
        self._workers: dict[int, str | None] = {}
        self._oom_kills = collections.deque([proc.oom_kills()], maxlen=5)
        self._status: int | None = None
        self._was_terminated = False
        self._tgkill = _find_tgkill()  # now, as the disk that Python is on may be what hangs

    def scan(self) -> None:
        """Called every second. Once the rank is dead, its workers no longer show as its own."""
        if self.death is None and not self._is_gone():
            self._oom_kills.append(proc.oom_kills())
            workers = {p: proc.birth(p) for p in proc.descendants(self.pid) if self._is_worker(p)}
            known = {pid: born for pid, born in self._workers.items() if born == proc.birth(pid)}
            self._workers = {**known, **workers}

    def _is_gone(self) -> bool:
        return self._hung_up if self._birth is None else proc.birth(self.pid) != self._birth

    def _is_worker(self, pid: int) -> bool:
        """Not the helpers that remove shared memory after the rank, nor programs it has started."""
        command = proc.command(pid)
        spawned = 'multiprocessing.spawn' in command or 'multiprocessing.forkserver' in command
        return spawned or (bool(command) and command == self._command)

    def check(self, hung_up: bool = False) -> None:
        """Its socket closes just before it dies, which is the moment to read its exit status."""
        deadline = time.monotonic() + 0.05 * hung_up
        self._hung_up |= hung_up
        while self.death is None:
            is_gone = self._is_gone()
            if is_gone or hung_up:
                status = proc.wait_status(self.pid)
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
        out_of_memory = name in ('', 'SIGKILL') and proc.oom_kills() > self._oom_kills[0]
        in_native_thread = bool(fatal) and 'Current thread' not in fatal
        return Death(time.time(), name, None, out_of_memory, in_native_thread)

    def dump(self, name: str, start: int = 0) -> str:
        start = max(start, self.dump_size(name) - _LONGEST_DUMP)
        return os.pread(self._dumps[name], _LONGEST_DUMP, start).decode(errors='replace')

    def dump_size(self, name: str) -> int:
        return os.fstat(self._dumps[name]).st_size

    def signalled_at(self, *names: str) -> float | None:
        files = [os.fstat(self._dumps[name]) for name in names or REQUESTS]
        return min((file.st_mtime for file in files if file.st_size), default=None)

    def send(self, number: int, thread: int | None = None) -> bool:
        """False if the rank or its thread has ended. That id may be another process's by now."""
        self.check()
        if self.death is not None or (thread and not proc.has_thread(self.pid, thread)):
            return False
        if thread and self._tgkill is not None:
            return not self._tgkill(self.pid, thread, number)
        try:
            os.kill(thread or self.pid, number)
        except OSError:
            return False
        return True

    def kill_for_sigterm(self) -> None:
        self._was_terminated = True
        self.send(signal.SIGKILL)

    def kill_workers(self) -> None:
        """For a rank that ended without the chance to stop its loader's workers."""
        own = [pid for pid, born in self._workers.items() if born and born == proc.birth(pid)]
        for pid in own:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 0.5
        while any(map(proc.birth, own)) and time.monotonic() < deadline:
            time.sleep(0.005)
        for pid in (self.pid, *(pid for pid in self._workers if not proc.birth(pid))):
            for owner in _SHARED_MEMORY:
                for path in glob.glob(f'/dev/shm/{owner}_{pid}_*'):
                    with contextlib.suppress(OSError):
                        os.unlink(path)


def _find_tgkill() -> Callable[[int, int, int], int] | None:
    """``kill`` only prefers a thread: in a stopped process, the first to wake takes the signal."""
    call = _TGKILL.get(os.uname().machine)
    if call is None or sys.platform != 'linux' or sys.maxsize < 2**32:
        return None
    try:
        import ctypes

        syscall = ctypes.CDLL(None).syscall
    except (ImportError, OSError):
        return None
    return lambda *arguments: syscall(*map(ctypes.c_long, (call, *arguments)))

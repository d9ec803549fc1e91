"""What Linux's /proc says about processes. Elsewhere every answer is "unknown"."""

from __future__ import annotations

import contextlib
import os
from typing import Collection, NamedTuple

from mmddp_guard.records.schema import ProcessId

_TICKS = os.sysconf('SC_CLK_TCK')
# Threads of torch that chatter on their own while a rank does nothing.
_HOUSEKEEPING = ('pt_tcpstore', 'pt_nccl_')


def _read(path: str) -> str:
    try:
        with open(path, 'rb') as file:
            return file.read().decode(errors='replace')
    except OSError:
        return ''


def _stat(folder: str) -> list[str]:
    """Indexed as in proc(5)."""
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
    """Known from the moment a process starts to exit until its parent has reaped it."""
    stat = _stat(f'/proc/{pid}')
    if len(stat) <= 52 or stat[3] in 'Tt':
        return None
    return int(stat[52]) if int(stat[52]) or stat[3] == 'Z' else None


def birth(pid: int) -> str | None:
    """Tells a live process from a later one with the same id."""
    stat = _stat(f'/proc/{pid}')
    return stat[22] if stat and stat[3] != 'Z' else None


def identity(pid: int) -> ProcessId:
    """Its ``birth`` is empty once it has died."""
    try:
        namespace = os.readlink('/proc/self/ns/pid')
    except OSError:
        namespace = ''
    boot = _read('/proc/sys/kernel/random/boot_id').strip()
    return ProcessId(f'{boot} {namespace} {os.getuid()}', pid, birth(pid) or '')


def command(pid: int) -> str:
    return _read(f'/proc/{pid}/cmdline')


def oom_kills() -> int:
    """How often the kernel's out-of-memory killer has struck, within containers too."""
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
    """The last two are the training thread's alone."""

    cpu_seconds: float
    bytes_read: float
    bytes_written: float
    trainer_wrote: float = 0
    trainer_wakeups: float = 0


def usage(pid: int, trainer: int | None, without_threads: Collection[int | None]) -> Usage | None:
    """Of a process and all its descendants, living or reaped."""
    own = _usage(f'/proc/{pid}', with_reaped=True)
    if own is None:
        return None
    added = [own, *(_usage(f'/proc/{child}', with_reaped=True) for child in descendants(pid))]
    removed = [
        _usage(f'/proc/{pid}/task/{task}', with_reaped=False)
        for task in _listed(f'/proc/{pid}/task')
        if task in without_threads
        or _read(f'/proc/{pid}/task/{task}/comm').startswith(_HOUSEKEEPING)
    ]
    totals = (sum(u[i] for u in added if u) - sum(u[i] for u in removed if u) for i in range(3))
    thread = f'/proc/{pid}/task/{trainer}'
    wakeups = _read(f'{thread}/status').partition('\nvoluntary_ctxt_switches:')[2].split()
    wrote = (_usage(thread, with_reaped=False) or own).bytes_written
    return Usage(*totals)._replace(trainer_wrote=wrote, trainer_wakeups=int([*wakeups, '0'][0]))


def _usage(folder: str, with_reaped: bool) -> Usage | None:
    stat = _stat(folder)
    io = dict(line.split(': ') for line in _read(f'{folder}/io').splitlines())
    if not stat or 'rchar' not in io:
        return None
    ticks = sum(map(int, stat[14 : 18 if with_reaped else 16]))
    # The second of each pair counts mapped files, such as an LMDB.
    read = int(io['rchar']) + int(io.get('read_bytes', 0))
    written = int(io['wchar']) + int(io.get('write_bytes', 0))
    return Usage(ticks / _TICKS, read, written)


def arguments(pid: int) -> list[str]:
    try:
        with open(f'/proc/{pid}/cmdline', 'rb') as file:
            return [os.fsdecode(word) for word in file.read().split(b'\0')[:-1]]
    except OSError:
        return []


def parent(pid: int) -> int:
    stat = _stat(f'/proc/{pid}')
    return int(stat[4]) if stat else 0

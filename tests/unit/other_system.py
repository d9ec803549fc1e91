"""Makes this process look like Windows or macOS to whatever is imported from now on."""

import os
import select
import signal
import sys

_LINUX_ONLY = {os: 'memfd_create sched_getaffinity sched_setaffinity', signal: 'SIGRTMIN SIGRTMAX'}
_POSIX_ONLY = {
    os: 'sysconf fork register_at_fork getuid killpg setsid uname O_CLOEXEC',
    signal: 'SIGKILL SIGHUP SIGBUS SIGALRM SIGSTOP SIGCONT SIGPIPE SIGUSR1 SIGCHLD',
    select: 'poll epoll POLLIN POLLOUT',
}


def pretend(system):
    for table in [_LINUX_ONLY, _POSIX_ONLY] if system == 'Windows' else [_LINUX_ONLY]:
        for module, names in table.items():
            for name in names.split():
                vars(module).pop(name, None)
    if system == 'Windows':
        sys.modules.update(fcntl=None, resource=None, pwd=None)

"""Starts jobs as users do, from a command."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from mmddp_guard.monitor import proc
from tests.support import launch, processes, stack


class Command:
    """Runs in ``folder``. On the way out, whatever it has left there is killed."""

    def __init__(self, command, folder, name='output', **environment):
        self.folder, self._output = folder, folder / name
        variables = {
            'MMDDP_GUARD_CPU': str(int(not launch.on_gpu())),
            'GLOO_SOCKET_IFNAME': 'lo',
            **environment,
        }
        with self._output.open('w') as stream:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=stack.environment(**variables),
                stdout=stream,
                stderr=stream,
                start_new_session=True,
                # A shell's background job ignores Ctrl+C, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill_all()
        self.process.wait()
        if kind is not None:
            print(self.output)
        else:
            launch.assert_no_bug(self.output)

    @property
    def output(self):
        return self._output.read_text(errors='replace')

    def wait(self):
        return self.process.wait(2 * launch.DEADLINE)

    def wait_for(self, text):
        processes.wait_until(lambda: text in self.output, f'the job said {text!r}')

    def cpu_seconds(self):
        usage = proc.usage(self.process.pid, None, ())
        return usage.cpu_seconds if usage else 0

    def kill_all(self):
        """All at once: frozen first, so that none sees another die."""
        # Again and again, since a monitor that is starting may have forked since the last scan.
        for number in (signal.SIGSTOP, signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL):
            for pid in processes.processes_in(self.folder):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)


def fault_script(fault, **options):
    return ['-m', 'tests.support.faults', fault, '.', json.dumps(options)]


def launcher(*flags, size=3):
    """The one that ``dist_train.sh`` uses. From torch 1.9 it is torchrun under another name."""
    ranks = [f'--nproc_per_node={size}', f'--master_port={launch.free_port()}']
    return [sys.executable, '-m', 'torch.distributed.launch', *ranks, *flags]

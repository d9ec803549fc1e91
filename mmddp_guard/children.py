"""The one way to run a function of this package in a child process."""

from __future__ import annotations

import contextlib
import enum
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Mapping, Sequence

# Past the package's __init__, which patches frameworks, and may take long with a dead parent.
_BOOT = """import sys
sys.modules['mmddp_guard'] = type(sys)('mmddp_guard')
sys.modules['mmddp_guard'].__path__ = [sys.argv[1]]
path, sys.path[:] = list(sys.path), filter(None, sys.path)  # without the current folder
import mmddp_guard.children as children
"""
_CALL = 'children.call(*sys.argv[2:])'
_CALL_IN_FULL = 'children.call(*sys.argv[2:], path)'
_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_LAUNCHER_VARIABLE = re.compile(r'(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_')
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_DYING_SECONDS = 3
_answer_path = ''  # set in a child


class Start(enum.Enum):
    BARE = 'a fresh interpreter that registers nothing with OpenMMLab'
    FULL = 'a fresh interpreter that imports the package as users do'
    FORK = "a fork, which has the caller's imports but may be unable to use a GPU"


class Child:
    """Runs ``target``, given as ``module:function``, and dies with its parent.

    Args:
        stem: The child's output goes to this path with ``.log``, and its answer with ``.json``.
        variables: Changes to the environment. None unsets one. A launcher's are never passed on.
        **arguments: For the function, in JSON's types.
    """

    def __init__(
        self,
        target: str,
        stem: Path,
        variables: Mapping[str, str | None] | None = None,
        start: Start = Start.BARE,
        **arguments: object,
    ) -> None:
        self._answer, self._output = stem.with_suffix('.json'), stem.with_suffix('.log')
        words = [*target.split(':'), json.dumps(arguments), str(self._answer), str(os.getpid())]
        changed = {**_inherited_variables(), **(variables or {})}
        environment = {k: v for k, v in changed.items() if v is not None}
        self._process: subprocess.Popen[bytes] | _Fork
        with self._output.open('wb') as output:
            if start is Start.FORK:
                self._process = _Fork(words, output.fileno())
                return
            boot = _BOOT + (_CALL if start is Start.BARE else _CALL_IN_FULL)
            self._process = subprocess.Popen(
                [sys.executable, '-u', '-c', boot, _PACKAGE, *words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait(self, seconds: float = float('inf')) -> int | None:
        """Wait up to ``seconds``, and return the exit status, or None if the child still runs.

        The status is as ``subprocess`` gives it.
        """
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._process.poll()

    def answer(self) -> dict[str, Any]:
        """Return the latest answer that the child has given with ``write_answer``."""
        try:
            return dict(json.loads(self._answer.read_text()))
        except FileNotFoundError:
            return {}

    def output(self) -> str:
        return self._output.read_text(encoding='utf-8', errors='replace')

    def last_line(self) -> str:
        return self.output().strip().rpartition('\n')[2][:300]

    def kill(self) -> None:
        """Kill the child and its process group, and wait for it to end.

        A process that is stuck in the driver may not die, so the wait is limited.
        """
        if self._process.poll() is None:
            for kill in (os.killpg, os.kill):  # a fork may have no process group yet
                with contextlib.suppress(OSError):
                    kill(self._process.pid, signal.SIGKILL)
            self.wait(_DYING_SECONDS)


class _Fork:
    def __init__(self, words: list[str], output: int) -> None:
        sys.stdout.flush()
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid:
            return
        try:
            os.setsid()
            for stream in (1, 2):
                os.dup2(output, stream)
            sys.stdout = sys.stderr = open(2, 'w', 1, 'utf-8', 'replace')  # noqa: SIM115
            call(*words)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def poll(self) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                is_killed = os.WIFSIGNALED(status)
                self._status = -os.WTERMSIG(status) if is_killed else os.WEXITSTATUS(status)
        return self._status


def detached_command(target: str, **arguments: object) -> list[str]:
    """Return the command that runs ``target`` in a process that may outlive this one.

    This is for a monitor, which must outlive its rank. It gets the standard library only.
    """
    words = [*target.split(':'), json.dumps(arguments)]
    return [sys.executable, '-I', '-S', '-c', _BOOT + _CALL, _PACKAGE, *words]


def start_detached(target: str, **arguments: object) -> subprocess.Popen[bytes]:
    """Start ``target`` with site-packages, in a process that outlives this one and its group.

    Its input and output are new pipes, so it holds none of the job's. Its errors are discarded.
    """
    words = [*target.split(':'), json.dumps(arguments)]
    return subprocess.Popen(
        [sys.executable, '-u', '-c', _BOOT + _CALL, _PACKAGE, *words],
        env=_inherited_variables(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _inherited_variables() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not _LAUNCHER_VARIABLE.match(k)}


def call(
    module: str,
    function: str,
    arguments: str,
    answer: str = '',
    parent: str = '',
    path: Sequence[str] = (),
) -> None:
    """Import ``module`` and call ``function``. Each child starts here.

    With a ``path``, the package is imported anew, as users do.
    """
    global _answer_path
    _answer_path = answer
    if parent:
        die_with(int(parent))
    if path:
        sys.path[:] = path
        del sys.modules['mmddp_guard']
    getattr(importlib.import_module(f'mmddp_guard.{module}'), function)(**json.loads(arguments))


def write_answer(answer: Mapping[str, object]) -> None:
    """Send a child's answer to its parent, atomically, as the parent may read at any moment."""
    Path(f'{_answer_path}.new').write_text(json.dumps(answer))
    os.replace(f'{_answer_path}.new', _answer_path)


def die_with(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends."""
    if sys.platform != 'linux':
        return
    with contextlib.suppress(ImportError):  # a Python that was built without libffi
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if _is_orphan_of(parent):  # it died before we asked, so no signal will come
        with contextlib.suppress(OSError):
            os.write(2, b'mmddp_guard: a helper ends, as the process that started it is gone.\n')
        os._exit(1)


def _is_orphan_of(parent: int) -> bool:
    """Return whether ``parent`` is no longer an ancestor of this process.

    ``sys.executable`` may be a wrapper script, which then stands between the two.
    """
    ancestor = os.getppid()
    while ancestor not in (parent, 0, 1):
        try:
            with open(f'/proc/{ancestor}/stat', 'rb') as file:
                ancestor = int(file.read().rpartition(b')')[2].split()[1])
        except OSError:  # another user's, so neither our parent nor its wrapper
            break
    return ancestor != parent

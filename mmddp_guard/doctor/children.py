"""Runs this package's modules in fresh processes, which are ended whatever they do."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Mapping

# Past the package's __init__, and without the current folder's modules. prctl(1, 9) has Linux kill
# the child when its parent dies, so that a killed job leaves nothing spinning on the GPUs.
_BOOT = """import sys
sys.path[:] = [path for path in sys.path if path]
import ctypes, importlib, json, types
if sys.platform == 'linux': ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
package = sys.modules['mmddp_guard'] = types.ModuleType('mmddp_guard')
package.__path__ = [sys.argv[1]]
importlib.import_module('mmddp_guard.doctor.' + sys.argv[2]).main(**json.loads(sys.argv[3]))"""
_PACKAGE = str(Path(__file__).resolve().parents[1])
_OF_THE_LAUNCHER = re.compile(r'(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_')
_DYING_SECONDS = 3


class Child:
    """Calls ``main(answer=path, **arguments)``. ``changes`` with the value None are unset."""

    def __init__(
        self, module: str, stem: Path, changes: Mapping[str, str | None], **arguments: Any
    ) -> None:
        self._answer, self._output = stem.with_suffix('.json'), stem.with_suffix('.log')
        inherited = {k: v for k, v in os.environ.items() if not _OF_THE_LAUNCHER.match(k)}
        environment = {k: v for k, v in {**inherited, **changes}.items() if v is not None}
        given = json.dumps({'answer': str(self._answer), **arguments})
        with self._output.open('wb') as output:
            self.process = subprocess.Popen(
                [sys.executable, '-c', _BOOT, _PACKAGE, module, given],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def answer(self) -> dict[str, Any]:
        """The latest that it has given."""
        try:
            return dict(json.loads(self._answer.read_text()))
        except FileNotFoundError:
            return {}

    def last_words(self) -> str:
        lines = self._output.read_text(errors='replace').strip().splitlines()
        return lines[-1][:300] if lines else ''

    def end(self) -> None:
        """A process that is stuck in the driver may not die, so the wait is limited."""
        if self.process.poll() is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_DYING_SECONDS)


def give(path: str, answer: Mapping[str, Any]) -> None:
    """For the child. Its parent may read at any moment."""
    Path(f'{path}.new').write_text(json.dumps(answer))
    os.replace(f'{path}.new', path)

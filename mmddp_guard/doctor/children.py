"""Runs this package's modules in fresh processes, which are ended whatever they do."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Any, Mapping

from mmddp_guard import bare_python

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
        with self._output.open('wb') as output:
            self.process = subprocess.Popen(
                bare_python.helper(f'doctor.{module}', answer=str(self._answer), **arguments),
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

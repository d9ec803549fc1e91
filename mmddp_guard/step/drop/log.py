"""Tells the user of each dropped step, and lists it in a file."""

from __future__ import annotations

import json
import os
from typing import Callable

from mmddp_guard.diagnosis.drops import Drop
from mmddp_guard.records import store
from mmddp_guard.wording import counted, printable


class DropLog:
    """Logs and lists the drops. Only one rank ``writes``, and ``path`` is empty until it has."""

    def __init__(
        self, warn: Callable[[str], None], folder: Callable[[], str], writes: bool
    ) -> None:
        self.path = ''
        self.warn, self._folder, self._writes = warn, folder, writes
        self._kinds: set[tuple[str, str]] = set()
        self.count = 0
        self._told_disk = False

    def note(self, drop: Drop, label: str) -> None:
        text = drop.describe(label, in_full=not drop.kinds <= self._kinds)
        self._kinds |= drop.kinds
        self.count += 1
        self.record(drop)
        if self.count == 1 and self.path:
            text += f'\n  Dropped steps are listed in {printable(self.path)}'
        self.warn(text)

    def record(self, drop: Drop) -> None:
        if not self._writes:
            return
        try:
            path = os.path.join(self._folder(), store.DROPS)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, 'a', encoding='utf-8') as file:
                file.write(''.join(json.dumps(row) + '\n' for row in drop.rows()))
            self.path = path
        except OSError as error:
            if not self._told_disk:
                self._told_disk = True
                reason = printable(str(error))
                self.warn(f'mmddp_guard: dropped steps are in this log only: {reason}.')

    def end_run(self, steps: int) -> None:
        if self.count:
            where = printable(f' See {self.path}') if self.path else ''
            self.warn(f'mmddp_guard: dropped {self.count} of {counted(steps, "step")}.{where}')

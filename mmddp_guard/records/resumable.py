"""Finds the checkpoints that a restarted job can resume from."""

from __future__ import annotations

import os
import re
import zipfile
from typing import Sequence

from mmddp_guard.records import history
from mmddp_guard.records.history import Event
from mmddp_guard.records.jobs import Training

BY_SCRIPT = 'torch.save'  # the text of a CHECKPOINT event whose file has the script's own format
_BEST = re.compile(r'best[_.]')
_ZIP_MAGIC = b'PK\x03\x04'


def checkpoints_of(starts: Sequence[Training], with_scripts_files: bool) -> list[Event]:
    """Return the latest CHECKPOINT event of each path that these starts have saved, newest first.

    The order is that of the steps within a start, since the clocks of nodes differ.
    """
    latest: dict[str, Event] = {}
    for start in reversed(starts):
        saved = [event for event in start.events if event.kind == history.CHECKPOINT]
        for event in sorted(saved, key=lambda event: (event.step, event.time), reverse=True):
            is_best = _BEST.match(os.path.basename(event.path))
            if not is_best and (with_scripts_files or event.text != BY_SCRIPT):
                latest.setdefault(event.path, event)
    return list(latest.values())


def is_whole(path: str) -> bool:
    """Return whether a checkpoint exists, and no kill has cut it short as it was written again.

    torch's files are zip archives, whose table of contents is written last.
    """
    if os.path.isdir(path):
        return True
    try:
        with open(path, 'rb') as file:
            magic = file.read(len(_ZIP_MAGIC))
        return zipfile.is_zipfile(path) if _ZIP_MAGIC.startswith(magic) else True
    except OSError:
        return False


def lacks_optimizer(path: str) -> bool:
    """Return whether a file of ``torch.save`` is known to hold no optimizer state."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith('/data.pkl')]
            return bool(pickles) and b'param_groups' not in archive.read(pickles[0])
    except (OSError, zipfile.BadZipFile):  # the format of torch before 1.6, or a pipe
        return False

"""The error that torch raises from its SIGCHLD handler when a loader's worker has died."""

from __future__ import annotations

from typing import Callable

from torch.utils.data._utils import signal_handling

from mmddp_guard.patching import Original, Patches

_CHECK = '_error_if_any_worker_fails'


def excuse_sigterm(patches: Patches, is_expected: Callable[[], bool]) -> None:
    """Raise nothing for a worker that SIGTERM has ended, if that ``is_expected()``.

    The error would come in any line, also in the middle of an update. The loader still raises
    when it is asked for that worker's batch.
    """

    def check(original: Original) -> None:
        try:
            original()
        except RuntimeError as error:
            if 'killed by signal: Terminated' not in str(error) or not is_expected():
                raise

    if hasattr(signal_handling, _CHECK):
        patches.wrap(signal_handling, _CHECK, check)

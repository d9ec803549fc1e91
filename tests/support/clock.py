"""Short timeouts that cannot strike a healthy part of a test, however busy the machine is.

With ``QUICK``, the monitors' ``stall_timeout`` is endless until the test calls ``strike``.
"""

import contextlib
import os
import time
from pathlib import Path

from mmddp_guard import children

STALL_SECONDS = 2
QUICK = dict(warn_after=0.7, stall_timeout=10**6)
_IN_THE_MONITOR = f"""import os
from mmddp_guard.records.schema import Job
def stall_timeout(job):
    is_quick = job[2] == {QUICK['stall_timeout']} and os.path.exists('struck')
    return {STALL_SECONDS} if is_quick else job[2]
Job.stall_timeout = property(stall_timeout)
"""


def install():
    """In a rank, before its monitor starts."""
    children._BOOT += _IN_THE_MONITOR


def strike(folder='.'):
    Path(folder, 'struck').write_text(repr(time.time()))


@contextlib.contextmanager
def quick_meanwhile():
    """For slow work that must not be taken for a stall."""
    strike()
    yield
    os.unlink('struck')

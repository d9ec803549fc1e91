"""Runs ``mmddp-guard status`` until it says something."""

import contextlib
import io
import re
import time

from mmddp_guard.cli.main import main
from tests.support import processes


def status(folder, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        main(['status', str(folder), *flags])
    return out.getvalue()


def await_status(folder, pattern):
    deadline = time.monotonic() + processes.DEADLINE
    while True:
        text = status(folder)
        if re.search(pattern, text, re.S):
            return text
        assert time.monotonic() < deadline, text
        time.sleep(0.3)

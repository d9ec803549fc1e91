"""Runs a job to its end, and reads what it left behind."""

import atexit
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import launch
from tests.support.processes import assert_nothing_is_left


class Stop(NamedTuple):
    verdict: dict
    output: str
    statuses: list

    @property
    def text(self):
        return self.verdict['text']


def as_a_script(folder, function, *args, **kwargs):
    """Ends as the interpreter would, which a child of multiprocessing does not."""
    os.chdir(folder)
    atexit._clear()
    try:
        function(*args, **kwargs)
        status, raised = 0, None
    except SystemExit as error:
        status, raised = 1 if isinstance(error.code, str) else error.code or 0, None
    except BaseException:
        status, raised = 1, sys.exc_info()
    if raised:
        sys.last_value = raised[1]
        sys.excepthook(*raised)
    atexit._run_exitfuncs()
    os._exit(status)


def stored_verdicts(folder):
    return [json.loads(p.read_text()) for p in sorted(Path(folder).glob('**/verdict.json'))]


def run(folder, size, function, *args, **kwargs):
    outcomes = launch.attempt(size, as_a_script, folder, function, *args, **kwargs)
    assert_nothing_is_left(folder)
    launch.assert_no_bug(launch.report(outcomes))
    return outcomes


def stop(folder, size, function, *args, **kwargs):
    """The verdict of a job that must stop cleanly: told once, and no rank exits with 0."""
    outcomes = run(folder, size, function, *args, **kwargs)
    output, verdicts = launch.report(outcomes), stored_verdicts(folder)
    assert len(verdicts) == 1, output
    assert output.count(verdicts[0]['text']) == 1, output
    assert all(outcome.status for outcome in outcomes), output
    return Stop(verdicts[0], output, [outcome.status for outcome in outcomes])


def finish(folder, size, function, *args, **kwargs):
    """The output of a job that must end well."""
    outcomes = run(folder, size, function, *args, **kwargs)
    output = launch.report(outcomes)
    assert [outcome.status for outcome in outcomes] == [0] * size, output
    assert stored_verdicts(folder) == [], output
    return output

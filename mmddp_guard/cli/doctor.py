"""``mmddp-guard doctor``: can this node run collectives?"""

from __future__ import annotations

import functools
import json
import os
import signal
import sys
from typing import Sequence

from mmddp_guard import cpu_mode
from mmddp_guard.doctor import report, trials
from mmddp_guard.doctor.facts import Facts
from mmddp_guard.doctor.report import Report
from mmddp_guard.doctor.survey import survey
from mmddp_guard.doctor.trials import CureSearch
from mmddp_guard.wording import show


def run(size: int | None, as_json: bool) -> int:
    backend = 'gloo' if cpu_mode.is_requested() else 'nccl'
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so the probe is killed too
    try:
        found = _examine(backend, size)
    except OSError as error:
        found = Report(Facts(), backend, None, str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    show(json.dumps(found.as_json(), indent=1) if as_json else found.as_text(), sys.stdout)
    return found.status


def _examine(backend: str, size: int | None) -> Report:
    facts = survey()
    obstacle = _obstacle(facts, backend, size)
    if obstacle:
        return Report(facts, backend, None, obstacle)
    size = size or (2 if backend == 'gloo' else facts.torch.gpus or 0)
    run_trials = functools.partial(_run_verbose if sys.stderr.isatty() else trials.run, backend)
    return Report(facts, backend, CureSearch(facts, backend, size, run_trials).examine())


def _obstacle(facts: Facts, backend: str, size: int | None) -> str:
    build = facts.torch
    if build.version is None:
        return build.error
    if backend == 'gloo':
        return ''
    if not build.gpus:
        visible = os.environ.get('CUDA_VISIBLE_DEVICES')
        hidden = f', with CUDA_VISIBLE_DEVICES={visible!r}' if visible is not None else ''
        return (
            f'there is no usable GPU{hidden} ({build.error}). {cpu_mode.VARIABLE}=1 probes the CPU'
        )
    if size is not None and size > build.gpus:
        return f'--nproc is {size}, and torch sees only {build.gpus} of the GPUs'
    return ''


def _run_verbose(
    backend: str, groups: Sequence[Sequence[int]], changes: trials.Changes
) -> list[trials.Trial]:
    """Print what is probed, and then run the trials. The search for a cure can take minutes."""
    lines = '; '.join(report.shell_lines(changes, Facts()))
    show(f'probing {" ".join(map(str, groups))} {lines}'.rstrip(), sys.stderr)
    return trials.run(backend, groups, changes)

"""Adds what the doctor's rules say about this node to a ``transport`` verdict."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile

from mmddp_guard import bare_python
from mmddp_guard.diagnosis.records import Job
from mmddp_guard.diagnosis.wording import printable
from mmddp_guard.watch.wire import Message

_SECONDS = 2.0


def with_advice(document: Message, job: Job, rank: int) -> Message:
    if document['kind'] != 'transport':
        return document
    size = sum(node == job.nodes[rank] for node in job.nodes.values())
    names = [name for name in ('CUDA_VISIBLE_DEVICES', 'MMDDP_GUARD_CPU') if os.environ.get(name)]
    variables = [f'{name}={shlex.quote(os.environ[name])} ' for name in names]
    command = f'{"".join(variables)}mmddp-guard doctor --nproc {size}'
    advice = [dict(zip(('rule', 'finding', 'fix', 'source'), own)) for own in _ask_the_rules()]
    lines = [f'On this node, {own["finding"]}: {own["fix"]}.' for own in advice]
    lines.append(f'To find the cure, run: {command}')
    text = '\n  '.join([document['text'], *map(printable, lines)])
    return {**document, 'text': text, 'advice': advice, 'doctor': command}


def _ask_the_rules() -> list[list[str]]:
    """In a process of its own: a monitor has no site-packages, and the driver may be stuck."""
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryDirectory() as folder:
        answer = os.path.join(folder, 'answer')
        child = subprocess.Popen(
            bare_python.helper('doctor.survey', answer=answer, seconds=_SECONDS / 2),
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            child.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
        with open(answer) as file:
            return list(json.load(file)['advice'])
    return []

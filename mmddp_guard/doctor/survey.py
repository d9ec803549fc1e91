"""Gathers a node's facts. Nothing that it calls can hang it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from mmddp_guard.doctor import children, packages, rules, system
from mmddp_guard.doctor.children import Child
from mmddp_guard.doctor.facts import Build, Card, Facts, Link

DRIVER_SECONDS = 10.0
TORCH_SECONDS = 90.0  # an import from a network disk


def survey(with_torch: bool = True, driver_seconds: float = DRIVER_SECONDS) -> Facts:
    limits = {'cards': driver_seconds, **({'build': TORCH_SECONDS} if with_torch else {})}
    answers = _ask(limits)
    found = answers['cards']
    cards = [Card(*card) for card in found.get('cards', ())]
    return Facts(
        found.get('driver'),
        found.get('error', ''),
        [card._replace(iommu=system.iommu(card.bus)) for card in cards]
        if 'cards' in found
        else None,
        [Link(*link) for link in found.get('links', ())],
        Build(**answers.get('build', {})),
        system.shared_memory(),
        system.memlock(),
        system.infiniband(),
        system.interfaces(),
        system.default_interface(),
        system.settings(os.environ),
        packages.installed(),
        packages.toolboxes(),
        packages.old_scripts(),
    )


def _ask(limits: dict[str, float]) -> dict[str, dict[str, Any]]:
    answers, started = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        running = {}
        for name, seconds in limits.items():
            running[name] = Child(name, Path(folder, name), {}, seconds=seconds)
            stack.callback(running[name].end)
        for name, child in running.items():
            try:
                child.process.wait(max(started + limits[name] - time.monotonic(), 0))
                reason = f'asking failed: {child.last_words()}'
            except subprocess.TimeoutExpired:
                reason = f'no answer came in {limits[name]:.0f} s'
            answers[name] = child.answer() or {'error': reason}
    return answers


def main(answer: str, seconds: float) -> None:
    """For a verdict, which cannot wait for torch's import."""
    facts = survey(with_torch=False, driver_seconds=seconds)
    children.give(answer, {'advice': rules.advise(facts)})

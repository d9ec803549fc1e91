"""The doctor's answer, as text and as JSON."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
import shlex
from typing import Iterable, NamedTuple, Sequence

from mmddp_guard.doctor import rules
from mmddp_guard.doctor.facts import ENVIRONMENT, Facts
from mmddp_guard.doctor.trials import CRASHED, UNKNOWN, WRONG, Changes, SearchResult, Trial
from mmddp_guard.records.codec import Json
from mmddp_guard.wording import at_most, counted, paragraphs

REPORT_FORMAT = 1
HEALTHY, FAULT, COULD_NOT_TELL = range(3)
_FOR_AN_ADMINISTRATOR = [
    'No setting helped. Ask an administrator to turn off ACS on the PCIe bridges, to boot with',
    'iommu=pt, and to look for Xid errors in dmesg. Attach the output of --json.',
]


class Report(NamedTuple):
    """Holds the doctor's answer.

    Without an ``examination``, ``obstacle`` says why no probe could run.
    """

    facts: Facts
    backend: str
    examination: SearchResult | None
    obstacle: str = ''

    @property
    def status(self) -> int:
        if self.examination is None or self.examination.first.outcome == UNKNOWN:
            return COULD_NOT_TELL
        return HEALTHY if self.examination.first.passed else FAULT

    @property
    def _noun(self) -> str:
        return 'GPU' if self.backend == 'nccl' else 'CPU rank'

    def summary(self) -> str:
        if self.examination is None:
            return f'could not tell: {self.obstacle}'
        first = self.examination.first
        who = counted(len(first.cards), self._noun)
        if self.status == COULD_NOT_TELL:
            return f'could not tell: the probe did not start: {first.detail}'
        if first.passed:
            return f'sound. Collectives on {who} gave the right values'
        return f'fault. The probe on {who} {describe(first)}'

    def cure(self) -> list[str]:
        """Return the shell lines that apply the cure, for the user to paste."""
        found = self.examination
        if found is None or found.cure is None:
            return []
        if len(found.cure.cards) == len(found.first.cards):
            return shell_lines(found.cure.changes, self.facts)
        visible = os.environ.get('CUDA_VISIBLE_DEVICES')
        names = visible.split(',') if visible else list(map(str, found.first.cards))
        chosen = ','.join(names[card] for card in found.cure.cards)
        return shell_lines({'CUDA_VISIBLE_DEVICES': chosen}, self.facts)

    def as_text(self) -> str:
        table = [f'{name:10} {value}' for name, value in self._rows()]
        advice = [
            line
            for note in rules.advise(self.facts)
            for line in (f'Note: {note.finding}.', f'      Fix: {note.fix}. ({note.source})')
        ]
        blocks = [[f'  {line}' for line in block] for block in (self._findings(), advice, table)]
        blocks.insert(0, [f'mmddp-guard doctor: {self.summary()}.'])
        return paragraphs(blocks)

    def as_json(self) -> Json:
        return {
            'format': REPORT_FORMAT,
            'status': ('sound', 'fault', 'unknown')[self.status],
            'summary': self.summary(),
            'cure': self.cure(),
            'backend': self.backend,
            'advice': _plain(rules.advise(self.facts)),
            'probe': _plain(self.examination),
            'facts': _plain(self.facts),
        }

    def _findings(self) -> list[str]:
        found, noun = self.examination, self._noun
        if found is None or self.status == COULD_NOT_TELL:
            return []
        lines = [f'{noun} {card} fails by itself.' for card in found.bad_cards]
        if found.bad_pairs:
            pairs = at_most([f'{a} and {b}' for a, b in found.bad_pairs], 8, 'pairs')
            lines.append(f'Each {noun} works by itself. These pairs fail: {"; ".join(pairs)}.')
        if found.cure is not None:
            lines += [
                f'Your setting {setting} is at fault.'
                for setting in self._origins(found.cure.changes)
            ]
            lines += [f'This {describe(found.cure)}:', *(f'    {line}' for line in self.cure())]
            if 'lo' in found.cure.changes.values():
                lines.append('The interface lo serves a job on one node only.')
        elif found.is_erratic:
            lines.append('It passed when it was repeated. Look for other jobs here, and try again.')
        elif re.search('out of memory|no kernel image|busy or unavailable', found.first.detail):
            lines.append(
                'No setting helped: the cards are in use, or this torch cannot run on them.'
            )
        elif not found.first.passed:
            lines += _FOR_AN_ADMINISTRATOR
        if found.faster is not None:
            settings = ' and '.join(self._origins(found.faster.changes))
            lines.append(
                f'Your setting {settings} needlessly costs speed. This {describe(found.faster)}:'
            )
            lines += [f'    {line}' for line in shell_lines(found.faster.changes, self.facts)]
        return lines

    def _origins(self, changes: Changes) -> list[str]:
        given = self.facts.settings
        return [f'{n}={given[n].value}, in {given[n].origin},' for n in changes if n in given]

    def _rows(self) -> list[tuple[str, str]]:
        facts, build = self.facts, self.facts.torch
        first = [self.examination.first] if self.examination is not None else []
        links = (
            f'{"NVLink" if link.has_nvlink else _known(link.path)} '
            f'(peer-to-peer {_claim(link.claims_p2p)})'
            for link in facts.links
        )
        cards = facts.cards or ()
        nccl = build.nccl and '.'.join(map(str, build.nccl))
        up = facts.interfaces and [name for name, is_up in facts.interfaces.items() if is_up]
        packages = [f'{name} {"+".join(versions)}' for name, versions in facts.packages.items()]
        rows = [
            *(('probe', f'{self.backend}: {describe(trial)}') for trial in first),
            ('cards', _with_counts(card.name for card in cards) or facts.driver_error or 'none'),
            ('links', _with_counts(links)),
            ('driver', _known(facts.driver)),
            ('torch', f'{_known(build.version)}, CUDA {_known(build.cuda)}, NCCL {_known(nccl)}'),
            ('built for', _listed(build.architectures)),
            ('memory', f'/dev/shm {_size(facts.shared_memory)}, memlock {_size(facts.memlock)}'),
            ('IOMMU', f'{_with_counts(card.iommu for card in cards) or "unknown"}; ACS unknown'),
            ('network', f'{_listed(up or None)}; InfiniBand {_listed(facts.infiniband)}'),
            (
                'settings',
                _listed([f'{n}={setting.value}' for n, setting in facts.settings.items()]),
            ),
            ('packages', _listed(packages)),
        ]
        return [row for row in rows if row[1]]


def describe(trial: Trial) -> str:
    if not trial.passed:
        verb = {WRONG: 'got wrong values', CRASHED: 'failed:'}.get(trial.outcome)
        return f'{verb or trial.outcome} {trial.detail}'
    if len(trial.cards) == 1:
        return 'passed, with no link to measure'
    rate, latency = (trial.bandwidth or 0) / 1e9, (trial.latency or 0) * 1e6
    return f'passed at {rate:.3g} GB/s, with a latency of {latency:.0f} us'


def shell_lines(changes: Changes, facts: Facts) -> list[str]:
    lines = []
    for name, value in changes.items():
        origin = facts.settings[name].origin if name in facts.settings else ENVIRONMENT
        if value is None:
            lines.append(f'unset {shlex.quote(name)}')
        else:
            note = f'  # or edit {origin}' if origin != ENVIRONMENT else ''
            lines.append(f'export {shlex.quote(name)}={shlex.quote(value)}{note}')
    return lines


def _known(value: object) -> str:
    return 'unknown' if value is None else str(value)


def _claim(claims: bool | None) -> str:
    return {None: 'unknown', True: 'claimed', False: 'not claimed'}[claims]


def _listed(items: Sequence[str] | None) -> str:
    return 'unknown' if items is None else ', '.join(at_most(items, 10, 'entries')) or 'none'


def _with_counts(items: Iterable[object]) -> str:
    return ', '.join(f'{n} x {item}' for item, n in collections.Counter(map(_known, items)).items())


def _size(size: int | None) -> str:
    return 'unknown' if size is None else 'unlimited' if size < 0 else f'{size / 2**20:.6g} MiB'


def _plain(value: object) -> object:
    """Convert ``value`` to JSON's types.

    Every field is kept, so that a bug report shows what was unknown.
    """
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if hasattr(value, '_asdict'):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value

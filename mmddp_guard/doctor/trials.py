"""Searches for working settings. Each probe has fresh processes, as NCCL reads them only once."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import tempfile
import time
from pathlib import Path
from typing import Callable, Iterator, Mapping, NamedTuple, Optional, Sequence

from mmddp_guard.children import Child
from mmddp_guard.doctor import rules
from mmddp_guard.doctor.facts import ENVIRONMENT, Facts, meant_name

PASSED, HUNG, CRASHED, WRONG, UNKNOWN = 'passed', 'hung', 'crashed', 'wrong values', 'did not start'
IMPORT_SECONDS = 120.0
# Counted from the moment that all have imported torch. NCCL takes some seconds to connect.
SECONDS = {'nccl': 30.0, 'gloo': 10.0}
_TRANSPORT_LIMITS = ('NCCL_P2P_DISABLE', 'NCCL_P2P_LEVEL', 'NCCL_SHM_DISABLE')
_WORKAROUNDS = (*_TRANSPORT_LIMITS, 'NCCL_IB_DISABLE', 'NCCL_CUMEM_HOST_ENABLE')
_LISTS = ('NCCL_ALGO', 'NCCL_PROTO')  # when empty they allow nothing, so a file's cannot be hidden
_DIAGNOSTIC_PREFIXES = ('NCCL_DEBUG', 'TORCH_NCCL_')
_MIN_SPEEDUP = 1.2

Changes = Mapping[str, Optional[str]]  # None unsets a variable


class Trial(NamedTuple):
    """Holds the result of one probe.

    ``latency`` is in seconds, and ``bandwidth`` in bytes a second.
    """

    cards: Sequence[int]
    changes: Changes
    outcome: str
    detail: str = ''
    latency: float | None = None
    bandwidth: float | None = None

    @property
    def passed(self) -> bool:
        return self.outcome == PASSED


def run(backend: str, groups: Sequence[Sequence[int]], changes: Changes) -> list[Trial]:
    """Probe each group of GPUs with ``changes`` to the environment.

    The groups share no GPU, and run at the same time.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        running = [
            _Group(backend, cards, changes, Path(folder, str(number)), stack)
            for number, cards in enumerate(groups)
        ]
        while not all([group.is_over() for group in running]):
            time.sleep(0.05)
        return [group.trial for group in running if group.trial is not None]


class _Group:
    def __init__(
        self,
        backend: str,
        cards: Sequence[int],
        changes: Changes,
        stem: Path,
        stack: contextlib.ExitStack,
    ) -> None:
        self.trial: Trial | None = None
        self._cards, self._changes, self._seconds = cards, changes, SECONDS[backend]
        self._deadline, self._has_started = time.monotonic() + IMPORT_SECONDS, False
        self._children: list[Child] = []
        for rank, card in enumerate(cards):
            child = Child(
                'doctor.probe:main',
                stem.with_name(f'{stem.name}-{rank}'),
                changes,
                store=str(stem),
                rank=rank,
                size=len(cards),
                card=card if backend == 'nccl' else None,
                seconds=IMPORT_SECONDS + 2 * self._seconds,
            )
            stack.callback(child.kill)
            self._children.append(child)

    def is_over(self) -> bool:
        if self.trial is None:
            self.trial = self._judge()
            for child in self._children if self.trial is not None else ():
                child.kill()
        return self.trial is not None

    def _result(self, outcome: str, detail: str = '', *figures: float) -> Trial:
        return Trial(self._cards, self._changes, outcome, detail, *figures)

    def _judge(self) -> Trial | None:
        # Answers first: a peer's error may only follow from a death.
        answers = [child.answer() for child in self._children]
        for child, answer in zip(self._children, answers):
            status = child.wait(0)
            if status is not None:
                how = signal.Signals(-status).name if -32 < status < 0 else f'status {status}'
                stage = child.answer().get('stage') or answer.get('stage')
                outcome = CRASHED if child.answer() else UNKNOWN
                detail = f'{how} in {stage or "the import of torch"}. {child.last_line()}'
                return self._result(outcome, detail.strip(' .'))
        for key, outcome in (('wrong', WRONG), ('error', CRASHED)):
            for answer in answers:
                if key in answer:
                    detail = 'from ' + answer[key] if key == 'wrong' else answer[key]
                    return self._result(outcome, detail)
        if all('latency' in answer for answer in answers):
            latency = max(answer['latency'] for answer in answers)
            return self._result(PASSED, '', latency, min(a['bandwidth'] for a in answers))
        if all(answers) and not self._has_started:
            self._deadline, self._has_started = time.monotonic() + self._seconds, True
        if time.monotonic() < self._deadline:
            return None
        if not self._has_started:
            return self._result(UNKNOWN, f'importing torch took over {IMPORT_SECONDS:.0f} s')
        stage = next(answer['stage'] for answer in answers if 'stage' in answer)
        return self._result(HUNG, f'for {self._seconds:.0f} s in {stage}')


RunTrials = Callable[[Sequence[Sequence[int]], Changes], 'list[Trial]']


@dataclasses.dataclass
class SearchResult:
    """Holds what the search for a cure found. ``first`` is the trial with unchanged settings.

    Attributes:
        is_erratic: the node passed when ``first`` was repeated, so a cure would prove nothing.
        cure: the smallest change that passed.
        faster: a trial on a healthy node that was faster without some of the user's settings.
        bad_cards, bad_pairs: those that failed by themselves, while others did not.
    """

    first: Trial
    trials: list[Trial]
    is_erratic: bool = False
    cure: Trial | None = None
    faster: Trial | None = None
    bad_cards: list[int] = dataclasses.field(default_factory=list)
    bad_pairs: list[Sequence[int]] = dataclasses.field(default_factory=list)


def remedies(facts: Facts, backend: str, one_node: bool = True) -> list[Changes]:
    """Return the changes of settings to try, from the least costly to the most.

    An interface that serves one node may not serve two.
    """
    found: list[Changes] = []
    if rules.is_read('NCCL_CUMEM_HOST_ENABLE', facts.torch.nccl):
        found.append({'NCCL_CUMEM_HOST_ENABLE': '0'})
    names = dict.fromkeys(filter(None, [facts.default_interface, 'lo'])) if one_node else {}
    found += [{f'{backend.upper()}_SOCKET_IFNAME': name} for name in names]
    if facts.infiniband is None or facts.infiniband:
        found.append({'NCCL_IB_DISABLE': '1'})
    if facts.has_nvlink:
        found.append({'NCCL_P2P_LEVEL': 'NVL'})
    found += [{'NCCL_P2P_DISABLE': '1'}, {'NCCL_SHM_DISABLE': '1'}]
    return [r for r in found if any(facts.setting(name) != value for name, value in r.items())]


def without(facts: Facts, names: Sequence[str]) -> Changes:
    """Return the changes that remove the settings ``names``.

    An empty variable hides the line in ``nccl.conf``, and counts as unset.
    """
    return {name: None if facts.settings[name].origin == ENVIRONMENT else '' for name in names}


def _removable(facts: Facts) -> list[str]:
    return [
        name
        for name, setting in facts.settings.items()
        if name == meant_name(name)
        and not name.startswith(_DIAGNOSTIC_PREFIXES)
        and (setting.origin == ENVIRONMENT or name not in _LISTS)
    ]


def rounds_of_pairs(cards: Sequence[int]) -> Iterator[list[Sequence[int]]]:
    """Yield rounds that have every pair once, with no GPU twice in a round (round robin)."""
    order: list[int | None] = [*cards, *[None] * (len(cards) % 2)]
    for _ in order[1:]:
        pairs = zip(order[: len(order) // 2], reversed(order))
        yield [sorted((a, b)) for a, b in pairs if a is not None and b is not None]
        order.insert(1, order.pop())


class CureSearch:
    def __init__(self, facts: Facts, backend: str, size: int, run: RunTrials) -> None:
        self._facts, self._backend, self._run = facts, backend, run
        self._cards = list(range(size))
        self._trials: list[Trial] = []

    def examine(self) -> SearchResult:
        found = SearchResult(self._try({}), self._trials)
        if found.first.passed:
            found.faster = self._find_faster(found.first)
        elif self._fails_again(found):
            self._isolate(found)
            if found.bad_cards:
                rest = self._try({}, [card for card in self._cards if card not in found.bad_cards])
                found.cure = rest if rest.passed else None
            found.cure = found.cure or self._find_cure(remedies(self._facts, self._backend), True)
        return found

    def examine_for_a_job(self, one_node: bool) -> SearchResult:
        """Probe the node, and search for added settings that cure it.

        Only additions count, since a user's own setting is never overridden.
        """
        found = SearchResult(self._try({}), self._trials)
        if not found.first.passed and self._fails_again(found):
            options = remedies(self._facts, self._backend, one_node)
            free = [remedy for remedy in options if self._facts.settings.keys().isdisjoint(remedy)]
            found.cure = self._find_cure(free, False)
        return found

    def _fails_again(self, found: SearchResult) -> bool:
        if found.first.outcome == UNKNOWN:
            return False
        found.is_erratic = self._try_each([self._cards], {})[0].passed
        return not found.is_erratic

    def _try(self, changes: Changes, cards: Sequence[int] | None = None) -> Trial:
        cards = self._cards if cards is None else cards
        known = (t for t in self._trials if (t.changes, list(t.cards)) == (changes, list(cards)))
        return next(known, None) or self._try_each([cards], changes)[0]

    def _try_each(self, groups: Sequence[Sequence[int]], changes: Changes) -> list[Trial]:
        trials = self._run(groups, changes)
        self._trials += trials
        return trials

    def _isolate(self, found: SearchResult) -> None:
        if len(self._cards) < 2:
            return
        failed = [
            t.cards[0] for t in self._try_each([[c] for c in self._cards], {}) if not t.passed
        ]
        if failed:
            found.bad_cards = failed if len(failed) < len(self._cards) else []
            return
        if len(self._cards) == 2:
            found.bad_pairs = [self._cards]
            return
        for number, pairs in enumerate(rounds_of_pairs(self._cards), 1):
            found.bad_pairs += [t.cards for t in self._try_each(pairs, {}) if not t.passed]
            if found.bad_pairs and number >= 3:  # each round may last until the timeout
                break

    def _find_cure(self, options: Sequence[Changes], may_remove: bool) -> Trial | None:
        removable = _removable(self._facts) if may_remove else []
        mild = without(self._facts, [name for name in removable if name not in _WORKAROUNDS])
        removals = [mild, without(self._facts, removable)]
        everything = {name: value for remedy in options for name, value in remedy.items()}
        combined = [everything, *({**removal, **everything} for removal in removals)]
        for changes in filter(None, [*removals, *options, *combined]):
            if self._try(changes).passed:
                return self._minimize(changes)
        return None

    def _minimize(self, changes: Changes) -> Trial:
        """Leave out each change that the cure does not need, and return the trial of the rest.

        The most costly is the first to be left out.
        """
        for name in reversed(list(changes)):
            fewer = {other: value for other, value in changes.items() if other != name}
            if self._try(fewer).passed:
                changes = fewer
        return self._try(changes)

    def _find_faster(self, first: Trial) -> Trial | None:
        facts = self._facts
        names = [name for name in _TRANSPORT_LIMITS if facts.setting(name) not in ('', '0')]
        # On these GPUs P2P is known to fail, and trying it could hang the driver.
        if not names or len(self._cards) < 2 or any(rules.claims_false_p2p(facts)):
            return None
        for group in [names, *([name] for name in names)]:
            trial = self._try(without(facts, group))
            if trial.passed:
                is_faster = (trial.bandwidth or 0) >= _MIN_SPEEDUP * (first.bandwidth or 0)
                return trial if is_faster else None
        return None

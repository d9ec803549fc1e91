"""Warns if the workers of the training loader draw the same random numbers again."""

from __future__ import annotations

from typing import Iterator, Mapping

from torch.utils.data import IterableDataset

from mmddp_guard.checks.base import Check, CheckContext
from mmddp_guard.samples import is_a
from mmddp_guard.step.batches import Forward
from mmddp_guard.step.listener import Advice, Result, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.tracing import workers
from mmddp_guard.wording import indented

_MOST_EPOCHS, _MOST_STEPS = 3, 64
_Generators = Mapping[int, Mapping[str, int]]  # by worker, a checksum of each one's first state


class WorkerSeedCheck(Check):
    """Asks the workers in the first epochs which generators they use, and how those were seeded.

    The rank never waits for an answer.
    """

    lost = 'workers that repeat their random numbers go unmentioned'

    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self._dataset = self._epochs = self._steps = 0
        self._workers: workers.Workers | None = None
        self._earlier: _Generators = {}
        self._is_a_stream = False

    def on_forward(self, step: StepRecord, first: Forward | None) -> Results:
        epoch = first and first.epoch
        if not epoch or epoch.steps > 1 or self._epochs >= _MOST_EPOCHS:
            return None
        found = workers.loading(epoch.loader.dataset)
        if found is not None and found is not self._workers:  # persistent ones draw on
            is_same_data = self._dataset == id(epoch.loader.dataset)
            self._earlier = self._workers.generators() if self._workers and is_same_data else {}
            self._dataset, self._workers = id(epoch.loader.dataset), found
            self._epochs, self._steps = self._epochs + 1, 0
            self._is_a_stream = is_a(epoch.loader.dataset, IterableDataset)
            found.ask_for_generators()
        return None

    def end_step(self, step: StepRecord) -> Iterator[Result]:
        self._steps += 1
        if self._workers is None or self._steps > _MOST_STEPS:
            return
        now = self._workers.generators()
        repeated = {n for w in now for n, _ in now[w].items() & self._earlier.get(w, {}).items()}
        shared = {name for name, _ in now.get(0, {}).items() & now.get(1, {}).items()}
        if shared and not self._is_a_stream:  # whose workers may shuffle alike, and then slice
            yield _advice(
                f'all draw the same numbers from {" and ".join(sorted(shared))}',
                'They start from one state, so their samples get the same augmentations.',
                'in worker_init_fn, seed it with torch.utils.data.get_worker_info().seed % 2**32.',
            )
        elif repeated:
            yield _advice(
                f'draw the same numbers from {" and ".join(sorted(repeated))} in every epoch',
                'Each epoch starts new workers with the same seeds, so the augmentations repeat.',
                'give the training loader persistent_workers=True. In an OpenMMLab config, that '
                'goes into train_dataloader, or under MMCV 1.x into data.',
            )


def _advice(what: str, cause: str, fix: str) -> Advice:
    lines = [f"mmddp_guard: the data loader's workers {what}.", cause, f'Fix: {fix}']
    return Advice(indented(lines), 'worker seeds')

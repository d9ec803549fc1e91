"""Runs each batch and fills in the report. It patches its process and never undoes that."""

from __future__ import annotations

import contextlib
import gc
import os
import re
from typing import Callable, Sequence

import torch

from mmddp_guard.check import compare, data, models, report, scaling
from mmddp_guard.check.compare import Outcome
from mmddp_guard.check.models import CannotCheck, Loaded, ModelUnderTest
from mmddp_guard.check.report import Report
from mmddp_guard.check.trial import BatchRun, SimulatedPeer
from mmddp_guard.comm.rendezvous import loopback_interface
from mmddp_guard.diagnosis import drops, places
from mmddp_guard.hosts import configs
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import Failure

_NEEDS_A_GPU = re.compile(
    r'implementation for device|not implemented on CPU|not compiled with (CUDA|GPU)|NotImplemented'
    r'|must be a CUDA|no NVIDIA driver|No CUDA GPUs|CUDA.{0,20}(backend|support|available)'
)
NO_CPU_BUILD = 'an op has no CPU build'
# Called with the report so far, and the batch that is about to run, unless all have.
Progress = Callable[[Report, 'str | None'], None]


def examine(path: str, settings: Sequence[str], device: str, progress: Progress) -> Report:
    found = report.new(path)
    try:
        loaded = models.load(path, settings)
        _Examination(loaded, device, found, progress).run()
    except CannotCheck as error:
        return report.conclude(found, str(error))
    return report.conclude(found)


def _refuse_download(*_: object, **__: object) -> None:
    raise OSError('check downloads nothing')


class _Examination:
    def __init__(self, loaded: Loaded, device: str, found: Report, progress: Progress) -> None:
        self._loaded, self._device, self._found, self._progress = loaded, device, found, progress
        config = loaded.config
        found['pure_python'] = loaded.is_pure_python
        try:
            found['guarded'] = configs.is_guarded(config)
            found['setup'] = configs.find_mistakes(
                config, loaded.bases, loaded.is_imported, loaded.is_mmcv1, loaded.is_pure_python
            )
            self._targets = data.targets_of(config)
            is_segmentation = not self._targets.boxes
            self._chances = data.chances(config, loaded.is_mmcv1, is_segmentation)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = (
                f'{found["config"]} has a setting of the wrong type: {models.first_line(error)}'
            )
            raise CannotCheck(reason) from None
        os.environ.update({'HF_HUB_OFFLINE': '1', **loopback_interface()})
        torch.set_flush_denormal(True)  # random weights give many of them, which are very slow
        patches = Patches()
        patches.wrap(torch.hub, 'download_url_to_file', _refuse_download)
        self._peer = SimulatedPeer(patches)

    def run(self) -> None:
        loaded, found = self._loaded, self._found
        tested, ordinary = self._run_ordinary()
        wrapper = None if loaded.is_mmcv1 else loaded.config.get('model_wrapper_cfg')
        finds_unused = (loaded.config if wrapper is None else wrapper).get('find_unused_parameters')
        stock = compare.Stock(loaded.is_mmcv1, bool(finds_unused))
        report.add(found, data.ORDINARY, list(compare.notes_on(ordinary, stock)))
        found['data'] = {batch: chance._asdict() for batch, chance in self._chances.items()}
        for batch in list(data.BATCHES)[1:]:
            odd = self._run_on(tested, batch, ordinary)
            if odd.failure is not None and _is_machine_limit(odd.failure):
                raise CannotCheck(_reason(odd.failure, batch))
            report.add(found, batch, compare.differences(ordinary, odd, stock))
        if tested.has_unreachable_step:
            raise CannotCheck("check ran the model's loss, but cannot run its own train_step.")
        self._progress(report.conclude(found), None)  # the answer stands if the rest crashes
        with contextlib.suppress(Exception):  # a model may refuse a batch of one image
            found['gradient_gap'], notes = scaling.compare(tested, self._peer)
            report.add(found, data.ORDINARY, notes)

    def _run_ordinary(self) -> tuple[ModelUnderTest, Outcome]:
        failures: list[Failure] = []
        for side in models.sides_to_try(self._loaded.config, self._targets):
            self._found.update(device=self._device.replace('cuda', 'gpu'), image_size=side)
            self._progress(self._found, data.ORDINARY)
            try:
                tested = ModelUnderTest(self._loaded, self._targets, side, self._device)
            except Exception as error:
                raise CannotCheck(
                    f'the model cannot be built: {models.first_line(error)}'
                ) from None
            outcome = self._run_on(tested, data.ORDINARY, None)
            if outcome.failure is None and not outcome.has_graph:
                raise CannotCheck('the model gives no loss with a graph on an ordinary batch.')
            if outcome.failure is None:
                return tested, outcome
            failures.append(outcome.failure)
            lacks_a_field = outcome.failure.type_name in ('AttributeError', 'KeyError')
            if _is_machine_limit(outcome.failure) or lacks_a_field:
                break
        raise CannotCheck(_reason(failures[-1], data.ORDINARY))

    def _run_on(self, tested: ModelUnderTest, batch: str, ordinary: Outcome | None) -> Outcome:
        self._progress(self._found, batch)
        self._peer.begin(is_ordinary=ordinary is None)
        gc.collect()  # hooks keep the last batch's model and gradients in a cycle
        model = tested.fresh_model()
        return BatchRun(model).run(
            lambda: tested.losses(model, data.images_of(batch)),
            lambda losses: tested.custom_total(model, losses),
            ordinary,
        )


def _is_machine_limit(failure: Failure) -> bool:
    return drops.cause_of(failure).kind == drops.MEMORY or _needs_a_gpu(failure)


def _needs_a_gpu(failure: Failure) -> bool:
    return bool(_NEEDS_A_GPU.search(failure.headline)) and (
        'NotImplemented' not in failure.headline or '/ops/' in failure.traceback
    )


def _reason(failure: Failure, batch: str) -> str:
    where = ''.join(f' {line}' for line in places.describe_site(failure.site)[:1])
    if _needs_a_gpu(failure):
        return f'{NO_CPU_BUILD}, so this needs a GPU: {failure.headline}{where}'
    return f'on {data.DESCRIPTIONS[batch]} the model raises {failure.headline}{where}'

"""What the adapters for MMEngine's and MMCV 1.x's runners share."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import threading
import traceback
from typing import Any, Callable, Iterable, Mapping, Sequence, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmddp_guard import backend, samples
from mmddp_guard.backend import archive
from mmddp_guard.errors import failsafe
from mmddp_guard.host import Host
from mmddp_guard.hosts import configs, results
from mmddp_guard.hosts.checkpoints import Runner, RunnerCheckpoints
from mmddp_guard.hosts.parser import LossParser
from mmddp_guard.hosts.resume.base import length_of
from mmddp_guard.hosts.script import fallback
from mmddp_guard.options import OPTION_NAMES, Options, merge_options, refuse_unknown
from mmddp_guard.patching import Original
from mmddp_guard.records.schema import CONFIG_FILE

_IGNORED_PIXEL = 255

_Self = TypeVar('_Self', bound='RunnerHost')

# Not an attribute of the model, which must stay free to be copied and pickled.
_hosts: list[RunnerHost] = []


class RunnerHost(Host):
    """Holds a guard and its parser on one model, which the hook and the wrapper share.

    Args:
        runner: None if the wrapper is used without one.
    """

    parser_type: type[LossParser]
    checkpoints_type: Callable[[Runner], RunnerCheckpoints]

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        work_dir: str | None,
        logger: logging.Logger,
        options: Mapping[str, object],
        runner: Runner | None = None,
        front_end: str = configs.WRAPPER,
    ) -> None:
        self.model, self.runner, self.front_end = model, runner, front_end
        self.checkpoints = None if runner is None else type(self).checkpoints_type(runner)
        super().__init__(model, optimizer, work_dir, logger, options, self.checkpoints)
        self._thread = threading.get_ident()
        self.parser = self.parser_type(self.guard)
        compiled = backend.is_compiled(vars(model).get('train_step'))
        self.parser.install(_unwrapped(model), self.patches, compiled)
        _hosts.append(self)
        results.follow_collection(self.patches, self.gather, logger)
        if runner is not None and self.checkpoints is not None and self.checkpoints.keeper:
            self.guard.steps = runner.iter
            self.checkpoints.resume.follow(self, self.checkpoints.keeper, _unwrapped(model))
            self.checkpoints.resume.start()

    @classmethod
    def missing_names(cls, runner: Runner) -> list[str]:
        """Return the names that this host needs, and this version of the framework lacks."""
        raise NotImplementedError

    @classmethod
    def of(cls: type[_Self], model: object) -> _Self | None:
        return next((a for a in _hosts if a.model is model and isinstance(a, cls)), None)

    @property
    def has_failed(self) -> bool:
        """Return whether an error has ended its runner's training, of which no hook is told."""
        if self.runner is None:
            return False
        frames = traceback.walk_stack(sys._current_frames().get(self._thread) or sys._getframe())
        runs = (frame for frame, _ in frames if frame.f_code.co_name in ('train', 'run'))
        return not any(frame.f_locals.get('self') is self.runner for frame in runs)

    def samples_of(self, batch: object) -> tuple[list[str], list[bool | None]]:
        return images_of(batch)

    @failsafe('an emergency checkpoint may resume at the wrong place')
    def note_position(self, epoch: int | None, index: int, last: bool) -> None:
        checkpoints = self.checkpoints
        if checkpoints is not None:
            checkpoints.note_step(self.last_step_updated, index == 0, self.can_drop)
            checkpoints.resume.note_step(index)
            if last and epoch is not None:
                checkpoints.epoch_end = self.guard.steps, epoch

    def compare_before_saving(self, hooks: Iterable[object], stock: type) -> None:
        """Compare the ranks' weights before a checkpoint hook saves.

        This is only for hooks that every rank is known to run. Else a rank would wait in vain.
        """
        calls = ('after_train_iter', 'after_train_epoch', 'after_val_epoch')
        usual = [
            hook
            for hook in hooks
            if isinstance(hook, stock)
            and all(getattr(type(hook), name) is getattr(stock, name) for name in calls)
        ]
        plans = [[getattr(hook, key, None) for key in ('interval', 'by_epoch')] for hook in usual]
        if not (len(set(self.gather('savers', repr(plans)).values())) == 1 and usual):
            return
        for hook in usual:
            self.patches.wrap(hook, '_save_checkpoint', functools.partial(self._save, hook))
            if getattr(hook, 'save_best', None):
                # It also writes the latest regular checkpoint again.
                save = functools.partial(self._compare_and_save, hook)
                self.patches.wrap(hook, '_save_best_checkpoint', save)
        if self.checkpoints is not None:
            self.checkpoints.is_compared = True

    def _save(self, hook: object, run: Original, *args: object, **kwargs: object) -> None:
        if self.checkpoints and not self.checkpoints.resume.would_overwrite_source(hook):
            self._compare_and_save(hook, run, *args, **kwargs)

    def _compare_and_save(self, hook: object, run: Original, *args: object, **kw: object) -> None:
        assert self.checkpoints is not None
        with self.checkpoints.resume.regular_save(hook):
            self.guard.check_weights()
            self.checkpoints.has_nonfinite_buffers = not self.has_finite_buffers
            run(*args, **kw)

    def discard(self) -> None:
        """Release the guard unchecked: what is wrong with its model must not stop the next run."""
        _hosts.remove(self)
        self.patches.undo()
        self.guard.release()

    def close(self) -> None:
        if self in _hosts:
            _hosts.remove(self)
            super().close()


def is_training() -> bool:
    """Return whether a runner of this process is training under the guard."""
    return any(not host.has_failed for host in _hosts)


class GuardHook:
    """Holds what the hooks of both generations share.

    Of several in one runner, only the first acts.
    """

    host_type: type[RunnerHost]

    def __init__(self, **options: object) -> None:
        Options.checked(options)
        self.options, self._front_end = options, configs.HOOK
        self._host: RunnerHost | None = None
        self._script: fallback.PlainScript | None = None

    @classmethod
    def for_config(cls, options: Mapping[str, object]) -> GuardHook:
        """Return the hook for a config that turns the guard on without naming a hook."""
        hook = cls(**options)
        hook._front_end = CONFIG_FILE
        return hook

    def attach(
        self, runner: Runner, optimizer: Optimizer, configured: Mapping[str, object]
    ) -> None:
        hooks = [hook for hook in runner.hooks if isinstance(hook, GuardHook)]
        if hooks[0] is not self:
            return
        options = merge_options(configured, vars(runner.model).get('guard_options', {}))
        for hook in hooks:
            options = merge_options(hook.options, options)
        for earlier in list(_hosts):
            if earlier.has_failed:
                earlier.discard()
            elif earlier.model is runner.model:
                earlier.close()
        settings = runner.work_dir, runner.logger, options
        missing = self.host_type.missing_names(runner)
        if missing:
            fallback.announce(runner.logger, 'OpenMMLab', missing)
            self._script = fallback.PlainScript(runner.model, [optimizer], *settings)
        else:
            self._host = self.host_type(runner.model, optimizer, *settings, runner, self._front_end)

    def begin_step(
        self, epoch: int | None, index: int, batch: object = None, loader: object = None
    ) -> None:
        """Begin the guard's step.

        ``epoch`` is None in a run by iterations. It and ``index`` count from 0, and the logs from
        1.
        """
        if self._host is not None:
            detail = '' if epoch is None else f'epoch {epoch + 1}, iteration {index + 1}'
            last = epoch is not None and index + 1 == length_of(loader)
            self._host.begin_step(detail, batch, last)
            self._host.note_position(epoch, index, last)

    def end_step(self) -> None:
        if self._host is not None:
            self._host.end_step()

    def scalars(self) -> dict[str, float]:
        return {} if self._host is None else self._host.guard.scalars()

    def detach(self) -> None:
        host, self._host, self._script = self._host or self._script, None, None
        if host is not None:
            host.close()


def split_wrapper_arguments(
    arguments: Mapping[str, object], *extra_names: str
) -> tuple[dict[str, object], dict[str, object]]:
    """Split a wrapper's keyword arguments into the guard's options, checked, and DDP's own."""
    ddp_names = list(inspect.signature(DistributedDataParallel.__init__).parameters)[1:]
    refuse_unknown(arguments, [*OPTION_NAMES, *ddp_names, *extra_names])
    options = {name: value for name, value in arguments.items() if name in OPTION_NAMES}
    Options.checked(options)
    return options, {name: value for name, value in arguments.items() if name not in options}


def _unwrapped(model: Any) -> nn.Module:
    """Return the model that has the parser.

    DeepSpeed's wrapper keeps its engine under ``model``.
    """
    if not isinstance(model, nn.Module):
        model = model.model
    while isinstance(model._modules.get('module'), nn.Module) and not any(
        hasattr(type(model), name) for name in ('parse_losses', '_parse_losses')
    ):
        model = model.module
    return model  # type: ignore[no-any-return]


def images_of(batch: Any) -> tuple[list[str], list[bool | None]]:
    """Return the paths of a batch's images, and whether each has ground truth.

    Both are empty for a batch of a shape that is not known. This never raises, and never touches a
    GPU.
    """
    fields = samples.fields_of(batch)
    try:
        given = fields.get('data_samples')
        found = _of_metas(fields) if given is None else _of_samples(given)
    except Exception:
        return [], []
    return [str(path) for path, _ in found], [truth for _, truth in found]


def _of_samples(given: object) -> list[tuple[object, bool | None]]:
    branches = samples.fields_of(given).values() or [given]  # a semi-supervised batch has several
    found: list[tuple[object, bool | None]] = []
    for sample in (sample for branch in branches for sample in samples.items_of(branch)):
        if not archive.is_framework_data(type(sample)):
            found += samples.images_in(sample)
            continue
        truth = None
        if 'gt_instances' in sample:
            truth = len(sample.gt_instances) > 0
        elif 'gt_sem_seg' in sample:
            pixels = sample.gt_sem_seg
            truth = _has_labels(pixels.data if 'data' in pixels else pixels.sem_seg)
        found.append((sample.get('img_path') or f'image {sample.get("img_id", "?")}', truth))
    return found


def _of_metas(batch: Mapping[str, object]) -> list[tuple[object, bool | None]]:
    metas = map(samples.fields_of, _unpacked(batch['img_metas']))
    paths = [meta.get('filename') or 'image ?' for meta in metas]
    truths: Sequence[bool | None] = [None] * len(paths)
    if 'gt_bboxes' in batch:
        truths = [len(boxes) > 0 for boxes in _unpacked(batch['gt_bboxes'])]
    elif 'gt_semantic_seg' in batch:
        truths = [_has_labels(pixels) for pixels in _unpacked(batch['gt_semantic_seg'])]
    return list(zip(paths, truths))


def _unpacked(value: Any) -> Sequence[Any]:
    """Return a batch's field as a list with an entry for each sample.

    A ``DataContainer`` holds one part for each GPU of the process.
    """
    if type(value).__name__ == 'DataContainer':
        return [item for part in value.data for item in part]
    return list(value) if type(value) is Tensor else samples.items_of(value)


def _has_labels(pixels: Tensor) -> bool | None:
    if backend.is_on_device(pixels):
        return None
    # A coarse grid nearly always settles it, at a fraction of the cost.
    return any(bool((part != _IGNORED_PIXEL).any()) for part in (pixels[..., ::32, ::32], pixels))

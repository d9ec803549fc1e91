"""``Guard``: the one object that every front end drives."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
import weakref
from typing import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmddp_guard.errors import GuardError
from mmddp_guard.options import Options
from mmddp_guard.step import loss_values
from mmddp_guard.step.connect import HostSettings, Setup
from mmddp_guard.step.controller import StepController
from mmddp_guard.step.loss_values import TOTAL, Value

_guarded_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Guard:
    """Keeps a DDP job's gradients and logs exact, or stops it with a verdict.

    Every rank creates one, at the same point of the program::

        guard = Guard(ddp_model, optimizer, work_dir='out')
        for batch in loader:
            with guard.step():
                loss, log_vars = guard.parse_losses(ddp_model(batch))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        guard.close()

    Args:
        model: A ``DistributedDataParallel``, or any module in a single process.
        optimizer: The optimizer that updates it.
        work_dir: The job's output folder. An emergency checkpoint goes there, and journals and
            verdicts in its ``mmddp_guard``.
        logger: Where repairs are reported. Its files get the verdict too.
        host: For the adapters in ``mmddp_guard.hosts``.
        **options: See :class:`mmddp_guard.options.Options`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        *,
        logger: logging.Logger | None = None,
        host: HostSettings | None = None,
        **options: object,
    ) -> None:
        self.options = Options.checked(options)
        _check_arguments(model, optimizer, work_dir)
        self.model, self.optimizer, self.work_dir = model, optimizer, work_dir
        folder = None if work_dir is None else os.path.abspath(work_dir)
        logger = logger or logging.getLogger('mmddp_guard')
        setup = Setup(self.options, host or HostSettings(), folder, logger)
        self.controller = StepController(model, optimizer, setup)
        self.rank, self._progress = self.controller.rank, self.controller.progress
        self._is_closed = False
        _guarded_models.add(model)
        atexit.register(self.release, at_exit=True)

    @property
    def device(self) -> torch.device:
        """Where placeholder losses are made."""
        parameter = next(iter(getattr(self.model, 'parameters', tuple)()), None)
        return torch.device('cpu') if parameter is None else parameter.device

    @property
    def steps(self) -> int:
        """The number of the latest step, counted from 1. Set it after resuming."""
        return self._progress.steps

    @steps.setter
    def steps(self, number: int) -> None:
        self._progress.steps = number

    def scalars(self) -> dict[str, float]:
        """For a logger: the steps repaired and dropped so far, and the wait since the last call.

        The wait is this rank's, in seconds a step.
        """
        return self.controller.report.scalars(self.controller.trace.recorder)

    @property
    def in_step(self) -> bool:
        return self._progress.in_step

    @property
    def dropped(self) -> bool:
        """Whether the latest step was dropped, by itself or with its accumulation window."""
        return self.controller.skipper.is_void

    @contextlib.contextmanager
    def step(self, detail: str = '', batch: object = None) -> Iterator[None]:
        """Enclose one batch's forward, backward and update, also under ``no_sync()``.

        With ``on_bad_step='skip'``, the block of a bad step ends early and quietly on every rank.

        Args:
            detail: Added to the step's number in messages, such as "epoch 3, iteration 412".
            batch: What a replay of this step is given. By default, the arguments of its forward.
        """
        self._require_open()
        if self.in_step:
            raise GuardError('guard.step() was entered inside another step. Use one per batch.')
        with self.controller.step(detail):
            if batch is not None:
                self.controller.batches.keep_given(batch)
                del batch
            yield

    def check_weights(self) -> None:
        """Stop the job unless the weights are finite, and equal on all ranks.

        Every rank must call it, best before a checkpoint is saved. The hooks do this for you.
        """
        self._require_open()
        self.controller.check_weights()

    def note_images(
        self,
        paths: Iterable[object],
        has_ground_truth: Iterable[object] | None = None,
        last: bool = False,
    ) -> None:
        """Say what is in the open step's batch, for a verdict to name. The hooks do this for you.

        Args:
            paths: One for each image.
            has_ground_truth: For each image, whether it has any.
            last: This is the last batch of this rank's epoch.
        """
        if not self.in_step:
            raise GuardError('call note_images() inside `with guard.step()`.')
        names = [
            str(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)
        ]
        truths = [None] * len(names) if has_ground_truth is None else list(has_ground_truth)
        if len(truths) != len(names):
            raise ValueError(
                f'mmddp_guard: {len(names)} paths, but {len(truths)} of has_ground_truth.'
            )
        images = [(n, None if t is None else bool(t)) for n, t in zip(names, truths)]
        self.controller.batches.name(images, last)

    def parse_losses(self, losses: Mapping[str, object] | None) -> tuple[Tensor, dict[str, float]]:
        """Return this rank's total loss, and the values to log. Every rank must call it.

        Args:
            losses: Tensors, numbers, ``None``, or lists or tuples of those, by key. The keys may
                differ between ranks and between steps.

        Returns:
            The sum of the means under the keys that contain ``loss``, on which ``backward()``
            always works; and each key's mean over the ranks that have it, with the mean of all
            totals under ``loss``. That dict waits for the other ranks when it is first read.
        """
        means = loss_values.means_by_key(losses, self.rank)
        total = loss_values.total_of(means)
        means.pop(TOTAL, None)
        return self.take_total(total, means)

    # The hosts use the next four where a framework or a user's own code does part of the parsing.

    def take_total(
        self, total: Value, means: Mapping[str, Value]
    ) -> tuple[Tensor, dict[str, float]]:
        """As ``parse_losses``, for a total that has been summed already."""
        lacks_graph = torch.is_grad_enabled() and not getattr(total, 'requires_grad', False)
        log_vars = self.average({**means, TOTAL: total}, lacks_graph)
        self.controller.finite.drop_own()
        return self._adopt(total), log_vars

    def average(self, values: Mapping[str, Value], lacks_graph: bool = False) -> dict[str, float]:
        """The mean of each scalar over the ranks that have it. Every rank must call it."""
        self._require_open()
        return self.controller.on_losses(values, lacks_graph)

    def gather_keys(self, keys: Sequence[str]) -> dict[int, tuple[str, ...]]:
        """Every rank's keys. Every rank must call it."""
        self._require_open()
        return self.controller.gather_keys(tuple(keys))

    def adopt_total(self, total: Value, parts: Mapping[str, Value] | None = None) -> Tensor:
        """Make this the step's loss: its ``backward()`` works and completes the reduction.

        Args:
            parts: By key, for a verdict to name the one that is not finite.
        """
        if self.in_step:
            self.controller.finite.note_own({**(parts or {}), TOTAL: total})
        return self._adopt(total)

    def _adopt(self, total: Value) -> Tensor:
        tensor = loss_values.differentiable(total, self.device)
        repair = self.controller.repair
        if self.controller.obstacle is None and self.controller.fsdp is None:
            if repair is not None:
                repair.note_total(tensor)
        elif tensor.requires_grad and not getattr(total, 'requires_grad', False):
            tensor.register_hook(self._refuse_empty_backward)
        return tensor

    def _refuse_empty_backward(self, _: Tensor) -> None:
        obstacle = self.controller.obstacle
        reason = f'gradient repair is off with {obstacle}' if obstacle else 'FSDP2 needs one'
        raise GuardError(
            f'rank {self.rank} has no loss with a graph, and {reason}. The other ranks would wait '
            'for its gradients. Return a loss that depends on the outputs on every batch, such as '
            'output.sum() * 0.'
        )

    def close(self) -> None:
        """Log the count of repairs and undo every patch. A new ``Guard`` may follow."""
        try:
            # While an exception unwinds, the peers may be blocked for good: do not wait for them.
            if not self._is_closed and sys.exc_info()[0] is None:
                self.controller.finish_run()
        finally:
            self.release()

    def release(self, at_exit: bool = False) -> None:
        """``close()`` without its checks. It waits for no peer without a limit."""
        if not self._is_closed:
            self._is_closed = True
            atexit.unregister(self.release)
            _guarded_models.discard(self.model)
            self.controller.close(at_exit)

    def _require_open(self) -> None:
        if self._is_closed:
            raise GuardError('this Guard is closed. Create a new one.')
        self.controller.catch_up()


def _check_arguments(model: object, optimizer: object, work_dir: object) -> None:
    # MMEngine's DeepSpeed wrapper holds a module but is none.
    if not (isinstance(model, nn.Module) or hasattr(model, 'train_step')):
        raise TypeError(f'mmddp_guard: model must be a torch module, not {type(model).__name__}.')
    if not (optimizer is None or hasattr(optimizer, 'step')):
        raise TypeError(
            f'mmddp_guard: optimizer must be an optimizer, not {type(optimizer).__name__}.'
        )
    if not (work_dir is None or isinstance(work_dir, (str, os.PathLike))):
        raise TypeError(f'mmddp_guard: work_dir must be a path, not {type(work_dir).__name__}.')
    if model in _guarded_models:
        raise GuardError('this model has a Guard already. Use that one, or close() it first.')

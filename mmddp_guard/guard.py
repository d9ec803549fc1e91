"""``Guard``: the one object that every front end drives."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
import weakref
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mmddp_guard import loss_values
from mmddp_guard.assembly import Assembly
from mmddp_guard.backend.events import GraphCapture
from mmddp_guard.checkpoint.format import CheckpointFormat
from mmddp_guard.checkpoint.restart import find_restart as find_restart
from mmddp_guard.errors import GuardError
from mmddp_guard.loss_keys import MissingLossKey
from mmddp_guard.loss_values import TOTAL, Value
from mmddp_guard.options import Options
from mmddp_guard.records import jobs
from mmddp_guard.step.connect import HostSettings, Setup
from mmddp_guard.step.listener import Listener
from mmddp_guard.step.log_vars import LogVars

_guarded_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Hosting(NamedTuple):
    """What a ``Host`` tells its guard."""

    settings: HostSettings = HostSettings()
    checkpoint_format: CheckpointFormat | None = None
    listeners: Sequence[Listener] = ()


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
        optimizer: The optimizer that updates it. Any other that its gradients feed is found too.
        work_dir: The job's output folder. An emergency checkpoint goes there, and journals and
            verdicts in its ``mmddp_guard``.
        logger: Where repairs are reported. Its files get the verdict too.
        host: For ``Host``, the base class of the framework adapters.
        **options: See :class:`mmddp_guard.options.Options`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        *,
        logger: logging.Logger | None = None,
        host: Hosting | None = None,
        **options: object,
    ) -> None:
        self.options = Options.checked(options)
        _check_arguments(model, optimizer, work_dir)
        self.model, self.optimizer, self.work_dir = model, optimizer, work_dir
        folder = None if work_dir is None else os.path.abspath(work_dir)
        logger = logger or logging.getLogger('mmddp_guard')
        host = host or Hosting()
        setup = Setup(self.options, host.settings, folder, logger)
        self._parts = Assembly(model, optimizer, setup, host.checkpoint_format, host.listeners)
        self._controller, self._context = self._parts.controller, self._parts.context
        self.rank = self._context.channel.rank
        self._is_closed, self._missing_key = False, MissingLossKey()
        _guarded_models.add(model)
        atexit.register(self._close_at_exit, os.getpid())

    @property
    def device(self) -> torch.device:
        """The device on which placeholder losses are made."""
        parameter = next(iter(getattr(self.model, 'parameters', tuple)()), None)
        return torch.device('cpu') if parameter is None else parameter.device

    @property
    def steps(self) -> int:
        """The number of the latest step, counted from 1. Set it after resuming."""
        return self._controller.record.number

    @steps.setter
    def steps(self, number: int) -> None:
        self._controller.amend(number=number)
        if number and not self._controller.record.run:
            self._context.trace.note_resumed(number)

    def scalars(self) -> dict[str, float]:
        """Return for a logger the steps repaired and dropped so far, and the wait since last time.

        The wait is this rank's, in seconds a step.
        """
        return self._context.reporter.scalars(self._context.trace.recorder)

    @property
    def in_step(self) -> bool:
        return self._controller.record.is_open

    @property
    def dropped(self) -> bool:
        """Whether the latest step was dropped, by itself or with its accumulation window."""
        return self._controller.record.is_dropped

    @contextlib.contextmanager
    def step(self, detail: str = '', batch: object = None) -> Iterator[None]:
        """Enclose one batch's forward, backward and update, also under ``no_sync()``.

        With ``on_bad_step='skip'``, the block of a bad step ends early and quietly on every rank.

        Args:
            detail: Added to the step's number in messages, such as "epoch 3, iteration 412".
            batch: What a replay of this step is given. By default, the arguments of its forward.
        """
        if GraphCapture.is_on:
            yield
            return
        self._require_open()
        if self.in_step:
            raise GuardError('guard.step() was entered inside another step. Use one per batch.')
        if jobs.this_process.resumed_step is not None:
            resumed = jobs.this_process.take_resumed_step()
            self.steps = self.steps or resumed or 0
        with self._controller.step(detail):
            if batch is not None:
                self._take_batch(batch)
                del batch
            yield

    def _take_batch(self, batch: object) -> None:
        step = self._controller.record
        self._parts.listeners.emit(Listener.on_batch, step, batch)
        if not self._controller.sync.sees_forward:
            self._controller.amend(batch=self._parts.batches.name_from(step.batch, batch))

    def check_weights(self) -> None:
        """Stop the job unless the weights are finite, and equal on all ranks.

        Every rank must call it, best before a checkpoint is saved. The hooks do this for you.
        """
        self._require_open()
        self._context.bugs.run(self._parts.comparisons.compare)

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
        if GraphCapture.is_on:
            return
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
        batch = self._parts.batches.name(self._controller.record.batch, images, last)
        self._controller.amend(batch=batch)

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
        is_suspect = self._missing_key.note_keys(means)
        means.pop(TOTAL, None)
        loss, log_vars = self.take_total(total, means)
        if is_suspect and loss.requires_grad:
            loss.register_hook(self._missing_key.count_backward)
        return loss, log_vars

    # The hosts use the next four where a framework or a user's own code does part of the parsing.

    def take_total(
        self, total: Value, means: Mapping[str, Value]
    ) -> tuple[Tensor, dict[str, float]]:
        """Do as ``parse_losses``, for a total that has been summed already."""
        if GraphCapture.is_on:  # each replay refills this rank's tensors
            local: dict[str, Any] = {**means, TOTAL: total}
            return loss_values.differentiable(total, self.device), local
        lacks_graph = torch.is_grad_enabled() and not getattr(total, 'requires_grad', False)
        log_vars = self.average({**means, TOTAL: total}, lacks_graph)
        self._controller.note_loss(total, means, False)
        return self._adopt(total), log_vars

    def average(self, values: Mapping[str, Value], lacks_graph: bool = False) -> dict[str, float]:
        """Return the mean of each scalar over the ranks that have it. Every rank must call it."""
        self._require_open()
        context, run = self._context, self._controller.record.run
        log_vars = LogVars.pending(values, lambda: context.bugs.run(context.losses.collect, run))
        self._controller.on_losses(log_vars, lacks_graph, True)
        return log_vars

    def gather_keys(self, keys: Sequence[str]) -> dict[int, tuple[str, ...]]:
        """Return every rank's keys. Every rank must call it."""
        self._require_open()
        exchange = self._controller.on_losses(LogVars.pending(dict.fromkeys(keys, 0)), False, False)
        self._context.bugs.run(self._context.losses.collect)
        return (
            {self.rank: tuple(keys)} if self._context.bugs.is_disabled else exchange.keys_by_rank()
        )

    def adopt_total(self, total: Value, parts: Mapping[str, Value] | None = None) -> Tensor:
        """Make this the step's loss: its ``backward()`` works and completes the reduction.

        Args:
            parts: By key, for a verdict to name the one that is not finite.
        """
        self._controller.note_loss(total, parts or {}, True)
        return self._adopt(total)

    def _adopt(self, total: Value) -> Tensor:
        tensor = loss_values.differentiable(total, self.device)
        self._controller.sync.note_total(tensor, getattr(total, 'requires_grad', False))
        return tensor

    def close(self) -> None:
        """Log the count of repairs and undo every patch. A new ``Guard`` may follow."""
        try:
            # While an exception unwinds, the peers may be blocked for good: do not wait for them.
            if not self._is_closed and sys.exc_info()[0] is None:
                self._parts.finish()
        finally:
            self.release()

    def _close_at_exit(self, owner: int) -> None:
        """Run the last checks of a guard that was never closed, unless an error ends the job."""
        try:
            if owner == os.getpid() and not hasattr(sys, 'last_value'):
                self._parts.listeners.emit(Listener.finish_run, self._controller.record)
        finally:
            self.release(at_exit=True)

    def release(self, at_exit: bool = False) -> None:
        """Close the guard without the last checks. It waits for no peer without a limit."""
        if not self._is_closed:
            self._is_closed = True
            atexit.unregister(self._close_at_exit)
            _guarded_models.discard(self.model)
            self._parts.close(at_exit)

    def _require_open(self) -> None:
        if self._is_closed:
            raise GuardError('this Guard is closed. Create a new one.')
        self._parts.catch_up()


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

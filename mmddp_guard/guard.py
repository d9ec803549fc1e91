"""``Guard``: the one object that every front end drives."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import sys
import weakref
import zlib
from typing import Any, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.repairs import Repair
from mmddp_guard.errors import GuardError, StepDropped
from mmddp_guard.failsafe import failsafe
from mmddp_guard.options import Options
from mmddp_guard.patching import Patches
from mmddp_guard.protection import notices
from mmddp_guard.protection.assembly import Protection
from mmddp_guard.protection.connection import connect
from mmddp_guard.protection.progress import Progress
from mmddp_guard.protection.retreat import Retreat
from mmddp_guard.step import loss_values
from mmddp_guard.step.backward import GradientRepair
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.loss_values import TOTAL, Value
from mmddp_guard.step.losses import LossExchange
from mmddp_guard.step.patience import Patience
from mmddp_guard.step.reduction import Reduction
from mmddp_guard.step.repair_log import RepairLog
from mmddp_guard.step.support import is_sharded, obstacle_to_repair
from mmddp_guard.watch.collectives import CollectiveWatch

# A run can take days, so the warning about parameters that nobody uses does not wait for its end.
_NEVER_USED_AFTER = 200

_guarded_models: weakref.WeakSet[Any] = weakref.WeakSet()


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
        **options: See :class:`mmddp_guard.options.Options`.

    Attributes:
        collectives: Sees this rank's collectives. None in a single process.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        work_dir: str | os.PathLike[str] | None = None,
        *,
        logger: logging.Logger | None = None,
        **options: Any,
    ) -> None:
        self.options = Options.checked(options)
        _check_arguments(model, optimizer, work_dir)
        self.model, self.optimizer, self.work_dir = model, optimizer, work_dir
        self._progress = Progress()
        self._closed = False
        self._patches = Patches()

        self._wrapper: Any = torch_compat.uncompiled(model)
        is_ddp = isinstance(self._wrapper, DistributedDataParallel)
        group = vars(self._wrapper).get('process_group') if is_ddp else None
        group = torch_compat.default_group() if group is None else group
        self.rank = 0 if group is None else dist.get_rank()
        ranks = (0,) if group is None else torch_compat.group_ranks(group)
        logger = logger or logging.getLogger('mmddp_guard')
        self._log = RepairLog(logger, self.rank == ranks[0])
        self._timeout = None if group is None else torch_compat.group_timeout(group)
        self._patience = Patience(
            self.rank,
            self.options.warn_after,
            None if self._timeout is None else self._timeout.seconds,
            functools.partial(torch_compat.is_timeout_extended, group),
        )
        self._obstacle = obstacle_to_repair(model) if is_ddp or len(ranks) > 1 else None
        self._joined_channel: Channel | None = None  # set aside under join()
        self._channel, self.oversight, alarms = connect(
            group,
            ranks,
            self._patience,
            self.options,
            not self._obstacle,
            work_dir,
            logger,
            self.device,
        )
        try:
            self._install(group is not None, is_ddp, optimizer, alarms)
            self._announce(len(ranks))
        except BaseException:
            self._patches.undo()
            self.oversight.close(at_exit=False)
            for channel in filter(None, (self._channel, alarms)):
                channel.close()
            raise
        _guarded_models.add(model)
        atexit.register(self.release, at_exit=True)

    def _install(
        self, has_group: bool, is_ddp: bool, optimizer: Any, alarms: Channel | None
    ) -> None:
        self._losses = LossExchange(self._channel, self._note_repairs)

        recorder = None if self.oversight.watch is None else self.oversight.watch.recorder
        self.collectives = CollectiveWatch(self._patches, recorder) if has_group else None
        self._gradients: GradientRepair | None = None
        if is_ddp and self.collectives is not None and self._obstacle is None:
            self._gradients = GradientRepair(
                self._wrapper,
                self._channel,
                self._patches,
                self._note_repairs,
                self._compare_places,
                self.oversight,
            )
            self.oversight.follow(self._wrapper, lambda: self.steps_run)
            self.collectives.listeners.append(self._gradients.note_collective)
        torch_compat.let_scaler_step_without_gradients(self._patches, optimizer)
        self.protection = self._protect(alarms)
        torch_compat.watch_end_of_join(self._patches)
        if self.oversight.watch is not None and self._obstacle is not None:
            self.oversight.watch.rule_out_skipping()

    def _protect(self, alarms: Channel | None) -> Protection:
        watch, gradients = self.oversight.watch, self._gradients
        protection = Protection(
            self._wrapper,
            is_sharded(self._wrapper),
            self.options,
            alarms is not None,
            None if self.work_dir is None else os.path.abspath(self.work_dir),
            self._progress,
            self._channel,
            watch,
            self._log,
            self._patches,
            lambda: self._losses.finish(),
        )
        protection.updates.follow(self.optimizer)
        protection.bad_steps.before_update = self.oversight.before_update
        uses_apex = hasattr(self.optimizer, '_amp_stash')
        protection.bad_steps.has_scaler = uses_apex or self._obstacle == 'DeepSpeed'
        if gradients is not None:
            protection.follow(gradients, lambda: self._obstacle is None)
        if gradients is not None and alarms is not None and watch is not None:
            channels = self._channel, alarms
            protection.bad_steps.use(
                Retreat(
                    self._wrapper,
                    gradients,
                    self._losses,
                    self.oversight,
                    watch,
                    channels,
                    self._patches,
                )
            )
        return protection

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

    @property
    def steps_run(self) -> int:
        """The number of steps begun under this guard."""
        return self._progress.steps_run

    @steps_run.setter
    def steps_run(self, number: int) -> None:
        self._progress.steps_run = number

    @property
    def reduction(self) -> Reduction | None:
        """None where gradients are not repaired."""
        return None if self._gradients is None else self._gradients.reduction

    @property
    def gradients(self) -> GradientRepair | None:
        return self._gradients

    def scalars(self) -> dict[str, float]:
        """For a logger: the steps repaired and dropped so far, and the wait since the last call.

        The wait is this rank's, in seconds a step.
        """
        return self.protection.meter.scalars()

    @property
    def in_step(self) -> bool:
        return self._progress.in_step

    @property
    def dropped(self) -> bool:
        """Whether the latest step was dropped, by itself or with its accumulation window."""
        return self.protection.bad_steps.is_void

    @contextlib.contextmanager
    def step(self, detail: str = '') -> Iterator[None]:
        """Enclose one batch's forward, backward and update, also under ``no_sync()``.

        With ``on_bad_step='skip'``, the block of a bad step ends early and quietly on every rank.

        Args:
            detail: Added to the step's number in messages, such as "epoch 3, iteration 412".
        """
        self._require_open()
        if self.in_step:
            raise GuardError('guard.step() was entered inside another step. Use one per batch.')
        progress, gradients, watch = self._progress, self._gradients, self.oversight.watch
        progress.begin_step(detail)
        error = None
        if watch is not None:
            watch.begin_step(progress.batch)
            if self.steps_run == 1:  # by now a host has named its setting
                self._announce_timeout(watch.timeout_setting)
        try:
            if gradients is not None:
                gradients.begin_step()
            self.protection.begin_step(gradients)
            try:
                yield
                self._conclude_step()
            except (Exception, StepDropped) as raised:
                if not self.protection.bad_steps.recover(raised):
                    raise
                self._log.forget_step()
            else:
                self.protection.checkups.end_step()
        except (Exception, SystemExit) as raised:
            error = raised
            raise
        finally:
            if watch is not None:
                watch.end_step(error)
            del error  # it would keep the step's tensors, through this frame
            if gradients is not None:
                gradients.end_step()
            progress.in_step = False
            self._log.end_step(progress.label, exact=self._obstacle is None)
            self.protection.meter.end_step()
        if self.steps_run == _NEVER_USED_AFTER:
            self._warn_never_used()

    def _conclude_step(self) -> None:
        if self._gradients is not None:
            self._gradients.require_reduced()
        self._losses.finish()
        self.oversight.audit.check()
        self.protection.bad_steps.settle()

    def check_weights(self) -> None:
        """Stop the job unless the weights are finite, and equal on all ranks.

        Every rank must call it, best before a checkpoint is saved. The hooks do this for you.
        """
        self._require_open()
        self.protection.checkups.compare()

    def note_images(
        self,
        paths: Iterable[Any],
        has_ground_truth: Iterable[Any] | None = None,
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
        images = tuple((n, None if t is None else bool(t)) for n, t in zip(names, truths))
        self._progress.batch = self._progress.batch._replace(images=images, ends_epoch=last)
        if self.oversight.watch is not None:
            self.oversight.watch.describe_batch(self._progress.batch)

    def parse_losses(self, losses: Mapping[str, Any] | None) -> tuple[Tensor, dict[str, float]]:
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
        lacks_graph = torch.is_grad_enabled() and not getattr(total, 'requires_grad', False)
        log_vars = self.average({**means, TOTAL: total}, lacks_graph)
        self.protection.numerics.drop_own()
        return self._adopt(total), log_vars

    # The hosts use the next three where a user's own code does part of the parsing.

    def average(self, values: Mapping[str, Value], lacks_graph: bool = False) -> dict[str, float]:
        """The mean of each scalar over the ranks that have it. Every rank must call it."""
        paths = [path for path, _ in self._progress.batch.images] * self.in_step
        return self._exchange(
            values,
            lacks_graph and self._obstacle is None,
            zlib.crc32(ascii(paths).encode()).to_bytes(4, 'big') if paths else b'',
            self.protection.numerics.expect_losses(self.in_step),
        )

    def _exchange(self, values: Mapping[str, Value], *more: Any) -> dict[str, float]:
        self._require_open()
        if self._obstacle is not None and self.in_step:
            self.oversight.audit_without_reduction()
        return self._losses.start(values, self._place(), *more)

    def gather_keys(self, keys: Sequence[str]) -> dict[int, tuple[str, ...]]:
        """Every rank's keys. Every rank must call it."""
        self._exchange(dict.fromkeys(keys, 0.0))
        return self._losses.keys_by_rank()

    def adopt_total(self, total: Value, parts: Mapping[str, Value] | None = None) -> Tensor:
        """Make this the step's loss: its ``backward()`` works and completes the reduction.

        Args:
            parts: By key, for a verdict to name the one that is not finite.
        """
        if self.in_step:
            self.protection.numerics.note_own({**(parts or {}), TOTAL: total})
        return self._adopt(total)

    def _adopt(self, total: Value) -> Tensor:
        tensor = loss_values.differentiable(total, self.device)
        if self._obstacle is None:
            if self._gradients is not None:
                self._gradients.note_total(tensor)
        elif tensor.requires_grad and not getattr(total, 'requires_grad', False):
            tensor.register_hook(self._refuse_empty_backward)
        return tensor

    def close(self) -> None:
        """Log the count of repairs and undo every patch. A new ``Guard`` may follow."""
        try:
            # While an exception unwinds, the peers may be blocked for good: do not wait for them.
            if not self._closed and sys.exc_info()[0] is None:
                # Whoever still holds unread log_vars gets this error when reading them.
                with contextlib.suppress(GuardError):
                    self.finish_backward()
                    self._losses.finish()
                if self._progress.updates:
                    self.protection.checkups.require_finite(on_all_ranks=True)
        finally:
            self.release()

    def release(self, at_exit: bool = False) -> None:
        """``close()`` without its checks. It waits for no peer without a limit."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.release)
        _guarded_models.discard(self.model)
        self._patches.undo()
        self._losses.close()
        try:
            self._warn_never_used()
            self._log.end_run(self.steps_run)
            self.protection.drop_log.end_run(self.steps_run)
            # Before the channel closes: the monitors must learn why, ahead of the peers.
            self.oversight.close(at_exit)
        finally:
            self.protection.close()
            for channel in filter(None, (self._channel, self._joined_channel)):
                channel.close()

    def finish_backward(self) -> None:
        """Complete a reduction that still waits for a further backward. For the hosts."""
        if self._gradients is not None:
            self._gradients.finish_deferred()

    def _require_open(self) -> None:
        if self._closed:
            raise GuardError('this Guard is closed. Create a new one.')
        self.finish_backward()
        # These can be switched on after the guard was made.
        if self._obstacle is None and self._gradients is not None:
            self._obstacle = torch_compat.reducer_mode(self._wrapper)
            if self._obstacle is not None:
                self.protection.bad_steps.stop_skipping()
                self._announce_obstacle(self._obstacle)
        if self._channel.peers and torch_compat.is_joining(self._wrapper):
            self._losses.finish()
            self.oversight.go_alone()
            self._joined_channel = self._channel
            self._use_channel(Channel({}, self._patience))
        elif self._joined_channel is not None and not torch_compat.is_joining(self._wrapper):
            self._resume_after_join(self._joined_channel)

    def _use_channel(self, channel: Channel) -> None:
        self._losses.close()
        self._channel, self._losses = channel, LossExchange(channel, self._note_repairs)
        self.protection.use_channel(channel)

    def _resume_after_join(self, channel: Channel) -> None:
        """The ranks have run different numbers of steps, and go on from the highest."""
        self._losses.finish()
        self._joined_channel = None
        self._use_channel(channel)
        counts = self.protection.checkups.share('after join', [self.steps, self.steps_run])
        self.steps, self.steps_run = map(max, zip(*counts.values()))
        if self._obstacle == 'join()' and self._gradients is not None:
            self._obstacle = torch_compat.reducer_mode(self._wrapper)
            self._gradients.reset(must_hold=True)

    def _place(self, reduces_again: bool = False) -> int:
        """A number that is equal on ranks which are at the same point of training."""
        reduction = None if self._gradients is None else self._gradients.reduction
        count, owed = (0, False) if reduction is None else (reduction.count, reduction.owed)
        return (
            (self.steps_run % 2**24 << 32 | count % 2**32) << 3
            | reduces_again << 2
            | (owed and self.in_step) << 1
            | self.in_step
        )

    def _compare_places(self) -> None:
        self._losses.start({}, self._place(reduces_again=True))
        self._losses.finish()

    def _note_repairs(self, repairs: Sequence[Repair]) -> None:
        self._log.note(repairs)
        if not self.in_step:
            self._log.end_step(f'a batch after step {self.steps}', exact=self._obstacle is None)

    def _announce(self, size: int) -> None:
        if self._obstacle is not None:
            self._announce_obstacle(self._obstacle)
            return
        self._log.say(logging.INFO, notices.guarding(size))
        if self.options.on_bad_step == 'skip' and not self.protection.bad_steps.skips:
            self._log.say(logging.WARNING, notices.CANNOT_SKIP)

    def _announce_timeout(self, setting: str) -> None:
        timeout = self._timeout
        if timeout is not None and timeout.is_default and not self._patience.is_extended():
            level = logging.WARNING if timeout.aborts else logging.INFO
            self._log.say(level, notices.timeout_stays(timeout.seconds, setting))

    def _announce_obstacle(self, obstacle: str) -> None:
        is_joining, skips = (
            torch_compat.is_joining(self._wrapper),
            self.options.on_bad_step == 'skip',
        )
        self._log.say(logging.WARNING, notices.repair_is_off(obstacle, is_joining, skips))

    def _refuse_empty_backward(self, _: Tensor) -> None:
        raise notices.empty_backward(self.rank, self._obstacle)

    @failsafe('parameters that nobody uses go unmentioned')
    def _warn_never_used(self) -> None:
        if self._gradients is None or not self._gradients.reduction.count:
            return
        reduction = self._gradients.reduction
        parameters = reduction.parameters
        trainable = [i for i in reduction.never_reached if parameters.tensors[i].requires_grad]
        self._log.warn_never_used(parameters.named(trainable), self.steps_run or reduction.count)


def _check_arguments(model: Any, optimizer: Any, work_dir: Any) -> None:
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

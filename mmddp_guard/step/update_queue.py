"""Lets the host queue an update on the GPU before it knows whether the step is finite."""

from __future__ import annotations

from concurrent import futures

from torch.optim import Optimizer

from mmddp_guard.recovery.checkpoint import EmergencySaver, UncheckedUpdate
from mmddp_guard.recovery.queued_updates import Backup, can_be_undone
from mmddp_guard.state import TrainingState
from mmddp_guard.step.connect import HostSettings
from mmddp_guard.step.finite import FiniteChecker, QueuedCheck
from mmddp_guard.step.losses import HostCopier

_WORTH_WAITING = 0.002  # seconds, about what a backup costs the host


class UpdateQueue:
    """At most one update is unchecked at a time.

    Attributes:
        is_in_use: The latest update could have gone this way, so the next one probably can.
        check, update: The unchecked update's check, and what a checkpoint must know of it.
        undoes_itself: If that update is bad, the GPU leaves the weights as they were. Otherwise the
            host must wait for the check as soon as ``optimizer.step()`` has returned.
    """

    def __init__(
        self, state: TrainingState, finite: FiniteChecker, saver: EmergencySaver, host: HostSettings
    ) -> None:
        self._weights, self._updates, self._progress = state
        self._finite, self._saver, self._host = finite, saver, host
        self.is_in_use = self.undoes_itself = False
        self.check: QueuedCheck | None = None
        self.update: UncheckedUpdate | None = None

    def begin(self, optimizer: Optimizer, copier: HostCopier) -> bool:
        """Just before ``optimizer.step()``. False if the host has to check the gradients itself."""
        weights, progress, saver = self._weights, self._progress, self._saver
        self.is_in_use = (
            weights.is_on_device
            and progress.in_step
            and len(self._updates.optimizers) == 1
            and not self._finite.is_scaled
            and can_be_undone(optimizer)
        )
        # The first update makes the optimizer's state, and only a step's first has a snapshot.
        if not (self.is_in_use and progress.updates and progress.updated_at != progress.steps):
            return False
        self.check = self._finite.queue_check(optimizer, copier)
        if self.check is None:
            return False
        is_ahead = not futures.wait([self.check.is_good], _WORTH_WAITING).done
        backup = Backup.take(optimizer) if is_ahead else None
        if backup is None:
            self.check.is_good.result()
        # A framework's hooks, such as an EMA's, must not run after an update that is then undone.
        self.undoes_itself = (
            self._host.checkpoint_format is None
            and saver.only_updates_edit_weights()
            and (backup is None or backup.can_restore_on_device)
        )
        self.update = UncheckedUpdate(self.check.is_good, backup)
        return True

    def queue_undo(self) -> None:
        """Just after ``optimizer.step()``."""
        update = self.update
        if self.undoes_itself and self.check and update and update.backup:
            update.backup.restore_unless(self.check.on_device)
        if self._host.checkpoint_format is None:
            self._saver.note_norms()

    def turns_out_bad(self, seconds: float) -> bool:
        """Within this time."""
        answers = [] if self.check is None else [self.check.is_good]
        return not all(answer.result() for answer in futures.wait(answers, seconds).done)

    def take(self) -> QueuedCheck | None:
        """Waits for the check, and undoes a bad update."""
        check, self.check, self.update = self.check, None, None
        if check is not None and not check.is_good.result():
            self._saver.undo_update()
        return check

    def forget(self) -> None:
        self.check = self.update = None

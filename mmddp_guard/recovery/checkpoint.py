"""Saves the last completed step after a verdict, if this rank's state is known to be valid."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import shutil
import threading
from concurrent.futures import Future
from typing import Callable, Mapping, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.backend.autograd import GradScaler
from mmddp_guard.comm.connection import Endpoint
from mmddp_guard.comm.rendezvous import LOOPBACK
from mmddp_guard.diagnosis import verdict
from mmddp_guard.errors import failsafe
from mmddp_guard.monitor import messages as m
from mmddp_guard.patching import Patches
from mmddp_guard.records import store
from mmddp_guard.records.captures import Recipe
from mmddp_guard.records.schema import SaveOffer, SaveResult
from mmddp_guard.recovery import shards, snapshots
from mmddp_guard.recovery.capture import Capturer
from mmddp_guard.recovery.queued_updates import Backup, CannotRewind, QueuedUpdates, Restore
from mmddp_guard.state import TrainingState, Updates

CHECKPOINT_FORMAT = 1
_UPDATE_SECONDS = 2.0
_NO_CHECKPOINT = 'there will be no emergency checkpoint'
_REPLACED = 'the weights have been replaced since the last update, as by an EMA'


class CheckpointFormat:
    """How a host saves and resumes. Only ``snapshot`` and ``note_*`` run in the training thread.

    Attributes:
        unit: the host's word for a step, as in its file names.
        extension: empty if ``write`` makes a folder.
        follows_swaps: the host knows when an EMA's weights are in the model.
    """

    unit, extension = 'step', '.pth'
    follows_swaps = False
    _latest = _compared = ''

    def write(self, path: str, step: int, scaler: GradScaler | None) -> None:
        raise NotImplementedError

    def resume_command(self, path: str) -> str:
        raise NotImplementedError

    def recipe(self) -> Recipe | None:
        """From which ``mmddp-guard replay`` builds the model."""
        return None

    def obstacle(self) -> str:
        """Why the model does not hold the training state just now, if so."""
        return ''

    def snapshot(self) -> Callable[[], None]:
        """Before an update on a GPU. The result restores the host's counters and schedules."""
        return lambda: None

    def make_latest(self, path: str) -> None:
        """Point the host's automatic resume at this file."""

    def last_good(self, has_drifted: bool) -> tuple[str, str]:
        """The path and its resume command. What a user's own file holds is not known."""
        path = self._compared if has_drifted else self._latest
        return path * os.path.isfile(path), ''

    def note_saved(self, path: str, was_compared: bool) -> None:
        if was_compared or path == self._compared:
            self._compared = path * was_compared
        self._latest = path

    def note_nonfinite(self, path: str) -> None:
        """This file's buffers are not finite."""
        self._latest *= path != self._latest
        self._compared *= path != self._compared

    def note_equal(self) -> None:
        """The ranks' weights are equal, so they were at the last save too."""
        self._compared = self._latest


class PlainCheckpoints(CheckpointFormat):
    def __init__(self, module: nn.Module, updates: Updates) -> None:
        self._module, self._updates = module, updates

    def write(self, path: str, step: int, scaler: GradScaler | None) -> None:
        states = [optimizer.state_dict() for optimizer in self._updates.optimizers]
        content = {
            'format': CHECKPOINT_FORMAT,
            'step': step,
            'model': self._module.state_dict(),
            'optimizer': states[0] if len(states) == 1 else states,
        }
        if scaler is not None:
            content['scaler'] = scaler.state_dict()
        torch.save(content, path)

    def resume_command(self, path: str) -> str:
        optimizers = "optimizer.load_state_dict(state['optimizer'])"
        if len(self._updates.optimizers) > 1:
            optimizers = "[o.load_state_dict(s) for o, s in zip(optimizers, state['optimizer'])]"
        return (
            f"state = torch.load({path!r}, map_location='cpu'); "
            f"getattr(model, 'module', model).load_state_dict(state['model']); {optimizers}"
        ) + "; scaler.load_state_dict(state['scaler'])" * (self._updates.scaler is not None)


class UncheckedUpdate(NamedTuple):
    """An update that is queued on the GPU, behind the check of its gradients.

    Attributes:
        is_good: This rank's answer, once the GPU has given it.
        backup: None if the answer was there in time, and good.
    """

    is_good: Future[bool]
    backup: Backup | None


class EmergencySaver:
    """Runs on a thread of its own, while the one that trains is blocked or still computing.

    Attributes:
        saving_thread: so that the guard tells our ``torch.save`` from the user's.
        unchecked: the latest update, until its step is known to be finite on all ranks.
        has_equal_weights: a ``drift`` verdict comes ahead of the first unequal update.
    """

    def __init__(
        self,
        state: TrainingState,
        work_dir: str | None,
        own_format: CheckpointFormat | None,
        run: str,
        address: str,
    ) -> None:
        self._weights, self._updates, self.progress = weights, updates, _ = state
        self.format = own_format or PlainCheckpoints(weights.module, updates)
        self.saving_thread: int | None = None
        self.unchecked: UncheckedUpdate | None = None
        self.work_dir, self._address = work_dir, address
        self.ranks, self._rank = backend.ranks_and_own_rank(backend.group_of(weights.ddp))
        self.run, folder = run, work_dir and store.folder_of(work_dir, run)
        self.capturer = Capturer(state, folder, self._rank, self.format.recipe)
        self.has_equal_weights = False
        self._holds_lock = False
        self._parameters = list(weights.module.parameters())
        self._marks = backend.edit_marks(self._parameters)
        self._sample = snapshots.WeightSample(self._parameters)
        self._copier = snapshots.BufferCopier(weights.module)
        self._buffers: snapshots.Snapshot | None = None  # None until a step follows the update
        self._has_failed = self._was_undone_on_device = False
        self._sees_edits = self._has_compared_norms = False
        self._norms: list[torch.Tensor] = []
        self._queued = QueuedUpdates(weights.module, updates.optimizers)

    def give_up(self) -> None:
        self._has_failed = True

    def sees_updates(self) -> bool:
        """Whether the weights change through an optimizer that the guard follows."""
        marks = backend.edit_marks(self._parameters)
        return bool(self._updates.optimizers) and not tensors.most_differ(
            self._marks, marks, self._parameters
        )

    def have_weights_changed(self) -> bool:
        """Since the last update. Waits for the GPU."""
        return not self.sees_updates() or self._sample.has_changed()

    @failsafe(_NO_CHECKPOINT, give_up)
    def begin_step(self) -> None:
        """The hooks that follow an update have run by now, and the forward has not."""
        if self._buffers is None and self.progress.updates and self.work_dir is not None:
            self._buffers = self._copier.snapshot()

    @failsafe(_NO_CHECKPOINT, give_up)
    def before_update(self, unchecked: UncheckedUpdate | None) -> None:
        progress, self.unchecked = self.progress, unchecked
        if progress.updated_at != progress.steps or not progress.steps:  # the step's first
            self._queued.before_update(self._snapshot, bool(unchecked and unchecked.backup))

    def _snapshot(self) -> Restore:
        progress, restore_host = self.progress, self.format.snapshot()
        earlier = progress.updated_at, progress.is_local, progress.is_verified, self._buffers

        def restore() -> None:
            progress.updated_at, progress.is_local, progress.is_verified, self._buffers = earlier
            self._sample.forget()
            restore_host()

        return restore

    def only_updates_edit_weights(self) -> bool:
        """So far. An edit after a bad update could not be undone with it.

        One through ``.data`` shows only in the norms, which are compared once, as that waits for
        the GPU. Frozen weights, such as a momentum encoder's, may begin to move at any time.
        """
        self._sees_edits |= self._marks != backend.edit_marks(self._parameters)
        if self._norms and not self._has_compared_norms:
            self._has_compared_norms = True
            self._sees_edits |= self._norms_differ()
        are_trained = all(map(operator.attrgetter('requires_grad'), self._parameters))
        return are_trained and self._has_compared_norms and not self._sees_edits

    @failsafe(_NO_CHECKPOINT, give_up)
    def note_norms(self) -> None:
        """After an update."""
        self._norms = [] if self._sees_edits else tensors.norms(self._parameters)

    def _norms_differ(self) -> bool:
        now = tensors.norms(self._parameters)
        return not (now and torch.stack(self._norms).equal(torch.stack(now)))

    @failsafe(_NO_CHECKPOINT, give_up)
    def undo_update(self) -> None:
        """Back to the state before the ``unchecked`` update, on the GPU and on the host."""
        with self._updates.lock:
            update, self.unchecked = self.unchecked, None
            if update is None or update.backup is None:
                return
            self._was_undone_on_device = not update.backup.restore()
            self._queued.undo_latest()
            if not self._was_undone_on_device:
                self.note_weights()
                self._queued.after_update()

    def note_weights(self) -> None:
        self._marks = backend.edit_marks(self._parameters)

    def close(self) -> None:
        self._queued.forget()
        self._buffers = self.unchecked = None
        self.capturer.forget()

    @failsafe(_NO_CHECKPOINT, give_up)
    def after_update(self) -> None:
        self._buffers, self._was_undone_on_device = None, False
        self.note_weights()
        self._sample.take()
        self._queued.after_update()

    def answer(self, request: m.OfferRequest | m.SaveRequest) -> m.Offered | m.Saved:
        self._weights.accelerator.set_device()
        if isinstance(request, m.SaveRequest):
            return m.Saved(self._save({r: Endpoint(*own) for r, own in request.shards.items()}))
        offer = self._offer(request.kind, True)
        replay = self.capture(request)
        return m.Offered(offer and offer._replace(replay=replay))

    def capture(self, request: m.OfferRequest) -> str:
        """After ``_offer``, which has taken back an update that was queued."""
        is_before_step = self.progress.updated_at < request.step and self._updates.is_whole
        return self.capturer.write(request, self._buffers_to_save) if is_before_step else ''

    def save_without_monitor(self, kind: str) -> SaveResult | None:
        """For a process without a monitor, which may catch the error and go on."""
        try:
            offer = self._offer(kind, False)
            if offer is None:
                return None
            outcome = SaveResult(obstacle=offer.obstacle) if offer.obstacle else self._save({})
            return (
                verdict.no_checkpoint({0: offer}, outcome.obstacle) if outcome.obstacle else outcome
            )
        finally:
            if self._holds_lock:
                self._holds_lock = False
                self._updates.lock.release()

    def _offer(self, kind: str, is_final: bool) -> SaveOffer | None:
        """``is_final``: the process ends after this, so its state may be taken back."""
        if self.work_dir is None:
            return None
        try:
            offer = SaveOffer(
                0, 0, '', *self.format.last_good(kind == 'drift' and not self.has_equal_weights)
            )
        except Exception:  # it must not cost the save
            offer = SaveOffer()
        if self._weights.accelerator.has_broken_context():
            return offer._replace(obstacle='the CUDA context is broken')
        if kind == 'drift' and not self.has_equal_weights:
            return offer._replace(obstacle="the ranks' weights differ")
        try:
            obstacle = self._freeze(kind, is_final)
            with self._weights.accelerator.idle_stream():
                obstacle = obstacle or self._doubt(kind) or self._damage()
                fingerprint = 0 if obstacle else self._weights.fingerprint()
                if self._zeros and not obstacle:
                    served = shards.serve(self._zeros, self._address or LOOPBACK, self.ranks[0])
                    offer = offer._replace(shard=(served.address, served.port, served.token))
        except CannotRewind as error:
            obstacle, fingerprint = str(error), 0
        except Exception as error:
            obstacle, fingerprint = f'reading the weights failed with {error!r}', 0
        return offer._replace(
            step=self.progress.updated_at, fingerprint=fingerprint, obstacle=obstacle
        )

    @property
    def _zeros(self) -> list[Optimizer]:
        return list(filter(backend.is_zero, self._updates.optimizers))

    def _freeze(self, kind: str, is_final: bool) -> str:
        """The lock is kept, so no update can start from now on."""
        updates, progress = self._updates, self.progress
        if self._has_failed:
            return 'the guard had failed to follow the updates'
        if not updates.optimizers:
            return 'the guard was given no optimizer'
        has_shards = sum(hasattr(own, 'consolidate_state_dict') for own in updates.optimizers)
        if self._weights.is_sharded or has_shards > len(self._zeros):
            return 'no rank has the whole model and optimizer'
        self._holds_lock = updates.lock.acquire(timeout=_UPDATE_SECONDS)
        is_between = len(updates.optimizers) > 1 and progress.updated_at == progress.steps
        if not (self._holds_lock and updates.is_whole) or (is_between and progress.in_step):
            return 'an update was under way'
        if not progress.updates:
            return 'no step had been completed'
        if not self.sees_updates():
            return _REPLACED
        update = self.unchecked
        if self._queued.rewind(may_go_back=is_final) and update is not None:
            if not update.is_good.result(_UPDATE_SECONDS):
                self.undo_update()
                self._queued.rewind(may_go_back=False)
            elif kind == 'nonfinite':
                return 'the last update was that of the step that was not finite'
        if self._has_failed:
            return 'the last update could not be undone'
        if progress.is_local:
            return 'the last update had gradients that were not averaged'
        return self.format.obstacle()

    def _doubt(self, kind: str) -> str:
        if kind == 'mismatch' and not self.progress.is_verified:
            return 'the last update may have used a collective that did not fit'
        return _REPLACED if not self.format.follows_swaps and self._sample.has_changed() else ''

    def _buffers_to_save(self) -> dict[nn.Module, dict[str, torch.Tensor]]:
        return {} if self._buffers is None else self._buffers.by_module()

    def _damage(self) -> str:
        optimizers = [*self._updates.optimizers, *(vars(own)['optim'] for own in self._zeros)]
        states = [list(getattr(own, 'state', {}).values()) for own in optimizers]
        names = [
            *self._weights.nonfinite_parameters(on_host=True),
            *self._weights.nonfinite_buffers(on_host=True, instead=self._buffers_to_save()),
            *["the optimizer's state"]
            * bool(tensors.nonfinite_names(tensors.tensors_in(states), on_host=True)),
        ]
        if self._queued.has_moved_on:  # asked after the reading, which it would have overtaken
            return 'the GPU went on to an update that may have had wrong gradients'
        if self._was_undone_on_device and self._norms_differ():
            return 'the weights have been edited since the update that was left out'
        edited = [] if self._buffers is None else self._buffers.edited()
        if edited and not names:
            return (
                f'the unfinished step has changed the buffer {edited[0]}, of which there is no copy'
            )
        return f'{names[0]} is not finite' if names else ''

    def _save(self, owners: Mapping[int, Endpoint]) -> SaveResult:
        step, folder = self.progress.updated_at, self.work_dir or ''
        unfinished = os.path.join(folder, f'.emergency-{os.urandom(4).hex()}.tmp')
        self.saving_thread, patches = threading.get_ident(), Patches()
        try:
            os.makedirs(folder, exist_ok=True)
            with self._weights.accelerator.idle_stream(), torch.no_grad():
                shards.gather(self._zeros, owners, self._rank, patches)
                with snapshots.in_state_dict(self._buffers_to_save()):
                    self.format.write(unfinished, step, self._updates.scaler)
                damage = self._damage()  # a forward may have run on meanwhile
            if damage:
                return SaveResult(obstacle=damage)
            path = _put_in_place(unfinished, f'{self.format.unit}_{step}{self.format.extension}')
            with contextlib.suppress(OSError):  # the command names the file anyway
                self.format.make_latest(path)
            return SaveResult(path, self.format.resume_command(path), step)
        except shards.MissingShard as error:
            return SaveResult(obstacle=str(error))
        except Exception as error:
            return SaveResult(obstacle=f'saving failed with {error!r}'[:300])
        finally:
            self.saving_thread = None
            patches.undo()
            with contextlib.suppress(OSError):
                (shutil.rmtree if os.path.isdir(unfinished) else os.unlink)(unfinished)


def _put_in_place(unfinished: str, suffix: str) -> str:
    """Under a name that no file has. The number comes last, where MMCV 1.x's tools look for it."""
    inside = [os.path.join(at, name) for at, _, names in os.walk(unfinished) for name in names]
    for written in inside or [unfinished]:
        with open(written, 'rb') as file:
            os.fsync(file.fileno())
    names = (f'emergency{n if n > 1 else ""}_{suffix}' for n in itertools.count(1))
    paths = (os.path.join(os.path.dirname(unfinished), name) for name in names)
    path = next(path for path in paths if not os.path.lexists(path))
    os.rename(unfinished, path)
    return path

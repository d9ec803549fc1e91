"""Saves the last completed step after a verdict or SIGTERM, if this rank's state is valid."""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
import threading
import time
from typing import Iterable, Mapping

import torch
from torch.optim import Optimizer

from mmddp_guard import backend
from mmddp_guard.backend import tensors
from mmddp_guard.backend.events import Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.checkpoint import shards
from mmddp_guard.checkpoint.abort import CollectiveAborter
from mmddp_guard.checkpoint.capture import Capturer
from mmddp_guard.checkpoint.format import CheckpointFormat
from mmddp_guard.checkpoint.single_process import LocalTermination
from mmddp_guard.comm.connection import Endpoint
from mmddp_guard.comm.rendezvous import LOOPBACK
from mmddp_guard.diagnosis import verdict
from mmddp_guard.monitor import messages as m
from mmddp_guard.monitor import unfinished
from mmddp_guard.patching import Patches
from mmddp_guard.records import history
from mmddp_guard.records.schema import SaveOffer, SaveResult
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.connect import Setup
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.stop import LocalVerdict
from mmddp_guard.step.sync.base import SyncContext

_UPDATE_SECONDS = 2.0
_GPU_SECONDS = 3.0  # for a GPU that is only slow
_STUCK_SECONDS = 0.5
_LOCK_SECONDS = 1.0
_NO_STEP = 'no step had been completed'
_NO_FOLDER = 'the guard has no work_dir to save to'
_LOCKED = 'a CUDA call waits for the stuck GPU, and the driver lets no other thread read from it'
_REPLACED = 'the weights have been replaced since the last update, as by an EMA or a cast'


class EmergencySaver(Listener):
    """Runs on a thread of its own, while the one that trains is blocked or still computing."""

    lost = 'a verdict may not name the last good checkpoint'

    def __init__(
        self,
        context: SyncContext,
        setup: Setup,
        buffers: BufferCopier,
        checkpoint_format: CheckpointFormat,
        capturer: Capturer,
        aborter: CollectiveAborter,
        address: str,
    ) -> None:
        self._context, self._weights, self._updates = context, context.weights, context.updates
        self._progress, self._buffers = context.progress, buffers
        self._format, self._capturer, self._aborter = checkpoint_format, capturer, aborter
        self._work_dir, self._logger, self._address = setup.work_dir, setup.logger, address
        self._first_rank = backend.ranks_and_own_rank(backend.group_of(self._weights.ddp))[0][0]
        self._compared_at: int | None = None
        self._frozen = contextlib.ExitStack()  # holds the lock of the updates
        self._must_stay_pending: backend.StreamEvent | None = None
        context.stopper.published.listen(context.patches, Order.STEP, self._on_local_verdict)
        self._has_drifted, self._may_abort = False, True  # as of the latest offer
        self._history = history.History(setup.work_dir, context.stopper.run, context.channel.rank)
        self._termination: LocalTermination | None = None
        if setup.work_dir is not None:
            unfinished.remove_abandoned(setup.work_dir)

    def close(self) -> None:
        """Free all tensors and events. An event that a forked worker frees aborts that worker."""
        if self._termination is not None:
            self._termination.close()
        self._buffers.snapshot = self._updates.end = self._must_stay_pending = None
        self._capturer.forget()

    def begin_step(self, step: StepRecord) -> Results:
        trace = self._context.trace
        if trace.tracer is not None and trace.has_updates:
            trace.tracer.pause_if_asked(step.number)
        elif self._termination is not None:
            self._termination.begin_step(step.number)
        return None

    def after_update(self, step: StepRecord) -> Results:
        trace = self._context.trace
        if not trace.has_updates and self._work_dir is not None and LocalTermination.is_possible():
            self._termination = LocalTermination(self._on_local_sigterm, self._give_up_locally)
        trace.has_updates = True
        return None

    # The program's own checkpoints, of which a verdict names the last good one.

    def compare_weights(self, step: StepRecord) -> Results:
        self._compared_at = step.number
        self._format.note_equal()
        return None

    def after_save(self, step: StepRecord, path: str) -> Results:
        if self._weights.nonfinite_buffers():
            self._format.note_nonfinite(path)
        else:
            self._format.note_saved(path, was_compared=self._compared_at == step.number)
        return None

    # After a verdict or a SIGTERM.

    def answer(self, request: m.OfferRequest | m.SaveRequest | m.Resume) -> m.Offered | m.Saved:
        """Answer the monitor, which asks all ranks what they could save, and then picks one."""
        if isinstance(request, m.Resume):
            self._frozen.close()
            self._must_stay_pending = None
            return m.Offered(None)
        if isinstance(request, m.OfferRequest):
            self._may_abort = request.kind != m.HANDLED
        if not self._takes_calls():
            return self._refuse(request)
        self._weights.accelerator.set_device()
        if isinstance(request, m.SaveRequest):
            owners = {rank: Endpoint(*fields) for rank, fields in request.shards.items()}
            states = request.rank_states.items()
            self._format.rank_states = {rank: base64.b64decode(data) for rank, data in states}
            return m.Saved(self._save(owners))
        offer = self._offer(request.kind)
        replay = self._capturer.write_unless_updated(request)
        return m.Offered(offer._replace(replay=replay))

    def _takes_calls(self) -> bool:
        """Return whether the GPU can be read, after aborting a stuck collective if that is safe."""
        if not self._weights.accelerator.seconds_locked(_LOCK_SECONDS):
            return True
        if self._work_dir is None or not self._may_abort:
            return False
        if not self._updates.lock.acquire(timeout=_UPDATE_SECONDS):
            return False
        self._frozen.callback(self._updates.lock.release)
        return self._updates.is_whole and self._aborter.abort()

    def _refuse(self, request: m.OfferRequest | m.SaveRequest) -> m.Offered | m.Saved:
        if isinstance(request, m.SaveRequest):
            return m.Saved(SaveResult(obstacle=_LOCKED))
        obstacle = _LOCKED if self._progress.update.total else _NO_STEP
        return m.Offered(self._empty_offer(False)._replace(obstacle=obstacle))

    def _empty_offer(self, has_drifted: bool) -> SaveOffer:
        try:
            return SaveOffer(0, 0, '', *self._format.last_good(has_drifted))
        except Exception:  # it must not cost the save
            return SaveOffer()

    def _on_local_verdict(self, local: LocalVerdict) -> None:
        """Save in a process without a monitor, which may catch the error and go on."""
        finding = local.finding
        with self._frozen:
            outcome = self._save_alone(finding.kind)
        replay = ''
        if finding.kind in verdict.REPLAYED_KINDS:
            request = m.OfferRequest(finding.kind, finding.step, finding.summary, True, True)
            replay = self._capturer.write_unless_updated(request)
        outcome = outcome._replace(rank=self._context.channel.rank)
        local.document['checkpoint'] = verdict.checkpoint_as_json(outcome, replay=replay)
        self._logger.error('%s', local.document['checkpoint']['text'])

    def _on_local_sigterm(self) -> None:
        self._weights.accelerator.set_device()
        self._tell_of_sigterm(self._save_alone(m.TERMINATED))

    def _give_up_locally(self, obstacle: str) -> None:
        unfinished.remove(unfinished.path_in(self._work_dir or '', self._context.stopper.run))
        self._tell_of_sigterm(verdict.no_checkpoint({0: self._empty_offer(False)}, obstacle))

    def _tell_of_sigterm(self, outcome: SaveResult) -> None:
        self._logger.warning('%s', verdict.after_sigterm('the job', outcome))
        self._history.add(history.TERMINATED, self._progress.update.step)

    def _save_alone(self, kind: str) -> SaveResult:
        offer, rank = self._offer(kind), self._context.channel.rank
        outcome = SaveResult(obstacle=offer.obstacle) if offer.obstacle else self._save({})
        return verdict.with_last_good({rank: offer}, outcome, rank)

    def _offer(self, kind: str) -> SaveOffer:
        self._has_drifted = kind == 'drift' and not self._context.stopper.is_before_drift
        offer = self._empty_offer(self._has_drifted)
        if self._work_dir is None:
            return offer._replace(obstacle=_NO_FOLDER)
        if self._weights.accelerator.has_broken_context():
            return offer._replace(obstacle='the CUDA context is broken')
        if not self._has_drifted:
            return self._examine(offer, kind)
        if not self._zeros:  # whose shards would come from ranks with other weights
            offer = self._examine(offer, kind)
            offer = offer._replace(has_drifted=not offer.obstacle)
        return offer._replace(obstacle=verdict.DRIFTED)

    def _examine(self, offer: SaveOffer, kind: str) -> SaveOffer:
        """Freeze the state, and complete the offer by its step and by any obstacle."""
        try:
            obstacle = self._freeze()
            with self._weights.accelerator.idle_stream():
                obstacle = obstacle or self._doubt(kind) or self._damage()
                trained = ((name, p) for name, p in self._weights.shared() if p.requires_grad)
                fingerprint = 0 if obstacle else tensors.fingerprint(trained)
                if self._zeros and not obstacle:
                    served = shards.serve(self._zeros, self._address or LOOPBACK, self._first_rank)
                    offer = offer._replace(shard=(served.address, served.port, served.token))
        except Exception as error:
            obstacle, fingerprint = f'reading the weights failed with {error!r}', 0
        step = self._progress.update.step
        return offer._replace(step=step, fingerprint=fingerprint, obstacle=obstacle)

    @property
    def _zeros(self) -> list[Optimizer]:
        return list(filter(backend.is_zero, self._updates.optimizers))

    def _freeze(self) -> str:
        """Keep any further update from starting. Return why the state cannot be saved, if so."""
        updates = self._updates
        if self._context.bugs.is_disabled:
            return 'the guard had failed to follow the updates'
        if not updates.lock.acquire(timeout=_UPDATE_SECONDS):
            return 'an update was under way'
        self._frozen.callback(updates.lock.release)
        step, update = self._progress.step, self._progress.update
        if not updates.optimizers:
            return 'the guard has seen no optimizer'
        sharded = sum(hasattr(each, 'consolidate_state_dict') for each in updates.optimizers)
        if self._weights.is_sharded or sharded > len(self._zeros):
            return 'no rank has the whole model and optimizer'
        is_one_of_several = len(updates.optimizers) > 1 and (
            step.is_open or not updates.have_all_stepped
        )
        more_may_follow = updates.has_master_weights or is_one_of_several
        if not updates.is_whole or (step.has_updated and more_may_follow):
            return 'an update was under way'
        if not update.total:
            return _NO_STEP
        if updates.marks.versions_differ():
            return _REPLACED
        if self._buffers.snapshot is None and step.run:
            return 'there is no copy of the buffers'
        if not update.is_averaged and not self._has_drifted:
            return 'the last update had gradients that were not averaged'
        return self._await_the_update() or self._format.obstacle()

    def _await_the_update(self) -> str:
        """Return why the GPU's weights may not be those of the last update, if so."""
        updates = self._updates
        if updates.end is None:
            return ''
        while not updates.end.query():
            if time.monotonic() > updates.ended_at + _GPU_SECONDS:
                return 'the GPU has not finished the last update'
            time.sleep(0.01)
        if not self._aborter.has_aborted and backend.may_have_aborted_collectives():
            # An abort lets the GPU go on with wrong gradients. One that stays stuck has had none.
            self._must_stay_pending = self._weights.accelerator.record_event(updates.stream)
            time.sleep(_STUCK_SECONDS)
            if self._has_gpu_moved_on:
                return 'NCCL has failed, so the last update may have had wrong gradients'
        return ''

    @property
    def _has_gpu_moved_on(self) -> bool:
        return self._must_stay_pending is not None and bool(self._must_stay_pending.query())

    def _doubt(self, kind: str) -> str:
        if kind == 'mismatch' and not self._progress.update.is_verified:
            return 'the last update may have used a collective that did not fit'
        if not self._format.follows_swaps and self._updates.marks.values_differ():
            return _REPLACED
        return ''

    def _damage(self) -> str:
        optimizers = [*self._updates.optimizers, *(vars(zero)['optim'] for zero in self._zeros)]
        states = [list(getattr(optimizer, 'state', {}).values()) for optimizer in optimizers]
        snapshot = self._buffers.since(self._progress.update.total)
        names = self._weights.nonfinite_parameters(on_host=True)
        names += self._weights.nonfinite_buffers(True, snapshot and snapshot.by_module())
        if tensors.nonfinite_names(tensors.tensors_in(states), on_host=True):
            names.append("the optimizer's state")
        if self._has_gpu_moved_on:  # asked after the reading, which it would have overtaken
            return 'NCCL has failed, and the GPU went on with what may be wrong values'
        if names:
            return f'{names[0]} is not finite'
        edited = [] if snapshot is None else snapshot.edited()
        if edited:
            name = edited[0].name
            return f'the unfinished step has changed the buffer {name}, of which there is no copy'
        return ''

    def _save(self, owners: Mapping[int, Endpoint]) -> SaveResult:
        step, folder = self._progress.update.step, self._work_dir or ''
        hidden = unfinished.path_in(folder, self._context.stopper.run)
        tracer = self._context.trace.tracer
        if tracer is not None:
            tracer.note_unfinished(hidden)
        snapshot, patches = self._buffers.since(self._progress.update.total), Patches()
        _save_from_the_host(patches)
        try:
            os.makedirs(folder, exist_ok=True)
            unfinished.remove_abandoned(folder)
            with self._weights.accelerator.idle_stream(), torch.no_grad():
                shards.gather(self._zeros, owners, self._context.channel.rank, patches)
                with backend.buffers_in_state_dict(snapshot.by_module() if snapshot else {}):
                    self._format.write(hidden, step, self._updates.scaler)
                damage = self._damage()  # a forward may have run on meanwhile
            if damage:
                return SaveResult(obstacle=damage)
            return self._publish(hidden, step)
        except shards.MissingShard as error:
            return SaveResult(obstacle=str(error))
        except Exception as error:
            return SaveResult(obstacle=f'saving failed with {error!r}'[:300])
        finally:
            patches.undo()
            unfinished.remove(hidden)

    def _publish(self, hidden: str, step: int) -> SaveResult:
        stem = f'{self._format.unit}_{step}'
        numbers = (str(number) if number > 1 else '' for number in itertools.count(1))
        if self._has_drifted:  # under a name that no automatic resume looks for
            rank = self._context.channel.rank
            path = _put_in_place(hidden, (f'{stem}_rank{rank}.drifted{n}' for n in numbers))
            return SaveResult(obstacle=verdict.DRIFTED, drifted=path)
        # The step comes last, where MMCV 1.x looks for it.
        names = (f'emergency{n}_{stem}{self._format.extension}' for n in numbers)
        path = _put_in_place(hidden, names)
        self._history.add(history.CHECKPOINT, step, os.path.abspath(path))
        with contextlib.suppress(OSError):  # the command names the file anyway
            self._format.make_latest(path)
        return SaveResult(path, self._format.resume_command(path), step)


def _save_from_the_host(patches: Patches) -> None:
    """Make this thread's ``torch.save`` copy on its current stream, and not on a stuck one."""
    saving_thread = threading.get_ident()

    def save(proceed: Proceed, call: TorchCall) -> object:
        if threading.get_ident() == saving_thread and call.args:
            call = call._replace(args=(tensors.moved_to_host(call.args[0]), *call.args[1:]))
        return proceed(call)

    TorchEvents.save.subscribe(patches, Order.STEP, save)


def _put_in_place(hidden: str, names: Iterable[str]) -> str:
    """Give the file the first of these names that none has."""
    inside = [os.path.join(at, name) for at, _, files in os.walk(hidden) for name in files]
    for written in inside or [hidden]:
        with open(written, 'rb') as file:
            os.fsync(file.fileno())
    paths = (os.path.join(os.path.dirname(hidden), name) for name in names)
    path = next(path for path in paths if not os.path.lexists(path))
    os.rename(hidden, path)
    return path

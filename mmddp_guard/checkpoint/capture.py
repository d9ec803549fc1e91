"""Keeps the latest batches, and after a bad step stores what it takes to run that step again."""

from __future__ import annotations

import base64
import collections
import contextlib
import logging
import math
import os
import shlex
import struct
import zipfile
import zlib
from typing import Callable, Mapping, NamedTuple

from torch import Tensor

from mmddp_guard import backend, samples
from mmddp_guard.backend import archive
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.diagnosis.verdict import MOST_CAPTURED_RANKS
from mmddp_guard.errors import GuardError
from mmddp_guard.monitor.messages import OfferRequest
from mmddp_guard.records import captures, codec, store
from mmddp_guard.records.captures import CAPTURE_FORMAT, Header, Preview, Recipe
from mmddp_guard.step.batches import Forward
from mmddp_guard.step.buffers import BufferCopier
from mmddp_guard.step.listener import Listener, Results
from mmddp_guard.step.record import StepRecord
from mmddp_guard.step.sync.base import SyncContext
from mmddp_guard.wording import printable

_MOST_DROPS = 3
_MOST_STEPS = _MOST_DROPS + 1  # a single process may catch any number of errors
_MOST_ON_HOST, _MOST_ON_DEVICE = 4, 2  # batches of an accumulation window
_MOST_BATCH_BYTES, _MOST_WEIGHT_BYTES = 2**30, 4 * 2**30
_MOST_PREVIEWS, _PREVIEW_SIDE, _MOST_BOXES = 16, 320, 300


class _Kept(NamedTuple):
    """Holds one step's input and random state.

    ``keywords`` is None for a batch. Otherwise this holds the arguments of a forward.
    """

    step: int
    batch: object
    keywords: Mapping[str, object] | None
    random: dict[str, object]
    names: list[str]
    autocast: list[str]


class Capturer(Listener):
    """Keeps the batches since the last update, and stores a bad step for a replay.

    A healthy step costs a reference to its batch, and a copy of the random state.
    """

    lost = 'a bad step cannot be replayed'

    def __init__(
        self,
        context: SyncContext,
        work_dir: str | None,
        buffers: BufferCopier,
        recipe: Callable[[], Recipe | None],
    ) -> None:
        self._context, self._weights, self._progress = context, context.weights, context.progress
        self._folder = None
        if work_dir is not None and not self._weights.is_sharded:
            self._folder = store.folder_of(work_dir, context.stopper.run)
        self._rank, self._buffers, self._recipe = context.channel.rank, buffers, recipe
        self._kept: collections.deque[_Kept] = collections.deque()
        self._error, self._evicted_at, self._drops = '', 0, 0
        self._written: set[int] = set()

    def on_batch(self, step: StepRecord, batch: object) -> Results:
        self._keep(step, batch, None)
        return None

    def on_forward(self, step: StepRecord, first: Forward | None) -> Results:
        if first is not None:
            self._keep(step, *first.arguments)
        return self.on_losses(step)

    def _keep(self, step: StepRecord, batch: object, keywords: Mapping[str, object] | None) -> None:
        kept = self._kept
        if self._folder is None or (kept and kept[-1].step == step.number):
            return
        random = backend.random_state(self._weights.accelerator)
        # A forward may take the labels out of a dict that it is given.
        batch = tuple(map(_shallow_copy, batch)) if type(batch) is tuple else batch
        kept.append(_Kept(step.number, _shallow_copy(batch), keywords, random, [], []))
        if len(kept) > _MOST_ON_DEVICE:
            first = (tensor for _, tensor in samples.tensors_by_key([batch, keywords], depth=4))
            if len(kept) > _MOST_ON_HOST or backend.is_on_device(next(first, None)):
                self._evicted_at = kept.popleft().step

    def on_losses(self, step: StepRecord) -> Results:
        if self._kept and not self._kept[-1].autocast:
            self._kept[-1].autocast.extend(backend.autocast_dtypes())
        return None

    def after_update(self, step: StepRecord) -> Results:
        self._kept.clear()  # no verdict can come any more for these
        return None

    def end_step(self, step: StepRecord) -> Results:
        if self._kept and self._kept[-1].step == step.number:
            self._kept[-1].names[:] = [name for name, _ in step.batch.images]
        return None

    def on_error(self, step: StepRecord, error: BaseException) -> Results:
        if isinstance(error, Exception) and not isinstance(error, (GuardError, StopIteration)):
            self._error = type(error).__name__
            if self._context.trace.tracer is None:  # no monitor will ask for the capture
                self.write_unless_updated(self._request(step, f'raised {self._error}', 'crash'))
        return None

    def after_drop(
        self, step: StepRecord, causes: Mapping[int, Cause], error: BaseException | None
    ) -> Results:
        guilty = sorted(causes)[:MOST_CAPTURED_RANKS]
        if guilty:
            self._drops += 1
        if self._rank in guilty and self._drops <= _MOST_DROPS:
            cause, is_first = causes[self._rank], self._rank == guilty[0]
            self._error, kind = type(error).__name__, 'crash' if cause.failure else 'nonfinite'
            request = self._request(step, cause.without_message, kind)
            replay = self._write(request._replace(wants_weights=is_first))
            if replay and is_first:
                text = f'mmddp_guard: to run step {request.step} again: {replay}'
                logging.getLogger('mmddp_guard').warning('%s', printable(text))
        self.forget()
        return None

    def forget(self) -> None:
        self._kept.clear()
        self._error, self._evicted_at = '', 0

    def _request(self, step: StepRecord, what: str, kind: str) -> OfferRequest:
        return OfferRequest(
            kind, step.number, f'rank {self._rank} {what} at {step.label}', True, True
        )

    def write_unless_updated(self, request: OfferRequest) -> str:
        """Store the step if the weights are still those before it, and return how to replay it."""
        is_before = self._progress.update.step < request.step and self._context.updates.is_whole
        return self._write(request) if is_before else ''

    def _write(self, request: OfferRequest) -> str:
        updated_at = self._progress.update.step
        kept = [record for record in list(self._kept) if updated_at < record.step <= request.step]
        has_room = len(self._written) < _MOST_STEPS or request.step in self._written
        if self._folder is None or not (has_room and (kept or request.wants_weights)):
            return ''
        self._written.add(request.step)
        header, has_recipe = Header(CAPTURE_FORMAT, request.step, self._rank), False
        is_broken = self._weights.accelerator.has_broken_context()
        try:
            os.makedirs(self._folder, exist_ok=True)
            with contextlib.ExitStack() if is_broken else self._weights.accelerator.idle_stream():
                if request.wants_batch and kept:
                    about = header._replace(broke_device=is_broken, recipe=self._recipe())
                    has_recipe = about.recipe is not None
                    self._write_batches(request, kept[::-1], about)
                if request.wants_weights and not is_broken:
                    self._write_weights(header)
        except Exception as error:
            text = 'mmddp_guard: rank %d could not store step %d for a replay: %s'
            log = logging.getLogger('mmddp_guard')
            log.warning(text, self._rank, request.step, printable(repr(error))[:300])
            return ''
        if not (request.wants_batch and kept):
            return ''
        if has_recipe:
            return f'mmddp-guard replay {shlex.quote(self._folder)}'
        return f'mmddp_guard.replay({self._folder!r}, model)'

    def _write_batches(self, request: OfferRequest, kept: list[_Kept], header: Header) -> None:
        step = self._progress.step
        if kept[0].step == step.number:
            kept[0].names[:] = [name for name, _ in step.batch.images]
        header = header._replace(
            kind=request.kind,
            summary=request.summary,
            error=self._error if request.kind == 'crash' else '',
            was_on_device=any(map(backend.is_on_device, self._weights.parameters[:1])),
            lacks_batches=self._evicted_at > self._progress.update.step,
        )
        with contextlib.suppress(Exception):  # a batch of a shape that is not known
            header = header._replace(previews=_previews(kept[0], header.recipe is not None))
        content = [record._asdict() for record in kept]
        self._store(
            captures.batch_name(request.step, self._rank), header, content, _MOST_BATCH_BYTES
        )

    def _write_weights(self, header: Header) -> None:
        name, module = captures.weights_name(header.step), self._weights.module
        if os.path.exists(os.path.join(self._folder or '', name)):
            return
        snapshot = self._buffers.since(self._progress.update.total)
        with backend.buffers_in_state_dict(snapshot.by_module() if snapshot else {}):
            state = dict(module.state_dict())
        settings = {  # what hooks switch during a run, such as `training` or YOLOX's `use_l1`
            name: {k: v for k, v in vars(part).items() if is_setting(v)}
            for name, part in module.named_modules()
        }
        frozen = [
            name for name, parameter in module.named_parameters() if not parameter.requires_grad
        ]
        content = {'state': state, 'settings': settings, 'frozen': frozen}
        self._store(name, header, content, _MOST_WEIGHT_BYTES)

    def _store(self, name: str, header: Header, content: object, most_bytes: int) -> None:
        path = os.path.join(self._folder or '', name)
        unfinished = f'{path}.{self._rank}.tmp'
        try:
            with zipfile.ZipFile(unfinished, 'w') as file:
                try:
                    archive.dump(content, file, most_bytes)
                except archive.TooLarge as error:
                    header = header._replace(problem=f'it would take {error}')
                except RuntimeError:
                    if not header.broke_device:
                        raise
                    header = header._replace(problem='it was on a GPU whose context was broken')
                file.writestr(captures.HEADER, codec.dumps(header))
            os.replace(unfinished, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)


def is_setting(value: object) -> bool:
    parts = value if type(value) is tuple and len(value) <= 4 else [value]
    return all(type(part) in (bool, int, float) for part in parts)


def _shallow_copy(value: object) -> object:
    return value.copy() if type(value) is dict or type(value) is list else value


def _previews(kept: _Kept, is_bgr: bool) -> tuple[Preview, ...]:
    batch = backend.moved_to_host(kept.batch if kept.keywords is None else [*kept.batch])  # type: ignore[misc]
    batch = batch[0] if kept.keywords is not None and len(batch) == 1 else batch or kept.keywords
    count, previews = len(kept.names) or samples.count_in(batch), []
    for at in range(min(count, _MOST_PREVIEWS)):
        sample = samples.select(batch, [at], count)
        name, picture = kept.names[at] if kept.names else f'sample {at}', samples.picture_of(sample)
        if picture is not None:
            rows = (row for row in samples.boxes_of(sample) or () if all(map(math.isfinite, row)))
            size, boxes = (picture.size(2), picture.size(1)), tuple(map(tuple, rows))[:_MOST_BOXES]
            previews.append(Preview(name, _png(picture.detach().cpu(), is_bgr), size, boxes))
    return tuple(previews)


def _png(picture: Tensor, is_bgr: bool) -> str:
    """Return a small PNG of the picture, in base64.

    OpenMMLab's images are BGR until they are normalised.
    """
    stride = math.ceil(max(picture.shape[1:]) / _PREVIEW_SIDE)
    small = picture[:3, ::stride, ::stride].expand(3, -1, -1)
    if small.is_floating_point():
        small = small.float().masked_fill(~small.float().isfinite(), 0)
        small = (small - small.min()) / (small.max() - small.min()).clamp(min=1e-12) * 255
    elif is_bgr:
        small = small.flip(0)
    rows = small.byte().permute(1, 2, 0).flatten(1).tolist()
    chunks = {
        b'IHDR': struct.pack('!IIBBBBB', small.size(2), small.size(1), 8, 2, 0, 0, 0),
        b'IDAT': zlib.compress(b''.join(b'\0' + bytes(row) for row in rows)),
        b'IEND': b'',
    }
    data = b''.join(
        struct.pack('!I', len(body)) + tag + body + struct.pack('!I', zlib.crc32(tag + body))
        for tag, body in chunks.items()
    )
    return base64.b64encode(b'\x89PNG\r\n\x1a\n' + data).decode()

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

from torch import Tensor, nn

from mmddp_guard import backend, samples
from mmddp_guard.backend import archive
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.diagnosis.verdict import MOST_CAPTURED_RANKS
from mmddp_guard.errors import failsafe
from mmddp_guard.monitor.messages import OfferRequest
from mmddp_guard.records import captures, codec
from mmddp_guard.records.captures import CAPTURE_FORMAT, Header, Preview, Recipe
from mmddp_guard.recovery import snapshots
from mmddp_guard.state import TrainingState
from mmddp_guard.wording import printable

_MOST_DROPS = 3
_MOST_STEPS = _MOST_DROPS + 1  # a single process may catch any number of errors
_MOST_ON_HOST, _MOST_ON_DEVICE = 4, 2  # batches of an accumulation window
_MOST_BATCH_BYTES, _MOST_WEIGHT_BYTES = 2**30, 4 * 2**30
_MOST_PREVIEWS, _PREVIEW_SIDE, _MOST_BOXES = 16, 320, 300
_NO_REPLAY = 'a bad step cannot be replayed'

Buffers = Callable[[], 'dict[nn.Module, dict[str, Tensor]]']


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


class Capturer:
    """Keeps the latest batches, and stores a bad step for a replay.

    A healthy step costs a reference to its batch, and a copy of the random state.

    Args:
        folder: The run's records. None keeps nothing.
    """

    def __init__(
        self,
        state: TrainingState,
        folder: str | None,
        rank: int,
        recipe: Callable[[], Recipe | None],
    ) -> None:
        self._weights, _, self._progress = state
        self._folder = None if self._weights.is_sharded else folder
        self._rank, self._recipe, self._has_recipe = rank, recipe, False
        self._kept: collections.deque[_Kept] = collections.deque()
        self._error, self._earlier_update, self._latest_update = '', 0, 0
        self._evicted_at = 0
        self._written: set[int] = set()

    @property
    def wants_batch(self) -> bool:
        has_it = bool(self._kept) and self._kept[-1].step == self._progress.steps
        return self._folder is not None and self._progress.in_step and not has_it

    @failsafe(_NO_REPLAY)
    def keep(self, batch: object, keywords: Mapping[str, object] | None = None) -> None:
        if self.wants_batch:
            random = backend.random_state(self._weights.accelerator)
            # A forward may take the labels out of a dict that it is given.
            batch = tuple(map(_shallow_copy, batch)) if type(batch) is tuple else batch
            kept = self._kept
            kept.append(_Kept(self._progress.steps, _shallow_copy(batch), keywords, random, [], []))
            if len(kept) > _MOST_ON_DEVICE:
                first = (tensor for _, tensor in samples.tensors_by_key([batch, keywords], depth=4))
                if len(kept) > _MOST_ON_HOST or backend.is_on_device(next(first, None)):
                    self._evicted_at = kept.popleft().step

    def note_autocast(self) -> None:
        if self._kept and not self._kept[-1].autocast:
            self._kept[-1].autocast.extend(backend.autocast_dtypes())

    def note_error(self, error: BaseException) -> None:
        self._error = type(error).__name__

    def end_step(self, is_checked: bool) -> None:
        """Drop the batches that no replay can need any more.

        ``is_checked``: no verdict can come any more for the steps up to the latest update.
        """
        kept, progress = self._kept, self._progress
        if kept and kept[-1].step == progress.steps:
            kept[-1].names[:] = [name for name, _ in progress.batch.images]
        if progress.updated_at != self._latest_update:
            self._earlier_update, self._latest_update = self._latest_update, progress.updated_at
        while kept and kept[0].step <= (
            progress.updated_at if is_checked else self._earlier_update
        ):
            kept.popleft()

    def forget(self) -> None:
        self._kept.clear()
        self._error, self._evicted_at = '', 0

    def request(self, what: str, has_raised: bool, with_weights: bool = True) -> OfferRequest:
        """Make a request to store the open step, where no monitor asks for it."""
        summary = f'rank {self._rank} {what} at {self._progress.label}'
        kind = 'crash' if has_raised else 'nonfinite'
        return OfferRequest(kind, self._progress.steps, summary, True, with_weights)

    def write_drop(self, causes: Mapping[int, Cause], error: BaseException, count: int) -> None:
        """Store the step for a replay, after the rollback of a run's drop number ``count``."""
        guilty = sorted(causes)[:MOST_CAPTURED_RANKS]
        if self._rank in guilty and count <= _MOST_DROPS:
            cause, is_first = causes[self._rank], self._rank == guilty[0]
            self.note_error(error)
            request = self.request(cause.without_message, cause.failure is not None, is_first)
            replay = self.write(request)
            if replay and is_first:
                text = f'mmddp_guard: to run step {request.step} again: {replay}'
                logging.getLogger('mmddp_guard').warning('%s', printable(text))
        self.forget()

    def write(self, request: OfferRequest, buffers: Buffers = dict) -> str:
        """Stores the batches since the last update, if any, and returns how to replay them."""
        progress = self._progress
        kept = [
            record
            for record in list(self._kept)
            if progress.updated_at < record.step <= request.step
        ]
        has_room = len(self._written) < _MOST_STEPS or request.step in self._written
        if self._folder is None or not (has_room and (kept or request.wants_weights)):
            return ''
        self._written.add(request.step)
        header = Header(CAPTURE_FORMAT, request.step, self._rank)
        is_broken = self._weights.accelerator.has_broken_context()
        try:
            os.makedirs(self._folder, exist_ok=True)
            with contextlib.ExitStack() if is_broken else self._weights.accelerator.idle_stream():
                if request.wants_batch and kept:
                    self._write_batches(
                        request, kept[::-1], header._replace(broke_device=is_broken)
                    )
                if request.wants_weights and not is_broken:
                    self._write_weights(header, buffers)
        except Exception as error:
            text = 'mmddp_guard: rank %d could not store step %d for a replay: %s'
            log = logging.getLogger('mmddp_guard')
            log.warning(text, self._rank, request.step, printable(repr(error))[:300])
            return ''
        if not (request.wants_batch and kept):
            return ''
        if self._has_recipe:
            return f'mmddp-guard replay {shlex.quote(self._folder)}'
        return f'mmddp_guard.replay({self._folder!r}, model)'

    def _write_batches(self, request: OfferRequest, kept: list[_Kept], header: Header) -> None:
        if kept[0].step == self._progress.steps:
            kept[0].names[:] = [name for name, _ in self._progress.batch.images]
        header = header._replace(
            kind=request.kind,
            summary=request.summary,
            error=self._error if request.kind == 'crash' else '',
            was_on_device=self._weights.is_on_device,
            lacks_batches=self._evicted_at > self._progress.updated_at,
            recipe=self._recipe(),
        )
        self._has_recipe = header.recipe is not None
        with contextlib.suppress(Exception):  # a batch of a shape that is not known
            header = header._replace(previews=_previews(kept[0], header.recipe is not None))
        content = [record._asdict() for record in kept]
        self._store(
            captures.batch_name(request.step, self._rank), header, content, _MOST_BATCH_BYTES
        )

    def _write_weights(self, header: Header, buffers: Buffers) -> None:
        name, module = captures.weights_name(header.step), self._weights.module
        if os.path.exists(os.path.join(self._folder or '', name)):
            return
        with snapshots.in_state_dict(buffers()):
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

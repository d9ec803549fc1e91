"""A ``DataParallel`` that keeps each image with its own targets."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from mmddp_guard import backend
from mmddp_guard.patching import Original, Patches
from mmddp_guard.records.schema import TOTAL

_DIMS_OF_IMAGES = 4


class SampleDataParallel(nn.DataParallel):  # type: ignore[type-arg]
    """Splits a list with an entry for each sample by sample. torch's slices inside the entries.

    It also gathers outputs whose keys, shapes or presence differ between the replicas.
    """

    _counts: Sequence[int] = ()  # of the latest batch's samples, by replica

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[object]) -> object:
        arguments = {**{f'argument {n}': value for n, value in enumerate(inputs)}, **(kwargs or {})}
        size = _batch_size(arguments, self.dim)
        share = -(-size // len(device_ids)) or 1  # as torch.chunk, so other models train as before
        spans = [range(at, min(at + share, size)) for at in range(0, max(size, 1), share)]
        self._counts = [len(span) for span in spans]
        layouts = vars(self).setdefault('_layouts', {})
        parts = [
            _Share(span, size, self.dim, index, device_ids, layouts).of(arguments, '')
            for index, span in enumerate(spans)
        ]
        names = list(arguments)[: len(inputs)]
        return tuple(tuple(map(part.pop, names)) for part in parts), tuple(parts)

    def replicate(self, module: object, device_ids: Sequence[Any]) -> Any:
        """Replicate the module, and make each replica list its parameters.

        torch's replicas list no parameters, so ``model.device`` raises in transformers 5.
        """
        replicas = super().replicate(module, device_ids)
        for replica in replicas:
            backend.list_replicated_parameters(replica)
        return replicas

    def gather(self, outputs: Any, output_device: object) -> object:
        return _Joiner(self._counts, self.dim, output_device).join(list(outputs))


def move(tensor: Tensor, device: Any) -> Tensor:
    return tensor.to(torch.device('cpu') if device == -1 else device)


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(value, '_fields')


def _fields(value: Any) -> Mapping[object, object] | None:
    """Return the parts of a container that has them by name."""
    if isinstance(value, Mapping):
        return value
    if hasattr(value, '_asdict'):
        return dict(value._asdict())
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return (
        {f.name: getattr(value, f.name) for f in dataclasses.fields(value)} if is_record else None
    )


def _like(model: Any, parts: Any) -> object:
    if _is_list(model):
        return type(model)(parts)
    if type(model) is dict:
        return parts
    if dataclasses.is_dataclass(model) or hasattr(model, '_fields'):
        return type(model)(**parts)
    other = copy.copy(model)  # constructors differ, as defaultdict's does
    other.clear()
    other.update(parts)
    return other


def _tensors(value: Any, into_lists: bool) -> Iterator[Tensor]:
    fields = _fields(value)
    if isinstance(value, Tensor):
        yield value
    elif fields is not None or (into_lists and _is_list(value)):
        for part in value if fields is None else fields.values():
            yield from _tensors(part, into_lists)


def _batch_size(arguments: Mapping[str, Any], dim: int) -> int:
    """Return the batch size.

    It is that of the tensor with the most dimensions, which holds the images, or else the length of
    the first list.
    """
    tensors = [tensor for tensor in _tensors(arguments, into_lists=False) if tensor.dim() > dim]
    lists = [value for value in arguments.values() if _is_list(value) and not _is_shape(value)]
    if not tensors:
        return len(lists[0]) if lists else 1
    images = int(max(tensors, key=Tensor.dim).size(dim))
    if any(len(value) == images for value in lists):
        return images
    # A sample may have several images, as a clip has.
    counts = (int(tensor.size(dim)) for tensor in tensors if tensor.dim() > dim + 1)
    return min((count for count in counts if count > 1 and images % count == 0), default=images)


def _is_shape(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(part, (int, float)) for part in value)


@dataclasses.dataclass
class _Share:
    """Cuts one replica's part out of a batch.

    ``layouts`` says which lists were per sample before.
    """

    span: range
    size: int
    dim: int
    index: int
    devices: Sequence[object]
    layouts: dict[str, bool] = dataclasses.field(default_factory=dict)

    def of(self, value: Any, name: str) -> Any:
        fields = _fields(value)
        if isinstance(value, Tensor):
            return self._whole(self._rows(value, name))
        if fields is not None:
            parts = {key: self.of(part, f'{name}.{key}') for key, part in fields.items()}
            return _like(value, parts)
        if not _is_list(value) or _is_shape(value):
            return value
        if self._is_per_sample(value, name):
            return _like(value, [self._whole(value[at]) for at in self.span])
        return _like(value, [self.of(part, f'{name}[{at}]') for at, part in enumerate(value)])

    def _is_per_sample(self, value: Sequence[Any], name: str) -> bool:
        """Return whether the list has one entry for each sample.

        Two views of two images look like two images with two masks each.
        """
        could_be_batches = all(
            isinstance(part, Tensor) and part.dim() > self.dim and part.size(self.dim) == self.size
            for part in value
        )
        if len(value) == self.size and could_be_batches:
            return self.layouts.get(name, all(part.dim() < _DIMS_OF_IMAGES for part in value))
        self.layouts[name] = len(value) == self.size
        return self.layouts[name]

    def _rows(self, tensor: Tensor, name: str) -> Tensor:
        rows = tensor.size(self.dim) if tensor.dim() > self.dim else None
        if rows == self.size:
            return tensor.narrow(self.dim, self.span.start, len(self.span))
        if rows == len(self.devices):  # as the Trainer passes its count of items
            return tensor.narrow(self.dim, self.index, 1)
        if rows is None or rows == 1:
            return tensor
        if rows and rows % self.size == 0:
            each = rows // self.size
            return tensor.narrow(self.dim, self.span.start * each, len(self.span) * each)
        raise ValueError(
            f'mmddp_guard: {name[1:]} has {rows} rows, and the batch has {self.size} samples, so '
            'it cannot be split by sample. Pass it as a list with one entry for each sample, or '
            'train under torchrun.'
        )

    def _whole(self, value: Any) -> object:
        fields = _fields(value)
        if isinstance(value, Tensor):
            return move(value, self.devices[self.index])
        if fields is not None:
            return _like(value, {key: self._whole(part) for key, part in fields.items()})
        if _is_list(value):
            return _like(value, [self._whole(part) for part in value])
        can_move = callable(getattr(value, 'to', None)) and not isinstance(value, nn.Module)
        return move(value, self.devices[self.index]) if can_move else value


@dataclasses.dataclass
class _Joiner:
    counts: Sequence[int]
    dim: int
    device: object

    def join(self, values: list[object], key: object = None) -> object:
        present = [value for value in values if value is not None]
        if not present:
            return None
        first = present[0]
        if all(isinstance(value, Tensor) for value in present):
            return self._tensors(values, key)
        if all(_fields(value) is not None for value in present):
            tables = [_fields(value) or {} for value in values]
            keys = dict.fromkeys(key for table in tables for key in table)
            return _like(first, {k: self.join([t.get(k) for t in tables], k) for k in keys})
        if all(map(_is_list, present)):
            return self._lists(values, first)
        if any(isinstance(value, Tensor) for value in present) and all(map(_is_scalar, present)):
            like = next(value for value in present if isinstance(value, Tensor))
            floats = (
                v if v is None or isinstance(v, Tensor) else like.new_tensor(v) for v in values
            )
            return self._tensors(list(floats), key)
        is_plain = all(isinstance(value, (int, float, str)) for value in present)
        return first if is_plain and len(set(present)) == 1 else values

    def _tensors(self, values: list[Any], key: object) -> object:
        moved = [None if value is None else move(value, self.device) for value in values]
        present = [value for value in moved if value is not None]
        if not any(value.dim() for value in present):
            if key == TOTAL:  # a replica without a loss counts, with zero, as a rank would
                present = [torch.zeros_like(present[0]) if v is None else v for v in moved]
            return torch.stack([value.to(present[0].dtype) for value in present])
        dim = self.dim
        others = {(*value.shape[:dim], *value.shape[dim + 1 :], value.dim()) for value in present}
        by_sample = all(
            value is None or (value.dim() > dim and value.size(dim) == count)
            for value, count in zip(moved, self.counts)
        )
        if len(others) == 1 and (len(present) == len(moved) or not by_sample):
            return torch.cat(present, dim)
        if not by_sample:
            return moved
        # Joined, these rows would no longer line up with the samples.
        rows = ([None] * n if v is None else v.unbind(dim) for v, n in zip(moved, self.counts))
        return [row for replica_rows in rows for row in replica_rows]

    def _lists(self, values: list[Any], first: object) -> object:
        pairs = [(v, count) for v, count in zip(values, self.counts) if v is not None]
        has_one_each = isinstance(first, list) and all(len(v) == count for v, count in pairs)
        if has_one_each and not self._holds_batches(pairs):
            by_replica = (v or [None] * count for v, count in zip(values, self.counts))
            whole = _Share(range(0), 0, self.dim, 0, [self.device])._whole
            return [whole(entry) for entries in by_replica for entry in entries]
        longest = max(len(value) for value, _ in pairs)
        columns = ([v[at] if at < len(v or ()) else None for v in values] for at in range(longest))
        return _like(first, [self.join(column) for column in columns])

    def _holds_batches(self, pairs: list[tuple[Any, int]]) -> bool:
        """Return whether the lists' entries are whole batches.

        A list of layers' outputs is such a list, and its length may equal the count by chance.
        """
        fits = [
            tensor.dim() > self.dim and tensor.size(self.dim) == count
            for value, count in pairs
            for tensor in _tensors(value, into_lists=True)
        ]
        entries = [entry for value, _ in pairs for entry in value]
        are_losses = all(isinstance(entry, Tensor) and not entry.dim() for entry in entries)
        is_even = len({len(value) for value, _ in pairs}) == 1
        return is_even and bool(fits) and (all(fits) or are_losses)


def _is_scalar(value: object) -> bool:
    return not value.dim() if isinstance(value, Tensor) else isinstance(value, (int, float))


def split_by_sample(trainer: object) -> Any:
    """Make this trainer use ``SampleDataParallel`` wherever it would use ``DataParallel``.

    Returns:
        The trainer.
    """
    if not hasattr(trainer, '_wrap_model'):
        raise TypeError(
            f'mmddp_guard: split_by_sample takes a transformers Trainer, not a '
            f'{type(trainer).__name__}. Wrap a model in mmddp_guard.SampleDataParallel.'
        )
    Patches().wrap(trainer, '_wrap_model', _wrap_model)
    return trainer


def _wrap_model(original: Original, *args: object, **kwargs: object) -> object:
    model = original(*args, **kwargs)
    if type(model) is nn.DataParallel:
        model.__class__ = SampleDataParallel
    return model

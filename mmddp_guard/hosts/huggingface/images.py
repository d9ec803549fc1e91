"""Names the images of a detector's batch, without waiting for a GPU."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from typing import Any

from mmddp_guard.patching import Patches


class Images:
    """accelerate moves a batch before the Trainer sees it, so the ids are read on that way."""

    def __init__(self, patches: Patches) -> None:
        self._ids: dict[int, int] = {}  # by the identity of the moved tensor
        patches.wrap(
            importlib.import_module('accelerate.data_loader'), 'send_to_device', self._move
        )

    def _move(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        moved = original(batch, *args, **kwargs)
        with contextlib.suppress(Exception):  # a batch of another kind
            for before, after in zip(_image_ids(batch), _image_ids(moved)):
                if after.is_cuda and not before.is_cuda:
                    self._ids[id(after)] = int(before)
                    weakref.finalize(after, self._ids.pop, id(after), None)
        return moved

    def of(self, batch: Any) -> tuple[list[str], list[bool]]:
        """The names, and whether each image has ground truth."""
        try:
            names = [self._name(place, its) for place, its in enumerate(_image_ids(batch), 1)]
            return names, [
                len(label['class_labels']) > 0 for label in batch['labels'][: len(names)]
            ]
        except Exception:  # a batch of another kind
            return [], []

    def _name(self, place: int, image_id: Any) -> str:
        if getattr(image_id, 'is_cuda', False):
            image_id = self._ids.get(id(image_id))
        return f'number {place}' if image_id is None else f'image_id {int(image_id)}'


def _image_ids(batch: Any) -> list[Any]:
    labels = batch['labels']
    return [label.get('image_id') for label in labels] if isinstance(labels, list) else []

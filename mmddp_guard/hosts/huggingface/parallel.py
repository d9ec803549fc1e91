"""Makes a ``Trainer`` that was started with plain ``python`` split its batches by sample."""

from __future__ import annotations

from typing import Any

from torch import nn

from mmddp_guard.hosts.data_parallel import SampleDataParallel
from mmddp_guard.patching import Patches


def split_by_sample(trainer: Any) -> Any:
    """Wherever this trainer would use ``DataParallel``, it uses ``SampleDataParallel``.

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


def _wrap_model(original: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    if type(model) is nn.DataParallel:
        model.__class__ = SampleDataParallel
    return model

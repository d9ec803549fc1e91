"""Reads a config as plain dicts. Pure logic."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

Config = Mapping[str, Any]


def dicts_in(value: Any) -> Iterator[Any]:
    """Outermost first, and in the order of a pipeline."""
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, (Mapping, list, tuple)):
        for part in list(value.values() if isinstance(value, Mapping) else value):
            yield from dicts_in(part)


def type_of(part: Any) -> str:
    """Without a scope. A pure-Python config has the class itself."""
    kind = part.get('type', '') if isinstance(part, Mapping) else ''
    return str(kind.__name__ if isinstance(kind, type) else kind).rpartition('.')[2]


def first(value: Any, *keys: str) -> Any:
    """The first of these settings, wherever it is."""
    found = (part[key] for key in keys for part in dicts_in(value) if part.get(key) is not None)
    return next(found, None)


def training_data(config: Config) -> Any:
    return config.get('train_dataloader') or (config.get('data') or {}).get('train') or {}


def looks_like_mmcv1(config: Config) -> bool | None:
    """None if nothing tells."""
    if {'train_dataloader', 'default_scope', 'optim_wrapper'}.intersection(config):
        return False
    if 'data_preprocessor' in (config.get('model') or {}):
        return False
    is_old = 'train' in (config.get('data') or {}) or {'lr_config', 'runner'}.intersection(config)
    return True if is_old else None

"""Loads a config with the installed generation, or says in one line why that fails."""

from __future__ import annotations

import argparse
import importlib
import inspect
import os
import sys
import traceback
from types import ModuleType
from typing import Any, Mapping, NamedTuple, Sequence

from mmddp_guard import hosts
from mmddp_guard.hosts import configs

_OTHER_GENERATION = (
    '{} is a config for {}, and this environment has {}. Run check where you would train it.'
)


class CannotCheck(Exception):
    """The text ends the sentence "could not tell: ..."."""


class Loaded(NamedTuple):
    """``is_imported`` is whether a training run would import the guard."""

    config: Any
    bases: list[Mapping[str, Any]]
    is_mmcv1: bool
    is_imported: bool
    is_pure_python: bool


def load(path: str, settings: Sequence[str] = ()) -> Loaded:
    if not os.path.isfile(path):
        raise CannotCheck(f'{path} is {"a folder" if os.path.isdir(path) else "missing"}.')
    is_mmcv1 = hosts.has_mmcv1()
    if not (is_mmcv1 or hosts.is_installed('mmengine')):
        raise CannotCheck('neither mmengine nor mmcv is installed. Run check where you train.')
    library: Any = importlib.import_module('mmcv' if is_mmcv1 else 'mmengine')
    sys.path.insert(0, os.getcwd())  # as dist_train.sh does, for custom_imports
    try:
        with configs.noting_files(library.Config) as files:
            config = library.Config.fromfile(path, import_custom_modules=False)
        _require_generation(path, configs.looks_like_mmcv1(config), is_mmcv1)
        is_pure_python = getattr(library.Config, '_is_lazy_import', lambda _: False)(path)
        imports = {} if is_pure_python else dict(config.get('custom_imports') or {})
        if configs.imports_only_the_guard(config) and not is_pure_python:
            library.utils.import_modules_from_strings(**configs.lost_imports(files))
        modules = library.utils.import_modules_from_strings(**imports) if imports else []
        config.merge_from_dict(_parsed(library, settings))
        list(configs.dicts_in(dict(config)))  # makes a pure-Python config import what it names
    except CannotCheck:
        raise
    except (Exception, SystemExit) as error:
        if is_mmcv1 and ('::' in str(error) or "'mmengine" in str(error)):
            _require_generation(path, False, is_mmcv1)
        raise CannotCheck(f'{path} has an error{_line_in(path, error)}: {gist(error)}') from None
    if not isinstance(config.get('model'), Mapping):
        raise CannotCheck(f'{path} defines no model.')
    modules = modules if isinstance(modules, list) else [modules]
    is_imported = any(map(_imports_the_guard, modules))
    return Loaded(config, files[:-1], is_mmcv1, is_imported, is_pure_python)


def _require_generation(path: str, wants_mmcv1: bool | None, is_mmcv1: bool) -> None:
    if wants_mmcv1 not in (None, is_mmcv1):
        names = ['MMEngine', 'MMCV 1.x'][:: 1 if is_mmcv1 else -1]
        raise CannotCheck(_OTHER_GENERATION.format(path, *names))


def _parsed(library: ModuleType, settings: Sequence[str]) -> dict[str, object]:
    for setting in settings:
        if '=' not in setting:
            raise CannotCheck(f'--cfg-options takes KEY=VALUE, not {setting!r}.')
    given = argparse.Namespace()
    library.DictAction([], 'settings')(None, given, settings)
    return dict(given.settings)


def _imports_the_guard(module: ModuleType) -> bool:
    try:
        return 'mmddp_guard' in module.__name__ or 'mmddp_guard' in inspect.getsource(module)
    except (AttributeError, OSError, TypeError):
        return False


def _line_in(path: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [own.lineno for own in frames if os.path.abspath(own.filename) == os.path.abspath(path)]
    return f' in line {lines[-1]}' if lines else ''


def gist(error: BaseException) -> str:
    """A failed import is re-raised with advice, or with no text at all."""
    while isinstance(error, ImportError) and isinstance(error.__context__, ImportError):
        error = error.__context__
    return f'{type(error).__name__}: {" ".join(str(error).split())[:300]}'

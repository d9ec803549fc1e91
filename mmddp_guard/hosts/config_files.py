"""What the guard takes from an OpenMMLab config, and from the files that it builds on."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
import traceback
from typing import Any, Iterator, Mapping

from mmddp_guard.check import mistakes
from mmddp_guard.errors import GuardError
from mmddp_guard.patching import Patches

_KEYS = frozenset(['custom_hooks', 'custom_imports'])  # whose lists replace those of a base
_guards_every_runner = False


def guard_every_runner() -> None:
    global _guards_every_runner
    _guards_every_runner = True
    for frame, _ in traceback.walk_stack(sys._getframe()):  # the config that imports us
        kind, variables = frame.f_globals.get('Config'), frame.f_locals
        if frame.f_code.co_name == 'fromfile' and hasattr(kind, '_file2dict'):
            _import_those_of_bases(kind, variables['filename'], variables['cfg_dict'])


def follow_loading(kind: Any) -> None:
    """For each later config, which finds us imported already."""

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        if _guards_every_runner and kwargs.get('import_custom_modules', (*args[2:], True)[0]):
            _import_those_of_bases(kind, config.filename, config)
        return config

    Patches().wrap(kind, 'fromfile', load)


def _import_those_of_bases(kind: Any, path: str, config: Any) -> None:
    if mistakes.imports_only_the_guard(config):
        lost = mistakes.lost_imports(_files(kind, path))
        library = importlib.import_module(kind.__module__.partition('.')[0])
        library.utils.import_modules_from_strings(**lost)
        # The copy in the work folder needs them too.
        config['custom_imports']['imports'] = [*lost['imports'], *mistakes.imports_of(config)]


def wanted_options(config: Any) -> dict[str, Any] | None:
    """None unless the guard is on without being named as a hook."""
    options = None if config is None else config.get(mistakes.OPTIONS_KEY)
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(
            f'mmddp_guard: {mistakes.OPTIONS_KEY} must be a dict of options, not {options!r}.'
        )
    return dict(options or {}) if _guards_every_runner or options is not None else None


def of_caller(kind: type) -> Any:
    """MMCV 1.x gives its runner no config. The toolbox's function that calls it has one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = (frame.f_locals.get('cfg') for frame in frames if 'cfg' in frame.f_code.co_varnames)
    return next((config for config in found if isinstance(config, kind)), None)


def refuse_lost_hooks(config: Any) -> None:
    if getattr(config, 'filename', None) and mistakes.has_only_the_guard(config):
        refusal = mistakes.refusal(_files(type(config), config.filename))
        if refusal:
            raise GuardError(refusal)


@contextlib.contextmanager
def noting_files(kind: Any) -> Iterator[list[Mapping[str, Any]]]:
    """Each file that is read meanwhile, merged with its bases, which come before it."""
    files: list[Mapping[str, Any]] = []

    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        files.append({key: result[0][key] for key in _KEYS.intersection(result[0])})
        return result

    patches = Patches()
    for reader in {'_file2dict', '_parse_lazy_import'}.intersection(vars(kind)):
        patches.wrap(kind, reader, read)
    try:
        yield files
    finally:
        patches.undo()


def _files(kind: Any, path: str) -> list[Mapping[str, Any]]:
    """Empty if the config cannot be read a second time, as after a change of folder."""
    state = random.getstate()
    try:
        with noting_files(kind) as files:
            kind.fromfile(path, import_custom_modules=False)
    except Exception:
        return []
    finally:
        random.setstate(state)
    return files

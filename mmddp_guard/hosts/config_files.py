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
    for frame, _ in traceback.walk_stack(sys._getframe()):
        kind = frame.f_globals.get('Config')
        if frame.f_code.co_name == 'fromfile' and hasattr(kind, '_file2dict'):
            _keep_imports_of_bases(kind, frame.f_locals['filename'])


def _keep_imports_of_bases(kind: Any, path: str) -> None:
    library = importlib.import_module(kind.__module__.partition('.')[0])
    for file in reversed(_files(kind, path)):
        imports = dict(file.get('custom_imports') or {})
        names = imports.get('imports', [])
        packages = {
            name.partition('.')[0] for name in ([names] if isinstance(names, str) else names)
        }
        if 'custom_imports' in file and packages != {'mmddp_guard'}:
            library.utils.import_modules_from_strings(**{'imports': [], **imports})
            return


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

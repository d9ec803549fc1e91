"""What the guard takes from an OpenMMLab config, and the mistakes that one can make in it."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
import traceback
from typing import Any, Iterator, Mapping, Sequence

from mmddp_guard.errors import GuardError
from mmddp_guard.options import OPTION_NAMES, Options, merge_options, reason_of
from mmddp_guard.patching import Patches

HOOK, WRAPPER = 'DDPGuardHook', 'GuardedDistributedDataParallel'
AUTO, OPTIONS_KEY = 'mmddp_guard.auto', 'ddp_guard'
IMPORT_LINE = "custom_imports = dict(imports=['mmddp_guard'], allow_failed_imports=False)"
AUTO_LINE = f"custom_imports = dict(imports=['{AUTO}'], allow_failed_imports=False)"
_ONLY_CHECKS = ('NumClassCheckHook',)  # in the base of every config of mmdet 2
HOOK_LINE = f"custom_hooks = [dict(type='{HOOK}')]"
PURE_PYTHON_LINES = (
    f'from mmddp_guard import {HOOK}',
    f'default_hooks.update(guard=dict(type={HOOK}))',
)
_KEYS = frozenset(['custom_hooks', 'custom_imports'])  # whose lists replace those of a base

Config = Mapping[str, Any]


def dicts_in(value: object) -> Iterator[Any]:
    """Yield the dicts inside a value, outermost first, and in the order of a pipeline."""
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, (Mapping, list, tuple)):
        for part in list(value.values() if isinstance(value, Mapping) else value):
            yield from dicts_in(part)


def type_of(part: object) -> str:
    """Return a part's type name without a scope. A pure-Python config has the class itself."""
    kind = part.get('type', '') if isinstance(part, Mapping) else ''
    return str(kind.__name__ if isinstance(kind, type) else kind).rpartition('.')[2]


def first(value: object, *keys: str) -> Any:
    """Return the first of these settings, wherever it is."""
    found = (part[key] for key in keys for part in dicts_in(value) if part.get(key) is not None)
    return next(found, None)


def training_data(config: Config) -> object:
    return config.get('train_dataloader') or (config.get('data') or {}).get('train') or {}


def looks_like_mmcv1(config: Config) -> bool | None:
    """Return whether the config is for MMCV 1.x, or None if nothing tells."""
    if {'train_dataloader', 'default_scope', 'optim_wrapper'}.intersection(config):
        return False
    if 'data_preprocessor' in (config.get('model') or {}):
        return False
    is_old = 'train' in (config.get('data') or {}) or {'lr_config', 'runner'}.intersection(config)
    return True if is_old else None


def _hooks(config: Config) -> list[object]:
    return [*(config.get('custom_hooks') or ()), *(config.get('default_hooks') or {}).values()]


def guards_in(config: Config) -> list[Any]:
    parts = [*_hooks(config), config.get('model_wrapper_cfg')]
    return [part for part in parts if type_of(part) in (HOOK, WRAPPER)]


def imports_of(config: Config) -> list[str]:
    names = (config.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)


def imports_only_the_guard(config: Config) -> bool:
    names = imports_of(config)
    return AUTO in names and all(name.startswith('mmddp_guard') for name in names)


def lost_imports(files: Sequence[Config]) -> dict[str, Any]:
    """Return the ``custom_imports`` that a list of only our modules has replaced."""
    importing = [
        file for file in files if 'custom_imports' in file and not imports_only_the_guard(file)
    ]
    return (
        {**(importing[-1]['custom_imports'] or {}), 'imports': imports_of(importing[-1])}
        if importing
        else {'imports': []}
    )


def is_guarded(config: Config) -> bool:
    return bool(guards_in(config)) or OPTIONS_KEY in config or AUTO in imports_of(config)


def _names(config: Config) -> list[str]:
    return [type_of(hook) for hook in config.get('custom_hooks') or ()]


def has_only_the_guard(config: Config) -> bool:
    return set(_names(config)) == {HOOK}


def refusal(files: Sequence[Config]) -> str:
    """Return why a config whose ``custom_hooks`` hold only the guard is refused, if it is."""
    lists = [
        _names(file) for file in files if 'custom_hooks' in file and not has_only_the_guard(file)
    ]
    lost = [name for names in lists[-1:] for name in names if name not in (HOOK, *_ONLY_CHECKS)]
    if not lost:
        return ''
    return (
        f"custom_hooks = [{HOOK}] replaces the base config's list, and so drops "
        f'{", ".join(lost)}.\n'
        f'  To keep those hooks, delete that line, and write:\n    {AUTO_LINE}\n'
        f'  To drop them, write:\n    {AUTO_LINE}\n    custom_hooks = []\n'
        f"  The hook's options go in {OPTIONS_KEY} = dict(...). In a pure-Python config, write "
        f'{PURE_PYTHON_LINES[1]} in place of custom_imports.'
    )


def find_mistakes(
    config: Config,
    bases: Sequence[Config],
    is_imported: bool,
    is_mmcv1: bool,
    is_pure_python: bool = False,
) -> list[str]:
    """Return a message for each mistake in how the config sets up the guard.

    ``bases`` are the files that the config builds on, each merged, in the order of loading.
    """
    guards = guards_in(config)
    keep = f"Write custom_hooks = [*_base_.custom_hooks, dict(type='{HOOK}')]"
    keep = f'Write custom_hooks += [dict(type={HOOK})]' if is_pure_python else keep
    found = [
        *_lost_hooks(config, bases, 'Repeat those hooks in the list.' if is_mmcv1 else keep),
        *_wrapper(config, is_mmcv1),
        *_options([*guards, {**(config.get(OPTIONS_KEY) or {}), 'type': HOOK}]),
    ]
    if not is_imported and any(isinstance(guard['type'], str) for guard in guards):
        fix = (
            f'A pure-Python config ignores custom_imports. Write: {"; ".join(PURE_PYTHON_LINES)}'
            if is_pure_python
            else f"Add 'mmddp_guard' to custom_imports: {IMPORT_LINE}"
        )
        found.append(f'{type_of(guards[0])} is named, but nothing imports it. {fix}')
    if not is_imported and OPTIONS_KEY in config and not guards:
        found.append(f'{OPTIONS_KEY} is set, but nothing imports the guard. Add: {AUTO_LINE}')
    if is_imported and not is_guarded(config):
        found.append(f'mmddp_guard is imported, but training is not guarded. Write: {AUTO_LINE}')
    return found


def _lost_hooks(config: Config, bases: Sequence[Config], fix: str) -> Iterator[str]:
    unguarded = [
        _names(base) for base in bases if 'custom_hooks' in base and HOOK not in _names(base)
    ]
    lost = [name for names in unguarded[-1:] for name in names if name not in _names(config)]
    if lost and HOOK in _names(config):
        yield f"custom_hooks replaces the base config's list, and so drops {', '.join(lost)}. {fix}"


def _wrapper(config: Config, is_mmcv1: bool) -> Iterator[str]:
    wrapper = config.get('model_wrapper_cfg')
    if wrapper is None:
        return
    if is_mmcv1:
        yield f'MMCV 1.x ignores model_wrapper_cfg. Use the hook: {HOOK_LINE}'
        return
    if config.get('find_unused_parameters') and 'find_unused_parameters' not in wrapper:
        yield (
            'MMEngine discards the top-level find_unused_parameters once model_wrapper_cfg is set. '
            + ('The guard does not need it.' if guards_in(config) else 'Move it in there.')
        )
    if type_of(wrapper) != WRAPPER and 'broadcast_buffers' not in wrapper:
        yield (
            'MMEngine discards its broadcast_buffers=False once model_wrapper_cfg is set. '
            'Repeat it in there.'
        )


def _options(guards: Sequence[Any]) -> Iterator[str]:
    merged: dict[str, object] = {}
    for guard in guards:
        is_hook = type_of(guard) == HOOK
        options = {
            name: value
            for name, value in guard.items()
            if name in OPTION_NAMES or (is_hook and name not in ('type', 'priority', '_scope_'))
        }
        try:
            Options.checked(options)
            merged = merge_options(merged, options)
        except (TypeError, ValueError) as error:
            yield f'{type_of(guard)}: {reason_of(error)}'


_guards_every_runner = False


def guard_every_runner() -> None:
    global _guards_every_runner
    _guards_every_runner = True
    for frame, _ in traceback.walk_stack(sys._getframe()):  # the config that imports us
        kind, variables = frame.f_globals.get('Config'), frame.f_locals
        if frame.f_code.co_name == 'fromfile' and hasattr(kind, '_file2dict'):
            _import_those_of_bases(kind, variables['filename'], variables['cfg_dict'])


def follow_loading(kind: object) -> None:
    """Import the bases' ``custom_imports`` for later configs, which find us imported already."""

    def load(original: Any, *args: object, **kwargs: object) -> object:
        config = original(*args, **kwargs)
        if _guards_every_runner and kwargs.get('import_custom_modules', (*args[2:], True)[0]):
            _import_those_of_bases(kind, config.filename, config)
        return config

    Patches().wrap(kind, 'fromfile', load)


def _import_those_of_bases(kind: object, path: str, config: Any) -> None:
    if imports_only_the_guard(config):
        lost = lost_imports(_files(kind, path))
        library = importlib.import_module(kind.__module__.partition('.')[0])
        library.utils.import_modules_from_strings(**lost)
        # The copy in the work folder needs them too.
        config['custom_imports']['imports'] = [*lost['imports'], *imports_of(config)]


def wanted_options(config: Any) -> dict[str, object] | None:
    """Return the guard's options, or None unless it is on without being named as a hook."""
    options = None if config is None else config.get(OPTIONS_KEY)
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f'mmddp_guard: {OPTIONS_KEY} must be a dict of options, not {options!r}.')
    return dict(options or {}) if _guards_every_runner or options is not None else None


def of_caller(kind: type) -> Any:
    """Return the config in a calling frame.

    MMCV 1.x gives its runner no config. The toolbox's function that calls it has one.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = (frame.f_locals.get('cfg') for frame in frames if 'cfg' in frame.f_code.co_varnames)
    return next((config for config in found if isinstance(config, kind)), None)


def refuse_lost_hooks(config: Any) -> None:
    if getattr(config, 'filename', None) and has_only_the_guard(config):
        reason = refusal(_files(type(config), config.filename))
        if reason:
            raise GuardError(reason)


@contextlib.contextmanager
def noting_files(kind: object) -> Iterator[list[Mapping[str, object]]]:
    """Collect each file that is read meanwhile, merged with its bases, which come before it."""
    files: list[Mapping[str, object]] = []

    def read(original: Any, *args: object, **kwargs: object) -> object:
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


def _files(kind: Any, path: str) -> list[Mapping[str, object]]:
    """Read the config again, and return its files.

    The list is empty if it cannot be read a second time, as after a change of folder.
    """
    state = random.getstate()
    try:
        with noting_files(kind) as files:
            kind.fromfile(path, import_custom_modules=False)
    except Exception:
        return []
    finally:
        random.setstate(state)
    return files

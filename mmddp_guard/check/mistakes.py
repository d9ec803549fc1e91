"""Finds mistakes in how a config sets up the guard. Pure logic."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from mmddp_guard.check.configs import Config, type_of
from mmddp_guard.options import OPTION_NAMES, Options, merge_options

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


def _hooks(config: Config) -> list[Any]:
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
    """The ``custom_imports`` that a list of only our modules has replaced."""
    own = [file for file in files if 'custom_imports' in file and not imports_only_the_guard(file)]
    return (
        {**(own[-1]['custom_imports'] or {}), 'imports': imports_of(own[-1])}
        if own
        else {'imports': []}
    )


def is_guarded(config: Config) -> bool:
    return bool(guards_in(config)) or OPTIONS_KEY in config or AUTO in imports_of(config)


def _names(config: Config) -> list[str]:
    return [type_of(hook) for hook in config.get('custom_hooks') or ()]


def has_only_the_guard(config: Config) -> bool:
    return set(_names(config)) == {HOOK}


def refusal(files: Sequence[Config]) -> str:
    """For a config whose ``custom_hooks`` hold only the guard."""
    lists = [
        _names(file) for file in files if 'custom_hooks' in file and not has_only_the_guard(file)
    ]
    lost = [name for own in lists[-1:] for name in own if name not in (HOOK, *_ONLY_CHECKS)]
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


def find(
    config: Config,
    bases: Sequence[Config],
    is_imported: bool,
    is_mmcv1: bool,
    is_pure_python: bool = False,
) -> list[str]:
    """``bases`` are the files that the config builds on, each merged, in the order of loading."""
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
    lost = [name for own in unguarded[-1:] for name in own if name not in _names(config)]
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
    merged: dict[str, Any] = {}
    for guard in guards:
        is_hook = type_of(guard) == HOOK
        own = {
            name: value
            for name, value in guard.items()
            if name in OPTION_NAMES or (is_hook and name not in ('type', 'priority', '_scope_'))
        }
        try:
            Options.checked(own)
            merged = merge_options(merged, own)
        except (TypeError, ValueError) as error:
            yield f'{type_of(guard)}: {str(error).partition(": ")[2]}'

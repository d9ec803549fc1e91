"""Makes the copies of a config, in the work folder and in checkpoints, load without the guard.

Where the guard is installed, such a copy still switches it on, with the same options.
"""

from __future__ import annotations

from typing import Any

from mmddp_guard.hosts import configs
from mmddp_guard.options import OPTION_NAMES
from mmddp_guard.patching import Original, Patches


def follow_dumping(kind: Any) -> None:
    """Make this ``Config`` class write its portable form."""

    def portable(config: Any) -> Any:
        given = config.to_dict()
        if not _names_the_guard(given):
            return config
        return kind(_rewritten(given), cfg_text=config.text or ' ', filename=config.filename)

    def dump(original: Original, config: object, *args: object, **kwargs: object) -> object:
        return original(portable(config), *args, **kwargs)

    text_of, patches = kind.pretty_text.fget, Patches()
    patches.set(kind, 'pretty_text', property(lambda config: text_of(portable(config))))
    patches.wrap(kind, 'dump', dump)


def _is_ours(module: str) -> bool:
    return module.partition('.')[0] == 'mmddp_guard'


def _names_the_guard(config: configs.Config) -> bool:
    return bool(configs.guards_in(config)) or any(map(_is_ours, configs.imports_of(config)))


def _is_hook(part: object) -> bool:
    return configs.type_of(part) == configs.HOOK


def _rewritten(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with an import that may fail, and no type that only the guard registers."""
    options, imports = dict(config.get(configs.OPTIONS_KEY) or {}), configs.imports_of(config)
    for guard in configs.guards_in(config):
        options.update((name, guard[name]) for name in OPTION_NAMES if name in guard)
    if configs.is_guarded(config):
        imports = [*(name for name in imports if not _is_ours(name)), configs.AUTO]
    changes: dict[str, Any] = {'custom_imports': dict(imports=imports, allow_failed_imports=True)}
    if options:
        changes[configs.OPTIONS_KEY] = options
    if config.get('custom_hooks'):
        changes['custom_hooks'] = [hook for hook in config['custom_hooks'] if not _is_hook(hook)]
    if config.get('default_hooks'):
        changes['default_hooks'] = {
            k: v for k, v in config['default_hooks'].items() if not _is_hook(v)
        }
    wrapper = config.get('model_wrapper_cfg') or {}
    if configs.type_of(wrapper) == configs.WRAPPER:
        stock = {name: value for name, value in wrapper.items() if name not in OPTION_NAMES}
        if 'forward_sync_buffers' not in stock:
            stock.setdefault('broadcast_buffers', False)
        changes['model_wrapper_cfg'] = {**stock, 'type': 'MMDistributedDataParallel'}
    return {**config, **changes}

"""A config on a base that has hooks and imports of its own, for both generations."""

import os
import sys
from pathlib import Path

from mmddp_guard.hosts.configs import AUTO_LINE, HOOK_LINE, IMPORT_LINE

BASE = "custom_imports = dict(imports=['project'])\ncustom_hooks = [dict(type='EMAHook')]\n"
ONE_LINE = f'{AUTO_LINE}\nddp_guard = dict(warn_after=31)'
REPLACING = f'{IMPORT_LINE}\n{HOOK_LINE}'


def load(kind, lines):
    folder = Path(f'configs{os.getpid()}').absolute()
    folder.mkdir()
    (folder / 'project.py').touch()
    (folder / 'base.py').write_text(BASE)
    (folder / 'config.py').write_text(f"_base_ = './base.py'\n{lines}\n")
    sys.path.append(str(folder))
    first, second = (kind.fromfile(str(folder / 'config.py')) for _ in range(2))
    assert first.custom_imports == second.custom_imports  # with us imported already
    assert ('project' in first.custom_imports.imports) == (AUTO_LINE in lines)
    return first


def summary(runner):
    """Whether the base's hook and import are there, and the guard's options."""
    names = [type(hook).__name__ for hook in runner.hooks]
    options = runner.hooks[names.index('DDPGuardHook')].options
    return 'EMAHook' in names, 'project' in sys.modules, options


def advice_in(output):
    """The lines to write for keeping the base's hooks, and for dropping them."""
    parts = output.partition('To keep')[2].partition("The hook's options")[0].split('To drop')
    return ['\n'.join(line.strip() for line in part.splitlines()[1:]) for part in parts]

"""A config on a base that has hooks and imports of its own, for both generations."""

import os
import subprocess
import sys
from pathlib import Path

from mmddp_guard.hosts import configs
from mmddp_guard.hosts.configs import AUTO_LINE, HOOK_LINE, IMPORT_LINE
from tests.support import launch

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


SPELLINGS = [
    ONE_LINE,
    f'{IMPORT_LINE}\n'
    "custom_hooks = [dict(type='EMAHook'), dict(type='DDPGuardHook', warn_after=31)]",
]
WITHOUT_THE_GUARD = """import sys
sys.modules['mmddp_guard'] = None
from {library} import Config
for path in sys.argv[1:]:
    config = Config.fromfile(path)
    assert [hook['type'] for hook in config.custom_hooks] == ['EMAHook']
    assert 'Guard' not in config.pretty_text
"""


def dump(kind, lines, path):
    """Return the options with which the dumped config switches the guard on."""
    config = load(kind, lines)
    config.dump(str(path))
    assert path.read_text() == config.pretty_text
    assert config.custom_imports.allow_failed_imports is False
    return configs.wanted_options(kind.fromfile(str(path)))


def check_dumped_configs(kind, spellings, folder):
    paths = [folder / f'dumped{number}.py' for number in range(len(spellings))]
    for lines, path in zip(spellings, paths):
        assert launch.run(0, dump, kind, lines, path) == [{'warn_after': 31}]
    code = WITHOUT_THE_GUARD.format(library=kind.__module__.partition('.')[0])
    subprocess.run([sys.executable, '-c', code, *map(str, paths)], cwd=folder, check=True)

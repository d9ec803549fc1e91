"""The installed OpenMMLab packages, read from their files: a bad set fails to import."""

from __future__ import annotations

import importlib.util
import re
import sys
from pathlib import Path

from mmddp_guard.doctor.facts import Toolbox

_DISTRIBUTION = re.compile(
    r'(mmcv(?:_full|_lite)?|mmengine(?:_lite)?|mmdet|mmsegmentation|mmrotate)'
    r'-([^-]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info'
)
_TOOLBOXES = ('mmdet', 'mmseg', 'mmrotate')


def _text(path: Path) -> str:
    try:
        return path.read_text(errors='replace')
    except OSError:
        return ''


def _folder(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def _found(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text, re.IGNORECASE)
    return match.group(1) if match else None


def installed() -> dict[str, list[str]]:
    versions: dict[str, list[str]] = {}
    for folder in dict.fromkeys(filter(None, sys.path)):
        for match in filter(
            None, (_DISTRIBUTION.fullmatch(p.name) for p in Path(folder).glob('mm*'))
        ):
            versions.setdefault(match.group(1).replace('_', '-'), []).append(match.group(2))
    return dict(sorted(versions.items()))


def toolboxes() -> dict[str, Toolbox]:
    """With mmcv itself, in the version that an import would get."""
    folders = {name: _folder(name) for name in ('mmcv', *_TOOLBOXES)}
    return {name: _toolbox(folder) for name, folder in folders.items() if folder is not None}


def _toolbox(folder: Path) -> Toolbox:
    version = _found(r'__version__ = .([\w.+]+)', _text(folder / 'version.py'))
    source = _text(folder / '__init__.py')
    lowest, highest = (_found(rf'mmcv_{end}\w* = .(\d[\w.]*)', source) for end in ('min', 'max'))
    is_allowed = bool(re.search(r'mmcv_version\s*<=\s*(digit_version\()?mmcv_max', source))
    return Toolbox(version, (lowest, highest, is_allowed) if lowest and highest else None)


def old_scripts() -> list[str]:
    """The one in the current folder is the one that would be run, if there is one."""
    folders = filter(None, map(_folder, _TOOLBOXES))
    own = Path('tools/train.py')
    scripts = [own] if own.exists() else [folder / '.mim' / own for folder in folders]
    flags = (
        (script, set(re.findall(r"""['"](--local.rank)['"]""", _text(script))))
        for script in scripts
    )
    return [str(script) for script, found in flags if found == {'--local_rank'}]

"""Gathers a node's facts: from the system, the installed packages, the driver and torch."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Mapping

from mmddp_guard import children
from mmddp_guard.children import Child
from mmddp_guard.doctor import rules
from mmddp_guard.doctor.facts import Build, Card, Facts, Link, Setting, Toolbox, meant_name
from mmddp_guard.records.codec import Json

DRIVER_SECONDS = 10.0
TORCH_SECONDS = 90.0  # an import from a network disk
_BACKEND_VARIABLE = re.compile(r'(TORCH_)?NCCL_|GLOO_')
_UP = 1
_DISTRIBUTION = re.compile(
    r'(mmcv(?:_full|_lite)?|mmengine(?:_lite)?|mmdet|mmsegmentation|mmrotate)'
    r'-([^-]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info'
)
_TOOLBOXES = ('mmdet', 'mmseg', 'mmrotate')


def survey(with_torch: bool = True, driver_seconds: float = DRIVER_SECONDS) -> Facts:
    limits = {'cards': driver_seconds, **({'torch': TORCH_SECONDS} if with_torch else {})}
    answers = _run_queries(limits)
    found = answers['cards']
    cards = [Card(*card) for card in found.get('cards', ())]
    return Facts(
        found.get('driver'),
        found.get('error', ''),
        [card._replace(iommu=iommu(card.bus)) for card in cards] if 'cards' in found else None,
        [Link(*link) for link in found.get('links', ())],
        Build(**answers.get('torch', {})),
        shared_memory(),
        memlock(),
        infiniband(),
        interfaces(),
        default_interface(),
        settings(os.environ),
        installed(),
        toolboxes(),
        old_scripts(),
    )


def _run_queries(limits: dict[str, float]) -> dict[str, Json]:
    answers, started = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        running = {}
        for name, seconds in limits.items():
            running[name] = Child(
                f'doctor.queries:query_{name}', Path(folder, name), seconds=seconds
            )
            stack.callback(running[name].kill)
        for name, child in running.items():
            if child.wait(started + limits[name] - time.monotonic()) is None:
                reason = f'no answer came in {limits[name]:.0f} s'
            else:
                reason = f'asking failed: {child.last_line()}'
            answers[name] = child.answer() or {'error': reason}
    return answers


def main(seconds: float) -> None:
    """Survey the node without torch, and send the advice to the parent process.

    This is for a verdict, which cannot wait for torch's import.
    """
    facts = survey(with_torch=False, driver_seconds=seconds)
    children.write_answer({'advice': rules.advise(facts)})


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding='utf-8-sig', errors='replace').strip()
    except OSError:
        return None


def config_files(environment: Mapping[str, str]) -> list[Path]:
    user_file = environment.get('NCCL_CONF_FILE') or os.path.expanduser('~/.nccl.conf')
    return [Path(user_file), Path('/etc/nccl.conf')]


def settings(environment: Mapping[str, str]) -> dict[str, Setting]:
    """Return the NCCL and gloo variables that are set, each with its origin.

    They are taken as NCCL takes them: the environment first, and then the first line that sets a
    name.

    NCCL strips nothing from a name, so one with a blank or a byte order mark is another name.
    """
    found = {k: Setting(v) for k, v in sorted(environment.items()) if _BACKEND_VARIABLE.match(k)}
    for path in config_files(environment):
        with contextlib.suppress(OSError):
            for line in path.read_text(encoding='utf-8', errors='replace').splitlines():
                name, has_value, value = line.partition('=')
                if has_value and _BACKEND_VARIABLE.match(meant_name(name)):
                    found.setdefault(name, Setting(value.strip(), str(path)))
    return found


def shared_memory() -> int | None:
    """Return the number of bytes that are free in ``/dev/shm``."""
    try:
        disk = os.statvfs('/dev/shm')
    except OSError:
        return None
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else None


def memlock() -> int:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return -1 if limit == resource.RLIM_INFINITY else limit


def iommu(bus: str | None, root: Path = Path('/sys')) -> str | None:
    device = root / 'bus/pci/devices' / (bus or '?')
    if not device.exists():
        return None
    return _read(device / 'iommu_group/type') if (device / 'iommu_group').exists() else 'none'


def infiniband(root: Path = Path('/sys')) -> list[str] | None:
    if not (root / 'class/net').is_dir():
        return None
    states = sorted(root.glob('class/infiniband/*/ports/*/state'))
    return [f'{s.parts[-4]}:{s.parts[-2]}' for s in states if 'ACTIVE' in (_read(s) or '')]


def interfaces() -> dict[str, bool] | None:
    """Return whether each network interface is up.

    One whose flags cannot be read counts as up, so that no rule blames it.
    """
    with contextlib.suppress(OSError, ValueError):
        names = [name for _, name in socket.if_nameindex()]
        flags = (_read(Path('/sys/class/net', name, 'flags')) or '1' for name in names)
        return {name: bool(int(bits, 16) & _UP) for name, bits in zip(names, flags)}
    return None


def default_interface() -> str | None:
    routes = (line.split() for line in (_read(Path('/proc/net/route')) or '').splitlines())
    return next((route[0] for route in routes if route[1:2] == ['00000000']), None)


def _folder(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def _first_match(pattern: str, text: str) -> str | None:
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
    """Return the installed toolboxes and mmcv itself, in the versions that an import would get."""
    folders = {name: _folder(name) for name in ('mmcv', *_TOOLBOXES)}
    return {name: _toolbox(folder) for name, folder in folders.items() if folder is not None}


def _toolbox(folder: Path) -> Toolbox:
    version = _first_match(r'__version__ = .([\w.+]+)', _read(folder / 'version.py') or '')
    source = _read(folder / '__init__.py') or ''
    lowest, highest = (
        _first_match(rf'mmcv_{end}\w* = .(\d[\w.]*)', source) for end in ('min', 'max')
    )
    is_allowed = bool(re.search(r'mmcv_version\s*<=\s*(digit_version\()?mmcv_max', source))
    return Toolbox(version, (lowest, highest, is_allowed) if lowest and highest else None)


def old_scripts() -> list[str]:
    """Return the ``train.py`` scripts that know only ``--local_rank``.

    The one in the current folder is the one that would be run, if there is one.
    """
    folders = filter(None, map(_folder, _TOOLBOXES))
    train_py = Path('tools/train.py')
    scripts = (
        [train_py] if train_py.exists() else [folder / '.mim' / train_py for folder in folders]
    )
    flags = (
        (script, set(re.findall(r"""['"](--local.rank)['"]""", _read(script) or '')))
        for script in scripts
    )
    return [str(script) for script, found in flags if found == {'--local_rank'}]

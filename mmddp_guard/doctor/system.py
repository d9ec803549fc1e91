"""What the operating system says about the node, and what the user has set."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import socket
from pathlib import Path
from typing import Mapping

from mmddp_guard.doctor.facts import Setting, meant_name

_OF_A_BACKEND = re.compile(r'(TORCH_)?NCCL_|GLOO_')
_UP = 1


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding='utf-8-sig', errors='replace').strip()
    except OSError:
        return None


def config_files(environment: Mapping[str, str]) -> list[Path]:
    own = environment.get('NCCL_CONF_FILE') or os.path.expanduser('~/.nccl.conf')
    return [Path(own), Path('/etc/nccl.conf')]


def settings(environment: Mapping[str, str]) -> dict[str, Setting]:
    """As NCCL takes them: the environment first, and then the first line that sets a name.

    NCCL strips nothing from a name, so one with a blank or a byte order mark is another name.
    """
    found = {k: Setting(v) for k, v in sorted(environment.items()) if _OF_A_BACKEND.match(k)}
    for path in config_files(environment):
        with contextlib.suppress(OSError):
            for line in path.read_text(encoding='utf-8', errors='replace').splitlines():
                name, has_value, value = line.partition('=')
                if has_value and _OF_A_BACKEND.match(meant_name(name)):
                    found.setdefault(name, Setting(value.strip(), str(path)))
    return found


def shared_memory() -> int | None:
    """The bytes that are free."""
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
    """One whose flags cannot be read counts as up, so that no rule blames it."""
    with contextlib.suppress(OSError, ValueError):
        names = [name for _, name in socket.if_nameindex()]
        flags = (_read(Path('/sys/class/net', name, 'flags')) or '1' for name in names)
        return {name: bool(int(own, 16) & _UP) for name, own in zip(names, flags)}
    return None


def default_interface() -> str | None:
    routes = (line.split() for line in (_read(Path('/proc/net/route')) or '').splitlines())
    return next((route[0] for route in routes if route[1:2] == ['00000000']), None)

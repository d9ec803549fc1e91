"""What is known about a node. None means "unknown", which is never the same as "fine"."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple, Sequence

ENVIRONMENT = 'the environment'


class Card(NamedTuple):
    name: str | None = None
    uuid: str | None = None
    bus: str | None = None
    capability: Sequence[int] | None = None
    pcie_width: Sequence[int] | None = None  # now, and at most
    is_virtual: bool | None = None
    iommu: str | None = None  # "none", or the type of its group


class Link(NamedTuple):
    """Describes the link between two GPUs, given by their indices in ``Facts.cards``."""

    cards: Sequence[int]
    path: str | None = None  # as `nvidia-smi topo -m` names it
    has_nvlink: bool | None = None
    claims_p2p: bool | None = None


class Build(NamedTuple):
    """Describes the installed torch. ``error`` is why it sees no GPU, or cannot be imported."""

    version: str | None = None
    cuda: str | None = None
    nccl: Sequence[int] | None = None
    architectures: Sequence[str] | None = None
    gpus: int | None = None
    error: str = ''


class Setting(NamedTuple):
    value: str
    origin: str = ENVIRONMENT


class Toolbox(NamedTuple):
    """Describes an installed OpenMMLab toolbox.

    ``mmcv_range`` is the lowest version, the highest, and whether that one is allowed.
    """

    version: str | None = None
    mmcv_range: tuple[str, str, bool] | None = None


class Facts(NamedTuple):
    """Holds what is known about a node.

    ``cards`` are the GPUs in ``CUDA_VISIBLE_DEVICES``, or None with a ``driver_error``.
    """

    driver: str | None = None
    driver_error: str = ''
    cards: Sequence[Card] | None = None
    links: Sequence[Link] = ()
    torch: Build = Build()
    shared_memory: int | None = None
    memlock: int | None = None  # -1 for no limit
    infiniband: Sequence[str] | None = None  # the active ports
    interfaces: Mapping[str, bool] | None = None  # whether each is up
    default_interface: str | None = None
    settings: Mapping[str, Setting] = {}
    packages: Mapping[str, Sequence[str]] = {}  # each installed version
    toolboxes: Mapping[str, Toolbox] = {}
    old_scripts: Sequence[str] = ()  # train.py files that know only --local_rank

    def setting(self, name: str) -> str:
        return self.settings[name].value if name in self.settings else ''

    @property
    def has_nvlink(self) -> bool:
        return any(link.has_nvlink for link in self.links)


def meant_name(name: str) -> str:
    """Return the variable that a line of ``nccl.conf`` means to set.

    That is ``name`` without ``export``, blanks or a byte order mark.
    """
    return re.sub(r'^export\s+', '', name.lstrip('\ufeff').strip())

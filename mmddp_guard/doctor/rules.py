"""What a node's facts point to. ``RULES`` is the table, and an unknown fact matches no rule."""

from __future__ import annotations

import re
from typing import Callable, Iterator, NamedTuple, Sequence

from mmddp_guard.doctor.facts import Facts, meant_name

_GEFORCE_WITHOUT_P2P = re.compile(r'RTX [45]0[5-9]0')  # not the professional RTX 4000 or 5000
_ARCHITECTURE = re.compile(r'(sm|compute)_(\d+)(\d)([af]?)')
_ENOUGH_SHARED_MEMORY = 2**30
_NEVER = (99,)
# The NCCL versions that read a variable: from the first, and up to but without the second.
_READ_BY = {
    'NCCL_LL_THRESHOLD': ((2,), (2, 5)),
    'NCCL_CUMEM_ENABLE': ((2, 18), _NEVER),
    'NCCL_CUMEM_HOST_ENABLE': ((2, 23), _NEVER),
    'NCCL_RAS_ENABLE': ((2, 24), _NEVER),
    'NCCL_MULTI_RANK_GPU_ENABLE': ((2, 30), _NEVER),
}


class Advice(NamedTuple):
    rule: str
    finding: str
    fix: str
    source: str


class Rule(NamedTuple):
    name: str
    find: Callable[[Facts], Iterator[str]]
    fix: str
    source: str


def version_of(text: str) -> tuple[float, ...]:
    """Parse a version into a tuple. A release candidate sorts before its release."""
    release, _, candidate = text.partition('+')[0].partition('rc')
    numbers = [*map(int, re.findall(r'\d+', release)), 0, 0][:3]
    return (*numbers, int(candidate) if candidate.isdigit() else float('inf'))


def is_read(name: str, nccl: Sequence[int] | None) -> bool:
    """Return whether this version of NCCL reads the variable ``name``.

    Where the version is unknown, any NCCL that a supported torch comes with counts.
    """
    first, end = _READ_BY.get(name, ((0,), _NEVER))
    return end > (2, 7) if nccl is None else first <= tuple(nccl) < end


def runs_on(architectures: Sequence[str], capability: Sequence[int]) -> bool:
    """Return whether code built for ``architectures`` runs on a GPU of this ``capability``.

    A cubin runs on later minor versions of its architecture, and PTX on all later GPUs.
    """
    card = tuple(capability)
    for match in filter(None, map(_ARCHITECTURE.fullmatch, architectures)):
        form, major, minor, suffix = match.groups()
        built = int(major), int(minor)
        reaches = built[0] == card[0] or (form == 'compute' and not suffix)
        if built == card or (built < card and reaches and suffix != 'a'):
            return True
    return False


def claims_false_p2p(facts: Facts) -> Iterator[str]:
    cards = facts.cards or ()
    claimed = (cards[i].name or '' for link in facts.links if link.claims_p2p for i in link.cards)
    for name in sorted(set(filter(_GEFORCE_WITHOUT_P2P.search, claimed)))[:1]:
        yield f'driver {facts.driver} claims peer-to-peer for the {name}, where it often fails'


def _uses_p2p(facts: Facts) -> bool:
    return facts.setting('NCCL_P2P_DISABLE') != '1' and facts.setting('NCCL_P2P_LEVEL') != 'LOC'


def _false_p2p_in_use(facts: Facts) -> Iterator[str]:
    return claims_false_p2p(facts) if _uses_p2p(facts) else iter(())


def _no_kernel_image(facts: Facts) -> Iterator[str]:
    built = facts.torch.architectures
    for name, capability in {c.name: c.capability for c in facts.cards or ()}.items():
        if built and capability and not runs_on(built, capability):
            number = ''.join(map(str, capability))
            yield f'torch {facts.torch.version} has no code for the {name} (sm_{number})'


def _small_shared_memory(facts: Facts) -> Iterator[str]:
    if facts.shared_memory is not None and facts.shared_memory < 0.9 * _ENOUGH_SHARED_MEMORY:
        yield f'/dev/shm has only {facts.shared_memory // 2**20} MiB free'


def _translating_iommu(facts: Facts) -> Iterator[str]:
    over_pcie = {
        i for link in facts.links if link.claims_p2p and not link.has_nvlink for i in link.cards
    }
    cards = [card for i, card in enumerate(facts.cards or ()) if i in over_pcie]
    is_translated = any((c.iommu or '').startswith('DMA') and not c.is_virtual for c in cards)
    if is_translated and _uses_p2p(facts) and facts.setting('NCCL_P2P_LEVEL') != 'NVL':
        yield 'the IOMMU translates addresses for cards that talk peer-to-peer over PCIe'


def _fabric_manager(facts: Facts) -> Iterator[str]:
    if re.search(r'Error 802|system not yet initialized', facts.torch.error):
        yield 'CUDA reports error 802, as it does on an NVSwitch board without Fabric Manager'


def _low_memlock(facts: Facts) -> Iterator[str]:
    is_limited = facts.memlock is not None and 0 <= facts.memlock < 2**30
    if is_limited and facts.infiniband and facts.setting('NCCL_IB_DISABLE') != '1':
        yield f'InfiniBand is active, and only {(facts.memlock or 0) // 1024} KiB may be locked'


def _nccl_matches(value: str, interface: str) -> bool:
    excludes, is_exact = value.startswith('^'), value.lstrip('^').startswith('=')
    entries = filter(None, value.lstrip('^=').split(','))
    return excludes != any(interface == e if is_exact else interface.startswith(e) for e in entries)


def _wrong_interface(facts: Facts) -> Iterator[str]:
    if facts.interfaces is None:
        return
    up = [name for name, is_up in facts.interfaces.items() if is_up]
    nccl, gloo = facts.setting('NCCL_SOCKET_IFNAME'), facts.setting('GLOO_SOCKET_IFNAME')
    there = f'the interfaces that are up are {", ".join(up)}'
    if nccl and not any(_nccl_matches(nccl, name) for name in up):
        yield f'NCCL_SOCKET_IFNAME={nccl} matches none: {there}'
    if gloo and not set(gloo.split(',')).issubset(up):
        yield f'GLOO_SOCKET_IFNAME={gloo} takes exact names, and {there}'


def _nvlink_off(facts: Facts) -> Iterator[str]:
    if facts.has_nvlink and not _uses_p2p(facts):
        name = 'NCCL_P2P_DISABLE' if facts.setting('NCCL_P2P_DISABLE') == '1' else 'NCCL_P2P_LEVEL'
        yield f'{name}={facts.setting(name)}, in {facts.settings[name].origin}, turns NVLink off'


def _ignored(facts: Facts) -> Iterator[str]:
    nccl = facts.torch.nccl
    for name, (value, origin) in facts.settings.items():
        if name != meant_name(name):
            yield (
                f'NCCL ignores {meant_name(name)} in {origin}: the line must be just '
                f'{meant_name(name)}={value}, without blanks, "export" or a byte order mark'
            )
        elif not is_read(name, nccl):
            version = f'NCCL {".".join(map(str, nccl))}' if nccl else 'this NCCL'
            yield f'{version} does not read {name}, which is set in {origin}'
        elif name == 'NCCL_P2P_DISABLE' and value not in ('', '0', '1'):
            yield f'{name}={value} does nothing: only 1 counts'


def _two_mmcvs(facts: Facts) -> Iterator[str]:
    names = [name for name in facts.packages if name.startswith('mmcv')]
    if len(names) > 1:
        yield f'{" and ".join(names)} are installed together, and overwrite each other'


def _incompatible_mmcv(facts: Facts) -> Iterator[str]:
    mmcv = facts.toolboxes['mmcv'].version if 'mmcv' in facts.toolboxes else None
    for name, toolbox in facts.toolboxes.items():
        if mmcv and toolbox.mmcv_range:
            lowest, highest, is_allowed = toolbox.mmcv_range
            version, top = version_of(mmcv), version_of(highest)
            if version < version_of(lowest) or version > top or (version == top and not is_allowed):
                wanted = f'>={lowest},{"<=" if is_allowed else "<"}{highest}'
                yield f'{name} {toolbox.version} needs mmcv{wanted}, and {mmcv} is installed'


def _old_script(facts: Facts) -> Iterator[str]:
    if facts.torch.version and version_of(facts.torch.version)[0] >= 2:
        for script in facts.old_scripts:
            yield f"{script} rejects the --local-rank that torch 2's launcher passes"


RULES = (
    Rule(
        'geforce-p2p',
        _false_p2p_in_use,
        'unless the probe passes, set NCCL_P2P_DISABLE=1, or install a driver that claims none',
        'NVIDIA/nccl-tests#117, pytorch/pytorch#119638',
    ),
    Rule(
        'no-code-for-card',
        _no_kernel_image,
        'install a torch that was built for a newer CUDA',
        "NVIDIA's Ada compatibility guide",
    ),
    Rule(
        'small-shm',
        _small_shared_memory,
        'start the container with --shm-size=1g or more',
        "NCCL's user guide, runtime and MPI issues",
    ),
    Rule(
        'iommu',
        _translating_iommu,
        'ask an administrator to boot with iommu=pt; until then set NCCL_P2P_LEVEL=NVL',
        'NVIDIA/nccl#257',
    ),
    Rule(
        'fabric-manager',
        _fabric_manager,
        "ask an administrator to start nvidia-fabricmanager, in the driver's version",
        'NVIDIA/NVSentinel#883',
    ),
    Rule(
        'memlock',
        _low_memlock,
        'start the container with --ulimit memlock=-1, or raise it in limits.conf',
        "NCCL's user guide, networking troubleshooting",
    ),
    Rule(
        'interface',
        _wrong_interface,
        'unset it, or name an interface that is up',
        "NCCL's src/misc/socket.cc, torch's ProcessGroupGloo.cpp",
    ),
    Rule(
        'nvlink-off',
        _nvlink_off,
        'remove it; NCCL_P2P_LEVEL=NVL turns off only the peer-to-peer over PCIe',
        "NCCL's user guide, environment variables",
    ),
    Rule('ignored-variable', _ignored, 'remove or correct it', "NCCL's source, by release"),
    Rule(
        'two-mmcvs',
        _two_mmcvs,
        'uninstall all of them, and then install one',
        "MMCV's installation guide",
    ),
    Rule(
        'mmcv-version',
        _incompatible_mmcv,
        'install an mmcv in that range',
        "the toolbox's own __init__.py",
    ),
    Rule(
        'local-rank',
        _old_script,
        "add '--local-rank' beside '--local_rank' in its add_argument, or launch with torchrun",
        "torch's distributed/launch.py, from 2.0",
    ),
)


def advise(facts: Facts) -> list[Advice]:
    return [
        Advice(rule.name, finding, rule.fix, rule.source)
        for rule in RULES
        for finding in rule.find(facts)
    ]

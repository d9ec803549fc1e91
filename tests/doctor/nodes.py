"""Synthetic facts. No real machine gave them."""

import itertools

from mmddp_guard.doctor.facts import Build, Card, Facts, Link, Setting

TORCH_1_7 = Build('1.7.0', '11.0', (2, 7, 8), ['sm_37', 'sm_70', 'sm_75', 'sm_80'], 8)


def node(name, count, capability, has_nvlink=False, claims_p2p=True, settings=(), **more):
    pairs = itertools.combinations(range(count), 2)
    facts = Facts(
        '525.85.05',
        cards=[
            Card(name, f'GPU-{i}', None, capability, (16, 16), False, 'none') for i in range(count)
        ],
        links=[Link(pair, 'PHB', has_nvlink, claims_p2p) for pair in pairs],
        torch=TORCH_1_7,
        shared_memory=2**36,
        memlock=2**16,
        infiniband=[],
        interfaces={'lo': True, 'eth0': True, 'eth1': False},
        default_interface='eth0',
        settings={key: Setting(value) for key, value in dict(settings).items()},
    )
    return facts._replace(**more)


def rtx_4090(**more):
    return node('NVIDIA GeForce RTX 4090', 4, (8, 9), **more)


def a100(**more):
    return node('NVIDIA A100-SXM4-40GB', 8, (8, 0), has_nvlink=True, **more)

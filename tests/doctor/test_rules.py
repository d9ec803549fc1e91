import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.doctor import rules, survey
from mmddp_guard.doctor.facts import Build, Facts, Setting, Toolbox
from mmddp_guard.doctor.report import Report
from tests.doctor.nodes import TORCH_1_7, a100, node, rtx_4090
from tests.support import stack

FROM_A_FORUM = {'NCCL_LL_THRESHOLD': '0', 'NCCL_P2P_DISABLE': '1', 'NCCL_IB_DISABLE': '1'}
TRANSLATED = [card._replace(iommu='DMA-FQ') for card in a100().cards]
MMDET_3 = Toolbox('3.3.0', ('2.0.0rc4', '2.2.0', False))

CASES = {
    'the 4090 node': (rtx_4090(), ['geforce-p2p']),
    'the same, cured': (rtx_4090(settings={'NCCL_P2P_DISABLE': '1'}), []),
    'the same, with a later driver': (rtx_4090(claims_p2p=False), []),
    'the same, cured in vain': (
        rtx_4090(settings={'NCCL_P2P_DISABLE': 'true'}),
        ['geforce-p2p', 'ignored-variable'],
    ),
    'the A100 node': (a100(settings=FROM_A_FORUM), ['nvlink-off', 'ignored-variable']),
    'a sound NVLink node': (a100(cards=TRANSLATED), []),
    'RTX 4000': (node('NVIDIA RTX 4000 Ada Generation', 2, (8, 9)), []),
    'nothing known': (Facts(), []),
    'CUDA 10.2': (a100(torch=TORCH_1_7._replace(architectures=['sm_75'])), ['no-code-for-card']),
    'a container': (a100(shared_memory=2**26), ['small-shm']),
    'IOMMU': (node('A100-PCIE', 8, (8, 0), cards=TRANSLATED), ['iommu']),
    'NVSwitch': (
        a100(torch=Build(error='Error 802: system not yet initialized')),
        ['fabric-manager'],
    ),
    'InfiniBand': (a100(infiniband=['mlx5_0:1']), ['memlock']),
    'two mmcvs': (a100(packages={'mmcv': ['2.1.0'], 'mmcv-full': ['1.7.1']}), ['two-mmcvs']),
    'mmcv too new': (
        a100(toolboxes={'mmcv': Toolbox('2.2.0'), 'mmdet': MMDET_3}),
        ['mmcv-version'],
    ),
    'mmcv fits': (a100(toolboxes={'mmcv': Toolbox('2.0.0'), 'mmdet': MMDET_3}), []),
    'old script, old torch': (a100(old_scripts=['train.py']), []),
    'old script': (a100(old_scripts=['train.py'], torch=Build('2.1.0+cu121')), ['local-rank']),
}


@pytest.mark.parametrize('name', CASES)
def test_advice(name):
    facts, expected = CASES[name]
    assert [advice.rule for advice in rules.advise(facts)] == expected
    report = Report(facts, 'nccl', None, 'no probe')
    assert all(advice.fix in report.as_text() for advice in rules.advise(facts))
    assert json.loads(json.dumps(report.as_json()))['status'] == 'unknown'


def test_every_rule_has_a_case_and_is_documented():
    tested = {name for _, names in CASES.values() for name in names} | {'interface'}
    assert tested == {rule.name for rule in rules.RULES}
    page = (stack.ROOT / 'docs' / 'doctor.md').read_text(encoding='utf-8')
    assert [rule.name for rule in rules.RULES if f'| `{rule.name}` |' not in page] == []


@pytest.mark.parametrize(
    ('backend', 'value', 'is_wrong'),
    [
        *(('NCCL', value, False) for value in ('eth', '=eth0', 'ib,eth', '^docker,lo', '')),
        *(('NCCL', value, True) for value in ('=eth', 'eth1', 'ens', '^eth,lo')),
        ('GLOO', 'eth0,lo', False),
        ('GLOO', 'eth', True),
    ],
)
def test_interface(backend, value, is_wrong):
    assert len(rules.advise(a100(settings={f'{backend}_SOCKET_IFNAME': value}))) == is_wrong


capabilities = st.tuples(st.integers(5, 12), st.integers(0, 9))


@given(capabilities, capabilities)
def test_which_code_runs_on_a_card(built, card):
    number = f'{built[0]}{built[1]}'
    assert rules.runs_on([f'sm_{number}'], card) == (built[0] == card[0] and built[1] <= card[1])
    assert rules.runs_on([f'compute_{number}'], card) == (built <= card)
    assert rules.runs_on([f'sm_{number}a'], card) == (built == card)


def test_unknown_is_not_fine():
    text = Report(Facts(driver_error='no answer came in 10 s'), 'nccl', None, 'x').as_text()
    assert '/dev/shm unknown, memlock unknown' in text
    assert 'no answer came in 10 s' in text


@given(st.text())
def test_a_setting_stays_text(value):
    facts = a100()._replace(settings={'NCCL_SOCKET_IFNAME': Setting(value, value)})
    assert all(map(str.isprintable, Report(facts, 'nccl', None, 'x').as_text().split('\n')))


def test_environment_comes_before_the_files(tmp_path):
    path = tmp_path / 'nccl.conf'
    path.write_bytes(b'# NCCL_A=1\r\nNCCL_B=1\r\n\r\nNCCL_C=2\nNCCL_C=3\nrubbish\xff')
    found = survey.settings({'NCCL_CONF_FILE': str(path), 'NCCL_B': '0', 'HOME': '/'})
    assert (found['NCCL_B'], found['NCCL_C']) == (Setting('0'), Setting('2', str(path)))
    assert not {'NCCL_A', 'HOME'} & set(found)


@pytest.mark.parametrize(
    'line',
    [
        'NCCL_P2P_DISABLE = 1',
        ' NCCL_P2P_DISABLE=1',
        'export NCCL_P2P_DISABLE=1',
        '\ufeffNCCL_P2P_DISABLE=1',
    ],
)
def test_line_that_nccl_ignores_is_named_and_not_taken_as_set(line, tmp_path):
    path = tmp_path / 'nccl.conf'
    path.write_text(f'{line}\n', encoding='utf-8')
    facts = Facts(settings=survey.settings({'NCCL_CONF_FILE': str(path)}))
    assert facts.setting('NCCL_P2P_DISABLE') == ''
    assert f'NCCL ignores NCCL_P2P_DISABLE in {path}' in str(rules.advise(facts))


def test_iommu_and_infiniband(tmp_path):
    files = {
        'bus/pci/devices/a/iommu_group/type': 'DMA\n',
        'bus/pci/devices/b/class': '',
        'bus/pci/devices/c/iommu_group/devices': '',
        'class/net/lo': '',
        'class/infiniband/mlx5_0/ports/1/state': '4: ACTIVE\n',
        'class/infiniband/mlx5_1/ports/1/state': '1: DOWN\n',
    }
    assert survey.infiniband(tmp_path) is None
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [survey.iommu(bus, tmp_path) for bus in 'abcd'] == ['DMA', 'none', None, None]
    assert survey.infiniband(tmp_path) == ['mlx5_0:1']


def test_leftover_mmcv_is_seen(tmp_path, monkeypatch):
    for name in ('mmcv-2.1.0.dist-info', 'mmcv_full-1.7.1-py3.8.egg-info'):
        (tmp_path / name).mkdir()
    monkeypatch.setattr('sys.path', [str(tmp_path)])
    assert survey.installed() == {'mmcv': ['2.1.0'], 'mmcv-full': ['1.7.1']}

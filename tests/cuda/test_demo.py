"""The demo on GPUs, and on machines where they are missing or at fault."""

import os
import re
import signal
import sys

import pytest

from tests.support import processes, stack
from tests.support.launchers import Command

pytestmark = pytest.mark.skipif(not stack.has('mmengine'), reason='needs MMEngine')
softgpu_only = pytest.mark.softgpu_only

DEMO = """import sys
from mmddp_guard.cli import demo_ranks, main
from mmddp_guard.doctor import survey, trials
{}
status = main.main(['demo'])
assert 'torch' not in sys.modules
sys.exit(status)
"""
# Every child runs this first. It acts in those whose command line has the word.
FAULT = """import os, sys, time
if {!r} in sys.argv:
    {}
"""
# Most of the demo's time is the ranks' imports, so they end at once where training is not tested.
NO_TRAINING = ('hosts.demo.train', "print('CPU:', os.environ['MMDDP_GUARD_CPU']); os._exit(3)")
# These stand in for the query of torch and for the probe, to save their imports too.
TWO_GPUS = "survey._run_queries = lambda _: {'cards': {}, 'torch': {'gpus': 2}}\n"
SOUND_GPUS = TWO_GPUS + 'trials.run = lambda *_: [trials.Trial([0, 1], {}, trials.PASSED)]\n'


def start(folder, *faults, patch='', **environment):
    (folder / 'sitecustomize.py').write_text(''.join(FAULT.format(*fault) for fault in faults))
    path = os.pathsep.join(map(str, [stack.ROOT, folder]))
    variables = {'PYTHONPATH': path, 'TMPDIR': str(folder), 'SOFTGPU_DEVICES': '4', **environment}
    return Command([sys.executable, '-c', DEMO.format(patch)], folder, **variables)


def finish(job):
    """Return the status, the text before the summary, and the summary's rows."""
    status = job.wait()
    processes.assert_nothing_is_left(job.folder)
    story, summary = job.output.split('For a bug report:')
    return status, story, dict(re.findall(r'(?m)^   (.+?)  +(.*)$', summary))


def demo(folder, *faults, **options):
    with start(folder, *faults, **options) as job:
        job.wait()
        print(job.output)  # for a test that fails
        return finish(job)


@softgpu_only
def test_four_sound_gpus(tmp_path):
    status, story, rows = demo(tmp_path)
    assert status == 0
    assert 'Using NCCL, on GPUs 0 and 1 of the 4' in story
    assert 'conv_reg: weight, bias' in story
    assert rows['cards'].startswith('4 x Software GPU')
    assert re.search(r'driver \S+, CUDA \d.*, NCCL \d', rows['system'])
    passed = [label for label, text in rows.items() if text.startswith('passed')]
    assert passed == ['NCCL', 'GPU stock', 'GPU guarded', 'GPU restart']
    assert not list(tmp_path.glob('mmddp-demo-*'))


@softgpu_only
@pytest.mark.parametrize(
    ('environment', 'reason'),
    [
        ({'MMDDP_GUARD_CPU': '1'}, 'MMDDP_GUARD_CPU is set'),
        pytest.param({'SOFTGPU_DEVICES': '0'}, 'no GPU', marks=pytest.mark.slow),
        pytest.param({'SOFTGPU_DEVICES': '1'}, 'sees 1 GPU', marks=pytest.mark.slow),
        ({'CUDA_VISIBLE_DEVICES': '2'}, "1 GPU, and two are needed (CUDA_VISIBLE_DEVICES='2')"),
    ],
)
def test_without_two_gpus_it_says_why(environment, reason, tmp_path):
    status, story, rows = demo(tmp_path, NO_TRAINING, **environment)
    assert 'Using two CPU ranks and gloo' in story
    assert reason in story
    assert reason in rows['GPUs']
    assert 'CPU: 1' in story
    assert status == 1
    assert 'ended with status 3' in rows['CPU stock']


@pytest.mark.parametrize(
    ('fault', 'patch', 'reason'),
    [
        ('time.sleep(10**6)', 'survey.TORCH_SECONDS = 1', 'no answer came in 1 s'),
        (r"print('bad \x1b[2J driver'); os._exit(9)", '', r'bad \x1b[2J driver'),
    ],
    ids=['hangs', 'crashes'],
)
def test_a_query_that_fails(fault, patch, reason, tmp_path):
    _, story, rows = demo(tmp_path, ('query_torch', fault), NO_TRAINING, patch=patch)
    assert 'Using two CPU ranks and gloo: the query of the GPUs failed' in story
    assert reason in rows['GPUs']
    assert '\x1b' not in story


def test_a_card_name_stays_text(tmp_path):
    patch = r"survey._run_queries = lambda _: {'cards': {'cards': [['a\n\x1b[2J']]}}"
    assert demo(tmp_path, NO_TRAINING, patch=patch)[2]['cards'] == r'1 x a\n\x1b[2J'


@softgpu_only
@pytest.mark.parametrize(
    ('faults', 'on_cpu'),
    [([NO_TRAINING], 'FAILED'), pytest.param([], 'passed', marks=pytest.mark.slow)],
)
def test_broken_peer_to_peer(faults, on_cpu, tmp_path):
    patch = TWO_GPUS + "trials.SECONDS['nccl'] = 3"
    status, story, rows = demo(tmp_path, *faults, patch=patch, SOFTGPU_BROKEN_P2P='1')
    assert status == 1
    assert rows['NCCL'].startswith('FAILED: hung for 3 s')
    assert 'mmddp-guard doctor' in story
    assert 'NCCL_P2P_DISABLE=1 mmddp-guard demo' in story
    assert 'GPU stock' not in rows
    assert rows['CPU stock'].startswith(on_cpu)


@softgpu_only
@pytest.mark.slow
def test_a_full_gpu(tmp_path):
    status, story, rows = demo(tmp_path, NO_TRAINING, SOFTGPU_MIB='1')
    assert status == 1
    assert 'out of memory' in rows['NCCL']
    assert 'nvidia-smi' in story
    assert 'NCCL_P2P_DISABLE' not in story


def in_stock(code):
    """Return a fault that runs ``code`` once the stock run has MMEngine, and ends other runs."""
    return (
        'hosts.demo.train',
        "os.environ['MMDDP_GUARD_CPU'] == '0' and '\"stock\"' in str(sys.argv) or os._exit(3); "
        f'from mmengine.model import MMDistributedDataParallel as Model; {code}',
    )


@softgpu_only
@pytest.mark.slow
def test_a_stock_run_that_hangs_on_the_background_image_has_failed(tmp_path):
    # The rank that would raise in the next step waits instead, and leaves its peer in NCCL.
    fault = in_stock(
        'step = Model.train_step; Model.train_step = lambda self, data, **rest: '
        "(step(self, data, **rest), data['objects'].any() or time.sleep(10**6))[0]"
    )
    _, story, rows = demo(tmp_path, fault, patch=SOUND_GPUS + 'demo_ranks._STOCK_HANG_SECONDS = 2')
    assert 'The stock run failed.' in story
    assert rows['GPU stock'].startswith('passed: it hung')


@softgpu_only
@pytest.mark.slow
def test_a_stock_run_that_hangs_earlier_has_shown_nothing(tmp_path):
    patch = SOUND_GPUS + 'demo_ranks._QUIET_SECONDS = 3'
    status, story, rows = demo(tmp_path, in_stock('pass'), patch=patch, SOFTGPU_BROKEN_P2P='1')
    assert status == 1
    assert 'The stock run failed.' not in story
    assert rows['GPU stock'].startswith('FAILED: hung for 3 s')
    assert 'NCCL_P2P_DISABLE=1' in story


def test_ranks_that_never_start(tmp_path):
    patch = SOUND_GPUS + 'demo_ranks._IMPORT_SECONDS = 0.5'
    status, _, rows = demo(tmp_path, ('hosts.demo.train', 'time.sleep(10**6)'), patch=patch)
    assert status == 1
    assert 'in the import of torch' in rows['GPU stock']
    assert 'in the import of torch' in rows['CPU stock']


def test_no_place_for_its_files(tmp_path):
    status, _, rows = demo(tmp_path, patch="import tempfile; tempfile.tempdir = 'missing'")
    assert status == 1
    assert rows['GPUs'].startswith('FAILED: could not run')


@pytest.mark.parametrize(
    ('child', 'patch', 'part'),
    [
        ('query_torch', '', 'GPUs'),
        ('doctor.probe', TWO_GPUS, 'NCCL'),
        ('hosts.demo.train', SOUND_GPUS, 'GPU stock'),
    ],
    ids=['query', 'probe', 'training'],
)
def test_ctrl_c(child, patch, part, tmp_path):
    fault = (child, "open('held', 'w').close(); time.sleep(10**6)")
    with start(tmp_path, fault, patch=patch) as job:
        processes.wait_until((tmp_path / 'held').exists, 'a child was held')
        job.process.send_signal(signal.SIGINT)
        status, story, rows = finish(job)
    assert (status, rows[part]) == (130, 'FAILED: interrupted')
    assert 'Traceback' not in story
    assert not list(tmp_path.glob('mmddp-demo-*'))

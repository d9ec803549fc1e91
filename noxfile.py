"""Builds the real stacks, and runs the checks and tests in them. See docs/contributing.md."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import nox

nox.options.reuse_existing_virtualenvs = True
nox.options.allow_parallel = True
# The longest come first, so that two at a time end together.
nox.options.sessions = 'lint latest cuda_quick oldest mmcv1 mmengine'.split()
nox.options.sessions += 'cuda_mmcv1 cuda_mmengine mmrotate1 frameworks'.split()

INSTALLER = next(filter(shutil.which, ['micromamba', 'mamba', 'conda']), None)
CONDA_FORGE = ['--override-channels', '--channel', 'conda-forge']
TEST_TOOLS = ['pytest', 'pytest-xdist', 'hypothesis']
NEWEST_TORCH = 'torch==2.14.1'  # raise it once `nox -s newest` passes
CORE = 'unit doctor ranks verdicts bad_steps mistakes replay programs scripts views'.split()
CORE.append('restarts')
ON_CUDA = ['cuda', *CORE[2:], 'mmengine_host', 'huggingface', 'toolboxes', 'upstream']
# These start no ranks on the CPU.
ON_CUDA += ['frameworks/test_ultralytics.py', 'frameworks/test_accelerate_launch.py']
ON_OLD_CUDA = [f'cuda/test_{name}.py' for name in ('costs', 'context_lock', 'graphs')]
ON_OLD_CUDA.append('toolboxes/test_cuda.py')
ALL_ON_OLD_CUDA = [*ON_OLD_CUDA, 'toolboxes/test_unattended.py']
TRAINER = ['transformers==5.27.*', 'accelerate==1.16.*', 'scipy', 'tensorboard']
FOR_TORCHS_TESTS = ['expecttest']
# What some model families, and the slow tests, import. CI does without.
EXTRAS = {
    'mmengine': 'scikit-image scikit-learn lap motmetrics mmpretrain timm fairscale openmim',
    'mmcv1': 'scikit-learn mmcls==0.25.0 timm<1',
    'mmrotate1': 'mmcls==1.0.0rc6',
}


class Stack(NamedTuple):
    python: str
    conda: list
    pip: list  # repeats conda's version of torch, or a dependency could make pip replace it
    imports: str  # must work, so that a broken stack cannot pass by skipping its tests
    tests: list
    pip_without_dependencies: tuple = ()
    all_tests: tuple = ()  # where CI has time for only a part
    marked: str = ''  # the marker of the tests that CI runs, if not all
    on_cuda: bool = False


TORCH_1_13 = ['pytorch=1.13.*=cpu*', 'torchvision=*=cpu*', 'numpy<1.24', 'setuptools<80']
STACKS = {
    'oldest': Stack(
        '3.7',
        ['pytorch=1.7.1=cpu*', 'numpy'],
        'torch==1.7.* addict opencv-python-headless<4.7 packaging Pillow pyyaml yapf<0.33'.split(),
        'mmcv.runner',
        [*CORE, 'mmcv1_host'],
        marked='on_old_torch',
        pip_without_dependencies=('mmcv==1.6.1', 'torchvision==0.8.2', 'nvidia-ml-py==11.515.48'),
    ),
    'mmengine': Stack(
        '3.10',
        ['mmcv=2.1.0=cpu*', 'pytorch=2.1.*=cpu*', 'torchvision=*=cpu*', 'numpy<2', 'setuptools<80'],
        'mmengine==0.10.7 mmdet==3.3.0 mmsegmentation==1.2.2 ftfy regex '
        'torch==2.1.* numpy<2 opencv-python<4.12'.split(),
        'mmdet.models, mmseg.models',
        ['toolboxes'],
        all_tests=['mmengine_host', 'toolboxes'],
    ),
    'mmcv1': Stack(
        '3.10',
        ['mmcv-full=1.7.1=cpu*', 'yapf<0.40.2', *TORCH_1_13],
        'mmdet==2.28.2 mmsegmentation==0.30.0 mmrotate==0.3.4 numpy<1.24 yapf<0.40.2 '
        'torch==1.13.* tensorboard<2.15'.split(),
        'mmdet.models, mmseg.models, mmrotate.models',
        ['mmcv1_host', 'toolboxes'],
        all_tests=['mmcv1_host', 'toolboxes', 'restarts/test_frameworks.py'],
    ),
    'mmrotate1': Stack(
        '3.10',
        ['mmcv=2.0.0=cpu*', *TORCH_1_13],
        'mmengine==0.10.7 mmdet==3.0.0 mmrotate==1.0.0rc1 numpy<1.24 opencv-python<4.12 '
        'torch==1.13.* prettytable xtcocotools json_tricks munkres '
        'transformers==4.28.1 pytorch-lightning==1.9.5'.split(),  # too old for their hosts
        'mmrotate.models, mmyolo.models, mmpose.models',
        ['toolboxes', 'frameworks'],
        # mmyolo needs this mmcv. What else they ask for is for data sets that no test reads.
        pip_without_dependencies=('mmyolo==0.6.0', 'mmpose==1.3.2'),
    ),
    'frameworks': Stack(
        '3.10',
        ['detectron2=*=cpu*', 'pytorch=2.9.*=cpu*', 'torchvision=*=cpu*', 'setuptools<80'],
        'torch==2.9.* lightning==2.6.* accelerate==1.* nvidia-ml-py'.split(),
        'lightning, accelerate, detectron2.engine, torchvision.models.detection',
        ['frameworks'],
        all_tests=['frameworks', 'restarts/test_frameworks.py'],
    ),
    # The stacks that users train on. pip's torch has the libraries that the software GPU replaces.
    'cuda_mmengine': Stack(
        '3.10',
        ['setuptools<80'],
        'torch==2.1.2 torchvision==0.16.2 nvidia-cuda-nvcc-cu12==12.1.105 nvidia-cuda-cccl-cu12 '
        'nvidia-ml-py mmengine-lite==0.10.7 mmdet==3.3.0 numpy<2 '
        'opencv-python-headless<4.12'.split(),
        'mmdet.models',
        ON_OLD_CUDA,
        all_tests=ALL_ON_OLD_CUDA,
        pip_without_dependencies=('mmcv-lite==2.1.0',),
        on_cuda=True,
    ),
    'cuda_mmcv1': Stack(
        '3.10',
        ['setuptools<80'],
        'torch==1.13.1 torchvision==0.14.1 nvidia-cuda-nvcc-cu11==11.7.99 nvidia-nccl-cu11==2.14.3 '
        'nvidia-ml-py mmdet==2.28.2 e2cnn addict pyyaml yapf<0.40.2 numpy<1.24 '
        'opencv-python-headless<4.12'.split(),
        'mmdet.models, mmrotate.models',
        ON_OLD_CUDA,
        all_tests=ALL_ON_OLD_CUDA,
        pip_without_dependencies=('--no-build-isolation', 'mmcv==1.7.1', 'mmrotate==0.3.4'),
        on_cuda=True,
    ),
}


@nox.session
def lint(session):
    """ruff on everything, mypy on the source, and the direction of imports."""
    tools = ['ruff==0.17.*', 'mypy==2.5.*', 'import-linter']
    _pip(session, *tools, 'numpy', 'torch==2.13.0')
    session.run('ruff', 'check')
    session.run('ruff', 'format', '--check')
    session.run('mypy')
    session.run('lint-imports')


@nox.session
def latest(session):
    """The core on the newest torch, with MMEngine, from pip alone."""
    _install_latest(session)
    folders = [*CORE, 'mmengine_host', 'huggingface', 'package', 'docs', 'upstream']
    # A test with both markers already runs on this torch in cuda_quick, and on gloo in oldest.
    _pytest(session, folders, marked='not (on_nccl and on_old_torch)')


@nox.session
def quick(session):
    """A first answer in three minutes: the logic, and each repair and verdict on real ranks."""
    _install_latest(session)
    tests = ['unit', 'ranks/test_cases.py', 'verdicts/test_faults.py::test_verdict']
    _pytest(session, [*tests, 'bad_steps/test_modes.py', 'docs/test_pages.py'])


@nox.session
def newest(session):
    """The same on whichever torch pip offers today, which CI could not repeat."""
    _install_latest(session, torch='torch')
    _pytest(session, [*CORE, 'mmengine_host'])


@nox.session
def onedl(session):
    """The MMEngine tests on its maintained fork. Not in CI, for its time."""
    _install_latest(session, engine='onedl-mmengine')
    _pytest(session, ['mmengine_host'])


@nox.session
def cuda(session):
    """Every test that can run on CUDA and NCCL: on GPUs, or else on the software GPU."""
    _install_cuda(session)
    if ''.join(session.posargs).startswith('benchmarks.'):  # on GPUs, run these without nox
        session.run('python', 'tools/softgpu/run.py', 'python', '-m', *session.posargs)
    else:
        _pytest(session, ON_CUDA, '--nccl')


@nox.session
def cuda_quick(session):
    """The share of those that CI runs: those that need CUDA, and those marked ``on_nccl``."""
    _install_cuda(session)
    _pytest(session, ON_CUDA, '--nccl', marked='nccl_only or on_nccl')


@nox.session
def upstream(session):
    """The DDP tests that ship inside torch, under the guard: on gloo, and on the software GPU."""
    _install_cuda(session)
    suite = ['python', '-m', 'tests.upstream']
    session.run(*suite, 'gloo', *session.posargs, env={'CUDA_VISIBLE_DEVICES': ''})
    session.run('python', 'tools/softgpu/run.py', *suite, 'nccl', *session.posargs)


@nox.session
def benchmark(session):
    """Runs one module of ``benchmarks/``, as in ``nox -s benchmark -- time_to_stop``."""
    if not session.posargs:
        session.error('name a module of benchmarks/ after --')
    _install_latest(session)
    session.run('python', '-m', f'benchmarks.{session.posargs[0]}', *session.posargs[1:])


def _pip(session, *arguments):
    # The tests import few of these modules, and compile those themselves.
    session.install('-q', '--no-compile', *arguments)


def _install_latest(session, torch=NEWEST_TORCH, engine='mmengine-lite==0.10.7'):
    engine = [engine, 'matplotlib', 'opencv-python-headless']
    ours = ['nvidia-ml-py', 'apprise']
    _pip(session, '--upgrade', torch, *ours, *engine, *TRAINER, *FOR_TORCHS_TESTS, *TEST_TOOLS)
    imports = 'import apprise, mmengine.runner, torch, transformers'
    session.run('python', '-c', f'{imports}; print(torch.__version__)')


def _install_cuda(session):
    torch = [NEWEST_TORCH, 'torchvision==0.29.1', 'nvidia-ml-py']
    headers = ['nvidia-cuda-crt==13.0.*', 'nvidia-cuda-cccl==13.0.*']
    toolboxes = ['mmengine-lite==0.10.7', 'mmdet==3.3.0', 'mmsegmentation==1.2.2', 'ftfy', 'regex']
    others = ['opencv-python-headless', 'setuptools<80', *TRAINER, *FOR_TORCHS_TESTS, *TEST_TOOLS]
    _pip(session, *torch, *headers, *toolboxes, *others, 'polars', 'cloudpickle')
    _pip(session, '--no-deps', 'mmcv-lite==2.1.0', 'ultralytics==8.4.190')
    _replace_mmcv_ops(session)
    session.run('python', '-c', 'import mmdet.models, mmseg.models, transformers')


def _replace_mmcv_ops(session):
    """mmcv's compiled kernels could not run without a GPU, so they are written in torch."""
    for mmcv in Path(session.virtualenv.location).glob('lib/python3*/site-packages/mmcv'):
        shutil.copy('tools/softgpu/mmcv_ops.py', mmcv / '_ext.py')


def _is_thorough(session):
    return '-m' in session.posargs


def _pytest(session, folders, *options, marked=''):
    names_tests = any(argument.startswith('tests') for argument in session.posargs)
    selection = [] if names_tests else [f'tests/{folder}' for folder in folders]
    if marked and not names_tests:  # a -m among the arguments comes later, and overrules it
        selection += ['-m', f'not slow and ({marked})']
    # More tests at a time than the two cores, because much of a test's time goes to waiting.
    workers = '-n2' if 'NOX_PARALLEL' in os.environ else '-n3'
    command = ['python', '-m', 'pytest', '-q', workers, *options, *selection, *session.posargs]
    session.run(*command, env={'PYTHONDONTWRITEBYTECODE': None})  # each rank would compile anew


def _build(session, name, stack):
    prefix = Path(session.virtualenv.location)
    stamp, recipe = (
        prefix / 'built-from',
        repr((stack.python, stack.conda, stack.pip, stack.pip_without_dependencies, TEST_TOOLS)),
    )
    if stamp.exists() and stamp.read_text() == recipe:
        return
    packages = ['--quiet', '--override-channels', f'python={stack.python}', *stack.conda]
    session.conda_install(*packages, channel='conda-forge')
    _pip(session, *stack.pip, *TEST_TOOLS)
    if stack.pip_without_dependencies:
        _pip(session, '--no-deps', *stack.pip_without_dependencies)
    if name == 'mmrotate1':  # it imports a name that Python 3.10 removed
        (prefix / f'lib/python{stack.python}/site-packages/old_collections.pth').write_text(
            'import collections.abc; collections.Sequence = collections.abc.Sequence\n'
        )
    stamp.write_text(recipe)


def _add_session(name, stack):
    def test(session):
        _build(session, name, stack)
        if stack.on_cuda:
            _replace_mmcv_ops(session)
        session.run('python', '-c', f'import {stack.imports}')
        is_benchmark = ''.join(session.posargs).startswith('benchmarks.')
        if name in EXTRAS and (is_benchmark or _is_thorough(session)):
            _pip(session, *stack.pip, *EXTRAS[name].split(), 'setuptools<80')
        if is_benchmark:
            softgpu = ['python', 'tools/softgpu/run.py'] if stack.on_cuda else []
            session.run(*softgpu, 'python', '-m', *session.posargs)
        else:
            folders = (_is_thorough(session) and stack.all_tests) or stack.tests
            _pytest(session, folders, *(['--nccl'] if stack.on_cuda else []), marked=stack.marked)

    def leave_out(session):
        reason = f'left out the {name} stack: it needs micromamba, mamba or conda'
        (session.error if os.environ.get('CI') else session.skip)(reason)

    test.__doc__ = leave_out.__doc__ = f'Python {stack.python} with {stack.imports}.'
    if INSTALLER is None:
        nox.session(leave_out, name=name, python=False)
    else:
        options = dict(python=stack.python, venv_backend=INSTALLER, venv_params=CONDA_FORGE)
        nox.session(test, name=name, **options)


for _name, _stack in STACKS.items():
    _add_session(_name, _stack)

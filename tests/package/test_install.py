"""The package as users get it: installed outside the checkout, into an empty environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import stack
from tests.support.marks import slow

pytestmark = pytest.mark.gloo_only('the demo runs on the CPU')


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != 'PYTHONPATH'}
    # The same run on every machine. tests/cuda/test_demo.py has the GPUs.
    environment.update(CUDA_VISIBLE_DEVICES='', MMDDP_GUARD_CPU='0')
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def repository(tmp_path):
    """A copy of the working tree, committed."""
    copy = tmp_path / 'source'
    # In __pycache__, the temporary files of a test beside this one come and go during the copy.
    ignore = shutil.ignore_patterns('.*', '__pycache__', 'build', 'work_dirs')
    shutil.copytree(stack.ROOT, copy, ignore=ignore)
    identity = ['-c', 'user.name=test', '-c', 'user.email=test@example.invalid']
    for arguments in (['init'], ['add', '.'], [*identity, 'commit', '--no-gpg-sign', '-m', 'Copy']):
        run('git', *arguments, cwd=copy)
    return copy


@pytest.mark.parametrize('source', ['wheel', slow('git')])
def test_install_and_demo(source, repository, tmp_path):
    elsewhere = tmp_path / '我的 folder'
    elsewhere.mkdir()
    run(sys.executable, '-m', 'venv', 'env', cwd=tmp_path)
    pip, python, command = (tmp_path / 'env/bin' / n for n in ('pip', 'python', 'mmddp-guard'))
    if source == 'wheel':
        run(pip, 'wheel', '--no-deps', '-w', tmp_path, repository, cwd=elsewhere)
        (target,) = tmp_path.glob('*.whl')
    else:
        target = f'git+{repository.as_uri()}'
    run(pip, 'install', target, cwd=elsewhere)
    shutil.rmtree(repository)

    installed = run(pip, 'freeze', cwd=elsewhere).splitlines()
    assert [line[:11].replace('-', '_') for line in installed] == ['mmddp_guard', 'nvidia_ml_p']
    run(python, '-c', 'import mmddp_guard', cwd=elsewhere)
    elsewhere.joinpath('sitecustomize.py').write_text('print("theirs")')
    job = f'PYTHONPATH=. {python} -c "import sys; print(\'mmddp_guard\' in sys.modules)"'
    assert run(command, 'run', 'sh', '-c', job, cwd=elsewhere) == 'theirs\nTrue\n'
    assert run('sh', '-c', job, cwd=elsewhere) == 'theirs\nFalse\n'
    elsewhere.joinpath('sitecustomize.py').unlink()
    shutil.rmtree(elsewhere / '__pycache__', ignore_errors=True)
    assert 'needs torch and mmengine' in run(command, 'demo', cwd=elsewhere, status=2)

    # Borrow this stack's torch and MMEngine rather than download them again.
    (site_packages,) = tmp_path.glob('env/lib/python*/site-packages')
    (site_packages / 'stack.pth').write_text(sysconfig.get_paths()['purelib'])
    stock, guarded = run(command, 'demo', cwd=elsewhere).split('The stock run failed.')
    assert 'Expected to have finished reduction' in stock
    assert 'Using two CPU ranks and gloo: ' in stock
    assert "(CUDA_VISIBLE_DEVICES='')" in stock
    assert 'conv_reg: weight, bias' in guarded
    assert 'The guarded run finished, with identical weights on both ranks.' in guarded
    assert 'on exactly the weights of the uninterrupted run' in guarded
    summary = guarded.split('For a bug report:')[1]
    assert re.search(r'mmddp_guard \d\S+, Python \d\S+, torch \d\S+, MMEngine \d', summary)
    assert re.findall(r'(\w+ \w+) +passed', summary) == ['CPU stock', 'CPU guarded', 'CPU restart']
    assert list(elsewhere.iterdir()) == []

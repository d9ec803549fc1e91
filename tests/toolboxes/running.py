"""Trains a recipe on the tiny data, with its toolbox's own scripts."""

import os
import sys

from tests.support import launch, processes, stack
from tests.support.launchers import Command
from tests.toolboxes import data

MIDDLE, LAST = 3, 6  # rank 1's second batch, and rank 0's last


def tools_of(recipe):
    return stack.folder(recipe.toolbox[:-1]) / '.mim' / 'tools'


def write_config(folder, recipe, guarded=True, **more):
    config = {
        '_base_': str(tools_of(recipe).parent / 'configs' / recipe.base),
        **recipe.overrides,
        'custom_imports': dict(
            imports=['mmddp_guard' + '.auto' * guarded, *recipe.imports], allow_failed_imports=False
        ),
        'custom_hooks': list(recipe.hooks),
        **more,
    }
    (folder / 'config.py').write_text(''.join(f'{k} = {v!r}\n' for k, v in config.items()))


def run(folder, command, **environment):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ['PATH']])
    with Command(command, folder, PORT=str(launch.free_port()), PATH=path, **environment) as job:
        status = job.wait()
        processes.assert_nothing_is_left(folder)
    return status, job.output


def dist_train(folder, recipe, backgrounds, guarded=True, flags=(), **more):
    data.write(folder / 'data', backgrounds)
    write_config(folder, recipe, guarded, **more)
    script = tools_of(recipe) / 'dist_train.sh'
    return run(folder, ['bash', script, 'config.py', '2', '--work-dir', 'work', *flags])


def log_file(folder):
    (log,) = folder.glob('work/**/*.log')
    return log.read_text()


def with_faulty_head(recipe, fault):
    parts = recipe.overrides['model']
    head = 'FaultyRotatedHead' if recipe.toolbox == 'mmrotate0' else 'FaultyHead'
    parts = {**parts, 'bbox_head': dict(parts['bbox_head'], type=head, fault=fault)}
    overrides = {**recipe.overrides, 'model': parts}
    return recipe._replace(overrides=overrides, imports=('tests.toolboxes.faulty_head',))

"""Trains each family that the zoo found diverging, on two ranks, stock and guarded.

The model is the full stock one, started by its toolbox's ``dist_train.sh``. Rank 1 gets the odd
batches between two ordinary ones. Results join the zoo's, so an interrupted run goes on.
"""

import json
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import zoo
from mmddp_guard.check import data, models
from mmddp_guard.hosts import configs
from mmddp_guard.records.store import write_whole
from tests.support import launch, stack
from tests.support.launchers import Command
from tests.toolboxes.models import BOXES_WITH_A_SIZE

_HANG_SECONDS, _START_SECONDS = 8, 120
_LOGGED_STEP = re.compile(r'Epoch.{0,9}\[1\]\[ *\d+/')
_KEPT_HOOKS = re.compile(r'EMA|MeanTeacher|SetEpochInfo')
_STOCK_FAILURES = {
    'unused parameters': 'Expected to have finished reduction',
    'key count': 'loss log variables are different',
    'abort': 'EnforceNotMet',
}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, (list, tuple)) else value


def config_for(found, guard):
    loaded = models.load(found['config'])
    config, own, side = loaded.config, data.targets_of(loaded.config), found['image_size']
    batches = [data.ORDINARY, *zoo.odd_batches(found), data.ORDINARY]
    dataset = dict(type='SyntheticImages', targets=own._asdict(), side=side, batches=batches)
    hooks = [h for h in config.get('custom_hooks') or () if _KEPT_HOOKS.search(configs.type_of(h))]
    hooks.append(dict(type='FrozenStatisticsHook'))
    imports = (config.get('custom_imports') or {}).get('imports') or []
    kept = ('default_scope', 'find_unused_parameters', 'sync_bn', 'model_wrapper_cfg')
    model = models.light_model(config, own.toolbox, side)
    if configs.type_of(model.get('bbox_head')) == 'RotatedFCOSHead':
        model['bbox_head']['init_cfg'] = BOXES_WITH_A_SIZE
    common = dict(
        {key: config[key] for key in kept if key in config},
        model=model,
        custom_imports=dict(imports=['mmddp_guard', 'benchmarks.synthetic', *imports]),
        custom_hooks=[*hooks, *([dict(guard, type='DDPGuardHook')] if guard else [])],
        log_level='INFO',
    )
    # So small that random weights stay as they were when check ran.
    optimizer = dict(type='SGD', lr=1e-12, momentum=0.9)
    more = _mmcv1(dataset, optimizer) if loaded.is_mmcv1 else _mmengine(dataset, optimizer)
    return plain({**common, **more})


def _mmengine(dataset, optimizer):
    sampler = dict(type='DefaultSampler', shuffle=False)
    return dict(
        train_dataloader=dict(batch_size=2, sampler=sampler, dataset=dataset),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=optimizer),
        default_hooks=dict(logger=dict(type='LoggerHook', interval=1), checkpoint=None),
        env_cfg=dict(dist_cfg=dict(backend='nccl')),
        randomness=dict(seed=0),
    )


def _mmcv1(dataset, optimizer):
    loader = dict(shuffle=False, persistent_workers=False)
    splits = dict.fromkeys(['train', 'val', 'test'], dataset)
    return dict(
        data=dict(splits, samples_per_gpu=2, workers_per_gpu=0, train_dataloader=loader),
        runner=dict(type='EpochBasedRunner', max_epochs=1),
        optimizer=optimizer,
        optimizer_config=dict(grad_clip=None),
        lr_config=dict(policy='fixed'),
        log_config=dict(interval=1, hooks=[dict(type='TextLoggerHook')]),
        dist_params=dict(backend='nccl'),
        workflow=[('train', 1)],
        **dict.fromkeys(['checkpoint_config', 'load_from', 'resume_from']),
    )


def train(toolbox, config, may_hang):
    """The exit status, or None after a hang, and the output."""
    script = stack.folder(toolbox[:-1]) / '.mim/tools/dist_train.sh'
    command = ['bash', script, 'config.py', '2', '--work-dir', 'work']
    command += ['--no-validate', '--seed', '0'] * stack.HAS_MMCV1
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ['PATH']])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / 'config.py').write_text(''.join(f'{k} = {v!r}\n' for k, v in config.items()))
        with Command(command, folder, PORT=str(launch.free_port()), PATH=path) as job:
            _await(job, may_hang)
            return job.process.poll(), job.output


def _await(job, may_hang):
    """A job hangs once it has logged a step, is silent, and its processes use no CPU."""
    since, seen = time.monotonic(), None
    while job.process.poll() is None:
        time.sleep(0.2)
        output = job.output
        if (len(output), job.cpu_seconds() // 1) != seen:
            since, seen = time.monotonic(), (len(output), job.cpu_seconds() // 1)
        has_begun = may_hang and _LOGGED_STEP.search(output)
        if time.monotonic() - since > (_HANG_SECONDS if has_begun else _START_SECONDS):
            return


def stock_outcome(status, output):
    if status in (0, None):
        return 'hangs' if status is None else 'NaN' if 'loss: nan' in output else 'finishes'
    known = (f'fails: {name}' for name, text in _STOCK_FAILURES.items() if text in output)
    return next(known, 'fails: exception' if _LOGGED_STEP.search(output) else 'did not start')


def prove(toolbox, found):
    skips = found['remedy'] == 'skip'
    guard = dict(drift_interval=1, on_bad_step='skip' if skips else 'stop')
    runs = [config_for(found, own) for own in (guard, None)]
    with ThreadPoolExecutor() as pool:  # each leaves a core idle for much of its time
        (status, output), stock = pool.map(train, [toolbox] * 2, runs, [False, True])
    counts = [re.search(rf'{verb} (\d+) of \d+ steps', output) for verb in ('repaired', 'dropped')]
    repaired, dropped = (int(count.group(1)) if count else 0 for count in counts)
    verdict = re.search(r'mmddp_guard: (.*)\. Stopping', output)
    return dict(
        stock=stock_outcome(*stock),
        finished=status == 0,
        repaired=repaired,
        dropped=dropped,
        cause='' if status == 0 else verdict.group(1) if verdict else 'it did not start',
        output='' if status == 0 else output[-8000:],
    )


def main():
    given = zoo.parse_arguments(__doc__)
    diverging = {
        path: found
        for path, found in zoo.stored(given.results).items()
        if found['diverges'] and path.parent.name in zoo.TOOLBOXES
        if path.stem in (given.families or [path.stem])
    }
    if not diverging:
        sys.exit(f'{given.results} names no diverging family. Run the zoo first.')
    for count, (path, found) in enumerate(diverging.items(), 1):
        if 'proof' not in found:
            found['proof'] = prove(path.parent.name, found)
            write_whole(str(path), json.dumps(found, indent=1))
        told = {key: value for key, value in found['proof'].items() if key != 'output'}
        print(f'[{count}/{len(diverging)}] {path.parent.name} {path.stem}: {told}', flush=True)
    return not all(found['proof']['finished'] for found in diverging.values())


if __name__ == '__main__':
    sys.exit(main())

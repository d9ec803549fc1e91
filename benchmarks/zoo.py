"""Runs ``check`` on a config of every model family in the installed toolboxes.

Each answer is stored as it comes, so an interrupted run goes on where it stopped.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

from mmddp_guard import cpu_mode
from mmddp_guard.check import command
from mmddp_guard.records.store import write_whole
from tests.support import stack

RESULTS = Path('work_dirs/zoo')
# mmrotate 1.x brings an older mmdet along, whose models the main MMEngine stack covers.
TOOLBOXES = ['mmrotate1'] if 'mmrotate1' in stack.TOOLBOXES else stack.TOOLBOXES
# Models that share a folder with another, and differ from it in their loss.
VARIANTS = {
    'centernet-update': 'centernet/centernet-update_r50-caffe_fpn_ms-1x_coco.py',
    'rtmdet-ins': 'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py',
    'rotated_fcos_kld': 'rotated_fcos/rotated?fcos*kld*dota*.py',
}
_NO_FAMILY = ('_base_', 'common')
_UNTYPICAL = re.compile(r'_tta|test|_base\.|-update|-ins_|fcos.*kld')
_SMALL = re.compile(r'[-_](r18|r50|tiny|t|s|b0|hr18s|w18|mit-b0)([-_.]|$)')


def _letters(name):
    return re.sub(r'[^a-z0-9]', '', name.lower())


def families(toolbox):
    """By family, three configs to try. The first bears its name, and is small and plain."""
    root = stack.folder(toolbox[:-1]) / '.mim' / 'configs'
    found = {name: sorted(root.glob(pattern))[:1] for name, pattern in VARIANTS.items()}
    for folder in sorted(root.iterdir()):
        configs = [path for path in folder.glob('*.py') if not _UNTYPICAL.search(path.name)]
        if folder.name not in _NO_FAMILY:
            found[folder.name] = sorted(
                configs or folder.glob('*.py'),
                key=lambda path, name=folder.name: (
                    not _letters(path.stem).startswith(_letters(name)),
                    bool(re.search('htc|cascade', path.stem)),
                    not _SMALL.search(path.stem),
                    len(path.name),
                    path.name,
                ),
            )[:3]
    return {name: paths for name, paths in sorted(found.items()) if paths}


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('families', nargs='*', help='only these, such as foveabox')
    parser.add_argument('--results', type=Path, default=RESULTS, help=f'default: {RESULTS}')
    given = parser.parse_args()
    if not TOOLBOXES:
        parser.error('neither mmdet, mmseg nor mmrotate is installed')
    return given


def stored(results):
    return {path: json.loads(path.read_text()) for path in sorted(results.glob('*/*.json'))}


def odd_batches(found):
    """The first batch of each finding."""
    return list(dict.fromkeys(finding['batches'][0] for finding in found['findings']))


def _check(task):
    configs, result = task
    started, answers = time.monotonic(), []
    for config in configs:
        answers.append(command.check(str(config)))
        if answers[-1]['status'] != 2:
            break
    found = next((answer for answer in answers if answer['status'] != 2), answers[0])
    found['seconds'] = round(time.monotonic() - started, 1)
    write_whole(str(result), json.dumps(found, indent=1))
    return result, found


def main():
    given = parse_arguments(__doc__)
    tasks = [
        (config, given.results / toolbox / f'{name}.json')
        for toolbox in TOOLBOXES
        for name, config in families(toolbox).items()
        if name in (given.families or [name])
    ]
    due = [task for task in tasks if not task[1].exists()]
    print(f'{len(tasks)} families, of which {len(tasks) - len(due)} are done', flush=True)
    if due:
        os.environ['OMP_NUM_THREADS'] = '1'
        cpu_mode.enable()
        for toolbox in TOOLBOXES:  # once, for all the processes that are forked from here
            importlib.import_module(f'{toolbox[:-1]}.models')
    with multiprocessing.get_context('fork').Pool(len(os.sched_getaffinity(0))) as pool:
        for count, (result, found) in enumerate(pool.imap_unordered(_check, due), 1):
            answer = ['no', f'yes ({found["remedy"]})', f'? {found["reason"][:150]}'][
                found['status']
            ]
            name = f'{result.parent.name} {result.stem}'
            print(f'[{count}/{len(due)}] {name}, {found["seconds"]} s: {answer}', flush=True)
    return not tasks


if __name__ == '__main__':
    sys.exit(main())

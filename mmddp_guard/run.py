"""``python -m mmddp_guard.run SCRIPT ARGS``: guards a DDP script without editing it."""

from __future__ import annotations

import argparse
import io
import os
import re
import subprocess
import sys
from typing import Any, NoReturn, Sequence

from mmddp_guard.hosts import script
from mmddp_guard.options import OPTION_NAMES, Options, reason_of
from mmddp_guard.wording import printable

_LOCAL_RANK = re.compile(r'--local[-_]rank=\d+')
_NO_SKIPPING = (
    "--on-bad-step skip needs to know which of the script's lines make up a step. Create a "
    "Guard(model, optimizer, on_bad_step='skip') in the script, and put each batch inside "
    '`with guard.step():`.'
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='python -m mmddp_guard.run',
        usage='%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]',
        description='Guard each DistributedDataParallel model of a script, and of the processes '
        'that it starts. Under torchrun: torchrun --nproc_per_node 4 -m mmddp_guard.run train.py',
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )

    def add(name: str, text: str, **how: Any) -> None:
        parser.add_argument(f'--{name.replace("_", "-")}', dest=name, help=text, **how)
        if '_' in name:  # torchrun's own flags come in both spellings
            parser.add_argument(f'--{name}', dest=name, help=argparse.SUPPRESS, **how)

    seconds, usual = {'type': float, 'metavar': 'SECONDS'}, Options()
    add('work_dir', f'for records and an emergency checkpoint ({script.WORK_DIR})', metavar='DIR')
    add('warn_after', f'waiting for a rank before a warning ({usual.warn_after})', **seconds)
    add(
        'stall_timeout',
        f'waiting for a stuck rank before a stop ({usual.stall_timeout})',
        **seconds,
    )
    add(
        'drift_interval',
        f"between comparisons of the ranks' weights ({usual.drift_interval})",
        type=int,
        metavar='STEPS',
    )
    add('lockstep', 'compare each collective before launching it', action='store_true')
    add('on_bad_step', argparse.SUPPRESS)
    parser.add_argument('-m', dest='module', nargs=argparse.REMAINDER, help='run a module')
    parser.add_argument('script', nargs=argparse.REMAINDER, help='the script, and its arguments')
    return parser


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, and the script's words. argparse would take a ``--`` out of those."""
    at = 0
    while at < len(words) and words[at].startswith('-') and words[at] not in ('-m', '--'):
        takes_a_value = words[at][2:].replace('-', '_') in {'work_dir', *OPTION_NAMES} - {
            'lockstep'
        }
        at += 1 + takes_a_value
    return list(words[:at]), list(words[at + (words[at : at + 1] == ['--']) :])


def main(words: list[str]) -> NoReturn:
    parser = _parser()
    flags, command = _split(words)
    # torch.distributed.launch puts this one first, and means it for the script.
    passed_on = [flag for flag in flags if _LOCAL_RANK.fullmatch(flag)]
    given = vars(parser.parse_args([flag for flag in flags if flag not in passed_on]))
    options = {name: given[name] for name in OPTION_NAMES if name in given}
    try:
        Options.checked(options)
    except (TypeError, ValueError) as error:
        parser.error(reason_of(error))
    if options.get('on_bad_step') == 'skip':
        parser.error(_NO_SKIPPING)
    name_ends = 2 if command[:1] == ['-m'] else 1
    if len(command) < name_ends:
        parser.error('name a script, or a module after -m.')
    if name_ends == 1 and not os.path.exists(command[0]):
        parser.error(f'there is no script {printable(command[0])}. For a module, put -m before it.')
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S keep the guard out of the script. Leave them out.")
    os.environ.update(script.environment(given.get('work_dir', script.WORK_DIR), options))
    arguments = [*command[:name_ends], *passed_on, *command[name_ends:]]
    # A fresh interpreter gives the script the very argv, __main__ and path that it would have had.
    os.execv(sys.executable, [sys.executable, *_interpreter_flags(), *arguments])


def _interpreter_flags() -> list[str]:
    is_unbuffered = isinstance(getattr(sys.stdout, 'buffer', None), io.FileIO)
    return [*vars(subprocess)['_args_from_interpreter_flags'](), *['-u'] * is_unbuffered]


if __name__ == '__main__':
    sys.exit(main(sys.argv[1:]))

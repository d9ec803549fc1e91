"""``python -m mmddp_guard.run SCRIPT ARGS``: ``mmddp-guard run`` for a launcher to start."""

from __future__ import annotations

import argparse
import io
import os
import re
import subprocess
import sys

from mmddp_guard.cli import guarded
from mmddp_guard.wording import printable

_LOCAL_RANK = re.compile(r'--local[-_]rank=\d+')


def main(words: list[str]) -> None:
    parser = guarded.parser_with_flags(
        prog='python -m mmddp_guard.run',
        usage='%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]',
        description='Guard the distributed models of a script, and of the processes that it '
        'starts. Under torchrun: torchrun --nproc_per_node 4 -m mmddp_guard.run train.py',
    )
    parser.add_argument('-m', dest='module', nargs=argparse.REMAINDER, help='run a module')
    parser.add_argument('script', nargs=argparse.REMAINDER, help='the script, and its arguments')
    flags, command = guarded.split(words)
    # torch.distributed.launch puts this one first, and means it for the script.
    passed_on = [flag for flag in flags if _LOCAL_RANK.fullmatch(flag)]
    guarded.set_environment(parser, [flag for flag in flags if flag not in passed_on])
    name_ends = 2 if command[:1] == ['-m'] else 1
    if len(command) < name_ends:
        parser.error('name a script, or a module after -m.')
    if name_ends == 1 and not os.path.exists(command[0]):
        parser.error(f'there is no script {printable(command[0])}. For a module, put -m before it.')
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S keep the guard out of the script. Leave them out.")
    arguments = [*command[:name_ends], *passed_on, *command[name_ends:]]
    # A fresh interpreter gives the script the very argv, __main__ and path that it would have had.
    guarded.become([sys.executable, *_interpreter_flags(), *arguments])


def _interpreter_flags() -> list[str]:
    is_unbuffered = isinstance(getattr(sys.stdout, 'buffer', None), io.FileIO)
    return [*vars(subprocess)['_args_from_interpreter_flags'](), *(['-u'] if is_unbuffered else [])]


if __name__ == '__main__':
    main(sys.argv[1:])

"""``mmddp-guard run``, and the flags that it shares with ``python -m mmddp_guard.run``."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import Any, Sequence

from mmddp_guard.cli import stored
from mmddp_guard.hosts.script import settings
from mmddp_guard.options import OPTION_NAMES, Options, reason_of

SUMMARY = 'guard every rank that a command starts, with no edit to its code or its config'


def parser_with_flags(**how: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS, allow_abbrev=False, **how)

    def add(name: str, text: str, **how: Any) -> None:
        parser.add_argument(f'--{name.replace("_", "-")}', dest=name, help=text, **how)
        if '_' in name:  # torchrun's own flags come in both spellings
            parser.add_argument(f'--{name}', dest=name, help=argparse.SUPPRESS, **how)

    seconds, usual = {'type': float, 'metavar': 'SECONDS'}, Options()
    add(
        'work_dir',
        "The folder for the records and the emergency checkpoint. The default is the framework's "
        f'work folder, or else {settings.WORK_DIR}.',
        metavar='DIR',
    )
    add(
        'on_bad_step',
        "What to do after a NaN or an exception. 'stop', the default, stops the job. 'skip' skips "
        "the step on all ranks, and replaces damaged samples. 'warn' only reports a NaN.",
        metavar='stop|skip|warn',
    )
    add(
        'max_restarts',
        'After a fault, start the job again from its latest checkpoint, up to N times. The default '
        'is 0.',
        type=_count,
        metavar='N',
    )
    add(
        'warn_after',
        f'Warn when the ranks have waited this long for one. The default is {usual.warn_after}.',
        **seconds,
    )
    add(
        'stall_timeout',
        f'Stop the job when a rank has been stuck this long. The default is {usual.stall_timeout}.',
        **seconds,
    )
    add(
        'drift_interval',
        f"Compare the ranks' weights this often. The default is {usual.drift_interval}.",
        type=int,
        metavar='STEPS',
    )
    add('lockstep', 'Compare each collective before the ranks launch it.', action='store_true')
    return parser


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError(f'must be a whole number, 0 or more, not {text!r}')
    return int(text)


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split ``words`` into our flags and the command's words.

    argparse would take a ``--`` out of the command's words.
    """
    at, with_a_value = 0, {'work_dir', 'max_restarts', *OPTION_NAMES} - {'lockstep'}
    while at < len(words) and words[at].startswith('-') and words[at] not in ('-m', '--'):
        at += 2 if words[at][2:].replace('-', '_') in with_a_value else 1
    flags, command = list(words[:at]), list(words[at:])
    return flags, command[1:] if command[:1] == ['--'] else command


def set_environment(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    given = vars(parser.parse_args(flags))
    options = {name: given[name] for name in OPTION_NAMES if name in given}
    try:
        Options.checked(options)
    except (TypeError, ValueError) as error:
        parser.error(reason_of(error))
    restarts = given.get('max_restarts', 0)
    os.environ.update(settings.environment(given.get('work_dir'), options, restarts))


def become(command: Sequence[str]) -> None:
    """Replace this process with ``command``, so that signals and the exit status are its own."""
    sys.stdout.flush()
    for name in ('SIGPIPE', 'SIGXFSZ'):  # Python ignores these, and a program would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execvp(command[0], list(command))


def run(words: Sequence[str]) -> int:
    usage = '%(prog)s [options] -- COMMAND [ARGS ...]'
    parser = parser_with_flags(prog='mmddp-guard run', usage=usage, description=SUMMARY)
    flags, command = split(words)
    set_environment(parser, flags)
    if not command or not command[0]:
        parser.error('name a command after --, such as: torchrun --nproc_per_node 2 train.py')
    try:
        become(command)
    except OSError as error:
        hint = ' Put python before a script.' if command[0].endswith('.py') else ''
        if '=' in command[0]:
            hint += ' Put env before a variable.'
        stored.complain('run', f'cannot run {command[0]}: {error.strerror}.{hint}')
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    return 0

"""Reads the command line and runs the command."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Sequence

from mmddp_guard.cli import demo, guarded, replay, report, status, stored

_WORK_DIR = "the job's work folder, or one run's"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='mmddp-guard',
        description='Keeps multi-GPU training from hanging. It repairs the step, or stops the job '
        'and says why.',
    )
    commands = parser.add_subparsers(dest='command', required=True)

    commands.add_parser('run', help=guarded.SUMMARY)

    summary = 'train a small detector on two ranks: without the guard, with it, and through a kill'
    command = commands.add_parser('demo', help=summary, description=summary)
    command.set_defaults(run=lambda _: demo.run())

    summary = "print the latest run's verdict, or derive one from its journals"
    command = commands.add_parser('explain', help=summary, description=summary)
    command.add_argument('work_dir', metavar='WORK_DIR', help=_WORK_DIR)
    command.add_argument('--json', action='store_true', help='print the verdict as JSON')
    command.set_defaults(run=lambda given: stored.explain(given.work_dir, given.json))

    summary = 'run the batch that broke the latest run again, and find the module and the sample'
    command = commands.add_parser('replay', help=summary, description=summary)
    command.add_argument('work_dir', metavar='WORK_DIR', help=_WORK_DIR)
    command.add_argument('--json', action='store_true', help='print the answer as JSON')
    command.add_argument('--pdb', action='store_true', help='stop in the debugger at that line')
    command.set_defaults(run=lambda given: replay.run(given.work_dir, given.json, given.pdb))

    summary = "show what each rank is doing now and whom it waits for, and the job's history"
    command = commands.add_parser('status', help=summary, description=summary)
    command.add_argument('work_dir', metavar='WORK_DIR', help=_WORK_DIR)
    command.add_argument(
        '--watch', action='store_true', help='refresh until the job stops or restarts'
    )
    command.add_argument('--json', action='store_true', help='print every job as JSON')
    command.set_defaults(run=lambda given: status.run(given.work_dir, given.watch, given.json))

    summary = 'write the latest run as one HTML page, to send to a colleague'
    command = commands.add_parser('report', help=summary, description=summary)
    command.add_argument('work_dir', metavar='WORK_DIR', help=_WORK_DIR)
    command.add_argument(
        '-o', '--output', metavar='FILE', default='report.html', help='(default: report.html)'
    )
    command.set_defaults(run=lambda given: report.run(given.work_dir, given.output))

    summary = 'test whether this node can run collectives, and find the NCCL setting that works'
    command = commands.add_parser('doctor', help=summary, description=summary)
    command.add_argument(
        '--nproc', type=_count, metavar='N', help='probe the first N visible GPUs (default: all)'
    )
    command.add_argument('--json', action='store_true', help='print everything, for a bug report')
    command.set_defaults(run=_doctor)

    summary = "run an OpenMMLab config's model on odd batches, and tell if its ranks would diverge"
    command = commands.add_parser('check', help=summary, description=summary)
    command.add_argument('config', metavar='CONFIG', help='for mmdet, mmseg or mmrotate')
    command.add_argument(
        '--cfg-options', nargs='+', default=[], metavar='KEY=VALUE', help='as for train.py'
    )
    command.add_argument('--json', action='store_true', help='print the findings as JSON')
    command.set_defaults(run=_check)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if words[:1] == ['run']:  # whose words belong to another command
            return guarded.run(words[1:])
        given = parser().parse_args(words)
        return int(given.run(given))
    except stored.NoRecords as error:
        stored.complain(given.command, str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f'{text!r} is not a whole number above 0')
    return int(text)


def _doctor(given: argparse.Namespace) -> int:
    from mmddp_guard.cli import doctor  # it needs Unix, and explain must run on any laptop

    return doctor.run(given.nproc, given.json)


def _check(given: argparse.Namespace) -> int:
    from mmddp_guard.check import command

    return command.run(given.config, given.cfg_options, given.json)

"""Reads the command line and runs the command."""

from __future__ import annotations

import argparse
from typing import Sequence

from mmddp_guard.cli import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog='mmddp-guard', description='Exact gradients and logs for DDP jobs whose ranks diverge.'
    )
    commands = parser.add_subparsers(dest='command', required=True)
    summary = 'train a small detector on two CPU ranks, without the guard and with it'
    commands.add_parser('demo', help=summary, description=summary).set_defaults(run=demo.run)
    try:
        return int(parser.parse_args(arguments).run())
    except KeyboardInterrupt:
        return 130

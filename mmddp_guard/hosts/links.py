"""Gives an emergency checkpoint a second name, where its framework looks for the latest."""

from __future__ import annotations

import os


def put_link(link: str, target: str) -> None:
    """Make or replace a symbolic link atomically. It is relative, so the folder can be moved."""
    folder = os.path.dirname(os.path.abspath(link))
    os.makedirs(folder, exist_ok=True)
    unfinished = os.path.join(folder, f'.{os.urandom(4).hex()}.tmp')
    os.symlink(os.path.relpath(os.path.realpath(target), os.path.realpath(folder)), unfinished)
    os.replace(unfinished, link)

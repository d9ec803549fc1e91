"""Short, safe wording for ranks and for names that users chose."""

from __future__ import annotations

import itertools
from typing import Iterable, Sequence, TextIO


def printable(text: str) -> str:
    """Spell out control characters, so that no name acts on a terminal or forges a log line."""
    return ''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def indented(lines: Iterable[str]) -> str:
    """Join ``lines`` into a message whose later lines stand under its first."""
    return '\n  '.join(map(printable, lines))


def paragraphs(blocks: Iterable[Sequence[str]]) -> str:
    return '\n\n'.join('\n'.join(map(printable, block)) for block in blocks if block)


def counted(number: int, noun: str) -> str:
    return f'{number} {noun}' if number == 1 else f'{number} {noun}s'


def name_ranks(ranks: Iterable[int]) -> str:
    """Return the ranks in words, such as ``rank 2`` or ``ranks 0,1,4-7``."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f'{run[0]}-{run[-1]}'] if len(run) > 2 else run
    return ('rank ' if len(ordered) == 1 else 'ranks ') + ','.join(parts)


def at_most(items: Sequence[str], limit: int, noun: str) -> list[str]:
    """Return the first items, and a count of the rest."""
    rest = len(items) - limit
    return list(items) if rest <= 1 else [*items[:limit], f'and {rest} more {noun}']


def by_module(parameters: Iterable[str], limit: int = 20) -> list[str]:
    """Return one line for each module, such as ``head.conv_reg: weight, bias``."""
    modules: dict[str, list[str]] = {}
    for name in parameters:
        module, _, leaf = printable(name).rpartition('.')
        modules.setdefault(module or '(the model itself)', []).append(leaf)
    lines = [
        f'{module}: {", ".join(at_most(leaves, limit, "parameters"))}'
        for module, leaves in modules.items()
    ]
    return at_most(lines, limit, 'modules')


def show(text: str, stream: TextIO) -> None:
    """Print ``text``, with control characters and those that ``stream`` lacks spelled out.

    A stored text may have been edited, and a terminal may lack its characters.
    """
    safe = '\n'.join(map(printable, text.split('\n')))
    encoding = stream.encoding or 'ascii'
    print(safe.encode(encoding, 'backslashreplace').decode(encoding), file=stream)

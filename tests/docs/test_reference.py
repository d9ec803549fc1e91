"""The reference and the source name the same commands, flags, names and messages."""

import argparse
import ast
import functools
import re

import pytest

import mmddp_guard
from mmddp_guard import hosts
from mmddp_guard.cli import guarded, main
from tests.docs import pages
from tests.support import stack

REFERENCE = pages.read(stack.ROOT / 'docs/reference.md')
TROUBLESHOOTING = pages.read(stack.ROOT / 'docs/troubleshooting.md')
FIELD = '\0'  # stands for a field of an f-string


def flags_of(parser):
    shown = [action for action in parser._actions if action.help is not argparse.SUPPRESS]
    return {action.option_strings[0] for action in shown if action.option_strings} - {'-h'}


def commands():
    (choice,) = [action for action in main.parser()._actions if action.dest == 'command']
    return choice.choices


@pytest.mark.parametrize('name', sorted(set(commands()) - {'run'}))
def test_each_command_is_listed_with_its_flags(name):
    (usage,) = re.findall(rf'^\| `{name}\b([^`]*)`', section(REFERENCE, '## Commands'), re.M)
    assert set(re.findall(r'\[(-[\w-]+)', usage)) == flags_of(commands()[name])


def test_the_flags_of_run_are_listed():
    table = section(REFERENCE, '## Commands').partition('| Flag |')[2]
    assert set(re.findall(r'`(--[\w-]+)', table)) == flags_of(guarded.parser_with_flags())


def test_the_public_names_are_listed():
    names = {*mmddp_guard.__all__, *hosts.REGISTERED_NAMES, 'DDPGuardCallback'} - {'Guard'}
    assert set(first_cells(section(REFERENCE, '## Other public names'))) == names | {'mmddp_guard'}


def section(text, title):
    """Return the text under this heading, up to the next heading of its level or a higher one."""
    level = title.count('#')
    return re.split(rf'^#{{1,{level}}} ', text.split(f'\n{title}\n')[1], flags=re.M)[0]


def first_cells(text):
    """Return what stands in backticks in the first column of the tables."""
    cells = re.findall(r'^\|([^|]*)\|', text, re.M)
    return [quote for cell in cells for quote in re.findall('`([^`]*)`', cell)]


@functools.lru_cache(maxsize=None)
def strings_of_the_source():
    def text_of(node):
        if isinstance(node, ast.JoinedStr):
            return ''.join(map(text_of, node.values))
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        return node.value if is_text else FIELD

    found = []
    for path in (stack.ROOT / 'mmddp_guard').rglob('*.py'):
        nodes = list(ast.walk(ast.parse(pages.read(path))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        found += [text_of(node) for node in nodes if node not in docstrings]
    return '\n'.join(text for text in found if text != FIELD)


def is_in_the_source(message):
    """``N`` and ``...`` stand for fields. A noun may be in one, as in ``counted(n, 'step')``."""
    parts = map(re.escape, re.split(r'\bN\b(?: steps| ranks)?|\.\.\.', message))
    return bool(re.search(f'{FIELD}(?: steps| ranks)?'.join(parts), strings_of_the_source()))


def test_the_quoted_messages_are_in_the_source():
    text = section(REFERENCE, '## Messages') + section(TROUBLESHOOTING, "### The guard's errors")
    quoted = first_cells(text)
    assert 'guarding losses and gradients' in quoted
    assert not is_in_the_source('guarding N losses')
    assert [message for message in quoted if not is_in_the_source(message)] == []

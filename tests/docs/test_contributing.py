"""The guide's example of a check works, and the files and sessions that the manual names exist."""

import ast
import re
import types

import pytest

from mmddp_guard import checks
from tests.docs import pages
from tests.support import launch, stack

CHECK, ITS_TEST = pages.snippets('python', [pages.CONTRIBUTING])
MANUAL = '\n'.join(map(pages.read, pages.PAGES))


def names_from(snippet):
    names = {}
    exec(snippet, names)
    return names


def with_the_check(function_name, *args):
    checks.CHECKS.append(names_from(CHECK)['ZeroRateCheck'])
    return names_from(ITS_TEST)[function_name](*args)


@pytest.mark.gloo_only("the manual's examples are rehearsed on the CPU")
def test_the_example_of_a_check():
    def run(size, function, *args):
        # A rank could not import a function that was defined by exec.
        return launch.run(size, with_the_check, function.__name__, *args)

    names = names_from(ITS_TEST)
    names['launch'] = types.SimpleNamespace(run=run)
    names['test_only_a_rate_of_zero_is_reported']()


def test_the_named_files_exist():
    named = set(
        re.findall(r'(?:[` ]|\.\./mmddp_guard/)((?:mmddp_guard|tests|configs)/[\w/.]*\w)', MANUAL)
    )
    assert 'mmddp_guard/step/decide.py' in named
    missing = {name for name in named if not (stack.ROOT / name).exists()}
    assert {name for name in missing if 'zero_rate' not in name} == set()


def test_the_named_benchmarks_exist():
    named = re.findall(r'(?:\bbenchmarks\.|-s benchmark -- )([a-z_.]*[a-z])', MANUAL)
    assert 'cost.parts' in named
    paths = {stack.ROOT / 'benchmarks' / name.replace('.', '/') for name in named}
    assert {
        path for path in paths if not (path.is_dir() or path.with_suffix('.py').exists())
    } == set()


def test_the_named_sessions_exist():
    nodes = list(ast.walk(ast.parse(pages.read(stack.ROOT / 'noxfile.py'))))
    sessions = {node.name for node in nodes if getattr(node, 'decorator_list', None)}
    (stacks,) = [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign) and getattr(node.targets[0], 'id', '') == 'STACKS'
    ]
    sessions |= {key.value for key in stacks.keys}
    named = set(' '.join(re.findall(r'\bnox -s((?: [a-z]\w*)+)', MANUAL)).split())
    assert 'latest' in named
    assert named - sessions == set()

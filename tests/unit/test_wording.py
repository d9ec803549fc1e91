import ast
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.repairs import Kind, Repair, describe_step, key_repairs
from mmddp_guard.wording import by_module, name_ranks
from tests.support import stack

key_lists = st.lists(st.sampled_from('abcde'), unique=True)


@given(st.sets(st.integers(0, 40), min_size=1))
def test_rank_lists_read_back(ranks):
    read = set()
    for first, last in re.findall(r'(\d+)(?:-(\d+))?', name_ranks(ranks)):
        read.update(range(int(first), int(last or first) + 1))
    assert read == ranks


@given(st.lists(key_lists, min_size=1, max_size=4))
def test_key_repairs_name_exactly_what_each_rank_lacks(ranks):
    repairs = key_repairs(dict(enumerate(ranks)))
    assert bool(repairs) == any(keys != ranks[0] for keys in ranks)
    lacking = {r.rank: set(r.names) for r in repairs if r.kind is Kind.MISSING_KEYS}
    for rank, keys in enumerate(ranks):
        assert lacking.get(rank, set()) == set().union(*ranks) - set(keys)


def test_parameters_are_grouped_by_module():
    names = ['head.conv.weight', 'scale', 'head.conv.bias', '颈.weight']
    assert by_module(names) == [
        'head.conv: weight, bias',
        '(the model itself): scale',
        '颈: weight',
    ]


@given(st.sampled_from([Kind.MISSING_KEYS, Kind.UNUSED_PARAMETERS]), st.text())
def test_names_stay_text(kind, name):
    plain, odd = (describe_step('step 1', [Repair(kind, 0, (n,))], True) for n in ('x', name))
    assert odd.count('\n') == plain.count('\n')
    assert odd.replace('\n', '').isprintable()


def test_a_repair_on_a_thousand_ranks_stays_short():
    names = tuple(f'layer{number}.weight' for number in range(500))
    repairs = [Repair(Kind.UNUSED_PARAMETERS, rank, names[rank % 50 :]) for rank in range(1000)]
    text = describe_step('step 1', repairs, True)
    assert 'and 480 more modules' in text
    assert 'and 46 more groups of ranks' in text
    assert len(text.splitlines()) < 100


@pytest.mark.skipif(sys.version_info < (3, 10), reason='needs sys.stdlib_module_names')
def test_diagnosis_imports_only_the_standard_library():
    imported = set()
    for path in (stack.ROOT / 'mmddp_guard' / 'diagnosis').glob('*.py'):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert {name.partition('.')[0] for name in imported} - sys.stdlib_module_names == {
        'mmddp_guard'
    }


def test_ranks_that_share_a_line_get_a_plural():
    lines = places.sides({0: ['is idle'], 1: ['is idle'], 2: ['is working']})
    assert sorted(lines) == ['rank 2    is working', 'ranks 0,1 are idle']

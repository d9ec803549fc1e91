"""Links lead somewhere, and the reference names what the product has."""

import re

import pytest

from mmddp_guard.options import OPTION_NAMES, Options
from tests.docs import pages
from tests.support import stack


@pytest.mark.parametrize(
    'page', [*pages.PAGES, stack.ROOT / 'CHANGELOG.md'], ids=lambda page: page.name
)
def test_links(page):
    for path, anchor in re.findall(r'\]\((?!http)([^#)]*)#?([^)]*)\)', pages.prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in pages.anchors(target), f'{path}#{anchor}'


@pytest.mark.parametrize('name', ['README.md', 'README_zh-CN.md'])
def test_the_readme_lists_every_page(name):
    text = pages.read(stack.ROOT / name)
    assert [p.name for p in stack.ROOT.glob('docs/*.md') if f'docs/{p.name}' not in text] == []


def test_the_reference_has_each_option_with_its_default():
    rows = re.findall(
        r'^\| `(\w+)` \| `?([^|`]*)`? \|', pages.read(stack.ROOT / 'docs/reference.md'), re.M
    )
    told = {name: eval(default) for name, default in rows if name in OPTION_NAMES}
    assert told == {name: getattr(Options(), name) for name in OPTION_NAMES}

"""The manual's pages and their snippets."""

import re

from tests.support import stack

PAGES = sorted([*stack.ROOT.glob('README*.md'), *stack.ROOT.glob('docs/*.md')])
CONTRIBUTING = stack.ROOT / 'docs/contributing.md'
USERS_PAGES = [page for page in PAGES if page != CONTRIBUTING]
_FENCE = re.compile(r'^```(\w*)\n(.*?)^```', re.M | re.S)


def read(page):
    return page.read_text(encoding='utf-8')


def snippets(language, pages=USERS_PAGES):
    found = (match for page in pages for match in _FENCE.findall(read(page)))
    return list(dict.fromkeys(text for kind, text in found if kind == language))


def prose(page):
    return _FENCE.sub('', read(page))


def anchors(page):
    titles = re.findall(r'^#+ (.*)', prose(page), re.M)
    named = re.findall(r'<a id="([^"]*)">', prose(page))
    return {*named, *(re.sub(r'[^\w -]', '', title.lower()).replace(' ', '-') for title in titles)}

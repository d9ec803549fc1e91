"""Builds HTML as a tree, so that users' text stays text."""

from __future__ import annotations

from typing import Iterable, Sequence
from xml.etree.ElementTree import Element

from mmddp_guard.wording import printable


def tag(name: str, *children: object, kind: str = '', **attributes: object) -> Element:
    element = Element(
        name, {key.replace('_', '-'): printable(str(value)) for key, value in attributes.items()}
    )
    if kind:
        element.set('class', kind)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
            continue
        text = '\n'.join(map(printable, str(child).split('\n')))
        if len(element):
            element[-1].tail = (element[-1].tail or '') + text
        else:
            element.text = (element.text or '') + text
    return element


def row(cells: Iterable[object], kind: str = '') -> Element:
    return tag('tr', *(tag('td', cell) for cell in cells), kind=kind)


def table(head: Sequence[object], rows: Iterable[Element], kind: str = '') -> Element:
    top = tag('thead', tag('tr', *(tag('th', cell, scope='col') for cell in head)))
    return tag('div', tag('table', top, tag('tbody', *rows), kind=kind), kind='scroll')

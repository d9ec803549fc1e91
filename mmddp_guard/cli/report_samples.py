"""The report's pictures of a captured batch, with their boxes. Standard library only."""

from __future__ import annotations

import base64
import contextlib
import json
import math
from pathlib import Path
from typing import Iterator, Sequence
from xml.etree.ElementTree import Element

from mmddp_guard.cli.html import tag
from mmddp_guard.records import captures
from mmddp_guard.records.captures import Header, Preview


def section(run: Path) -> Iterator[Element]:
    """Yield the report's section with the pictures of the captured batch.

    Once a replay has named the guilty samples, only those are shown.
    """
    paths = captures.latest_in(run)
    if not paths:
        return
    yield tag('h2', 'The batch that broke the step')
    try:
        headers = list(map(captures.read_header, paths))
        text, guilty = _answer(run, paths)
        previews = [preview for header in headers for preview in header.previews]
        of_guilty = [preview for preview in previews if preview.name in guilty]
        figures = list(map(_figure, of_guilty or previews))
    except (captures.CannotReplay, ValueError) as error:
        yield tag('p', f'It cannot be shown: {error}')
        return
    yield tag('pre', text) if text else _hint(headers[0])
    yield tag('div', *figures, kind='samples')


def _answer(run: Path, paths: Sequence[Path]) -> tuple[str, list[str]]:
    with contextlib.suppress(*captures.DAMAGE):
        answer = json.loads((run / captures.ANSWER).read_text(encoding='utf-8'))
        if Path(answer['capture']).name in [path.name for path in paths]:
            return str(answer['text']), list(answer['samples'])
    return '', []


def _hint(header: Header) -> Element:
    return tag('p', f'{header.summary}. A replay finds the module and the sample.', kind='soft')


def _figure(preview: Preview) -> Element:
    (width, height), png = preview.size, base64.b64encode(base64.b64decode(preview.png)).decode()
    parts = [tag('image', href=f'data:image/png;base64,{png}', width=width, height=height)]
    parts += [tag('polygon', points=' '.join(map(str, _corners(box)))) for box in preview.boxes]
    picture = tag(
        'svg', *parts, viewBox=f'0 0 {width} {height}', role='img', aria_label=preview.name
    )
    return tag('figure', picture, tag('figcaption', preview.name))


def _corners(box: Sequence[float]) -> Sequence[float]:
    if len(box) == 4:
        left, top, right, bottom = box
        return left, top, right, top, right, bottom, left, bottom
    if len(box) != 5:
        return box
    x, y, width, height, angle = box
    cos, sin = math.cos(angle) / 2, math.sin(angle) / 2
    offsets = ((-width, -height), (width, -height), (width, height), (-width, height))
    return [
        coordinate
        for a, b in offsets
        for coordinate in (x + a * cos - b * sin, y + a * sin + b * cos)
    ]

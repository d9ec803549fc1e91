"""What the synthetic images show."""

from __future__ import annotations

from typing import NamedTuple

ORDINARY, EMPTY, MIXED, TINY = 'ordinary', 'empty', 'mixed', 'tiny'
# Two images each, as batch norm needs after a global pooling.
BATCHES = {
    ORDINARY: (ORDINARY, ORDINARY),
    EMPTY: (EMPTY, EMPTY),
    MIXED: (ORDINARY, EMPTY),
    TINY: (TINY, TINY),
}
DESCRIPTIONS = {
    ORDINARY: 'an ordinary batch',
    EMPTY: 'a batch without ground truth',
    MIXED: 'a batch with one background image',
    TINY: 'a batch with only tiny objects',
}
TINY_PIXELS = 3
# Centre, width and height as parts of the image. From small to large, to reach many FPN levels.
_OBJECTS = (
    (0.5, 0.5, 0.8, 0.7),
    (0.35, 0.65, 0.5, 0.4),
    (0.7, 0.3, 0.34, 0.26),
    (0.2, 0.2, 0.2, 0.16),
)


class Box(NamedTuple):
    """In pixels. The angle is valid in each of mmrotate's conventions."""

    x: float
    y: float
    width: float
    height: float
    angle: float


def objects(scene: str, side: int, variant: int) -> list[Box]:
    if scene == EMPTY:
        return []
    if scene == TINY:  # between the points of the usual grids
        places = (14 + 16 * (variant % 2), 46)
        return [Box(at + 0.5, at + 0.5, TINY_PIXELS, TINY_PIXELS - 0.2, 0.1) for at in places]
    shift = variant % 4
    return [
        Box(x * side + shift, y * side - shift, width * side, height * side, 0.05 + 0.1 * index)
        for index, (x, y, width, height) in enumerate(_OBJECTS)
    ]

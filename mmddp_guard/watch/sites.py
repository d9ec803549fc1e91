"""Call stacks as users need them: their own frames, with the source, and none of torch's."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
import zlib
from types import FrameType
from typing import Iterable, Iterator, NamedTuple, Tuple

from mmddp_guard.diagnosis.records import Frame, Site
from mmddp_guard.watch.journal import SITE_BYTES, encode

RawFrame = Tuple[str, int, str]  # path, line, function

_FRAMES = 6
_MOST_SITES = 8192
_OWN_CODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r'.*/(?:site|dist)-packages/')
_DUMPED_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_SYNC_NORM = re.compile(r'(nn/modules/_functions|sync_batchnorm)\.py$')
_NAMED_CALLS = re.compile(
    r'\w+_object(_list)?|init_process_group|new_group|batch_isend_irecv|synchronize'
)


@functools.lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    if path.startswith((_OWN_CODE, '<frozen', '<decorator')) or _is_torchs(path):
        return False
    return not path.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.match(path))


def _is_torchs(path: str) -> bool:
    folder = getattr(sys.modules.get('torch'), '__path__', None)
    return '-packages/torch/' in path or (
        folder is not None and path.startswith(folder[0] + os.sep)
    )


def _shortened(path: str) -> str:
    short = _INSTALLED.sub('', path)
    try:
        here = os.path.join(os.getcwd(), '')
    except OSError:
        return short
    return short[len(here) :] if short.startswith(here) else short


def site_of(stack: Iterable[RawFrame], depth: int = _FRAMES) -> Site:
    """``stack`` starts with the innermost frame."""
    frames: list[Frame] = []
    via = ''
    for path, line, function in stack:
        if is_users(path):
            source = linecache.getline(path, line).strip()[:160]
            frames.append(Frame(_shortened(path)[-300:], line, function[:100], source))
            if len(frames) == depth:
                break
        elif not frames:
            via = _what_it_serves(path, function) or via
    return Site(tuple(frames), via)


def _what_it_serves(path: str, function: str) -> str:
    if _SYNC_NORM.search(path):
        return 'SyncBatchNorm'
    if path.endswith('utils/data/dataloader.py'):
        return 'DataLoader'
    if path.endswith('algorithms/join.py') or (function == 'join' and _is_torchs(path)):
        return 'join()'
    return function if _NAMED_CALLS.fullmatch(function) else ''


def outwards(frame: FrameType | None) -> Iterator[RawFrame]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        frame = frame.f_back


def parse_dump(text: str, thread: int) -> list[RawFrame]:
    """One thread's stack from faulthandler's last dump, or the only stack in it."""
    blocks = re.split(r'^(?=(?:Current t|T)hread 0x|Stack \()', text, flags=re.MULTILINE)[1:]
    own = [b for b in blocks if b.startswith('Stack') or f'{thread:x} ' in b.partition('\n')[0]]
    lines = own[-1].splitlines()[1:] if own else []
    matches = itertools.takewhile(bool, map(_DUMPED_FRAME.match, lines))
    return [(_unescaped(m.group(1)), int(m.group(2)), m.group(3)) for m in matches if m]


def _unescaped(path: str) -> str:
    escape = r'\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))'
    return re.sub(escape, lambda match: chr(int(match.group(match.lastindex or 0), 16)), path)


class KnownSite(NamedTuple):
    """``digest`` is equal on ranks that run the same files, wherever those are installed."""

    site: Site
    encoded: bytes
    digest: int


class Sites:
    """Remembers stacks, since reading and encoding one costs far more than walking it."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], KnownSite] = {}

    def here(self) -> KnownSite:
        start = frame = sys._getframe(1)
        key: list[object] = []
        left = _FRAMES
        while frame is not None and left:
            path = frame.f_code.co_filename
            key += (path, frame.f_code.co_firstlineno, frame.f_lasti)
            left -= is_users(path)
            frame = frame.f_back  # type: ignore[assignment]
        known = self._known.get(tuple(key))
        if known is None:
            if len(self._known) >= _MOST_SITES:
                self._known.clear()
            known = self._known[tuple(key)] = _fitted(site_of(outwards(start)))
        return known


def _fitted(site: Site) -> KnownSite:
    places = [(os.path.basename(f.path), f.line, f.function) for f in site.frames]
    digest = zlib.crc32(ascii(places).encode())
    while len(encode(site)) > SITE_BYTES:
        site = site._replace(frames=site.frames[:-1])
    return KnownSite(site, encode(site), digest)

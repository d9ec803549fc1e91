"""Call stacks as users need them: their own frames, with the source, and none of torch's."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
import zlib
from types import CodeType, FrameType
from typing import Any, Iterable, Iterator, NamedTuple, Sequence, Tuple

from mmddp_guard.errors import failsafe
from mmddp_guard.records import codec
from mmddp_guard.records.ring import SITE_BYTES
from mmddp_guard.records.schema import Frame, Site

RawFrame = Tuple[str, int, str]  # path, line, function

_FRAMES = 6
_MOST_SITES = 8192
_GUARD_CODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r'.*/(?:site|dist)-packages/')
# These are often run from a clone.
_FRAMEWORK = re.compile(r'/(mmengine/mmengine|mmcv/mmcv|src/(accelerate|transformers|lightning))/')
_DUMPED_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_SYNC_NORM = re.compile(r'(nn/modules/_functions|sync_batchnorm)\.py$')
_ENGINE_CALL = re.compile(r'torch/autograd/__init__\.py:(backward|grad)$')
_THREAD_STARTS = ('_bootstrap', '<module>', '_run_module_as_main')
_NAMED_CALLS = re.compile(
    r'\w+_object(_list)?|init_process_group|new_group|batch_isend_irecv|synchronize'
    r'|consolidate_state_dict'
)


def is_ours(path: str) -> bool:
    return path.startswith(_GUARD_CODE)


@functools.lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    if path.startswith((_GUARD_CODE, '<frozen', '<decorator')) or _is_torchs(path):
        return False
    return not path.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.match(path))


@functools.lru_cache(maxsize=4096)
def _is_installed(path: str) -> bool:
    return bool(_INSTALLED.match(path) or _FRAMEWORK.search(path)) or path.startswith('<')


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
    """Turn a raw stack into a ``Site``.

    ``stack`` starts with the innermost frame. Past ``depth``, only the user's own is added.
    """
    frames: list[Frame] = []
    via = ''
    for path, line, function in stack:
        if is_users(path):
            installed = _is_installed(path)
            if len(frames) < depth or not installed:
                source = linecache.getline(path, line).strip()[:160]
                frames.append(
                    Frame(_shortened(path)[-300:], line, function[:100], source, installed)
                )
            if len(frames) >= depth and not all(frame.installed for frame in frames):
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


def with_autograd_thread(
    thread_stack: list[RawFrame], others: Iterable[Sequence[RawFrame]]
) -> list[RawFrame]:
    """Return the stack, with the autograd thread's frames on top if it is in backward.

    On a GPU, backward's hooks and functions run in a thread that Python did not start.
    """
    if any(_ENGINE_CALL.search(f'{path}:{function}') for path, _, function in thread_stack):
        for stack in others:
            if stack and stack[-1][2] not in _THREAD_STARTS:
                return [*stack, *thread_stack]
    return thread_stack


def parse_dump(text: str, thread: int) -> list[RawFrame]:
    """Return one thread's stack from faulthandler's last dump, or the only stack in it."""
    blocks = re.split(r'^(?=(?:Current t|T)hread 0x|Stack \()', text, flags=re.MULTILINE)[1:]
    thread_stack, others = [], []
    for head, *lines in map(str.splitlines, blocks):
        matches = itertools.takewhile(bool, map(_DUMPED_FRAME.match, lines))
        stack = [(_unescaped(m.group(1)), int(m.group(2)), m.group(3)) for m in matches if m]
        if head.startswith('Stack') or f'{thread:x} ' in head:
            thread_stack = stack
        else:
            others.append(stack)
    return with_autograd_thread(thread_stack, others)


def _unescaped(path: str) -> str:
    escape = r'\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))'
    return re.sub(escape, lambda match: chr(int(match.group(match.lastindex or 0), 16)), path)


class KnownSite(NamedTuple):
    """Holds a call stack with its encoding and its digest.

    ``digest`` is equal on ranks that run the same files, wherever those are installed.
    """

    site: Site
    encoded: bytes
    digest: int


_NOWHERE = KnownSite(Site(), codec.dumps(Site()), 0)


class SiteCache:
    """Remembers stacks in a tree, since reading and encoding one costs far more than walking it."""

    def __init__(self) -> None:
        self._tree: dict[tuple[int, int], Any] = {}
        self._codes: list[CodeType] = []  # kept alive, as the tree has their ids
        self._count = 0

    def here(self, outer: KnownSite | None = None, guard_frames: int = 1) -> KnownSite:
        """Return the caller's stack.

        ``outer`` continues this thread's stack. At least ``guard_frames`` callers are ours.
        """
        start = sys._getframe(guard_frames)
        frame: Any = start
        node: Any = self._tree
        bottom = 0, 0 if outer is None else outer.digest
        try:
            while frame is not None:
                node = node[id(frame.f_code), frame.f_lasti]
                if node.__class__ is not dict:
                    return node  # type: ignore[no-any-return]
                frame = frame.f_back
            return node[bottom]  # type: ignore[no-any-return]
        except KeyError:
            return self._learn(start, bottom, outer)

    @failsafe('a verdict may lack a line', lambda *_: _NOWHERE)
    def _learn(
        self, start: FrameType, bottom: tuple[int, int], outer: KnownSite | None
    ) -> KnownSite:
        if self._count >= _MOST_SITES:
            self._tree, self._codes, self._count = {}, [], 0
        frame: FrameType | None = start
        path, left, lacks_user_frame = [], _FRAMES, True
        while frame is not None and (left or lacks_user_frame):
            path.append((id(frame.f_code), frame.f_lasti))
            self._codes.append(frame.f_code)
            if is_users(frame.f_code.co_filename):
                left = max(left - 1, 0)
                lacks_user_frame = lacks_user_frame and _is_installed(frame.f_code.co_filename)
            frame = frame.f_back
        *branches, leaf = [*path, bottom] if left or lacks_user_frame else path
        node = self._tree
        for key in branches:
            node = node.setdefault(key, {})
        site = site_of(outwards(start))
        if outer is not None:
            user_frames = [frame for frame in outer.site.frames if not frame.installed][:1]
            frames = dict.fromkeys(
                [*outer.site.frames[:left], *(user_frames if lacks_user_frame else ())]
            )
            site = site._replace(frames=(*site.frames, *frames))
        known = node[leaf] = _fitted(site)
        self._count += 1
        return known


def _fitted(site: Site) -> KnownSite:
    places = [(os.path.basename(f.path), f.line, f.function) for f in site.frames]
    digest = zlib.crc32(ascii(places).encode())
    while len(codec.dumps(site)) > SITE_BYTES:
        spare = -2 if len(site.frames) > 2 and site.frames[-2].installed else -1
        site = site._replace(frames=site.frames[:spare] + site.frames[spare:][1:])
    return KnownSite(site, codec.dumps(site), digest)

"""The files from which a step is replayed, as far as they can be read without torch."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

from mmddp_guard.records import codec, store
from mmddp_guard.wording import printable

CAPTURE_FORMAT = REPLAY_FORMAT = 1
HEADER = 'header.json'
ANSWER = 'replay.json'
DAMAGE = (OSError, EOFError, zipfile.BadZipFile, NotImplementedError, *codec.MALFORMED)
_BATCH = re.compile(r'step(\d+)_rank(\d+)\.capture')
_MOST_HEADER_BYTES = 32 * 2**20


class CannotReplay(Exception):
    """Says that a step cannot be replayed. The text ends the sentence "could not tell: ..."."""


class Preview(NamedTuple):
    """Holds a sample for a page: a small base64 PNG, the full size, and boxes in that size."""

    name: str
    png: str = ''
    size: Tuple[int, int] = (0, 0)
    boxes: Tuple[Tuple[float, ...], ...] = ()


class Recipe(NamedTuple):
    """Says how to build the model again. ``config`` is an OpenMMLab config, as it is printed."""

    framework: str
    config: str
    import_path: Tuple[str, ...] = ()
    counters: Dict[str, int] = {}  # noqa: RUF012


class Header(NamedTuple):
    """Describes what a capture file holds. ``problem`` says why the file holds nothing else, if so.

    Attributes:
        error: the exception's type, if it is known.
        broke_device: it left the CUDA context unusable.
        lacks_batches: the first ones of the accumulation window were not kept.
    """

    format: int
    step: int
    rank: int
    kind: str = ''
    summary: str = ''
    error: str = ''
    broke_device: bool = False
    was_on_device: bool = False
    recipe: Optional[Recipe] = None
    previews: Tuple[Preview, ...] = ()
    problem: str = ''
    lacks_batches: bool = False


def batch_name(step: int, rank: int) -> str:
    return f'step{step}_rank{rank}.capture'


def weights_name(step: int) -> str:
    return f'step{step}_weights.capture'


def latest_in(run: Path) -> List[Path]:
    """Return the batches of the latest step that has any, by rank."""
    matches = filter(None, (_BATCH.fullmatch(path.name) for path in run.iterdir()))
    found = sorted((int(match.group(1)), int(match.group(2))) for match in matches)
    return [run / batch_name(step, rank) for step, rank in found if step == found[-1][0]]


def latest_under(work_dir: str) -> List[Path]:
    """Return the captured batches of the latest run that has any.

    A run's own folder will do too.
    """
    try:
        os.listdir(work_dir or '.')  # for the reason, if it is no folder
        for run in store.runs_under(Path(work_dir), latest_in):
            return latest_in(run)
    except OSError as error:
        raise CannotReplay(f'cannot read {work_dir}: {error.strerror}.') from None
    raise CannotReplay(
        f"there is no capture in {work_dir}. Give the job's work folder, on the guilty rank's "
        'node. A step is captured if it ends in a NaN or an exception.'
    )


def no_answer(reason: str) -> codec.Json:
    return {
        'format': REPLAY_FORMAT,
        'reproduced': None,
        'module': None,
        'samples': [],
        'reason': reason or None,
        'text': printable(f'mmddp_guard: could not tell: {reason}'),
    }


def read_header(path: Path) -> Header:
    try:
        with zipfile.ZipFile(path) as file:
            if any(member.compress_type != zipfile.ZIP_STORED for member in file.infolist()):
                raise ValueError('the guard compresses nothing')
            if file.getinfo(HEADER).file_size > _MOST_HEADER_BYTES:
                raise ValueError('its header is too large')
            document = json.loads(file.read(HEADER))
        if document['format'] > CAPTURE_FORMAT:
            raise CannotReplay(f'{path}: {codec.newer_format(document["format"], CAPTURE_FORMAT)}.')
        return codec.read(Header, document)
    except DAMAGE as error:
        raise damaged(path, error) from None


def damaged(path: Path, error: BaseException) -> CannotReplay:
    if isinstance(error, OSError) and error.strerror:
        return CannotReplay(f'cannot read {path}: {error.strerror}.')
    return CannotReplay(f'{path} is cut off or damaged ({error}). Copy it again.')

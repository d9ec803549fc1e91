"""``mmddp-guard replay``."""

from __future__ import annotations

import contextlib
import json
import sys

from mmddp_guard.records import captures
from mmddp_guard.records.codec import Json
from mmddp_guard.wording import show


def run(work_dir: str, as_json: bool, pdb: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):  # a model may print
        document = _answer(work_dir, pdb, prints=not as_json)
    if as_json:
        show(json.dumps(document, indent=1), sys.stdout)
    return {True: 1, False: 0, None: 2}[document['reproduced']]


def _answer(work_dir: str, pdb: bool, prints: bool) -> Json:
    try:
        captures.read_header(captures.latest_under(work_dir)[0])  # ahead of the slow imports
        from mmddp_guard.replaying.answer import answer

        return answer(work_dir, None, None, pdb, prints)
    except captures.CannotReplay as error:
        document = captures.no_answer(str(error))
    except ModuleNotFoundError as error:
        document = captures.no_answer(f'{error.name} is not installed. Replay where you train.')
    except Exception as error:  # Python's own status for it, 1, would mean "reproduced"
        document = captures.no_answer(f'the replay failed with {error!r}.')
    if prints:
        show(document['text'], sys.stdout)
    return document

"""``mmddp-guard status``: what each rank is doing. It only reads files, and so disturbs nothing."""

from __future__ import annotations

import shlex
import shutil
import sys
import time
from typing import Mapping, Sequence

from mmddp_guard.cli import stored
from mmddp_guard.diagnosis import places, status
from mmddp_guard.diagnosis.status import Row, Status
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.wording import name_ranks, paragraphs, show

COLUMNS = ('rank', 'step', 'phase', 'for', 'waits for', 'repairs', 'drops')
_REFRESH_SECONDS = 1
_CLEAR = '\x1b[H\x1b[2J'


def run(work_dir: str, watch: bool) -> int:
    """Print what each rank is doing: once, or with ``watch`` until the job has ended."""
    is_live_screen, shown = watch and sys.stdout.isatty(), ''
    while True:
        latest = stored.Run(work_dir, '' if watch else 'status')
        now = read(latest, latest.journals(), latest.verdict())
        max_rows = shutil.get_terminal_size().lines - 8 if is_live_screen else len(now.rows)
        text = as_text(now, work_dir, max(max_rows, 4))
        if is_live_screen:
            sys.stdout.write(_CLEAR)
        if is_live_screen or text != shown:
            show(f'{text}\n' if watch else text, sys.stdout)
            sys.stdout.flush()
        if not (watch and (now.is_live or now.is_unheard)):
            return 0
        shown = text
        time.sleep(_REFRESH_SECONDS)


def read(latest: stored.Run, journals: Mapping[int, Journal], verdict: Json | None) -> Status:
    summary = f'{verdict.get("kind")}: {verdict.get("summary")}' if verdict else ''
    if not journals and not verdict:
        raise latest.unreadable()
    if not journals:  # as after a run in one process
        return Status(f'stopped by a verdict, {summary}', False, [], [], has_failed=True)
    alive = {rank: stored.is_alive(journal) for rank, journal in journals.items()}
    return status.of(journals, alive, summary, time.time())


def cells(row: Row) -> list[str]:
    seconds = '-' if row.seconds is None else places.seconds(row.seconds)
    waits_for = name_ranks(row.waits_for) if row.waits_for else '-'
    return list(map(str, (row.rank, row.step, row.phase, seconds, waits_for, *row[-2:])))


def as_text(now: Status, work_dir: str, max_rows: int) -> str:
    """Return the status as text, with a table of the ranks.

    If not all ranks fit in ``max_rows``, those that others wait for come first.
    """
    awaited = {rank for row in now.rows for rank in row.waits_for}
    rows = sorted(sorted(now.rows, key=lambda row: 0 if row.rank in awaited else 1)[:max_rows])
    lines = _table([COLUMNS, *map(cells, rows)]) if rows else []
    if len(rows) < len(now.rows):
        lines.append(f'and {len(now.rows) - len(rows)} more')
    notes = list(now.notes)
    if now.has_failed:
        notes.append(f'For more, run: mmddp-guard explain {shlex.quote(work_dir)}')
    blocks = ([now.headline], lines, notes)
    return paragraphs(blocks)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ['  '.join(map(str.ljust, row, widths)).rstrip() for row in rows]

"""``mmddp-guard status``: each job's ranks and its history. It only reads files."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
import time
from typing import Mapping, NamedTuple, Sequence

from mmddp_guard.cli import stored
from mmddp_guard.cli.run_files import RunFiles, is_alive
from mmddp_guard.diagnosis import places, status, timeline
from mmddp_guard.diagnosis.status import Row, Status
from mmddp_guard.diagnosis.timeline import Start, Timeline
from mmddp_guard.records import history, repeats
from mmddp_guard.records.codec import Journal, Json
from mmddp_guard.wording import at_most, counted, name_ranks, paragraphs, show

STATUS_FORMAT = 1
COLUMNS = ('rank', 'step', 'phase', 'for', 'waits for', 'repairs', 'drops')
_REFRESH_SECONDS = 1
_CLEAR = '\x1b[H\x1b[2J'
_MOST_LISTED = 10


class Shown(NamedTuple):
    """Holds a job that is shown in full, and the state of its ranks."""

    job: Timeline
    now: Status


def run(work_dir: str, watch: bool, as_json: bool) -> int:
    """Print the live jobs, or else the latest: once, or with ``watch`` until they have ended."""
    is_live_screen, printed = watch and not as_json and sys.stdout.isatty(), ''
    command = '' if watch else 'status'
    watched: set[str] = set()
    while True:
        jobs = stored.jobs_in(work_dir, command)
        chosen = [job for job in jobs if job.is_live or job.name in watched]
        shown = [Shown(job, _now(job, command)) for job in chosen or [timeline.to_explain(jobs)]]
        watched = {each.job.name for each in shown}
        others = [job for job in jobs if job.name not in watched]
        if as_json:
            text = json.dumps(document(shown, others), indent=None if watch else 1)
        else:
            lines = shutil.get_terminal_size().lines if is_live_screen else None
            text = as_text(shown, others, work_dir, lines)
        if is_live_screen:
            sys.stdout.write(_CLEAR)
        if is_live_screen or text != printed:
            show(f'{text}\n' if watch and not as_json else text, sys.stdout)
            sys.stdout.flush()
        if not (watch and any(now.is_live or now.is_unheard for _, now in shown)):
            return 0
        printed = text
        time.sleep(_REFRESH_SECONDS)


def read(latest: stored.Run, journals: Mapping[int, Journal], verdict: Json | None) -> Status:
    if not journals and not verdict:
        raise latest.unreadable()
    return _status_of(latest.job.latest, journals, verdict)


def _now(job: Timeline, command: str) -> Status:
    start, files = job.latest, RunFiles(job.latest.folder, lambda t: stored.complain(command, t))
    if not start.is_last_in_folder:
        return _status_of(start, {}, None)
    journals, verdict = files.journals(), files.verdict()
    if not (journals or verdict or start.events):
        raise stored.NoRecords(f'no readable records in {start.folder}.')
    return _status_of(start, journals, verdict)


def _status_of(start: Start, journals: Mapping[int, Journal], verdict: Json | None) -> Status:
    summary = f'{verdict.get("kind")}: {verdict.get("summary")}' if verdict else ''
    ago = _duration(max(time.time() - start.ended, 0))
    ended = f'{start.end.cause} after {counted(start.last_step, "step")}, {ago} ago'
    if journals:
        alive = {rank: is_alive(journal) for rank, journal in journals.items()}
        now = status.of(journals, alive, summary, time.time())
        if now.is_live or verdict:
            return now
        if start.has_stopped_for_sigterm:
            return now._replace(headline=ended, has_failed=False)
        if start.end.state in (timeline.TERMINATED, timeline.INTERRUPTED, timeline.FAILED):
            return now._replace(headline=ended, has_failed=True)
        return now
    # A job in one process has no monitor, and so no journal.
    if verdict:
        return Status(f'stopped by a verdict, {summary}', False, [], [], has_failed=True)
    if start.end.state == timeline.UNKNOWN:
        headline = f'running or dead: it has no journal, and its history is {ago} old'
        return Status(headline, False, [], [], is_unheard=True)
    return Status(ended, False, [], [])


def cells(row: Row) -> list[str]:
    seconds = '-' if row.seconds is None else places.seconds(row.seconds)
    waits_for = name_ranks(row.waits_for) if row.waits_for else '-'
    return list(map(str, (row.rank, row.step, row.phase, seconds, waits_for, *row[-2:])))


def as_text(
    shown: Sequence[Shown], others: Sequence[Timeline], work_dir: str, screen_lines: int | None
) -> str:
    """Return the status as text. To fit a screen, it leaves out ranks and the other jobs."""
    is_alone, blocks = len(shown) == 1 and not others, []
    for job, now in shown:
        folder, past = str(job.latest.folder), [_starts(job), totals(job)]
        notes = [*why_not_restarted(job), *now.notes]
        notes += RunFiles(job.latest.folder).notification_problems()
        if now.has_failed:
            place = shlex.quote(work_dir if is_alone else folder)
            notes.append(f'For more, run: mmddp-guard explain {place}')
        max_rows = len(now.rows)
        if screen_lines is not None:
            max_rows = max(screen_lines // len(shown) - sum(map(len, past)) - 10, 4)
        heading = [now.headline] if is_alone else [now.headline, f'in {folder}']
        blocks += [heading, _ranks(now, max_rows), *past, notes]
    if others and screen_lines is None:
        blocks.append(_other_jobs(others))
    return paragraphs(blocks)


def _other_jobs(jobs: Sequence[Timeline]) -> list[str]:
    rows = [('other jobs', 'began', 'steps', 'end')]
    for job in jobs:
        began, latest = _clock(job.starts[0].began), job.latest
        rows.append((str(latest.folder), began, str(job.steps), latest.end.cause))
    head, *lines = _table(rows)
    return [head, *at_most(lines, _MOST_LISTED, 'jobs')]


def _ranks(now: Status, max_rows: int) -> list[str]:
    """Return the table of the ranks. If not all fit, those that others wait for come first."""
    awaited = {rank for row in now.rows for rank in row.waits_for}
    rows = sorted(sorted(now.rows, key=lambda row: 0 if row.rank in awaited else 1)[:max_rows])
    lines = _table([COLUMNS, *map(cells, rows)]) if rows else []
    if len(rows) < len(now.rows):
        lines.append(f'and {len(now.rows) - len(rows)} more')
    return lines


def _starts(job: Timeline) -> list[str]:
    rows = [('start', 'began', 'steps', 'end')]
    for start in job.starts:
        steps = f'{start.first_step}-{start.last_step}'
        if start.first_step is None:
            steps = f'to {start.last_step}' if start.last_step and not start.events else '-'
        rows.append((str(start.number), _clock(start.began), steps, start.end.cause))
    return _table(rows)


def totals(job: Timeline) -> list[str]:
    """Return the lines on the whole job: its time, its dropped steps and its damaged files."""
    starts, share = counted(job.latest.number, 'start'), job.training_share
    lines = [f'{counted(job.steps, "step")} in {starts} and {_duration(job.seconds)}.']
    if share is not None:
        lines[0] += f' {share:.0%} of that time went to training.'
    drops = _drops(job)
    if drops:
        lines.append(f'{counted(len({drop["step"] for drop in drops}), "step")} dropped:')
        listed = [f'step {drop["step"]}, rank {drop["rank"]}: {drop["cause"]}' for drop in drops]
        lines += [f'  {line}' for line in at_most(listed, _MOST_LISTED, 'in --json')]
    damaged = job.events(history.DAMAGED)
    if damaged:
        lines.append(f'{counted(len(damaged), "damaged file")}:')
        listed = [': '.join(filter(None, (event.path, event.text))) for event in damaged]
        lines += [f'  {line}' for line in at_most(listed, _MOST_LISTED, 'in --json')]
    return lines


def why_not_restarted(job: Timeline) -> list[str]:
    """Return a line if a job under ``--max-restarts`` has ended for good with a verdict."""
    start = next(filter(None, map(history.start_in, job.latest.events)), None)
    if job.latest.end.state != timeline.VERDICT or start is None or not start.max_restarts:
        return []
    if start.restarts >= start.max_restarts:
        reason = f'it has used up its {counted(start.max_restarts, "restart")}'
    elif repeats.repeated_verdict([each.folder for each in job.starts]):
        reason = 'the same fault has stopped it twice at the same step'
    else:
        return []
    return [f'The job is not restarted again, because {reason}.']


def _drops(job: Timeline) -> list[Json]:
    """Return a row for each rank at fault in each dropped step, once if a restart repeats it."""
    rows = {
        (step, rank): dict(step=step, rank=rank, cause=cause, images=images, start=start.number)
        for start in job.starts
        if start.is_last_in_folder
        for step, rank, cause, images in RunFiles(start.folder).drops()
    }
    return [rows[key] for key in sorted(rows)]


def document(shown: Sequence[Shown], others: Sequence[Timeline]) -> Json:
    """Return what ``--json`` prints. docs/records.md describes each field."""
    jobs = [_job_as_json(job, now) for job, now in shown]
    return {'format': STATUS_FORMAT, 'jobs': [*jobs, *(_job_as_json(job, None) for job in others)]}


def _job_as_json(job: Timeline, now: Status | None) -> Json:
    return {
        'name': job.name,
        'state': job.latest.end.state,
        'steps': job.steps,
        'seconds': job.seconds,
        'training_seconds': job.training_seconds,
        'training_share': job.training_share,
        'starts': [
            {
                'number': start.number,
                'folder': str(start.folder.absolute()),
                'began': start.began,
                'ended': None if start.end.state == timeline.RUNNING else start.ended,
                'state': start.end.state,
                'cause': start.end.cause,
                'first_step': start.first_step,
                'last_step': start.last_step,
                'checkpoint': start.checkpoint or None,
            }
            for start in job.starts
        ],
        'dropped_steps': _drops(job),
        'damaged_files': [
            {'path': event.path or None, 'cause': event.text, 'rank': event.rank}
            for event in job.events(history.DAMAGED)
        ],
        'notification_problems': RunFiles(job.latest.folder).notification_problems(),
        'headline': None if now is None else now.headline,
        'ranks': None if now is None else [row._asdict() for row in now.rows],
        'notes': None if now is None else now.notes,
    }


def _clock(moment: float) -> str:
    return time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(moment))


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f'{minutes // 60} h {minutes % 60} min'
    return f'{minutes} min' if seconds >= 300 else places.seconds(seconds)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ['  '.join(map(str.ljust, row, widths)).rstrip() for row in rows]

"""``mmddp-guard report``: one self-contained HTML page. Standard library only."""

from __future__ import annotations

import os

from mmddp_guard.cli import explain, status, stored
from mmddp_guard.cli.report import page
from mmddp_guard.watch import runs


def run(work_dir: str, output: str) -> int:
    latest = stored.Run(work_dir, 'report')
    journals, verdict = latest.journals(), latest.verdict()
    now = status.read(latest, journals, verdict)
    # A live job's monitors give the verdict, if one is due. A long wait is none.
    document = verdict or ({'text': ''} if now.is_live else explain.derived(latest, journals))
    text = page.render(latest.folder.name, document, now, journals, latest.drops())
    try:
        if os.path.isfile(output) or not os.path.exists(output):
            runs.write_whole(os.path.realpath(output), text)
        else:  # such as /dev/stdout, which must not be replaced
            with open(output, 'w', encoding='utf-8') as file:
                file.write(text)
    except OSError as error:
        stored.complain('report', f'cannot write {output}: {error.strerror}.')
        return 2
    stored.complain('report', f'wrote {output}')
    return 0

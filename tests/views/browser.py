"""Opens a page in headless Chromium, and tells what the browser saw."""

import html
import json
import os
import re
import shutil
import subprocess
from typing import NamedTuple

CHROMIUM = next(filter(shutil.which, ['chromium', 'chromium-browser', 'google-chrome']), None)
_QUIET = (
    '--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking '
    '--disable-component-update --disable-sync --enable-logging=stderr --window-size=1280,2400'
)


class Visit(NamedTuple):
    dom: str
    console: list
    requests: list

    def text_of(self, pattern):
        return html.unescape(re.sub(r'<[^>]+>', ' ', re.search(pattern, self.dom, re.S).group()))


def visit(page):
    """Leaves a screenshot beside the page."""
    log = page.with_suffix('.netlog')
    command = [CHROMIUM, *_QUIET.split(), f'--user-data-dir={page.with_suffix(".profile")}']
    command += ['--no-sandbox'] * (os.geteuid() == 0)
    command += [f'--log-net-log={log}', f'--screenshot={page.with_suffix(".png")}', '--dump-dom']
    result = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    # The browser makes requests of its own too. A page's have the page's origin as their initiator.
    events = (event.get('params', {}) for event in json.loads(log.read_text())['events'])
    requests = [own['url'] for own in events if own.get('initiator') in ('null', 'file://')]
    return Visit(result.stdout, re.findall(r'.*:CONSOLE.*', result.stderr), requests)

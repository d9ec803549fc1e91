"""``mmddp-guard check``: will this model's ranks diverge?"""

from __future__ import annotations

import json
import sys
from typing import Sequence

from mmddp_guard.check import report
from mmddp_guard.cli.terminal import show
from mmddp_guard.hosts.check import apart


def run(config: str, settings: Sequence[str], as_json: bool) -> int:
    found = apart.check(config, settings)
    show(json.dumps(found, indent=1) if as_json else report.as_text(found), sys.stdout)
    return int(found['status'])

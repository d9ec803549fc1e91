"""Stops the job for something that the ranks have found themselves."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
from typing import NoReturn

from mmddp_guard.diagnosis import salvage, verdict
from mmddp_guard.diagnosis.drops import SKIP_ADVICE
from mmddp_guard.diagnosis.judge import with_batches
from mmddp_guard.diagnosis.records import Finding, Job, Record
from mmddp_guard.errors import GuardError
from mmddp_guard.protection.progress import Progress
from mmddp_guard.protection.rescue import Rescue
from mmddp_guard.watch import runs
from mmddp_guard.watch.watch import Watch


class Stopper:
    """The monitors publish the verdict. A process that has none does so itself."""

    def __init__(
        self,
        rank: int,
        watch: Watch | None,
        work_dir: str | None,
        progress: Progress,
        rescue: Rescue,
        logger: logging.Logger,
    ) -> None:
        self._rank, self._watch, self._work_dir = rank, watch, work_dir
        self._progress, self._rescue, self._logger = progress, rescue, logger
        self._run = runs.new_name() if watch is None else watch.run

    def folder(self) -> str:
        """This run's records. May raise ``OSError``."""
        return runs.folder_of(self._work_dir or runs.temporary_work_dir(self._run), self._run)

    def stop(self, finding: Finding) -> NoReturn:
        if self._watch is not None and not self._watch.can_skip:
            finding = finding._replace(fix=finding.fix.replace(SKIP_ADVICE, ''))
        if self._watch is not None and finding.kind == 'nonfinite':
            finding = self._watch.recorder.sums.explain_nan(finding)
        if self._watch is None or not self._watch.submit(finding):
            self._publish(finding)
        raise GuardError(verdict.render(finding._replace(paragraphs=())))

    def _publish(self, finding: Finding) -> None:
        rank, progress = self._rank, self._progress
        job = Job({rank: socket.gethostname()})
        records = {rank: Record(rank, progress.steps, batches=(progress.batch,))}
        finding = with_batches(finding, records)
        text = verdict.render(finding, verdict.stopping(job))
        document = verdict.as_json(finding, text, job, records)
        self._logger.error('%s', text)
        outcome = self._rescue.alone(finding.kind)
        if outcome is not None:
            document['checkpoint'] = salvage.as_json(outcome._replace(rank=rank))
            self._logger.error('%s', document['checkpoint']['text'])
        if self._work_dir is not None:
            with contextlib.suppress(OSError):  # it is in the log already
                path = os.path.join(self.folder(), runs.VERDICT)
                runs.write_whole(path, json.dumps(document, indent=1) + '\n')

"""Stops the job for something that the ranks have found themselves."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
from typing import NoReturn

from mmddp_guard.diagnosis import verdict
from mmddp_guard.diagnosis.drops import with_skip_advice
from mmddp_guard.diagnosis.judge import with_batches
from mmddp_guard.errors import GuardError
from mmddp_guard.monitor.messages import OfferRequest
from mmddp_guard.records import store
from mmddp_guard.records.schema import Batch, Finding, Job, Record
from mmddp_guard.recovery.checkpoint import EmergencySaver
from mmddp_guard.tracing.tracer import RankTracer


class Stopper:
    """The monitors publish the verdict. A process that has none does so itself."""

    def __init__(
        self,
        rank: int,
        tracer: RankTracer | None,
        saver: EmergencySaver,
        logger: logging.Logger,
        can_skip: bool,
    ) -> None:
        self._can_skip = can_skip
        self.rank, self._tracer, self._work_dir = rank, tracer, saver.work_dir
        self._progress, self.saver, self._logger = saver.progress, saver, logger
        self._run = saver.run

    def folder(self) -> str:
        """This run's records. May raise ``OSError``."""
        return store.folder_of(self._work_dir or store.temporary_work_dir(self._run), self._run)

    def stop(self, finding: Finding, batch: Batch | None = None) -> NoReturn:
        """``batch`` is that of the finding's step, if that is not the latest."""
        if self._tracer is not None and finding.kind == 'nonfinite':
            finding = self._tracer.recorder.all_reduces.explain_nan(finding)
        finding = with_skip_advice(finding, self._can_skip)
        try:
            if self._tracer is None or not self._tracer.submit(finding):
                self._publish(finding, batch or self._progress.batch)
        except Exception as error:  # a bug in there must not let the job go on
            raise GuardError(verdict.render(finding)) from error
        raise GuardError(verdict.render(finding._replace(paragraphs=())))

    def _publish(self, finding: Finding, batch: Batch) -> None:
        rank, progress = self.rank, self._progress
        job = Job({rank: socket.gethostname()})
        records = {rank: Record(rank, progress.steps, batches=(batch,))}
        finding = with_batches(finding, records)
        text = verdict.render(finding, verdict.stopping(job))
        document = verdict.as_json(finding, text, job, records)
        self._logger.error('%s', text)
        outcome = self.saver.save_without_monitor(finding.kind)
        request = OfferRequest(finding.kind, finding.step, finding.summary, True, True)
        replay = self.saver.capture(request) if finding.kind in verdict.REPLAYED_KINDS else ''
        if outcome is not None:
            outcome = outcome._replace(rank=rank)
            document['checkpoint'] = verdict.checkpoint_as_json(outcome, replay=replay)
            self._logger.error('%s', document['checkpoint']['text'])
        if self._work_dir is not None:
            with contextlib.suppress(OSError):  # it is in the log already
                path = os.path.join(self.folder(), store.VERDICT)
                store.write_whole(path, json.dumps(document, indent=1) + '\n')

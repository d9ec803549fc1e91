"""Stops the job for something that the ranks have found themselves."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import NamedTuple, NoReturn

from mmddp_guard.backend.events import Event
from mmddp_guard.diagnosis import verdict
from mmddp_guard.diagnosis.drops import with_skip_advice
from mmddp_guard.diagnosis.judge import with_batches
from mmddp_guard.errors import GuardError
from mmddp_guard.records import store
from mmddp_guard.records.codec import Json
from mmddp_guard.records.schema import Batch, Finding, Job, Record
from mmddp_guard.step.connect import Setup
from mmddp_guard.step.record import Progress
from mmddp_guard.tracing.tracer import RankTracer


class LocalVerdict(NamedTuple):
    """The verdict of a process without a monitor. A listener may add to its ``document``."""

    finding: Finding
    document: Json


class Stopper:
    """The monitors publish the verdict. A process that has none does so itself.

    Attributes:
        run: The name of this run's records.
        kept_batch: The batch of the bad backward in this rank's latest report, if that had one.
        is_before_drift: The verdict on drift comes before the first unequal update.
        published: Announces a ``LocalVerdict`` before it is stored, while ``is_publishing``.
    """

    def __init__(
        self, rank: int, tracer: RankTracer | None, setup: Setup, progress: Progress, can_skip: bool
    ) -> None:
        self.run = store.new_name() if tracer is None else tracer.run
        self.kept_batch: Batch | None = None
        self.is_before_drift = self.is_publishing = False
        self.published: Event[LocalVerdict, None] = Event()
        self._rank, self._tracer, self._setup = rank, tracer, setup
        self._progress, self._can_skip = progress, can_skip

    def folder(self) -> str:
        """Return the folder of this run's records. It may raise ``OSError``."""
        return store.folder_of(self._setup.work_dir or store.temporary_work_dir(self.run), self.run)

    def keep_batch(self, batch: Batch | None) -> None:
        """Keep an earlier step's batch, so that a verdict can name its images."""
        self.kept_batch = batch
        if self._tracer is not None and batch is not None:
            self._tracer.journal.write_batch(batch, keep=True)

    def stop(self, finding: Finding, before_drift: bool = False) -> NoReturn:
        """Publish the verdict, and raise it as a ``GuardError``."""
        self.is_before_drift = before_drift
        if self._tracer is not None and finding.kind == 'nonfinite':
            finding = self._tracer.recorder.all_reduces.explain_nan(finding)
        finding = with_skip_advice(finding, self._can_skip, self._setup.front_end)
        try:
            if self._tracer is None or not self._tracer.submit(finding):
                self._publish(finding)
        except Exception as error:  # a bug in there must not let the job go on
            raise GuardError(verdict.render(finding)) from error
        raise GuardError(verdict.render(with_batches(finding, {})._replace(paragraphs=())))

    def _publish(self, finding: Finding) -> None:
        rank, step = self._rank, self._progress.step
        job = Job({rank: socket.gethostname()})
        records = {
            rank: Record(rank, step.number, batches=(step.batch, self.kept_batch or step.batch))
        }
        finding = with_batches(finding, records)
        text = verdict.render(finding, verdict.stopping(job))
        document = verdict.as_json(finding, text, job, records)
        self._setup.logger.error('%s', text)
        self.is_publishing = True
        try:
            self.published.emit(LocalVerdict(finding, document), lambda _: None)
        finally:
            self.is_publishing = False
        if self._setup.work_dir is not None:
            with contextlib.suppress(OSError):  # it is in the log already
                path = os.path.join(self.folder(), store.VERDICT)
                store.write_whole(path, json.dumps(document, indent=1) + '\n')

"""Brings all ranks out of a failed step together.

A rank that has failed tells its peers. They may be blocked in a collective by then, so a
thread of each answers: with the collectives that its rank has launched in this step, and from then
on with each new one. The failed rank joins them all. The peers go on until they need one of its
messages, and give up there. A healthy step sends nothing.
"""

from __future__ import annotations

import collections
import threading
from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence, Tuple

import torch
import torch.distributed as dist

from mmddp_guard import backend
from mmddp_guard.bitmask import numbers_in
from mmddp_guard.comm.channel import GAVE_UP, Channel
from mmddp_guard.diagnosis import places
from mmddp_guard.diagnosis.drops import Cause
from mmddp_guard.errors import runs_the_jobs_code
from mmddp_guard.records import codec
from mmddp_guard.records.schema import BUFFERS, GRADIENTS, REBUILD, Batch, Call, Site, State
from mmddp_guard.state import Weights
from mmddp_guard.tracing import calls
from mmddp_guard.tracing.calls import LaneState
from mmddp_guard.tracing.recorder import Launch, Recorder

_ALARM, _LAUNCHES = 'alarm', 'launches'
_MOST_LAUNCHES = 2**14
_OF_DDP = (GRADIENTS, REBUILD, BUFFERS)


class PeerLaunch(NamedTuple):
    """Describes a collective well enough for another rank to join it."""

    lane: str
    ranks: Tuple[int, ...]
    number: int
    method: str
    on_device: bool
    is_unordered: bool
    call: Call
    site: Site

    @classmethod
    def of(cls, launch: Launch) -> PeerLaunch:
        entry, lane, site = launch.entry, launch.entry.lane, launch.entry.site.site
        place = lane.name, tuple(lane.ranks), entry.number
        how = launch.method, entry.done is State.QUEUED, lane.is_unordered
        return cls(*place, *how, entry.call.call, site._replace(frames=site.frames[:3]))


class _Launches(NamedTuple):
    launches: Tuple[PeerLaunch, ...]


class FailureReport(NamedTuple):
    """Holds a rank's last message of a failed step.

    Attributes:
        accumulates: The step ran without a reduction. None if no step ever has.
        edited: A parameter that was changed inside the step.
        lost_its_wait: Backward failed after the last gradient, so DDP waits for no bucket.
    """

    causes: Dict[int, Cause]
    batch: Batch
    accumulates: Optional[bool]
    edited: str
    must_hold: bool = False
    lost_its_wait: bool = False


class CatchUp:
    """Tells the peers of a failed step, and joins the collectives that they have launched.

    ``alarms`` is a channel of its own, so that the thread sleeps through healthy steps.
    """

    def __init__(self, channel: Channel, alarms: Channel, filler: ZeroFiller) -> None:
        self._channel, self._alarms, self._filler = channel, alarms, filler
        self._lock = threading.RLock()
        self._untold: collections.deque[Launch] = collections.deque(maxlen=_MOST_LAUNCHES)
        self._rounds = self._alarmed_for = 0
        threading.Thread(target=self._listen, name='mmddp_guard alarms', daemon=True).start()

    def begin_step(self) -> None:
        with self._lock:
            self._untold.clear()

    def note(self, launch: Launch) -> None:
        """Note a collective before its launch, on whichever thread makes it."""
        with self._lock:
            self._untold.append(launch)
            if self._alarmed_for > self._rounds:
                self._tell()

    def _listen(self) -> None:
        for payload in self._alarms.listen(_ALARM):
            with self._lock:
                self._alarmed_for = max(self._alarmed_for, codec.loads(int, payload))
                if self._alarmed_for > self._rounds:
                    self._tell()

    def _tell(self) -> None:
        launches = tuple(map(PeerLaunch.of, self._untold))
        self._untold.clear()
        if launches:
            self._channel.post(_LAUNCHES, codec.dumps(_Launches(launches)), is_urgent=True)

    def give_up(self, report: FailureReport) -> None:
        """Tell the peers that this rank launches nothing more of its own."""
        with self._lock:
            self._tell()
            self._rounds += 1
            self._alarms.post(_ALARM, codec.dumps(self._rounds), is_urgent=True)
            self._channel.give_up(codec.dumps(report))

    def run(self, reports: dict[int, FailureReport], flush_reducer: Callable[[], None]) -> None:
        """Join the peers' collectives until all have given up, and fill in their ``reports``."""
        channel, filler = self._channel, self._filler
        queues: dict[int, collections.deque[PeerLaunch]] = {
            peer: collections.deque() for peer in numbers_in(channel.peers)
        }
        while True:
            for queue in queues.values():
                while queue and not filler.would_block(queue[0]):
                    filler.join(queue.popleft(), flush_reducer)
            # A peer that has not come as far may need this rank for something else first.
            behind = [peer for peer, queue in queues.items() if not queue and peer not in reports]
            if behind:
                for peer, topic, data in channel.take_any([_LAUNCHES, GAVE_UP], behind):
                    if topic == GAVE_UP:
                        reports[peer] = codec.loads(FailureReport, data)
                    else:
                        queues[peer] += codec.loads(_Launches, data).launches
            elif any(queues.values()):
                filler.join(next(filter(None, queues.values())).popleft(), flush_reducer)
            else:
                return filler.finish(any(report.lost_its_wait for report in reports.values()))

    def close(self) -> None:
        del self._filler  # or the thread could be the last to hold the model, and free it late
        self._alarms.stop_listening()


class FailedStep:
    """One rank's way out of a step that all ranks drop.

    Args:
        catch_up: It is None in a single process.

    Attributes:
        reports: Those of the ranks that have given up so far.
    """

    def __init__(self, rank: int, report: FailureReport, catch_up: CatchUp | None) -> None:
        self._rank, self._catch_up = rank, catch_up
        self.reports = {rank: report}

    @property
    def causes(self) -> dict[int, Cause]:
        reports = (self.reports[rank] for rank in sorted(self.reports))
        return dict(sorted({r: c for report in reports for r, c in report.causes.items()}.items()))

    def give_up(self, must_hold: bool = False, lost_its_wait: bool = False) -> None:
        """Send this rank's report to the peers."""
        report = self.reports[self._rank]._replace(must_hold=must_hold, lost_its_wait=lost_its_wait)
        self.reports[self._rank] = report
        if self._catch_up is not None:
            self._catch_up.give_up(report)

    def catch_up(
        self, flush_reducer: Callable[[], None] = lambda: None
    ) -> dict[int, FailureReport]:
        """Join the peers' collectives until all have given up, and return all reports."""
        if self._catch_up is not None:
            self._catch_up.run(self.reports, flush_reducer)
        return self.reports


class CannotZeroFill(Exception):
    """Signals that zeros cannot stand in for this rank in a collective.

    The text ends the sentence "Dropping the step is not safe: ...".
    """


class ZeroFiller:
    """Joins the peers' collectives with zeros, and does this rank's real part in DDP's own.

    The results are thrown away with the step. Only a peer that *needs* our data rules it out.
    """

    def __init__(self, recorder: Recorder, weights: Weights) -> None:
        self._recorder, self._device = recorder, weights.device
        self._ddps = [] if weights.ddp is None else backend.ddp_parts(weights.ddp)
        self._group: Any = backend.group_of(weights.ddp)
        self._works: list[Any] = []

    def would_block(self, launch: PeerLaunch) -> bool:
        """Return whether joining this collective waits for all ranks."""
        state = (
            self._state_of(launch.lane, launch.ranks) if launch.call.operation in _OF_DDP else None
        )
        return state is not None and launch.number >= state.calls

    def _state_of(self, lane: str, ranks: Sequence[int]) -> LaneState | None:
        if self._recorder.rank not in ranks:
            return None
        group = _group_of(lane)
        return self._recorder.lane(lane, ranks) if group is None else self._recorder.lane_of(group)

    @runs_the_jobs_code
    def join(self, launch: PeerLaunch, flush_reducer: Callable[[], None]) -> None:
        """Launch this rank's part, unless it has none or has done so. Raises if that is unsafe."""
        name, ranks, number, method, on_device, is_unordered, call, site = launch
        if self._recorder.rank not in ranks:
            return
        group, state = _group_of(name), self._state_of(name, ranks)
        if state is not None and number < state.calls and not is_unordered:
            return
        obstacle = self._obstacle(call, site, method, ranks, on_device)
        if obstacle is None and (
            is_unordered or group is None or state is None or number > state.calls
        ):
            obstacle = 'whose place among the others is not certain'
        if obstacle is not None:
            where = ''.join(f' {line}' for line in places.describe_site(site)[:1])
            raise CannotZeroFill(
                f'the others wait in {places.describe_call(call)}{where}, {obstacle}'
            )
        if call.operation == GRADIENTS:
            flush_reducer()
        elif call.operation == BUFFERS:
            backend.sync_buffers(self._with_buffers(call)[0])
        elif call.operation == REBUILD:
            backend.rebuild_buckets(self._ddps[0])
        else:
            # Not awaited yet: a peer in two groups may need our part in the other one first.
            device = self._device if on_device else torch.device('cpu')
            with self._recorder.in_unit(call.unit):
                self._works.append(self._launch(call, method, group, ranks, device))

    def _with_buffers(self, call: Call) -> list[object]:
        return [d for d in self._ddps if call == calls.buffer_broadcast(backend.synced_buffers(d))]

    @runs_the_jobs_code
    def finish(self, awaits_buckets: bool) -> None:
        while self._works:
            self._works.pop(0).wait()
        if awaits_buckets:
            dist.barrier(self._group)  # the only way left to wait for them
        for ddp in self._ddps:
            backend.sync_buffers_next_time(ddp)

    def _obstacle(
        self, call: Call, site: Site, method: str, ranks: Sequence[int], on_device: bool
    ) -> str | None:
        rank, operation = self._recorder.rank, call.operation
        if operation == BUFFERS:
            return None if self._with_buffers(call) else "which is another model's"
        if operation in _OF_DDP:
            return None
        if any('_object' in name for name in [site.via, *(f.function for f in site.frames)]):
            return 'which carries Python objects'
        if operation in ('send', 'recv') or (operation == 'broadcast' and call.root == rank):
            return f'for which rank {rank} owes real data'
        if on_device and len(ranks) < len(backend.group_ranks(self._group)):
            return 'in a sub-group, where NCCL needs an order that this rank cannot know'
        is_plain = operation in ('all_reduce', 'all_gather', 'broadcast', 'reduce')
        is_plain = is_plain or (operation == 'reduce_scatter' and bool(call.unit))
        is_plain = is_plain and len(call.shapes) == 1 and 'coalesced' not in method
        is_even = is_plain and call.size == calls.shared_size(operation, call.shapes)
        if operation == 'barrier' or (is_even and call.operator != 'premul_sum'):
            return None
        return 'which zeros cannot stand in for'

    def _launch(
        self, call: Call, method: str, group: Any, ranks: Sequence[int], device: torch.device
    ) -> object:
        how = {'group': group, 'async_op': True}
        if call.operation == 'barrier':
            return dist.barrier(**how)
        zeros = torch.zeros(call.shapes[0], dtype=getattr(torch, call.dtype), device=device)
        if call.operation == 'broadcast':
            return dist.broadcast(zeros, call.root, **how)
        if method == 'allgather':
            return dist.all_gather([torch.zeros_like(zeros) for _ in ranks], zeros, **how)
        if call.operation == 'all_gather':  # into one tensor, under a name that varies
            return getattr(group, method)(torch.cat([torch.atleast_1d(zeros)] * len(ranks)), zeros)
        operator = getattr(dist.ReduceOp, call.operator.upper())
        if call.operation == 'reduce_scatter':
            options = vars(dist.distributed_c10d)['ReduceScatterOptions']()
            options.reduceOp = operator
            return getattr(group, method)(zeros.chunk(len(ranks))[0].clone(), zeros, options)
        if call.operation == 'reduce':
            return dist.reduce(zeros, call.root, operator, **how)
        return dist.all_reduce(zeros, operator, **how)


def _group_of(lane: str) -> dist.ProcessGroup | None:
    """Return the lane's process group, or None for a lane of sends and receives."""
    return backend.group_named(lane.partition(' ')[2])

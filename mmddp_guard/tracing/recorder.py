"""Writes each collective to the journal before it is launched, and follows it to its end."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import weakref
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from mmddp_guard import backend
from mmddp_guard.backend.accelerator import Accelerator, Stream, StreamEvent
from mmddp_guard.backend.events import Event, Order, Proceed, TorchCall, TorchEvents
from mmddp_guard.bitmask import Mask
from mmddp_guard.diagnosis.digests import CollectiveDigest
from mmddp_guard.errors import StepDropped, failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.records.ring import BACKGROUND, MOST_LANES, UNWINDING, JournalWriter
from mmddp_guard.records.schema import ABORTS, EXTENDED, Call, Phase, State
from mmddp_guard.records.stacks import KnownSite, SiteCache
from mmddp_guard.tracing import calls
from mmddp_guard.tracing.all_reduces import AllReduceHistory, DictKeyFinder
from mmddp_guard.tracing.calls import KnownCall, LaneState
from mmddp_guard.tracing.exits import ExceptionLog, is_follow_on

_PAIRWISE = backend.POINT_TO_POINT
_SUMS = ('all_reduce', 'reduce')
_MOST_STREAMS = 64
_GUARD_FRAMES = 3  # a handler, its event and the patch; too few would only cost time
_T = TypeVar('_T')
_DIGESTS = 2**61
_NO_ENTRY, _NO_CALL = -(2**40), calls.known(Call(''))
_UNRECORDED = 'a mismatch is now stopped only at stall_timeout'
_TOO_MANY_LANES = (
    'mmddp_guard: rank %d uses more groups and pairs of ranks than its journal holds (%d). '
    'Training goes on, but a mismatch is now stopped only at stall_timeout.'
)
# Looked up once: these are on the way of every collective.
_CALLING, _LAUNCHED, _WAITING = State.CALLING, State.LAUNCHED, State.WAITING
_QUEUED, _FINISHED, _FILLING, _FORWARD = State.QUEUED, State.FINISHED, State.FILLING, Phase.FORWARD
_exc_info, _get_ident, _clock = sys.exc_info, threading.get_ident, time.perf_counter


class Launch(NamedTuple):
    """Describes a collective that is on record and about to be launched.

    Attributes:
        digest: Of its arguments. None where its place among the others is not certain.
        is_compared: Its group's calls are compared between the ranks.
        blocks: The caller waits for it. None if ``torch.distributed``'s ``async_op`` tells.
    """

    entry: OpenEntry
    method: str
    digest: int | None
    is_compared: bool
    blocks: bool | None


class OpenEntry:
    """Stands for a journal entry whose state may still change.

    ``done`` is its state once the host has waited.
    """

    __slots__ = ('background', 'call', 'done', 'index', 'lane', 'number', 'site')
    index: int
    number: int
    done: State
    background: bool
    lane: LaneState
    call: KnownCall
    site: KnownSite


class Recorder:
    """Writes each collective to its lane in the journal.

    A lane is a sequence of calls that pair up by order, such as those of one process group.

    Attributes:
        training_thread: the thread that trains. ``in_backward`` adds the autograd engine's threads.
        launches: a subscriber may raise ``StepDropped``, and so cancel the launch.
        accelerator: the GPU of the latest collective that had one.
        streams: those that have waited for a collective.
        ends: by stream, an event just after its latest collective. Kept only where torch's
            timeout stays, since a GPU that is busy with later work is then no reason to stop.
        backward_site: the running ``backward()``. On a GPU, its nodes run in another thread.
        extends_timeouts: the monitors take the place of torch's default timeouts.
    """

    def __init__(self, journal: JournalWriter, failures: ExceptionLog, rank: int) -> None:
        self.journal, self.sites, self.rank = journal, SiteCache(), rank
        self.training_thread = threading.get_ident()
        self.active, self.in_backward, self.ordered = True, False, True
        self.accelerator: Accelerator | None = None
        self.streams: dict[object, Stream | None] = {}
        self.ends: dict[object, StreamEvent | None] | None = None
        self.all_reduces = AllReduceHistory(rank)
        self._has_failed = self.is_recovering = False
        self.backward_site: KnownSite | None = None
        self.extends_timeouts = False
        self._unit = ''
        self.launches: Event[Launch, None] = Event()
        self._failures, self.keys = failures, DictKeyFinder(journal)
        self._lanes: dict[str, LaneState | None] = {}
        self._groups: weakref.WeakKeyDictionary[ProcessGroup, LaneState | None] = (
            weakref.WeakKeyDictionary()
        )
        # Most collectives use the group before, and are awaited at once. Weak tables are slow.
        self._latest_group: tuple[Callable[[], object], LaneState | None] = (lambda: None, None)
        self._latest_work: tuple[object, OpenEntry | None] = (None, None)
        self._works: weakref.WeakKeyDictionary[object, OpenEntry] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        TorchEvents.ddp_verify.subscribe(patches, Order.TRACER, self._on_ddp_verify)
        TorchEvents.ddp_broadcast.subscribe(patches, Order.TRACER, self._on_ddp_broadcast)
        TorchEvents.collective.subscribe(patches, Order.TRACER, self._on_collective)
        TorchEvents.wait.subscribe(patches, Order.TRACER, self._on_wait)
        TorchEvents.get_future.subscribe(patches, Order.TRACER, self._on_get_future)

    def lane(
        self,
        name: str,
        ranks: Sequence[int],
        group: ProcessGroup | None = None,
        is_group: bool = False,
    ) -> LaneState | None:
        """Return the named lane, adding it if it is new.

        A wait in it has the timeout of ``group``.
        """
        if name not in self._lanes:
            index = self.journal.add_lane(name, tuple(sorted(ranks)), *self._timeout(group))
            self._lanes[name] = None if index is None else LaneState(name, index, ranks, is_group)
            if self.ordered and index is None:
                self.ordered = False
                logging.getLogger('mmddp_guard').warning(_TOO_MANY_LANES, self.rank, MOST_LANES)
        return self._lanes[name]

    def _timeout(self, group: ProcessGroup | None) -> tuple[float | None, str]:
        timeout = backend.group_timeout(group)
        if timeout is None:
            return None, ''
        is_extended = self.extends_timeouts and backend.extend_timeout(group)
        if timeout.aborts and not is_extended and self.ends is None:
            self.ends = {}
        if is_extended:
            return timeout.seconds, EXTENDED
        return timeout.seconds, ABORTS if timeout.aborts else ''

    def restore_timeouts(self) -> None:
        if self.extends_timeouts:
            self.extends_timeouts = False
            backend.restore_timeouts()

    def lane_of(self, group: ProcessGroup) -> LaneState | None:
        """Return the group's lane, or None for a group of one or one made behind torch's back."""
        if group not in self._groups:
            ranks, name = backend.ranks_in_order(group), backend.group_name(group)
            known = len(ranks) > 1
            self._groups[group] = new = (
                self.lane(f'group {name}', ranks, group, True) if known else None
            )
            launches = backend.launch_count(group)
            if new is not None and launches is not None:
                new.group, new.launches = weakref.ref(group), launches
        lane = self._groups[group]
        self._latest_group = weakref.ref(group), lane
        return lane

    @contextlib.contextmanager
    def in_unit(self, name: str) -> Iterator[None]:
        """Attribute the collectives in this block to the named FSDP unit."""
        outer, self._unit = self._unit, name[-100:]
        try:
            yield
        finally:
            self._unit = outer

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self.training_thread

    def give_up_order(self) -> None:
        self.ordered = False
        self.journal.give_up_order()

    def _fail(self) -> None:
        self._has_failed = True
        self.give_up_order()

    def _compared(self) -> list[LaneState]:
        lanes = filter(None, list(self._lanes.values()))
        return [lane for lane in lanes if lane.is_group and self.ordered and not lane.is_unordered]

    def calls(self) -> dict[str, int]:
        """Return each compared lane's number of calls, by the lane's name in a digest."""
        return {lane.digest_name: lane.calls for lane in self._compared()}

    def members(self, name: str) -> Mask:
        return next(lane.members for lane in self._compared() if lane.digest_name == name)

    def count_unseen(self, only: LaneState | None = None) -> None:
        """Count collectives from C++, such as functional ones. A peer may pair ours with them."""
        for lane in self._compared() if only is None else (only,):
            self._add_unseen(lane, lane.new_launches())

    def _add_unseen(self, lane: LaneState, count: int) -> None:
        if count > 0 and lane.has_pairs and not self.in_backward:
            self.mark_unordered(lane)
        elif count > 0 and not (self.in_backward or lane.is_unordered):
            self.journal.count(lane.index, count)
            lane.add_unseen(count)

    def skip_unseen(self, only: LaneState | None = None) -> None:
        """Leave the launches since the last look uncounted.

        They belong to a call on record, or to DDP's reducers.
        """
        for lane in self._compared() if only is None else (only,):
            lane.new_launches()

    def mark_unordered(self, lane: LaneState) -> None:
        lane.is_unordered = True
        self.journal.mark_unordered(lane.index)

    def enter(
        self,
        lane: LaneState,
        call: KnownCall,
        state: State,
        tensor: Tensor | None = None,
        site: KnownSite | None = None,
    ) -> OpenEntry:
        journal, entry = self.journal, OpenEntry()
        site = site or self.sites.here()
        unseen = state is not _FILLING and lane.new_launches()  # DDP may have launched buckets
        if unseen:
            self._add_unseen(lane, unseen)
        flags = UNWINDING if _exc_info()[1] is not None and self._failures.note_in_flight() else 0
        background = not (self.in_backward or _get_ident() == self.training_thread)
        if background or lane.launching:
            self.mark_unordered(lane)  # two threads may record in one order and launch in the other
            if background:
                flags |= BACKGROUND
        if site.site.via == 'join()':  # ranks that have joined pair Python's calls with C++'s
            self.give_up_order()
        entry.done = _FINISHED
        if tensor is not None and backend.is_on_device(tensor):
            self.accelerator, entry.done = backend.accelerator_of(tensor.device), _QUEUED
            self.accelerator.prepare_for_questions()  # at start-up, no guard has done so
            self._note_stream()
        entry.index = self._append(lane.index, call.encoded, site.encoded, state, flags)
        entry.number = number = lane.calls
        entry.background, entry.lane, entry.call, entry.site = background, lane, call, site
        lane.calls, lane.digest_before = number + 1, lane.digest
        lane.digest = (lane.digest * 1000003 + call.digest) % _DIGESTS
        lane.sites.append((journal.moment + call.digest, site))
        return entry

    @failsafe(_UNRECORDED, lambda self, *_: self._fail() or _NO_CALL)
    def known(self, call: Call) -> KnownCall:
        return calls.known(call)

    @failsafe(_UNRECORDED, lambda self, *_: self._fail() or _NO_ENTRY)
    def _append(self, lane: int, call: bytes, site: bytes, state: State, flags: int) -> int:
        return self.journal.append(lane, call, site, state, flags)

    @failsafe(_UNRECORDED, lambda self, *_: self._fail() or (_NO_CALL, None))
    def _read_call(
        self,
        operation: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        ranks: Sequence[int],
    ) -> tuple[KnownCall, Tensor | None]:
        return calls.read_call(operation, args, kwargs, ranks)

    @failsafe('a verdict may lack the keys of a dict, or the source of a NaN')
    def _note_sum(
        self, lane: LaneState, call: Call, site: KnownSite, tensor: Tensor | None
    ) -> None:
        if call.shapes and call.shapes[0] and site.digest not in self.keys.sites_without_dict:
            self.keys.note(lane.name, lane.calls, call.shapes[0][0], site)
        if tensor is None or self.in_backward:
            return
        if self.journal.phase is _FORWARD:
            self.all_reduces.note_in_forward(tensor, call, site.site, lane.ranks)
        else:
            self.all_reduces.note_after_update(tensor)

    def finish(self, entry: OpenEntry) -> None:
        """Record that the host has waited for the entry's collective."""
        if entry.done is _QUEUED and self.ends is not None:
            self._mark_end(self.ends)
        self.journal.set_state(entry.index, entry.done, entry.background)

    @failsafe('a busy GPU may be taken for a stuck one')
    def _mark_end(self, ends: dict[object, StreamEvent | None]) -> None:
        if self.accelerator is not None:
            ends[self.accelerator.stream_id()] = self.accelerator.record_event()

    def _note_stream(self) -> None:
        if self.accelerator is not None:
            key = self.accelerator.stream_id()
            if key not in self.streams and len(self.streams) < _MOST_STREAMS:
                self.streams[key] = self.accelerator.stream()

    def set_state(self, entry: OpenEntry, state: State) -> None:
        self.journal.set_state(entry.index, state, entry.background)

    def take_back(self, entry: OpenEntry) -> None:
        """Void the latest entry, which was not launched after all."""
        lane = entry.lane
        self.set_state(entry, State.VOID)
        self.journal.count(lane.index, -1)
        lane.calls, lane.digest = lane.calls - 1, lane.digest_before
        if lane.sites:
            lane.sites.pop()

    def announce(self, entry: OpenEntry, blocks: bool | None, method: str = '') -> None:
        """Tell the subscribers of a collective, between its entry and its launch."""
        if not self.launches.has_subscribers:
            return
        lane = entry.lane
        digest = None if lane.is_unordered or self._has_failed else entry.call.digest
        is_compared = lane.is_group and (self.ordered or self._has_failed)
        launch = Launch(entry, method, digest, is_compared and not self.is_recovering, blocks)
        try:
            self.launches.emit(launch, lambda _: None)
        except StepDropped:
            self.take_back(entry)
            raise

    def blocking(
        self, lane: LaneState | None, call: Call, tensor: Tensor | None, run: Callable[[], _T]
    ) -> _T:
        """Record a call into C++ that launches collectives and waits for them."""
        if lane is None or not self.active:
            return run()
        entry = self.enter(lane, self.known(call), State.WAITING, tensor)
        self.announce(entry, True)
        started = _clock()
        result = self.wait_in(entry, run)
        self.journal.waited += _clock() - started
        return result

    def wait_in(self, entry: OpenEntry, run: Callable[[], _T]) -> _T:
        try:
            result = run()
        except BaseException:
            self.set_state(entry, State.FAILED)
            raise
        finally:
            self.skip_unseen(entry.lane)
        self.finish(entry)
        return result

    def digests(self, keep: bool = False) -> dict[str, CollectiveDigest]:
        """Return what each group has carried, with the sites that no earlier call has taken."""
        digests = {lane.digest_name: lane.summary() for lane in self._compared()}
        for lane in [] if keep else filter(None, list(self._lanes.values())):
            lane.sites.clear()
        return digests

    def _on_collective(self, proceed: Proceed, torch_call: TorchCall) -> object:
        method, args, kwargs = torch_call
        group, (latest, lane) = args[0], self._latest_group
        if self.active and latest() is not group:
            lane = self.lane_of(group)
        if lane is None or not self.active:
            return proceed(torch_call)
        operation, whole, in_backward = calls.operation_of(method), lane, self.in_backward
        call, tensor = self._read_call(operation, args[1:], kwargs, lane.ranks)
        if self._unit:
            call = self.known(call.call._replace(unit=self._unit))
        if operation == backend.MONITORED_BARRIER:
            return self.blocking(lane, call.call, None, lambda: proceed(torch_call))
        if operation in _PAIRWISE:
            lane.has_pairs = True
            self.count_unseen(lane)
            lane = self._pair(group, lane, call.call, tensor, backend.tag_of(args[1:], kwargs))
            if lane is None:
                return proceed(torch_call)
        in_autograd_thread = in_backward and _get_ident() != self.training_thread
        site = self.sites.here(self.backward_site if in_autograd_thread else None, _GUARD_FRAMES)
        if lane is whole and not (in_backward or site.digest in self.keys.sites_without_key):
            self.keys.note_key(lane.name, lane.calls, site, operation in _SUMS)
        if operation in _SUMS:
            self._note_sum(lane, call.call, site, tensor)
        # NCCL's barrier waits inside the call.
        blocks = operation == 'barrier' and not backend.caller_asked_for_async()
        entry = self.enter(lane, call, _WAITING if blocks else _CALLING, tensor, site)
        if self.launches.has_subscribers:
            self.announce(entry, None, method)
        lane.launching, started = True, blocks and _clock()
        try:
            work = proceed(torch_call)
        except BaseException as error:
            if is_follow_on(error):
                self.set_state(entry, State.FAILED)
            else:  # bad arguments, which some programs try on purpose
                self.take_back(entry)
            raise
        finally:
            lane.launching = False
            whole.new_launches()
        if blocks and not entry.background:
            self.journal.waited += _clock() - started
        if work is None:
            self.finish(entry)
        else:
            if self._latest_work[0] is not None:
                self.release_work()
            self._latest_work = work, entry
            self.journal.set_state(entry.index, _LAUNCHED, entry.background)
        return work

    def release_work(self) -> None:
        """Let go of the latest collective that nobody has waited for, and so of its tensors."""
        (work, entry), self._latest_work = self._latest_work, (None, None)
        if entry is not None:
            self._works[work] = entry

    def _pair(
        self, group: ProcessGroup, whole: LaneState, call: Call, tensor: Tensor | None, tag: int
    ) -> LaneState | None:
        if call.root is None:  # from any source, so the senders' counts match nothing here
            for peer in whole.ranks:
                name = f'{whole.name} from {peer} to {self.rank}'
                lane = self.lane(name, (peer, self.rank), group)
                if lane is not None:
                    self.mark_unordered(lane)
            return None
        ends = (self.rank, call.root) if call.operation == 'send' else (call.root, self.rank)
        lane = self.lane(f'{whole.name} from {ends[0]} to {ends[1]}', ends, group)
        if lane is not None and tag and not backend.is_on_device(tensor):
            self.mark_unordered(lane)  # on gloo, tags let messages overtake each other
        return lane

    def _on_wait(self, proceed: Proceed, call: TorchCall) -> object:
        work, (latest, entry) = call.args[0], self._latest_work
        if latest is work:
            self._latest_work = None, None
        else:
            entry = self._works.pop(work, None)
        if entry is None or not self.active:
            return proceed(call)
        journal, trains = self.journal, self.in_backward or _get_ident() == self.training_thread
        if trains:
            journal.set_state(entry.index, _WAITING, entry.background)
            if entry.done is _QUEUED:
                self._note_stream()
        started = _clock()
        try:
            result = proceed(call)
        except BaseException:
            self.set_state(entry, State.FAILED)
            raise
        if trains:
            journal.waited += _clock() - started
        self.finish(entry)
        return result

    def _on_get_future(self, proceed: Proceed, call: TorchCall) -> object:
        """Follow a collective's future, since a wait for it is a wait for the collective."""
        work, future = call.args[0], proceed(call)
        self.release_work()
        entry = self._works.get(work)
        if entry is not None and self.active:
            self._works[future] = entry
        return future

    def _on_ddp_broadcast(self, proceed: Proceed, call: TorchCall) -> object:
        group, tensors = call.args[:2]
        lane, first = self.lane_of(group) if tensors else None, next(iter(tensors), None)
        return self.blocking(lane, calls.buffer_broadcast(tensors), first, lambda: proceed(call))

    def _on_ddp_verify(self, proceed: Proceed, call: TorchCall) -> object:
        lane = self.lane_of(call.args[0])
        return self.blocking(lane, Call('DistributedDataParallel'), None, lambda: proceed(call))

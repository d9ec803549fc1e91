"""Writes each collective to the journal before it is launched, and follows it to its end."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
import weakref
from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
import torch.distributed as dist

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis.records import ABORTS, EXTENDED, Call, Phase, Site, State
from mmddp_guard.diagnosis.tally import Tally
from mmddp_guard.errors import StepDropped
from mmddp_guard.failsafe import failsafe
from mmddp_guard.patching import Patches
from mmddp_guard.watch import calls
from mmddp_guard.watch.calls import KnownCall
from mmddp_guard.watch.failures import Failures, is_follow_on
from mmddp_guard.watch.journal import BACKGROUND, MOST_LANES, UNWINDING, JournalWriter
from mmddp_guard.watch.sites import KnownSite, Sites
from mmddp_guard.watch.stacked import StackedDicts
from mmddp_guard.watch.sums import Sums
from mmddp_guard.watch.tracks import Track

_PAIRWISE = torch_compat.POINT_TO_POINT
_SUMS = ('all_reduce', 'reduce')
_MOST_STREAMS = 64
_DIGESTS = 2**61
_NO_ENTRY, _NO_CALL = -(2**40), calls.known(Call(''))
_UNRECORDED = 'a mismatch is now stopped only at stall_timeout'
_TOO_MANY_LANES = (
    'mmddp_guard: rank %d uses more groups and pairs of ranks than its journal holds (%d). '
    'Training goes on, but a mismatch is now stopped only at stall_timeout.'
)
# Looked up once: these are on the way of every collective.
_CALLING, _LAUNCHED, _WAITING = State.CALLING, State.LAUNCHED, State.WAITING
_QUEUED, _FINISHED = State.QUEUED, State.FINISHED
_exc_info, _get_ident, _clock = sys.exc_info, threading.get_ident, time.perf_counter

# Told of a collective before its launch: lane, members, digest, and whether the caller will wait.
# The digest is None where the order is not known for certain.
Gate = Callable[[str, Sequence[int], Optional[int], bool], None]


class Launch(NamedTuple):
    """Enough for another rank to join a collective."""

    track: Track
    number: int
    call: Call
    site: Site
    on_device: bool
    method: str = ''


class Ticket:
    """An entry whose state may still change. ``done`` is its state once the host has waited."""

    __slots__ = ('background', 'call', 'done', 'index', 'number', 'site', 'track')
    index: int
    number: int
    done: State
    background: bool
    track: Track
    call: KnownCall
    site: KnownSite


class Recorder:
    """Patches the process groups' methods, so it also sees names that were imported earlier.

    Attributes:
        trainer: the thread that trains. ``in_backward`` adds the autograd engine's threads.
        heralds: told of each call first of all, with its group and whether it is pairwise.
        listeners: told of each collective that is certain to be launched.
        device: the GPU of the latest collective that had one.
        streams: those that have waited for a collective.
        ends: by stream, an event just after its latest collective. Kept only where torch's
            timeout stays, since a GPU that is busy with later work is then no reason to stop.
        backward_site: the running ``backward()``. On a GPU, its nodes run in another thread.
        extends_timeouts: the monitors take the place of torch's default timeouts.
    """

    def __init__(self, journal: JournalWriter, failures: Failures, rank: int) -> None:
        self.journal, self.sites, self.rank = journal, Sites(), rank
        self.trainer = threading.get_ident()
        self.active, self.in_backward, self.ordered = True, False, True
        self.device: Any = None
        self.streams: dict[Any, Any] = {}
        self.ends: dict[Any, Any] | None = None
        self.sums = Sums(rank)
        self._has_failed = False
        self.backward_site: KnownSite | None = None
        self.extends_timeouts = False
        self.gate: Gate | None = None
        self.before_launch_in_backward: Callable[[], None] = lambda: None
        self.heralds: list[Callable[[Any, bool], None]] = []
        self.listeners: list[Callable[[Launch], None]] = []
        self._failures, self._stacks = failures, StackedDicts(journal)
        self._tracks: dict[str, Track | None] = {}
        self._groups: weakref.WeakKeyDictionary[Any, Track | None] = weakref.WeakKeyDictionary()
        # Most collectives use the group before, and are awaited at once. Weak tables are slow.
        self._latest_group: tuple[Callable[[], Any], Track | None] = (lambda: None, None)
        self._latest_work: tuple[Any, Any] = (None, None)
        self._works: weakref.WeakKeyDictionary[Any, Ticket] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        for method in torch_compat.communication_methods(with_monitored=True):
            launch = functools.partial(self._launch, calls.operation_of(method), method)
            patches.wrap(dist.ProcessGroup, method, launch)
        patches.wrap(torch_compat.work_type(), 'wait', self._wait)
        patches.wrap(torch_compat.future_type(), 'wait', self._wait)
        patches.wrap(torch_compat.work_type(), 'get_future', self._get_future)
        torch_compat.intercept_ddp_broadcasts(patches, self._ddp_broadcast, self._ddp_check)

    def track(
        self, name: str, ranks: Sequence[int], group: Any = None, is_group: bool = False
    ) -> Track | None:
        """A wait in it has the timeout of ``group``."""
        if name not in self._tracks:
            index = self.journal.add_lane(name, tuple(sorted(ranks)), *self._timeout(group))
            self._tracks[name] = None if index is None else Track(name, index, ranks, is_group)
            if self.ordered and index is None:
                self.ordered = False
                logging.getLogger('mmddp_guard').warning(_TOO_MANY_LANES, self.rank, MOST_LANES)
        return self._tracks[name]

    def _timeout(self, group: Any) -> tuple[float | None, str]:
        timeout = torch_compat.group_timeout(group)
        if timeout is None:
            return None, ''
        is_extended = self.extends_timeouts and torch_compat.extend_timeout(group)
        if timeout.aborts and not is_extended and self.ends is None:
            self.ends = {}
        return timeout.seconds, EXTENDED if is_extended else ABORTS * timeout.aborts

    def restore_timeouts(self) -> None:
        if self.extends_timeouts:
            self.extends_timeouts = False
            torch_compat.restore_timeouts()

    def track_of(self, group: Any) -> Track | None:
        """None for a group of one, and for one made behind torch's back."""
        if group not in self._groups:
            ranks, name = torch_compat.ranks_in_order(group), torch_compat.group_name(group)
            known = len(ranks) > 1
            self._groups[group] = new = (
                self.track(f'group {name}', ranks, group, True) if known else None
            )
            launches = torch_compat.launch_count(group)
            if new is not None and launches is not None:
                new.group, new.launches = weakref.ref(group), launches
        track = self._groups[group]
        self._latest_group = weakref.ref(group), track
        return track

    def on_trainer(self) -> bool:
        return threading.get_ident() == self.trainer

    def give_up_order(self) -> None:
        self.ordered = False
        self.journal.give_up_order()

    def _fail(self) -> None:
        self._has_failed = True
        self.give_up_order()

    def _compared(self) -> list[Track]:
        tracks = filter(None, list(self._tracks.values()))
        return [track for track in tracks if track.is_group and self.ordered and not track.loose]

    def calls(self) -> dict[str, int]:
        """By the lane's name in a tally."""
        return {track.tallied_name: track.calls for track in self._compared()}

    def members(self, lane: str) -> Sequence[int]:
        return next(track.ranks for track in self._compared() if track.tallied_name == lane)

    def count_unseen(self, only: Track | None = None) -> None:
        """Count collectives from C++, such as functional ones. A peer may pair ours with them."""
        for track in self._compared() if only is None else (only,):
            count = track.new_launches()
            if count > 0 and track.has_pairs and not self.in_backward:
                self.loosen(track)
            elif count > 0 and not (self.in_backward or track.loose):
                self.journal.count(track.index, count)
                track.add_unseen(count)

    def skip_unseen(self, only: Track | None = None) -> None:
        """Those since the last look belong to a call on record, or to DDP's reducers."""
        for track in self._compared() if only is None else (only,):
            track.new_launches()

    def loosen(self, track: Track) -> None:
        track.loose = True
        self.journal.loosen(track.index)

    def enter(
        self,
        track: Track,
        call: KnownCall,
        state: State,
        tensor: Any = None,
        site: KnownSite | None = None,
    ) -> Ticket:
        journal, ticket = self.journal, Ticket()
        site = site or self.sites.here()
        if state is not State.FILLING:  # by then, DDP may have launched buckets
            self.count_unseen(track)
        flags = UNWINDING if _exc_info()[1] is not None and self._failures.note_in_flight() else 0
        background = not (self.in_backward or _get_ident() == self.trainer)
        if background or track.launching:
            self.loosen(track)  # two threads may record in one order and launch in the other
            flags |= BACKGROUND * background
        if site.site.via == 'join()':  # ranks that have joined pair Python's calls with C++'s
            self.give_up_order()
        ticket.done = _FINISHED
        if torch_compat.is_on_device(tensor):
            self.device, ticket.done = tensor.device, _QUEUED
            self._note_stream()
        ticket.index = self._append(track.index, call.encoded, site.encoded, state, flags)
        ticket.number = number = track.calls
        ticket.background, ticket.track, ticket.call, ticket.site = background, track, call, site
        track.calls, track.digest_before = number + 1, track.digest
        track.digest = (track.digest * 1000003 + call.digest) % _DIGESTS
        track.sites.append((journal.moment + call.digest, site))
        return ticket

    @failsafe(_UNRECORDED, lambda self, *_: self._fail() or _NO_CALL)
    def known(self, call: Call) -> KnownCall:
        return calls.known(call)

    @failsafe(_UNRECORDED, lambda self, *_: self._fail() or _NO_ENTRY)
    def _append(self, lane: int, call: bytes, site: bytes, state: State, flags: int) -> int:
        return self.journal.append(lane, call, site, state, flags)

    @failsafe(_UNRECORDED, lambda self, *_: self._fail() or (_NO_CALL, None))
    def _read_call(self, *parts: Any) -> tuple[KnownCall, Any]:
        return calls.read_call(*parts)

    @failsafe('a verdict may lack the keys of a dict, or the source of a NaN')
    def _note_sum(self, track: Track, call: Call, site: KnownSite, tensor: Any) -> None:
        if call.shapes and call.shapes[0]:
            self._stacks.note(track.name, track.calls, call.shapes[0][0], site)
        phase = self.journal.phase
        if tensor is None or self.in_backward:
            return
        if phase is Phase.FORWARD:
            self.sums.note_in_forward(tensor, call, site.site, track.ranks)
        else:
            self.sums.note_after_update(tensor)

    def finish(self, ticket: Ticket) -> None:
        """The host has waited for it."""
        if ticket.done is _QUEUED and self.ends is not None:
            self._mark_end(self.ends)
        self.journal.set_state(ticket.index, ticket.done, ticket.background)

    @failsafe('a busy GPU may be taken for a stuck one')
    def _mark_end(self, ends: dict[Any, Any]) -> None:
        if not torch_compat.is_capturing():
            key = torch_compat.current_stream_id(self.device)
            ends[key] = torch_compat.mark_stream(self.device)

    def _note_stream(self) -> None:
        key = torch_compat.current_stream_id(self.device)
        if key not in self.streams and len(self.streams) < _MOST_STREAMS:
            self.streams[key] = torch.cuda.current_stream(self.device)

    def set_state(self, ticket: Ticket, state: State) -> None:
        self.journal.set_state(ticket.index, state, ticket.background)

    def take_back(self, ticket: Ticket) -> None:
        """The latest entry was not launched after all."""
        track = ticket.track
        self.set_state(ticket, State.VOID)
        self.journal.count(track.index, -1)
        track.calls, track.digest = track.calls - 1, track.digest_before
        if track.sites:
            track.sites.pop()

    def announce(self, ticket: Ticket, waits: bool, method: str = '') -> None:
        """Between the entry and the launch. In lockstep the step may be dropped here."""
        track, call = ticket.track, ticket.call
        if self.gate is not None and track.is_group and (self.ordered or self._has_failed):
            digest = None if track.loose or self._has_failed else call.digest
            try:
                self.gate(track.name, track.ranks, digest, waits)
            except StepDropped:
                self.take_back(ticket)
                raise
        on_device = ticket.done is State.QUEUED
        for listener in self.listeners:
            listener(Launch(track, ticket.number, call.call, ticket.site.site, on_device, method))

    def blocking(self, track: Track | None, call: Call, tensor: Any, run: Callable[[], Any]) -> Any:
        """Record a call into C++ that launches collectives and waits for them."""
        if track is None or not self.active:
            return run()
        ticket = self.enter(track, self.known(call), State.WAITING, tensor)
        self.announce(ticket, True)
        started = _clock()
        result = self.wait_in(ticket, run)
        self.journal.waited += _clock() - started
        return result

    def wait_in(self, ticket: Ticket, run: Callable[[], Any]) -> Any:
        try:
            result = run()
        except BaseException:
            self.set_state(ticket, State.FAILED)
            raise
        finally:
            self.skip_unseen(ticket.track)
        self.finish(ticket)
        return result

    def tally(self, keep: bool = False) -> dict[str, Tally]:
        """What each group has carried so far, with the sites that no earlier tally has taken."""
        tallies = {track.tallied_name: track.tally() for track in self._compared()}
        for track in [] if keep else filter(None, list(self._tracks.values())):
            track.sites.clear()
        return tallies

    def _launch(
        self, operation: str, method: str, original: Any, group: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_pairwise = operation in _PAIRWISE
        if operation != 'monitored_barrier':
            for herald in self.heralds:
                herald(group, is_pairwise)
        latest, track = self._latest_group
        if self.active and latest() is not group:
            track = self.track_of(group)
        if track is None or not self.active:
            return original(group, *args, **kwargs)
        call, tensor = self._read_call(operation, args, kwargs, track.ranks)
        if operation == 'monitored_barrier':
            return self.blocking(
                track, call.call, None, functools.partial(original, group, *args, **kwargs)
            )
        whole = track
        if is_pairwise:
            track.has_pairs = True
            self.count_unseen(track)
            track = self._pair(group, track, call.call, tensor, torch_compat.tag_of(args, kwargs))
            if track is None:
                return original(group, *args, **kwargs)
        elif self.in_backward:
            self.before_launch_in_backward()
        in_autograd_thread = self.in_backward and _get_ident() != self.trainer
        site = self.sites.here(3, self.backward_site if in_autograd_thread else None)
        if not (self.in_backward or is_pairwise):
            self._stacks.note_key(track.name, track.calls, site)
        if operation in _SUMS:
            self._note_sum(track, call.call, site, tensor)
        # NCCL's barrier waits inside the call.
        blocks = operation == 'barrier' and not torch_compat.caller_asked_for_async()
        ticket = self.enter(track, call, _WAITING if blocks else _CALLING, tensor, site)
        if self.gate is not None or self.listeners:
            waits = self.gate is not None and not torch_compat.caller_asked_for_async()
            self.announce(ticket, waits, method)
        track.launching, started = True, blocks and _clock()
        try:
            work = original(group, *args, **kwargs)
        except BaseException as error:
            if is_follow_on(error):
                self.set_state(ticket, State.FAILED)
            else:  # bad arguments, which some programs try on purpose
                self.take_back(ticket)
            raise
        finally:
            track.launching = False
            self.skip_unseen(whole)
        if blocks and not ticket.background:
            self.journal.waited += _clock() - started
        if work is None:
            self.finish(ticket)
        else:
            if self._latest_work[0] is not None:
                self.let_go()
            self._latest_work = work, ticket
            self.journal.set_state(ticket.index, _LAUNCHED, ticket.background)
        return work

    def let_go(self) -> None:
        """Of a collective that nobody has waited for, and with it of its tensors."""
        (work, ticket), self._latest_work = self._latest_work, (None, None)
        if work is not None:
            self._works[work] = ticket

    def _pair(self, group: Any, whole: Track, call: Call, tensor: Any, tag: int) -> Track | None:
        if call.root is None:  # from any source, so the senders' counts match nothing here
            for peer in whole.ranks:
                name = f'{whole.name} from {peer} to {self.rank}'
                track = self.track(name, (peer, self.rank), group)
                if track is not None:
                    self.loosen(track)
            return None
        ends = (self.rank, call.root) if call.operation == 'send' else (call.root, self.rank)
        track = self.track(f'{whole.name} from {ends[0]} to {ends[1]}', ends, group)
        if track is not None and tag and not torch_compat.is_on_device(tensor):
            self.loosen(track)  # on gloo, tags let messages overtake each other
        return track

    def _wait(self, original: Any, work: Any, *args: Any, **kwargs: Any) -> Any:
        latest, ticket = self._latest_work
        if latest is work:
            self._latest_work = None, None
        else:
            ticket = self._works.pop(work, None)
        if ticket is None or not self.active:
            return original(work, *args, **kwargs)
        journal, trains = self.journal, self.in_backward or _get_ident() == self.trainer
        if trains:
            journal.set_state(ticket.index, _WAITING, ticket.background)
            if ticket.done is _QUEUED:
                self._note_stream()
        started = _clock()
        try:
            result = original(work, *args, **kwargs)
        except BaseException:
            self.set_state(ticket, State.FAILED)
            raise
        if trains:
            journal.waited += _clock() - started
        self.finish(ticket)
        return result

    def _get_future(self, original: Any, work: Any) -> Any:
        """A wait for the future is a wait for the collective."""
        future = original(work)
        self.let_go()
        ticket = self._works.get(work)
        if ticket is not None and self.active:
            self._works[future] = ticket
        return future

    def _ddp_broadcast(self, run: Callable[[], Any], group: Any, tensors: Sequence[Any]) -> Any:
        track = self.track_of(group) if tensors else None
        return self.blocking(track, calls.buffer_broadcast(tensors), next(iter(tensors), None), run)

    def _ddp_check(self, run: Callable[[], Any], group: Any) -> Any:
        return self.blocking(self.track_of(group), Call('DistributedDataParallel'), None, run)

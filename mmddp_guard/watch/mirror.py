"""Lets a rank that has failed take part, with zeros, in the collectives that its peers launch."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from mmddp_guard import torch_compat
from mmddp_guard.diagnosis import codec, places
from mmddp_guard.diagnosis.records import BUFFERS, Call, Site
from mmddp_guard.watch import calls
from mmddp_guard.watch.recorder import Launch, Recorder
from mmddp_guard.watch.tracks import Track


class CannotMirror(Exception):
    """The text ends the sentence "Dropping the step is not safe: ..."."""


class Mirror:
    """The results are thrown away with the step. Only a peer that *needs* our data rules it out.

    Args:
        of_ddp: Does this rank's part in each of DDP's own operations.
    """

    def __init__(
        self, recorder: Recorder, ddp: Any, of_ddp: Mapping[str, Callable[[], None]]
    ) -> None:
        self._recorder, self._ddp, self._of_ddp = recorder, ddp, of_ddp
        self._device = next(ddp.parameters()).device
        self._works: list[Any] = []

    def describe(self, launch: Launch) -> Any:
        track = launch.track
        return [
            track.name,
            list(track.ranks),
            launch.number,
            launch.method,
            launch.on_device,
            track.loose,
            codec.plain(launch.call),
            codec.plain(launch.site._replace(frames=launch.site.frames[:3])),
        ]

    def would_block(self, description: Any) -> bool:
        lane, ranks, number, *_, call, _ = description
        track = self._track(lane, ranks) if call['operation'] in self._of_ddp else None
        return track is not None and number >= track.calls

    def _track(self, lane: str, ranks: Sequence[int]) -> Track | None:
        if self._recorder.rank not in ranks:
            return None
        group = _group_of(lane)
        return (
            self._recorder.track(lane, ranks) if group is None else self._recorder.track_of(group)
        )

    def join(self, description: Any) -> None:
        lane, ranks, number, method, on_device, loose, *rest = description
        call, site, recorder = codec.call(rest[0]), codec.site(rest[1]), self._recorder
        if recorder.rank not in ranks:
            return
        group, track = _group_of(lane), self._track(lane, ranks)
        if track is not None and number < track.calls and not loose:
            return
        obstacle = self._obstacle(call, site, method, ranks, on_device)
        if obstacle is None and (loose or group is None or track is None or number > track.calls):
            obstacle = 'whose place among the others is not certain'
        if obstacle is not None:
            where = ''.join(f' {line}' for line in places.describe_site(site)[:1])
            raise CannotMirror(
                f'the others wait in {places.describe_call(call)}{where}, {obstacle}'
            )
        if call.operation in self._of_ddp:
            self._of_ddp[call.operation]()
        else:
            # Not awaited yet: a peer in two groups may need our part in the other one first.
            device = self._device if on_device else torch.device('cpu')
            self._works.append(self._launch(call, method, group, ranks, device))

    def finish(self) -> None:
        while self._works:
            self._works.pop(0).wait()

    def _obstacle(
        self, call: Call, site: Site, method: str, ranks: Sequence[int], on_device: bool
    ) -> str | None:
        rank, operation = self._recorder.rank, call.operation
        if operation == BUFFERS:
            is_ours = call == calls.buffer_broadcast(torch_compat.synced_buffers(self._ddp))
            return None if is_ours else "which is another model's"
        if operation in self._of_ddp:
            return None
        if any('_object' in name for name in [site.via, *(f.function for f in site.frames)]):
            return 'which carries Python objects'
        if operation in ('send', 'recv') or (operation == 'broadcast' and call.root == rank):
            return f'for which rank {rank} owes real data'
        if on_device and len(ranks) < len(torch_compat.group_ranks(self._ddp.process_group)):
            return 'in a sub-group, where NCCL needs an order that this rank cannot know'
        is_plain = operation in ('all_reduce', 'all_gather', 'broadcast', 'reduce')
        is_plain = is_plain and len(call.shapes) == 1 and 'coalesced' not in method
        is_even = is_plain and call.size == calls.shared_size(operation, call.shapes)
        if operation == 'barrier' or (is_even and call.operator != 'premul_sum'):
            return None
        return 'which zeros cannot stand in for'

    def _launch(
        self, call: Call, method: str, group: Any, ranks: Sequence[int], device: torch.device
    ) -> Any:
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
        if call.operation == 'reduce':
            return dist.reduce(zeros, call.root, operator, **how)
        return dist.all_reduce(zeros, operator, **how)


def _group_of(lane: str) -> Any:
    """None for a lane of sends and receives."""
    return torch_compat.group_named(lane.partition(' ')[2])

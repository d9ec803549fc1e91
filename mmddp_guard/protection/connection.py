"""Connects a new guard to its peers, and agrees with them on what all can do."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple, Sequence

import torch

from mmddp_guard.options import Options
from mmddp_guard.protection.oversight import Oversight, start_watch
from mmddp_guard.step.channel import Channel
from mmddp_guard.step.patience import Patience
from mmddp_guard.step.rendezvous import gather, open_channel
from mmddp_guard.watch import startup


class Connection(NamedTuple):
    """``alarms`` tell of failed steps, and exist only if those can be dropped."""

    channel: Channel
    oversight: Oversight
    alarms: Channel | None


def connect(
    group: Any,
    ranks: Sequence[int],
    patience: Patience,
    options: Options,
    can_skip: bool,
    work_dir: Any,
    logger: logging.Logger,
    device: torch.device,
) -> Connection:
    skips = options.on_bad_step == 'skip' and can_skip
    if len(ranks) == 1:
        startup.end()
        channel = Channel({}, patience)
        return Connection(channel, Oversight(None, channel, ''), channel if skips else None)
    gathering = startup.waiting_for_guards(ranks, lambda: gather(ranks, patience))
    watch = start_watch(patience.rank, gathering, options, work_dir, logger)
    # A rank without a watch sees no collective, and the others would wait for it.
    wishes = [options.lockstep and bool(watch), skips and bool(watch)]
    in_lockstep, skips = map(all, zip(*gathering.board.share('wishes', wishes).values()))
    alarms = open_channel(gathering, patience, 'alarms') if skips else None
    channel = open_channel(gathering, patience)
    oversight = Oversight(watch, channel, gathering.board.name, group)
    if watch is not None:
        watch.note_earlier_collectives(group, torch.empty(0, device=device))
    if in_lockstep:
        oversight.use_lockstep()
    return Connection(channel, oversight, alarms)

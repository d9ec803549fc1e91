"""What a healthy step must not add. Times belong to the benchmark; these are counts."""

import contextlib
import sys
import time
import traceback

import pytest
import torch
from torch import nn

from mmddp_guard import Guard, GuardError
from mmddp_guard.comm.channel import Channel
from mmddp_guard.records.stacks import is_ours
from tests.support import checks, faults, gpu, launch, loop, toy, verdicts


def _is_outermost_operator(event):
    """What an operator calls in turn can depend on how busy the GPU is."""
    parent = event.cpu_parent
    if event.name.startswith('aten::empty'):  # no kernel, and the software GPU has its own
        return False
    return event.name.startswith('aten::') and not (parent and parent.name.startswith('aten::'))


def extra_operations(layers):
    counts = []
    for guarded in (False, True):
        model = loop.wrap(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        guard = Guard(model, optimizer) if guarded else None
        for _ in range(4):
            if launch.on_gpu():
                gpu.occupy(1)  # so that the host is ahead at each update
            with torch.autograd.profiler.profile() as profile, (
                guard.step() if guard else contextlib.nullcontext()
            ):
                loss = model(torch.ones(1, 2, device=launch.device())).sum()
                (guard.parse_losses({'loss': loss})[0] if guard else loss).backward()
                optimizer.step()
        counts.append(sum(map(_is_outermost_operator, profile.function_events)))
    guard.close()
    return counts[1] - counts[0]


@pytest.mark.skipif(toy.TORCH < (1, 11), reason='checking the gradients needs a foreach norm')
def test_no_kernel_for_each_parameter():
    for few, many in launch.run(2, _both_sizes):
        assert 0 < many == few < 40


def _both_sizes():
    return extra_operations(3), extra_operations(30)


def _depends_on_the_peer(frame):
    """A rank whose peer is late polls, and records where it waits. So those lines vary."""
    if frame.f_globals.get('__package__') == 'mmddp_guard.comm':
        return True
    waits = Channel._await.__code__, Channel._await_within.__code__
    return any(caller.f_code in waits for caller, _ in traceback.walk_stack(frame))


def lines_of_a_step(layers, on_bad_step):
    """Count the lines of the guard's source that the training thread runs in each step."""
    model = loop.wrap(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))))
    optimizer, counts = torch.optim.AdamW(model.parameters()), []
    guard = Guard(model, optimizer, '.', on_bad_step=on_bad_step)

    def trace(frame, event, _):
        counts[-1] += event == 'line'
        is_counted = is_ours(frame.f_code.co_filename) and not _depends_on_the_peer(frame)
        return trace if is_counted else None

    for step in range(14):
        counts.append(0)
        if launch.on_gpu():
            gpu.occupy(0.5)
        sys.settrace(trace)
        with guard.step():
            if (step, loop.rank()) == (12, 1):
                time.sleep(0.5)  # a late peer must not change the count
            loss = model(torch.ones(1, 2, device=launch.device())).sum()
            # On a GPU, backward runs in a thread of autograd's.
            loss.register_hook(lambda _: sys.settrace(trace))
            guard.parse_losses({'loss': loss})[0].backward()
            optimizer.step()
        sys.settrace(None)
    guard.close()
    return counts[-3:]  # the first steps do more


def _lines_for_each_parameter(on_bad_step):
    few, many = (lines_of_a_step(layers, on_bad_step) for layers in (2, 202))
    return (min(many) - max(few)) / 400


@pytest.mark.on_nccl("on a GPU the hooks run in autograd's thread")
@pytest.mark.skipif(toy.TORCH < (2, 3), reason='older torch lacks kernels for many tensors')
@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
def test_no_python_for_each_parameter_but_its_hook(on_bad_step):
    for lines in launch.run(2, _lines_for_each_parameter, on_bad_step):
        assert round(lines) == 3


def buckets_after_a_dropped_first_step():
    job, left, counts = loop.ToyJob(toy.Setup(), on_bad_step='skip'), [], []

    def hook(state, bucket):
        left.append(bucket.index())
        return loop.averaging_hook(state, bucket)

    job.model.register_comm_hook(None, hook)
    job.net.stem[0].bias.register_hook(lambda _: counts.append(len(left)))
    for step in range(5):
        left.clear()
        job.step(step, toy.HEALTHY if step or loop.rank() else {'loss_cls': 'no such form'})
    return job.finish((counts, len(left)))


@pytest.mark.skipif(not toy.HAS_NON_REENTRANT, reason='needs comm hooks on gloo')
def test_buckets_overlap_with_backward_after_a_dropped_first_step():
    result = launch.run(2, buckets_after_a_dropped_first_step)[0]
    counts, buckets = result.extra
    assert any('dropped step 1' in message for message in result.messages)
    assert min(counts[-2:]) >= buckets - 1 > 1


def _too_many_keys():
    guard = Guard(nn.Linear(1, 1))
    assert len(guard.parse_losses({f'loss_{key}': 1.0 for key in range(10**4)})[1]) == 10**4 + 1
    with pytest.raises(GuardError, match='the limit for one step is 16777216') as refusal:
        guard.parse_losses({f'{key:01000}': 1.0 for key in range(20000)})
    return str(refusal.value)


def test_keys_past_the_limit_are_refused():
    assert 'Return fewer or shorter loss keys' in launch.run(0, _too_many_keys)[0]


@pytest.mark.slow
def test_sixteen_ranks_through_a_repair_and_a_verdict(tmp_path):
    plan = toy.plan_with(toy.BACKGROUND, 16, ranks=[5, 11], length=3)
    checks.assert_matches_replay(launch.run(16, loop.train, toy.Setup(), plan), toy.Setup(), plan)
    stop = verdicts.stop(tmp_path, 16, faults.train, 'skipped', tmp_path, [11])
    assert (stop.verdict['kind'], stop.verdict['culprits']) == ('mismatch', [11])

"""``log_vars`` can be read at any time, and parsing costs one small message."""

import collections
import contextlib
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mmddp_guard.comm.channel import Channel
from tests.support import gpu, launch, loop, processes, toy
from tests.support.checks import assert_matches_replay
from tests.support.toy import BACKGROUND, HEALTHY, ROUGH, Setup, plan_with


def read_early_on_one_rank(plan, reader):
    job = loop.ToyJob(Setup('torch'))
    for step, batches in enumerate(plan):
        with job.guard.step():
            loss, log_vars = job.guard.parse_losses(job.forward(step, batches[loop.rank()]))
            job.logs.append(json.loads(json.dumps(log_vars)) if loop.rank() == reader else log_vars)
            loss.backward()
            job.update()
    return job.finish()


@pytest.mark.parametrize('reader', [0, 2])
def test_one_rank_reads_while_the_others_are_in_backward(reader):
    results = launch.run(3, read_early_on_one_rank, ROUGH, reader)
    assert_matches_replay(results, Setup('torch'), ROUGH)


def train_on_a_busy_gpu(plan):
    job, was_busy = loop.ToyJob(Setup()), []
    for step, batches in enumerate(plan):
        with job.guard.step():
            losses = job.forward(step, batches[loop.rank()])
            gpu.occupy(1)
            loss, log_vars = job.guard.parse_losses(losses)
            was_busy.append(not torch.cuda.current_stream().query())
            loss.backward()
            job.update()
        job.logs.append(log_vars)
    return job.finish(was_busy)


@pytest.mark.nccl_only
def test_parsing_does_not_wait_for_the_gpu():
    results = launch.run(3, train_on_a_busy_gpu, ROUGH)
    assert_matches_replay(results, Setup(), ROUGH)
    # A rank that is held up for a whole second may miss it, now and then.
    assert all(2 * sum(result.extra) > len(ROUGH) for result in results)


def count_messages(plan):
    counts, post = collections.Counter(), Channel.post

    def counting(self, topic, *rest, **how):
        counts[topic] += 1
        post(self, topic, *rest, **how)

    Channel.post = counting
    loop.train(Setup(), plan)
    return counts


def test_four_messages_a_step_also_when_it_is_repaired():
    once = dict.fromkeys(['tracing', 'wishes', 'finite weights'], 1)
    once.update({'order of tensors': 1, 'early weights': 2, 'last weights': 1})
    each_step = dict.fromkeys(['losses', 'votes', 'collectives', 'report'], 5)
    first, second = launch.run(2, count_messages, plan_with(BACKGROUND, 2))
    assert first == second == {**once, **each_step}


def validate():
    job = loop.ToyJob(Setup())
    with torch.no_grad():
        parsed = [job.guard.parse_losses(job.forward(0, b[loop.rank()])) for b in ROUGH]
    job.finish()
    return [log_vars for _, log_vars in parsed]


def test_validation_outside_steps_is_averaged_and_readable_after_close():
    expected = [toy.replay(Setup(), [batches])[1][0] for batches in ROUGH]
    for logs in launch.run(3, validate):
        assert logs == [pytest.approx(log) for log in expected]


def parse_many_keys():
    job = loop.ToyJob(Setup())
    keys = [f'class_{number}_{"x" * 200}/recall' for number in range(30000)]
    with job.guard.step():
        losses = {**job.forward(0, HEALTHY), **dict.fromkeys(keys, loop.rank())}
        loss, log_vars = job.guard.parse_losses(losses)
        early = len(log_vars) if loop.rank() == 0 else None
        loss.backward()
    job.finish()
    return early, log_vars[keys[-1]]


def test_message_larger_than_the_socket_buffers():
    assert launch.run(2, parse_many_keys) == [(30000 + len(HEALTHY) + 1, 0.5), (None, 0.5)]


def parse_once_more_on_rank_0():
    job = loop.ToyJob(Setup())
    job.step(0, HEALTHY)
    if loop.rank() == 0:
        job.guard.parse_losses({'loss': 1.0})
    job.step(1, HEALTHY)


def test_messages_that_do_not_belong_together_are_never_averaged():
    outcomes = launch.attempt(2, parse_once_more_on_rank_0)
    assert [outcome.status for outcome in outcomes] == [1, 1]
    assert 'rank 0 and rank 1 are out of step' in outcomes[0].output


def return_a_string():
    job = loop.ToyJob(Setup())
    with job.guard.step():
        dict(job.guard.parse_losses({'loss_box': 'high' if loop.rank() else 1.0})[1])


def test_bad_value_is_named_and_the_peer_names_the_rank():
    peer, culprit = launch.attempt(2, return_a_string)
    assert "on rank 1 the loss 'loss_box' holds a value of type str" in culprit.output
    assert 'rank 1 raised TypeError at step 1' in peer.output
    assert (peer.status, culprit.status) == (1, 1)


def raise_while_the_peer_is_blocked():
    guard = loop.ToyJob(Setup()).guard
    if loop.rank() == 0:
        dist.barrier()
    with contextlib.closing(guard), guard.step():
        guard.parse_losses({'loss': 1.0})
        raise KeyError('the real cause')


def test_close_does_not_sit_on_an_exception():
    _, culprit = launch.attempt(2, raise_while_the_peer_is_blocked)
    assert culprit.output.endswith("KeyError: 'the real cause'\n")


def wait_for_a_slow_rank():
    job = loop.ToyJob(Setup(), warn_after=0.05)
    if loop.rank() == 1:
        processes.wait_until(lambda: 'for rank 1' in Path('output0').read_text(), 'the warning')
    with job.guard.step():
        job.logs.append(dict(job.guard.parse_losses({'loss': loop.rank()})[1]))
    return job.finish()


def test_a_long_wait_names_the_rank_and_goes_on():
    waiting, _ = launch.attempt(2, wait_for_a_slow_rank)
    assert 'waited for the others to parse their losses' in waiting.output
    assert waiting.value.logs == [{'loss': 0.5}]

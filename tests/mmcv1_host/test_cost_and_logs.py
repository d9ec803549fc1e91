"""Fewer waits for the device than stock, and the guard's scalars in a real event file."""

import glob

import pytest
from mmcv.runner import Hook, TensorboardLoggerHook

from tests.mmcv1_host import job
from tests.support import counting, launch, loop, stack, toy


class CountsReads(Hook):
    def __init__(self):
        self.reads, self.counts = counting.Reads(), []

    def before_train_iter(self, _):
        self.reads.events.clear()

    def after_train_iter(self, _):
        self.counts.append(self.reads.events.count('read'))


def reads_in_a_step(hooks):
    hook = CountsReads()
    job.train(toy.Setup(), [[toy.HEALTHY] * 2] * 3, hooks=[*hooks, hook])
    return hook.counts[-1]


@pytest.mark.skipif('mmdet2' not in stack.TOOLBOXES, reason="needs mmdet's own parser")
def test_fewer_synchronisations_than_stock():
    guarded, stock = (launch.run(2, reads_in_a_step, hooks)[0] for hooks in (job.HOOK, []))
    # The check of the gradients is the one wait. The loss and the sum of the last gradient have
    # reached the host before it, and the fourth read is a shortcut for the CPU alone.
    assert (guarded, stock) == (4, len(toy.HEALTHY) + 2)


def logged_scalars():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    plan = toy.plan_with(toy.BACKGROUND, 2, steps=[2, 3], length=6)
    runner = job.build(toy.Setup(), plan)
    runner.register_hook(TensorboardLoggerHook('board', interval=2), 'VERY_LOW')
    logs = job.finish(runner, plan).logs
    if loop.rank():
        return logs, None
    events = EventAccumulator(*glob.glob('board/events*')).Reload()
    return logs, {tag: [e.value for e in events.Scalars(tag)] for tag in events.Tags()['scalars']}


@pytest.mark.skipif(not stack.has('tensorboard'), reason='needs tensorboard')
def test_scalars_reach_tensorboard_and_stay_out_of_log_vars():
    (logs, scalars), _ = launch.run(2, logged_scalars)
    assert scalars['train/guard/repairs'] == [0, 2, 2]
    assert min(scalars['train/guard/wait_time']) > 0
    assert not any('guard' in key for own in logs for key in own)


def resume_from_mid_epoch():
    plan = [[toy.HEALTHY] * 2] * 6
    runner = job.build(toy.Setup(), plan)
    runner._iter = 5  # of the same epoch, which is run again from its start
    return job.finish(runner, plan)


def test_eta_is_never_negative_after_a_resume_from_mid_epoch():
    output = launch.attempt(2, resume_from_mid_epoch)[0].output
    assert output.count('eta: 0:00:0') == 3, output

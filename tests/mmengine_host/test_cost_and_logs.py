"""No wait for the device before backward, and the guard's scalars in a real event file."""

import glob

import pytest
from mmengine.hooks import Hook

from tests.mmengine_host import job
from tests.support import counting, launch, loop, stack, toy

GUARD = {'custom_hooks': [{'type': 'DDPGuardHook'}]}


class CountsReads(Hook):
    priority = 'HIGHEST'

    def __init__(self):
        self.reads, self.counts = counting.Reads(), []

    def before_train_iter(self, *_, **__):
        self.reads.events.clear()

    def after_train_iter(self, *_, **__):
        self.counts.append(self.reads.before_backward())


def reads_before_backward(config):
    hook = CountsReads()
    job.train(toy.Setup(), [[toy.HEALTHY] * 2] * 4, config, hooks=[hook])
    del hook.counts[1]  # the weights are compared after the first step
    return hook.counts


def test_no_synchronisation_is_added_before_backward():
    assert launch.run(2, reads_before_backward, GUARD) == launch.run(2, reads_before_backward, {})


def length_of_the_history():
    runner = job.build(toy.Setup(), [[toy.HEALTHY]] * 2, GUARD)
    runner.message_hub.update_scalar('train/guard/wait_time', 0.0, resumed=False)
    history = runner.message_hub.get_scalar('train/guard/wait_time')
    for _ in range(3000):
        history.update(0.0)
    job.finish(runner)
    return len(history.data[0])


def test_the_scalars_history_does_not_grow_with_the_steps():
    assert launch.run(0, length_of_the_history) == [1000]


def logged_scalars():
    from mmengine.visualization import TensorboardVisBackend
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runner = job.build(toy.Setup(), toy.plan_with(toy.BACKGROUND, 2, steps=[2, 3], length=6), GUARD)
    if loop.rank():
        return job.finish(runner).logs, None
    runner.visualizer._vis_backends['board'] = backend = TensorboardVisBackend('board')
    logs = job.finish(runner).logs
    backend.close()
    events = EventAccumulator(*glob.glob('board/events*')).Reload()
    return logs, {tag: [e.value for e in events.Scalars(tag)] for tag in events.Tags()['scalars']}


@pytest.mark.skipif(not stack.has('tensorboard'), reason='needs tensorboard')
def test_scalars_reach_tensorboard_and_stay_out_of_log_vars():
    (logs, scalars), _ = launch.run(2, logged_scalars)
    assert (scalars['guard/repairs'], scalars['guard/drops']) == ([0, 2, 2], [0, 0, 0])
    assert min(scalars['guard/wait_time']) > 0
    assert not any('guard' in key for own in logs for key in own)

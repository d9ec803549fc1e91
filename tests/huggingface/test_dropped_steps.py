"""A Trainer job whose batches have known losses, and some of which raise."""

import os

import pytest
import torch
import transformers

import mmddp_guard
from tests.huggingface import detectors
from tests.support import launch, verdicts


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, x, labels=None):
        if (labels < 0).any():
            raise ValueError('bad label')
        return dict(loss=self.layer(x).sum() * 0 + labels.sum())


def train(losses):
    """Both ranks have the same loss in a step. Where it is negative, rank 1 raises."""
    os.environ['LOCAL_WORLD_SIZE'] = '2'
    labels = [label for loss in losses for label in (abs(loss), loss)]
    samples = [dict(x=torch.ones(2), labels=torch.tensor(float(label))) for label in labels]
    callbacks = [mmddp_guard.DDPGuardCallback(on_bad_step='skip')]
    trainer = detectors.trainer(Net(), samples, callbacks, logging_steps=2)
    trainer.data_collator = transformers.default_data_collator
    whole_run = trainer.train().training_loss
    return [entry.get('loss') for entry in trainer.state.log_history[:-1]], whole_run


def test_logged_losses_leave_out_dropped_steps():
    logged, whole_run = launch.run(2, train, [-1, 2, 3, 5, -1, -1, 6, -1, 9])[0]
    assert (logged, whole_run) == ([2, 4, None, 6], pytest.approx(5))


def _replay(folder):
    return mmddp_guard.replay(folder, Net().to(launch.device()))


def test_the_printed_call_of_replay_works(tmp_path):
    output = verdicts.finish(tmp_path, 2, train, [1, -1, 1])
    folder = output.partition("mmddp_guard.replay('")[2].partition("', model)")[0]
    (answer,) = launch.run(0, _replay, folder)
    assert (answer['reproduced'], 'bad label' in answer['text']) == (True, True), answer['text']

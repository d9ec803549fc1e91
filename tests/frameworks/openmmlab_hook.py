"""Saves the final weights, and gives rank 1's second batch its fault."""

import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class CaseHook(Hook):
    def __init__(self, case):
        self.case, self.is_odd = case, False

    def before_train(self, runner):
        runner.model.module.backbone.register_forward_hook(self.count)

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.is_odd = self.case != 'healthy' and (runner.rank, batch_idx) == (1, 1)
        if self.is_odd and isinstance(data_batch['data_samples'], list):  # no keypoint is visible
            for sample in data_batch['data_samples']:
                sample.gt_instance_labels.keypoint_weights.zero_()

    def count(self, *_):
        if not (self.is_odd and self.case == 'collective'):
            dist.all_reduce(torch.ones(1))

    def after_train(self, runner):
        if runner.rank == 0:
            torch.save(dict(runner.model.module.named_parameters()), 'result.pt')

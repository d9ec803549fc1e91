"""A hook, for either generation, that ends the job at planned moments."""

from tests.support import resumable, stack
from tests.support.resumable import Fault, Faults

if stack.HAS_MMCV1:
    from mmcv.runner import HOOKS, Hook
else:
    from mmengine.hooks import Hook
    from mmengine.registry import HOOKS


def note_step(module, _):
    """A step counts from its forward. After SIGTERM, the hooks before the next one still run."""
    if module.training:
        resumable.begin_step(Faults.step)


@HOOKS.register_module()
class FaultHook(Hook):
    def __init__(self, faults):
        Faults.planned = [Fault(*fault) for fault in faults]

    def before_run(self, runner):
        part = runner.model.module.backbone
        part.register_forward_pre_hook(note_step)
        part.register_forward_hook(lambda module, *_: Faults.at('forward' * module.training))
        list(part.parameters())[-1].register_hook(lambda _: Faults.at('backward'))

    def before_train_iter(self, runner, *_, **__):
        Faults.step = runner.iter + 1
        Faults.at('before forward')

    def after_train_iter(self, runner, *_, **__):
        Faults.at('after update')

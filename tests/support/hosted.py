"""The parts of a toy job that both generations of OpenMMLab share."""

import torch

from tests.support import loop, mishaps, toy

WEIGHTS = {'loss_box': 3.0}
MISHAPS = []  # a test fills this, inside its ranks


class PlanData(torch.utils.data.Dataset):
    """This rank's step numbers. The model looks up the rest."""

    def __init__(self, plan):
        self.length = len(plan)

    def __len__(self):
        return self.length

    def __getitem__(self, step):
        return step


def loader(plan):
    return torch.utils.data.DataLoader(PlanData(plan), collate_fn=lambda steps: {'step': steps[0]})


def losses_of(net, setup, plan, step):
    device = next(net.parameters()).device
    x = toy.inputs(step, loop.rank(), setup.dtype).to(device)
    batch, mishap = plan[step][loop.rank()], mishaps.find(MISHAPS, step)
    return mishaps.losses_with(mishap, net, lambda x: net(x, batch), x) or None


def reweigh_in_place(losses):
    """What the tests' overrides of the parser do before summing."""
    for key, weight in WEIGHTS.items():
        if losses.get(key) is not None:
            losses[key] *= weight
    return losses


def reweighed_total(means):
    return toy.plain_total(reweigh_in_place(means))

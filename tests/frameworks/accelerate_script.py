"""A loop on accelerate, with accumulation. argv: CASE [CHECKPOINT]"""

import math
import sys

import torch
from accelerate import Accelerator

from tests.support import toy
from tests.support.toy import BACKGROUND, HEALTHY

STEPS = 6


def main(case, checkpoint=''):
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    rank, size = accelerator.process_index, accelerator.num_processes
    net, first = toy.Net(toy.Setup()), 2 * bool(checkpoint)
    files = [(step, f'{own}_{step}.jpg') for step in range(first, STEPS) for own in range(size)]
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), **toy.SGD), torch.utils.data.DataLoader(files)
    )
    if checkpoint:
        accelerator.load_state(checkpoint)
    for (step,), _ in loader:
        is_odd = (step, rank) == (3, 1)
        with accelerator.accumulate(model):
            batch = BACKGROUND if is_odd and case == 'background' else HEALTHY
            losses = model(toy.inputs(int(step), rank, torch.float64).to(accelerator.device), batch)
            if case == 'collective' and not is_odd:
                accelerator.reduce(torch.ones(1))
            accelerator.backward(
                toy.plain_total(losses) * (math.nan if is_odd and case == 'nan' else 1)
            )
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        torch.save(toy.weights_of(net), 'result.pt')
    accelerator.end_training()


if __name__ == '__main__':
    main(*sys.argv[1:])

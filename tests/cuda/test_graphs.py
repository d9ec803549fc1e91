"""A whole step in a CUDA graph, as torch documents it for DDP, is left alone."""

import pytest
import torch
from torch import nn

from tests.scripts.loops import unedited
from tests.support import launch
from tests.support.checks import as_text
from tests.support.job import Job, batch

WARM_UP = 11  # DDP waits for the GPU in its first ten steps


def train(marked=False, **options):
    torch.manual_seed(0)
    side, x = torch.cuda.Stream(), batch(0)
    with torch.cuda.stream(side):
        net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
        job = Job(marked, net, work_dir='out', **options)
    model, optimizer, guard = job.model, job.optimizer, job.guard

    def step():
        with job.in_step():
            optimizer.zero_grad(set_to_none=True)
            loss = model(x).square().mean()
            total, logs = guard.parse_losses({'loss': loss}) if guard else (loss, {'loss': loss})
            total.backward()
            optimizer.step()
        return logs

    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step()
    graph, losses = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph, stream=side):
        logs = step()
    for number in range(1, 4):
        x.copy_(batch(number))
        graph.replay()
        losses.append(logs['loss'].item())
    with torch.cuda.stream(side):
        step()  # such as an odd batch, which the graph does not fit
    torch.cuda.synchronize()
    job.close()
    return losses, {name: as_text(value) for name, value in net.state_dict().items()}


@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
@pytest.mark.parametrize('front_end', ['Guard', 'run'])
def test_captured_step_ends_on_stocks_weights(front_end, on_bad_step):
    options = dict(on_bad_step=on_bad_step)
    how = dict(marked=front_end == 'Guard', guarded=front_end == 'run', options=options)
    outcomes = launch.attempt(2, unedited, train, **how, **options)
    output, stock = launch.report(outcomes), launch.run(2, train)
    assert [outcome.value for outcome in outcomes] == stock, output
    assert len(set(stock[0][0])) == 3, 'each replay has trained on its batch'
    assert output.count('its replays are not guarded') == 1
    assert 'the guard has a bug' not in output


def read_in_a_capture():
    value = torch.ones(1, device='cuda')
    with pytest.raises(RuntimeError, match='captur'), torch.cuda.graph(torch.cuda.CUDAGraph()):
        event = torch.cuda.Event()
        event.record()
        event.synchronize()
    return value.numel()


def test_a_wait_spoils_a_capture():
    assert launch.run(0, read_in_a_capture) == [1]

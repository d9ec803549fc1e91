"""Ranks whose weights part ways, which stock training never mentions."""

import pytest
import torch

from tests.support import launch, loop, toy, verdicts
from tests.support.job import Job, sgd
from tests.support.toy import HEALTHY, Setup


def train(fault, guarded=True, steps=9, **options):
    checks_by_hand = 'drift_interval' in options
    net, rank = toy.Net(Setup(), synced=False), loop.rank()
    net.stem[1] = torch.nn.BatchNorm1d(toy.WIDTH).double()  # its statistics differ by rank
    late = net.heads['loss_box'].bias.requires_grad_(fault not in ('unfrozen', 'frozen'))
    options = {'drift_interval': 4, **options}
    job = Job(guarded, net, dict(broadcast_buffers=False), sgd(**toy.SGD), 'out', **options)
    model, optimizer, guard = job.model, job.optimizer, job.guard
    for step in range(1, steps + 1):
        if step == 6 and fault == 'unfrozen':
            late.requires_grad_(True)
        if step == 6 and rank == 2 and fault in ('edited', 'frozen'):
            late.data[0] += 1e-9
        if step == 6 and rank == 2 and fault == 'last bit':
            late.data[0] *= 1 + 2**-51
        if step == 6 and rank == 2 and fault == 'momentum':
            optimizer.param_groups[0]['momentum'] = 0.5
        with job.in_step():
            x = toy.inputs(step, rank, torch.float64)
            call = net if fault == 'bypassed' and step > 5 else model
            losses = call(x.to(launch.device()), HEALTHY)
            loss, _ = guard.parse_losses(losses) if guard else loop.per_key_parser(losses)
            optimizer.zero_grad()
            loss.backward()
            if (fault, step, rank) != ('update skipped', 6, 2):
                optimizer.step()
        if step == 7 and checks_by_hand:
            guard.check_weights()
    return toy.weights_of(net)


CASES = {
    'edited': ([2], 'heads.loss_box: bias'),
    'momentum': ([2], 'rank 2    has momentum = 0.5'),
    'update skipped': ([2], 'made 7 updates'),
    'unfrozen': ([], 'they were frozen or absent at the wrap'),
    'bypassed': ([], 'not through model.module'),
}


@pytest.mark.on_old_torch('old torch lacks the ops for many tensors')
@pytest.mark.on_nccl('the checksums are made on the GPU')
@pytest.mark.parametrize('fault', CASES)
def test_drift(fault, tmp_path):
    stop = verdicts.stop(tmp_path, 3, train, fault)
    verdict, (culprits, words) = stop.verdict, CASES[fault]
    step = 6 if fault == 'unfrozen' else 8
    assert (verdict['kind'], verdict['culprits'], verdict['step']) == ('drift', culprits, step)
    assert words in stop.text
    assert 'last seen equal after step 4' in stop.text
    assert not verdict['checkpoint']['saved']
    assert not list(tmp_path.glob('**/*.pth'))


def stock_weights():
    return [train(fault, guarded=False) for fault in CASES]


def test_stock_says_nothing():
    for first, _, last in zip(*launch.run(3, stock_weights)):
        assert not torch.equal(first['heads.loss_box.bias'], last['heads.loss_box.bias'])


def test_check_before_saving(tmp_path):
    stop = verdicts.stop(tmp_path, 3, train, 'edited', drift_interval=500)
    assert (stop.verdict['kind'], stop.verdict['step']) == ('drift', 7)


@pytest.mark.parametrize(
    ('fault', 'warning'),
    [('', ''), ('frozen', 'They are frozen'), ('last bit', 'only by rounding')],
)
def test_what_is_no_drift(fault, warning, tmp_path):
    output = verdicts.finish(tmp_path, 3, train, fault, steps=13)
    assert output.count('mmddp_guard: ') == bool(warning)
    assert warning in output

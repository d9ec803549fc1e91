"""``reduce_dict`` without any guard."""

import numpy as np
import pytest
import torch

from mmddp_guard import reduce_dict
from tests.support import launch, loop


def _reduce():
    one = torch.ones(2, device=launch.device(), requires_grad=True)
    own = [
        {'loss_b': one * 3, 'loss_a': [one, 2.0], '准确': np.float32(0.5), 'nowhere': None},
        {'loss_a': one.sum() * 3, 'loss_b': [], 'nan': float('nan')},
        {},
    ][loop.rank()]
    results = [reduce_dict(own), reduce_dict(own, False), reduce_dict(own, average=False)]
    for value in (value for result in results for value in result.values()):
        assert (value.shape, value.requires_grad, value.device) == ((), False, launch.device())
    return [[(key, repr(value.item())) for key, value in own.items()] for own in results]


def test_each_key_is_reduced_over_the_ranks_that_have_it():
    rest = [('loss_b', '3.0'), ('nan', 'nan'), ('准确', '0.5')]
    expected = [[('loss_a', total), *rest] for total in ('4.5', '9.0', '9.0')]
    assert launch.run(3, _reduce) == [expected] * 3


def test_in_one_process():
    assert reduce_dict({'a': torch.tensor([1.0, 2.0]), 'b': None}) == {'a': torch.tensor(1.5)}
    assert reduce_dict({}) == {}
    with pytest.raises(TypeError, match=r"rank 0 the loss 'a' .* str"):
        reduce_dict({'a': 'text'})

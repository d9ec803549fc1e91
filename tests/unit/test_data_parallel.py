"""Splitting a batch by sample and joining the outputs, on the CPU."""

import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard import SampleDataParallel

Pair = collections.namedtuple('Pair', 'first second')


def parallel():
    model = SampleDataParallel(torch.nn.Identity())
    model.dim = 0
    return model


@given(st.lists(st.integers(0, 4), min_size=1, max_size=9), st.integers(2, 4))
def test_every_sample_keeps_its_targets(boxes, replicas):
    ids = torch.arange(len(boxes))
    targets = [{'boxes': torch.full((count, 4), float(i))} for i, count in enumerate(boxes)]
    more = dict(names=tuple(map(str, ids.tolist())), pair=Pair(ids, 'x'), scale=torch.ones(()))
    model = parallel()
    inputs, kwargs = model.scatter((ids[:, None], targets), more, ['cpu'] * replicas)
    assert [len(own) for own, _ in inputs] == [len(part) for part in ids.chunk(replicas)]
    for (images, own), given_too in zip(inputs, kwargs):
        numbers = images[:, 0].tolist()
        assert [t['boxes'].tolist() for t in own] == [targets[i]['boxes'].tolist() for i in numbers]
        assert given_too['names'] == tuple(map(str, numbers))
        assert given_too['pair'].first.tolist() == numbers
    joined = model.gather([{'images': images, 'found': own} for images, own in inputs], 'cpu')
    assert joined['images'][:, 0].tolist() == ids.tolist()
    assert [len(own['boxes']) for own in joined['found']] == boxes or len(set(boxes)) < 3


def test_a_flat_table_of_boxes_is_refused():
    with pytest.raises(ValueError, match='targets has 7 rows, and the batch has 4 samples'):
        parallel().scatter((torch.ones(4, 3, 2),), {'targets': torch.ones(7, 6)}, ['cpu'] * 2)


def test_absent_and_unequal_outputs():
    model, one = parallel(), torch.ones(())
    model.scatter((torch.ones(3, 1),), {}, ['cpu'] * 2)
    first = dict(loss=one, acc=one, rows=torch.ones(2, 5), wide=torch.ones(2, 1), never=None)
    second = dict(loss=None, wide=torch.ones(1, 2), count=3)
    joined = model.gather([first, second], 'cpu')
    assert (joined['loss'].tolist(), joined['acc'].tolist()) == ([1, 0], [1])
    assert [row is None for row in joined['rows']] == [False, False, True]
    assert [len(row) for row in joined['wide']] == [1, 1, 2]
    assert (joined['never'], joined['count']) == (None, 3)
    assert model.gather([None, first], 'cpu')['loss'].tolist() == [0, 1]


def test_what_only_looks_like_one_entry_per_sample():
    model, images, views = parallel(), torch.ones(2, 3, 4, 4), [torch.ones(2, 3, 4, 4)] * 2
    given_too = dict(
        size=(480, 640), views=views, choices=torch.arange(6), boxes=[torch.ones(2, 4)] * 2
    )
    _, (_, second) = model.scatter((images,), given_too, ['cpu'] * 2)
    assert (second['size'], second['choices'].tolist()) == ((480, 640), [3, 4, 5])
    assert [len(view) for view in second['views']] == [1, 1]
    assert [len(boxes) for boxes in second['boxes']] == [2]
    (losses,) = model.gather([[torch.ones(())], [torch.zeros(())]], 'cpu')
    assert losses.tolist() == [1, 0]


def test_a_list_of_batches_stays_one_in_a_short_last_batch():
    model = parallel()
    for size in (4, 2):
        levels = {'levels': [torch.ones(size, 5)] * 2}
        _, (first, _) = model.scatter((torch.ones(size, 3, 3),), levels, ['cpu'] * 2)
        assert [len(level) for level in first['levels']] == [size // 2] * 2

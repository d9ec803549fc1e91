"""The container of captures, and finding the samples in a batch."""

import collections
import dataclasses
import io
import json
import subprocess
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard import samples
from mmddp_guard.backend import archive
from mmddp_guard.records import captures

Pair = collections.namedtuple('Pair', 'left right')


@dataclasses.dataclass
class Sample:
    boxes: object


def round_trip(value):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, 'w') as file:
        archive.dump(value, file)
    return archive.load(zipfile.ZipFile(stream))


def tensor_of(shape, dtype, is_transposed):
    values = torch.arange(int(np.prod(shape))).view(shape).to(dtype)
    return values.transpose(0, -1) if is_transposed else values


tensors = st.builds(
    tensor_of,
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool]),
    st.booleans(),
)
arrays = st.builds(
    np.ones, st.lists(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from('f?h')
)
leaves = st.none() | st.integers() | st.floats() | st.text(max_size=4) | tensors | arrays
values = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts)
        | st.dictionaries(st.integers() | st.text(max_size=3), parts, max_size=3)
        | st.builds(Pair, parts, parts)
        | st.builds(Sample, parts)
    ),
    max_leaves=6,
)


@given(values)
def test_a_value_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


def test_loading_makes_no_object_that_could_run_code():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, 'w') as file:
        named = [('subprocess', 'Popen'), ('this', 's'), ('os', 'system'), ('builtins', 'eval')]
        tree = ['list', *(['object', *name, ['dict', ['args', 'true']]] for name in named)]
        file.writestr('content.json', json.dumps(tree))
    assert subprocess.Popen
    assert archive.load(zipfile.ZipFile(stream)) == [types.SimpleNamespace(args='true')] * 4


ROWS, BOX, NO_BOX = torch.zeros(2, 3, 8, 8), torch.ones(1, 4), torch.ones(0, 4)


@pytest.mark.parametrize(
    ('batch', 'expected'),
    [
        ((ROWS, ROWS, ('a.jpg', 'b.jpg')), [('a.jpg', None), ('b.jpg', None)]),
        ([{'file_name': 'a', 'instances': [1]}, {'file_name': 'b', 'instances': []}], 'a+ b-'),
        ({'img': ROWS, 'im_file': ('a', 'b'), 'batch_idx': torch.ones(3)}, 'a- b+'),
        (
            (
                ROWS,
                [{'image_id': torch.tensor([7]), 'boxes': BOX}, {'image_id': 8, 'boxes': NO_BOX}],
            ),
            [('image_id 7', True), ('image_id 8', False)],
        ),
        ((ROWS, ['a caption', 'and another.']), []),
        ({'input_ids': ROWS, 'labels': [1, 2]}, []),
    ],
)
def test_names_in_a_batch(batch, expected):
    if isinstance(expected, str):
        expected = [(name, mark == '+') for name, mark in expected.split()]
    assert samples.images_in(batch) == expected


@given(st.integers(1, 4), st.data())
def test_selecting_keeps_each_samples_parts_together(count, data):
    at = data.draw(st.integers(0, count - 1))
    rows, each = torch.arange(count), [torch.full((count,), own) for own in range(count)]
    images, targets = samples.select((rows, {'boxes': each, 'size': 3}), [at], count)
    assert (images.tolist(), targets['size']) == ([at], 3)
    assert [own.tolist() for own in targets['boxes']] == [[at] * count]


def test_older_runs_are_not_read_for_the_latest_capture(tmp_path, monkeypatch):
    """They may be another user's."""
    old, new = (tmp_path / 'mmddp_guard' / f'2026010{n}-000000.000-00000000' for n in (1, 2))
    old.mkdir(parents=True)
    new.mkdir()
    capture, iterdir = new / captures.batch_name(3, 0), Path.iterdir
    capture.touch()

    def refuse_old(folder):
        if folder.name == old.name:
            raise PermissionError(13, 'Permission denied')
        return iterdir(folder)

    monkeypatch.setattr(Path, 'iterdir', refuse_old)
    monkeypatch.chdir(tmp_path)
    assert captures.latest_under(str(tmp_path)) == [capture]
    assert captures.latest_under('') == [capture.relative_to(tmp_path)]

"""Naming and replacing a sample that fails to load, with real loaders in one process."""

import errno
import functools
import gc
import itertools
import logging
import random
import traceback
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import data

from mmddp_guard import errors
from mmddp_guard.diagnosis import damaged as rules
from mmddp_guard.tracing import damage, exits, sample_files
from tests.support import damaged
from tests.support.damaged import Files, WholeBatches, numbers
from tests.support.job import Job, sgd

FORKED = dict(num_workers=2, multiprocessing_context='fork')
everywhere = pytest.mark.parametrize('loading', [{}, FORKED], ids=['in the rank', 'in a worker'])


def train(job, batches):
    seen = []
    for batch in batches:
        seen.append(numbers(batch))
        job.train(lambda model, _, batch=batch: model(batch).sum(), 1, parses=False)
    return seen


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs, iterators = [], weakref.WeakSet()
    iterate = data.DataLoader.__iter__

    def remembered(loader):
        iterator = iterate(loader)
        iterators.add(iterator)
        return iterator

    monkeypatch.setattr(data.DataLoader, '__iter__', remembered)

    def start(count=8, bad=(), on_bad_step='skip'):
        damaged.write(tmp_path, count, bad)
        jobs.append(Job(True, nn.Linear(1, 1), (), sgd(lr=0), 'work', on_bad_step=on_bad_step))
        return jobs[-1]

    yield start
    for iterator in iterators:  # left to the garbage collector, each worker would take 5 s
        getattr(iterator, '_shutdown_workers', bool)()
    for job in jobs:
        job.guard.close()


def named(caught):
    """Return what a verdict would say of the exception."""
    return rules.named_in(exits.describe(caught.value, 0))


class Custom(Files):
    def __init__(self, load):
        super().__init__()
        self.load = load

    def __getitem__(self, index):
        return self.load(index)


class Proxy:
    def __len__(self):
        return len(Files())

    def __getitem__(self, index):
        return Files()[index]

    def __getattr__(self, name):
        if name != '__getitems__':
            raise AttributeError(name)
        return lambda indices: [self[index] for index in list(indices)]


def with_noise(index):
    return torch.tensor([index + 100.0 * random.randrange(99) + 1e4 * torch.randint(99, ())])


@everywhere
def test_a_healthy_loader_gives_what_it_gives_in_stock(loading, start, tmp_path):
    def epochs(run):
        random.seed(0)
        torch.manual_seed(0)
        loader = data.DataLoader(Custom(with_noise), 3, shuffle=True, **loading)
        return run(loader), run(loader), random.random(), torch.rand(()).item()

    damaged.write(tmp_path, 8)
    stock = epochs(lambda loader: list(map(numbers, loader)))
    assert epochs(functools.partial(train, start())) == stock


@everywhere
def test_a_program_that_catches_the_error_sees_it_as_in_stock(loading, start, tmp_path):
    def outcomes():
        iterator, seen = iter(data.DataLoader(Custom(load), 2, **loading)), []
        for _ in range(4):
            try:
                seen.append(numbers(next(iterator)))
            except Exception as error:
                seen.append((type(error), getattr(error, 'errno', 0), str(error).split()[-1]))
        assert next(iterator, None) is None
        return seen

    def load(index):
        return {}['label'] if index == 7 else damaged.read(f'data/{index or "gone"}.txt')

    damaged.write(tmp_path, 8, [3])
    stock = outcomes()
    start(bad=[3], on_bad_step='stop')
    assert outcomes() == stock
    assert [outcome[0] for outcome in stock] == [FileNotFoundError, ValueError, 4, KeyError]


def mosaic(index):
    return sum(damaged.read(f'data/{part}.txt') for part in (index, 5))


def image_and_mask(index):
    image, mask = f'data/{index}.txt', 'data/5.txt'
    contents = {image: '1', mask: 'x'}
    return float(contents[image]) + float(contents[mask])


def from_results(index):
    return load_mask(dict(img_path=f'data/{index}.txt', seg_map_path='data/5.txt'))


def load_mask(results):
    return {results['seg_map_path']: None}.popitem()[1].squeeze()


def wraps_the_error(index):
    try:
        return damaged.read('data/5.txt')
    except ValueError as error:
        raise RuntimeError('bad sample') from error


@everywhere
@pytest.mark.parametrize(
    ('load', 'subject'),
    [
        (mosaic, 'data/5.txt (sample 0 of Custom)'),
        (from_results, 'data/5.txt (sample 0 of Custom)'),
        (wraps_the_error, 'data/5.txt (sample 0 of Custom)'),
        (image_and_mask, 'data/0.txt or data/5.txt (sample 0 of Custom)'),
        (lambda index: open(f'a\n{index}'), r'a\n0 (sample 0 of Custom)'),  # noqa: SIM115
        (lambda index: torch.tensor([1 / (index - 3)]), 'sample 3 of Custom'),
    ],
)
def test_the_file_is_the_one_that_failed(load, subject, loading, start):
    job = start(bad=[5], on_bad_step='stop')
    with pytest.raises(Exception, match=r'.') as caught:
        train(job, data.DataLoader(Custom(load), 2, **loading))
    assert named(caught).subject == subject
    assert 'mmddp_guard:' not in named(caught).traceback


@pytest.mark.parametrize('suffix', ['png', 'jpg'])
def test_a_truncated_image_that_pil_decodes_late(suffix, start, tmp_path):
    image = pytest.importorskip('PIL.Image')
    job, path = start(on_bad_step='stop'), tmp_path / f'cut.{suffix}'
    image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(OSError, match='truncated') as caught:
        train(job, data.DataLoader(Custom(lambda _: image.open(f'cut.{suffix}').convert('RGB'))))
    assert named(caught).subject.endswith(f'cut.{suffix} (sample 0 of Custom)')


def test_an_error_in_the_handler_is_not_blamed_on_the_file(start):
    job = start(bad=[0], on_bad_step='stop')
    with pytest.raises(KeyError) as caught:
        try:
            train(job, data.DataLoader(Files()))
        except ValueError:
            {}['other']
    assert named(caught) is None


class Table(data.Dataset):
    def __init__(self, length=2, **attributes):
        vars(self).update(attributes, length=length)

    def __len__(self):
        return self.length


class RepeatDataset(Table):
    pass


class WithDataInfo(Table):
    def get_data_info(self, index):
        return dict(img_path=f'b/{index}.png')


FOLDER = Table(samples=[('a/0.png', 0), ('a/1.png', 0)])
INFOS = [dict(filename='0.png'), dict(filename='1.png')]


@pytest.mark.parametrize(
    ('dataset', 'index', 'path'),
    [
        (FOLDER, 1, 'a/1.png'),
        (WithDataInfo(), 1, 'b/1.png'),
        (Table(data_infos=INFOS, img_prefix='c'), 1, 'c/1.png'),
        (Table(img_infos=INFOS, img_dir='d'), 0, 'd/0.png'),
        (data.Subset(data.ConcatDataset([WithDataInfo(), FOLDER]), [3, 2]), 1, 'a/0.png'),
        (RepeatDataset(dataset=FOLDER), 5, 'a/1.png'),
        (Table(dataset=FOLDER, repeat_indices=[0, 0, 1]), 1, 'a/0.png'),
        (Table(dataset=FOLDER), 1, ''),  # an unknown wrapper may map its indices in any way
        (Table(3, samples=FOLDER.samples), 1, ''),
        (FOLDER, 'key', ''),
    ],
)
def test_the_file_that_a_data_set_lists(dataset, index, path):
    assert sample_files.listed_by(dataset, index) == path


@everywhere
@pytest.mark.parametrize(
    ('make', 'how', 'bad', 'expected'),
    [
        (Files, dict(batch_size=4), [0, 7], [[1, 1, 2, 3], [4, 5, 6, 4]]),
        (Files, dict(batch_size=4), [1, 2], [[0, 3, 3, 3], [4, 5, 6, 7]]),
        (WholeBatches, dict(batch_size=4), [2, 4], [[0, 1, 3, 3], [5, 5, 6, 7]]),
        (Proxy, dict(batch_size=4), [1], [[0, 2, 2, 3], [4, 5, 6, 7]]),
        (Files, dict(batch_size=None), [0, 7], [[n] for n in (1, 1, 2, 3, 4, 5, 6, 1)]),
        (Files, dict(sampler=[6, 2, 4]), [2], [[6], [4], [4]]),  # 3 is held out
        (lambda: data.Subset(Files(), [7, 5, 3]), dict(batch_size=3), [5], [[7, 3, 3]]),
    ],
)
def test_a_neighbour_takes_the_place(make, how, bad, expected, loading, start, caplog):
    job = start(bad=bad)
    loader = data.DataLoader(make(), **how, **loading)
    with caplog.at_level(logging.WARNING):
        assert [train(job, loader), train(job, loader)] == [expected] * 2
    assert [caplog.text.count(f'data/{index}.txt') for index in bad] == [1] * len(bad)


class Endless:
    """Keeps its order in a generator, as OpenMMLab's ``InfiniteSampler`` does."""

    def __init__(self):
        self.indices = (number % 8 for number in itertools.count())

    def __iter__(self):
        return self.indices


def test_a_batch_of_one_from_an_endless_sampler(start):
    job = start(bad=[2])
    loader = data.DataLoader(Files(), sampler=Endless())
    assert train(job, itertools.islice(loader, 4)) == [[0], [1], [3], [3]]


def test_workers_that_began_before_the_guard(start, tmp_path):
    damaged.write(tmp_path, 16, [13])
    iterator = iter(data.DataLoader(Files(), 2, **FORKED))
    assert train(start(count=0), iterator)[5:] == [[10, 11], [12, 12], [14, 15]]


@everywhere
@pytest.mark.parametrize('make', [Files, WholeBatches])
def test_a_skipped_error_keeps_no_iterator_alive(make, loading, start):
    start(bad=[1, 2])
    iterator = iter(data.DataLoader(make(), 4, **loading))
    gc.disable()
    try:
        assert numbers(next(iterator)) == [0, 3, 3, 3]
        reference, iterator = weakref.ref(iterator), None
        assert reference() is None
    finally:
        gc.enable()


def test_a_short_last_batch_does_not_make_rare_damage_look_frequent(start):
    job = start(1001, [*range(0, 1000, 40), 1000])
    assert len(train(job, data.DataLoader(Files(), 50))) == 21


def test_mosaic_lists_the_file_and_not_each_sample_that_drew_it(start, caplog):
    job, draws = start(bad=[5]), random.Random(0)
    dataset = Custom(lambda i: sum(damaged.read(f'data/{n}.txt') for n in (i, draws.randrange(8))))
    for _ in range(10):
        assert len(train(job, data.DataLoader(dataset, 4))) == 2
    assert caplog.text.count('skipped a sample') == caplog.text.count('data/5.txt') == 1


@everywhere
@pytest.mark.parametrize('is_in_eval_mode', [True, False])
def test_a_validation_is_never_given_another_sample(is_in_eval_mode, loading, start):
    job = start(bad=[5])
    train(job, data.DataLoader(Files(), 2))
    job.model.train(not is_in_eval_mode)  # as when a copy with the EMA's weights is evaluated
    with pytest.raises(ValueError, match='could not convert') as caught:
        list(data.DataLoader(Files(), 2, **loading))
    assert named(caught)[:2] == ('data/5.txt (sample 5 of Files)', rules.NOT_TRAINING)


def test_an_adversarial_evaluation_is_no_training(start):
    job = start(bad=[5])
    job.model.eval()
    with pytest.raises(ValueError, match='could not convert'):
        [job.model(batch).sum().backward() for batch in data.DataLoader(Files(), 2)]


def test_a_loader_that_has_trained_skips_in_eval_mode_too(start):
    job = start(bad=[5])
    job.model.eval()
    assert train(job, data.DataLoader(Files(), 2))[2] == [4, 4]


@pytest.mark.parametrize(
    ('count', 'load', 'reason'),
    [
        (8, lambda index: 1 / 0, '3 of its 8 samples have failed'),
        (400, lambda index: 1 / 0, 'is unreadable'),
        (400, lambda index: torch.ones(1) * (1 / (index % 3)), '20 samples have failed within'),
        (8, lambda index: damaged.read('data/mean.txt'), 'no other sample loads'),
    ],
)
def test_too_many_failures_stop_the_job(count, load, reason, start):
    job = start(count)
    with pytest.raises((ZeroDivisionError, FileNotFoundError)) as caught:
        train(job, data.DataLoader(Custom(load), 2))
    assert reason in named(caught).reason


def raises(error):
    def load(index):
        if index == 3:
            raise error
        return torch.ones(1)

    return load


@pytest.mark.parametrize(
    ('load', 'kind'),
    [
        (raises(MemoryError()), MemoryError),
        (raises(RuntimeError('CUDA out of memory.')), RuntimeError),
        (raises(OSError(errno.EMFILE, 'Too many open files', 'data/3.txt')), OSError),
        (raises(ImportError('no decoder')), ImportError),
        (lambda index: torch.ones(1 + (index == 3)), RuntimeError),  # in collate
    ],
)
@everywhere
def test_an_error_that_is_not_the_samples_is_not_skipped(load, kind, loading, start):
    job = start()
    with pytest.raises(kind) as caught:
        train(job, data.DataLoader(Custom(load), 2, **loading))
    assert damage.of(caught.value) is None
    assert 'while loading' not in ''.join(traceback.format_exception(*caught._excinfo))


@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
def test_a_bug_in_naming_leaves_the_programs_error(on_bad_step, start, monkeypatch, caplog):
    job = start(bad=[3], on_bad_step=on_bad_step)
    monkeypatch.setattr(errors, '_told', set())
    monkeypatch.setattr(sample_files, 'named_by_error', lambda *_: [][0])
    with pytest.raises(ValueError, match='could not convert'):
        train(job, data.DataLoader(Files(), 2))
    assert 'the guard has a bug' in caplog.text


def test_ctrl_c_is_not_skipped(start):
    job = start()
    with pytest.raises(KeyboardInterrupt):
        train(job, data.DataLoader(Custom(raises(KeyboardInterrupt())), 2))


@given(st.lists(st.integers(0, 999), min_size=2, unique=True), st.data())
def test_replacements_are_other_samples_that_the_sampler_allows(population, draws):
    batch = draws.draw(st.lists(st.sampled_from(population), min_size=1))
    position = draws.draw(st.integers(0, len(batch) - 1))
    others = rules.replacements(batch, position, population)
    assert 0 < len(others) == len(set(others))
    assert set(others) <= set(population) - {batch[position]}


def test_rare_damage_never_adds_up_to_a_stop():
    tally = rules.Tally(100_000)
    for read in range(0, 300_000, 10):
        index = read % 100_000
        assert not tally.add(rules.Damage('Files', [index], True, 0, (), '', None), read)

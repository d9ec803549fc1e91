"""The names that the user docs show. Programs are written against them."""

import importlib.util
import inspect

import pytest

import mmddp_guard
from mmddp_guard import Guard
from mmddp_guard.options import Options

MODULES = 'auto run cure hosts.demo.detector hosts.demo.train hosts.demo.mmseg_head'.split()
PARAMETERS = {
    '__init__': ['model', 'optimizer', 'work_dir', 'logger'],
    'step': ['detail', 'batch'],
    'parse_losses': ['losses'],
    'note_images': ['paths', 'has_ground_truth', 'last'],
    'check_weights': [],
    'scalars': [],
    'close': [],
}


@pytest.mark.parametrize('name', MODULES)
def test_module_exists(name):
    assert importlib.util.find_spec(f'mmddp_guard.{name}')


def test_names_of_the_package():
    names = [
        'Guard',
        'GuardError',
        'SampleDataParallel',
        'reduce_dict',
        'replay',
        'restart_checkpoint',
        'split_by_sample',
    ]
    assert [getattr(mmddp_guard, name).__name__ for name in mmddp_guard.__all__] == names


@pytest.mark.parametrize(('method', 'names'), PARAMETERS.items())
def test_parameters_of_guard(method, names):
    assert list(inspect.signature(getattr(Guard, method)).parameters)[1 : 1 + len(names)] == names


def test_default_options():
    assert vars(Options()) == {
        'warn_after': 60,
        'stall_timeout': 600,
        'on_bad_step': 'stop',
        'drift_interval': 500,
        'lockstep': False,
    }

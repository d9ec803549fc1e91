import copy
import json
import pickle
from collections import OrderedDict

import pytest

from mmddp_guard.step.log_vars import LogVars

VALUES = {'loss_a': 1.5, 'acc': 80.0, 'loss': 1.5}


def updated(target, source):
    target.update(source)
    return target


@pytest.mark.parametrize(
    'use',
    [
        *(dict, OrderedDict, list, len, str, sorted, json.dumps, copy.copy, copy.deepcopy),
        lambda d: d['acc'],
        lambda d: d.get('acc'),
        lambda d: 'acc' in d,
        lambda d: {**d},
        lambda d: type(d)({key: 2 * value for key, value in d.items()}),
        lambda d: '{acc}'.format(**d),
        lambda d: f'{d}',
        lambda d: (d == VALUES, VALUES == d, d != VALUES),  # noqa: SIM300
        lambda d: list(d.values()),
        lambda d: pickle.loads(pickle.dumps(d)),
        lambda d: (d.pop('acc'), dict(d)),
        lambda d: updated({}, d),
        lambda d: dict(updated(d, {'lr': 0.1})),
    ],
)
def test_first_use_gives_what_a_plain_dict_would(use):
    lazy = LogVars.pending({}, lambda: lazy.fill(VALUES))
    assert use(lazy) == use(dict(VALUES))

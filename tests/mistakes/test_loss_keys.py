"""A loop none of whose keys contains ``loss``, and correct loops that look like it."""

import pytest

from mmddp_guard.loss_keys import MOST_EMPTY_BACKWARDS
from tests.support import launch, verdicts
from tests.support.job import Job, squares

STEPS = MOST_EMPTY_BACKWARDS + 3


def parse_in_each_step(values_of, uses_total=True, **options):
    job = Job(**options)
    for step in range(1, STEPS + 1):
        with job.in_step():
            value = squares(job.model, step)
            total, _ = job.guard.parse_losses(values_of(value, step))
            job.optimizer.zero_grad()
            (total if uses_total else value).backward()
            job.update()
    job.close()
    return job.guard.steps


def misnamed(value, step):
    return {'accuracy': 0.5, 'ce': value}


def with_one_loss(value, step):
    return {'ce': value, 'loss': value if step == 2 else None}


def with_a_late_first_loss(value, step):
    return {'accuracy': value.detach(), 'loss': value if step == STEPS else None}


@pytest.mark.parametrize('on_bad_step', ['stop', 'skip'])
def test_the_job_stops_and_names_the_key(on_bad_step, tmp_path):
    stop = verdicts.stop(tmp_path, 2, parse_in_each_step, misnamed, on_bad_step=on_bad_step)
    assert stop.verdict['step'] == MOST_EMPTY_BACKWARDS + 1
    assert 'rename "ce" to "loss_ce"' in stop.output


def correct_loops():
    steps = [parse_in_each_step(values_of) for values_of in (with_one_loss, with_a_late_first_loss)]
    return [*steps, parse_in_each_step(misnamed, uses_total=False)]


def test_correct_loops_go_on():
    assert launch.run(2, correct_loops) == [[STEPS] * 3] * 2

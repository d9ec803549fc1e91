"""Compares what the ranks ended with against a reference."""

import logging
from typing import NamedTuple

import pytest
import torch

from tests.support import toy


class Result(NamedTuple):
    weights: dict
    logs: list
    messages: list
    extra: object = None


class Messages(logging.Handler):
    """Collects what the guard says."""

    def __init__(self, logger=None):
        super().__init__()
        self.lines = []
        logger = logger or logging.getLogger('mmddp_guard')
        logger.setLevel(logging.INFO)
        logger.addHandler(self)

    def emit(self, record):
        text = record.getMessage()
        if text.startswith('mmddp_guard:'):
            self.lines.append(text)


def _on_host(value):
    if isinstance(value, dict):
        return {key: _on_host(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_on_host, value))
    return value.detach().cpu().tolist() if torch.is_tensor(value) else value


def as_text(state):
    """Equal for equal bits."""
    return repr(_on_host(state))


def assert_close(weights, expected, tolerance=1e-9):
    assert weights.keys() == expected.keys()
    for name in expected:
        assert (weights[name] - expected[name]).abs().max() <= tolerance, name


def assert_identical(weights, expected):
    assert weights.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(weights[name], expected[name])] == []


def assert_matches_replay(results, setup, plan, tolerance=1e-9, **replay_options):
    weights, logs = toy.replay(setup, plan, **replay_options)
    assert_close(results[0].weights, weights, tolerance)
    assert len(results[0].logs) == len(logs)
    for own, expected in zip(results[0].logs, logs):
        assert own == pytest.approx(expected, rel=1e-6, abs=tolerance)
    for result in results[1:]:
        assert_identical(result.weights, results[0].weights)
        assert [list(log.items()) for log in result.logs] == [
            list(log.items()) for log in results[0].logs
        ]

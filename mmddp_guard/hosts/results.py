"""Warns if OpenMMLab loses results as it collects them from the ranks."""

from __future__ import annotations

import logging
import math
import re
import sys
from typing import Any, Callable, Mapping, Sequence

from mmddp_guard.patching import Original, Patches
from mmddp_guard.wording import indented

Gather = Callable[[str, str, str], Mapping[int, str]]
_MODULES = re.compile(r'mm\w+\.(dist\.dist|apis\.test|engine\.test)$')
_COLLECTORS = frozenset(['collect_results_cpu', 'collect_results_gpu'])


def follow_collection(patches: Patches, gather: Gather, logger: logging.Logger) -> None:
    """Count the results that go into each collection, and those that come out."""
    warnings: set[str] = set()

    def collect(original: Original, *args: Any, **kwargs: Any) -> object:
        given = {**dict(zip(('result_part', 'size'), args)), **kwargs}
        part, size = given.get('result_part'), given.get('size')
        count = len(part) if isinstance(part, list) else -1
        # Afterwards, so that a rank that never comes is awaited in the toolbox's own collective.
        collected = original(*args, **kwargs)
        counts = list(map(int, gather('results', str(count), 'to count its results').values()))
        if isinstance(collected, list) and isinstance(size, int) and min(counts) >= 0:
            warning = describe_loss(counts, size, len(collected))
            if warning and warning not in warnings:
                warnings.add(warning)
                logger.warning(warning)
        return collected

    for name, module in list(sys.modules.items()):
        for collector in _COLLECTORS.intersection(vars(module)) if _MODULES.match(name) else ():
            patches.wrap(module, collector, collect)


def describe_loss(counts: Sequence[int], size: int, collected: int) -> str:
    """Return a warning if more is missing than a sampler's padding.

    ``counts`` has each rank's number of results, and ``size`` is the data set's length.
    """
    total, padded = sum(counts), math.ceil(size / len(counts)) * len(counts)
    if total > padded and collected < total:
        cause = f'The collection keeps as many results as the data set has samples, {size}.'
        fix = "append one result for each sample, and put a sample's objects into that one."
    elif collected < min(total, size):
        cause = f'The collection stops at the rank with the fewest results, {min(counts)}.'
        fix = 'give every rank as many results: use a sampler that pads, and skip no sample.'
    else:
        return ''
    first = f'mmddp_guard: only {collected} of {total} results are scored, so the metric is wrong.'
    return indented([first, cause, f'Fix: {fix}'])

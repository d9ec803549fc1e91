"""Runs the DDP tests that ship inside torch, and knows nothing of the guard.

``python -m tests.upstream.suite BACKEND FOLDER [NAME ...]`` leaves each test's output there,
and its outcome in ``outcomes.json``.
"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path
from unittest import mock

# On images of 1000 pixels, which take the software GPU many minutes for each step.
TOO_SLOW_FOR_SOFTGPU = ['test_ddp_uneven_inputs']


def load(backend):
    """Return the test cases by name. torch reads its settings as these modules are imported."""
    os.environ.update(BACKEND=backend, WORLD_SIZE='3' if backend == 'gloo' else '2')
    os.environ.setdefault('DISTRIBUTED_TESTS_DEFAULT_TIMEOUT', '120')
    import torch._dynamo
    from torch.testing._internal.common_distributed import MultiProcessTestCase
    from torch.testing._internal.distributed import ddp_under_dist_autograd_test as with_rpc
    from torch.testing._internal.distributed import distributed_test as main
    from torch.testing._internal.distributed.rpc import tensorpipe_rpc_agent_test_fixture as agent

    # Asking would start CUDA, after which no forked process can use it.
    with mock.patch('torch.utils._triton.has_triton', return_value=False):
        import torch.testing._internal.common_device_type  # noqa: F401

    if 'SOFTGPU' in os.environ:
        main.HAS_TORCHVISION = False  # some tests would add a ResNet-50, on such images too
        for name in TOO_SLOW_FOR_SOFTGPU:
            setattr(
                main.DistributedTest._DistTestBase, name, unittest.skip('too slow')(lambda _: None)
            )

    class Forking:
        """Forks the ranks, which saves each the seconds of importing torch."""

        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context('fork').Process)

    kinds = [type('Test', (Forking, main.TestDistBackend, main.DistributedTest._DistTestBase), {})]
    if backend == 'gloo':
        for tests in (with_rpc.DdpUnderDistAutogradTest, with_rpc.DdpComparisonTest):
            bases = Forking, tests, agent.TensorPipeRpcAgentTestFixture, MultiProcessTestCase
            kinds.append(type(tests.__name__, bases, {}))
    names_in = unittest.defaultTestLoader.getTestCaseNames
    return {name: kind(name) for kind in kinds for name in names_in(kind)}


def run(case, log):
    """Return 'passed', 'failed' or 'skipped'."""
    with log.open('w') as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    result = unittest.TestResult()
    case.setUpClass()
    unittest.TestCase.run(case, result)  # torch's own run() would start CUDA
    print(*(text for _, text in result.errors + result.failures), flush=True)
    for process in multiprocessing.active_children():
        process.kill()
    if not result.wasSuccessful():
        return 'failed'
    return 'skipped' if result.skipped else 'passed'


def main(backend, folder, *names):
    cases, outcomes = load(backend), {}
    for name in names or cases:
        outcomes[name] = run(cases[name], Path(folder, f'{name}.log'))
        Path(folder, 'outcomes.json').write_text(json.dumps(outcomes))


if __name__ == '__main__':
    main(*sys.argv[1:])

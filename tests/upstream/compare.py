"""Runs torch's tests under ``mmddp-guard run``, and in stock those that fail there."""

import json
import subprocess
import sys

from tests.support import stack

# The tests that pass in stock, and that the guard makes fail on purpose.
_EXPECTS_THE_ERROR = (
    "It expects DDP's error about unused parameters, and the guard repairs the step."
)
_DIVERGES = "Its weights become NaN, for which the guard stops the job. It passes with 'warn'."
CHANGED = {
    'test_ddp_control_flow_different_across_ranks': _EXPECTS_THE_ERROR,
    'test_ddp_control_flow_same_across_ranks': _EXPECTS_THE_ERROR,
    'test_ddp_multiple_nested_unused_params_err_ignore_params': _EXPECTS_THE_ERROR,
    'test_ddp_multiple_nested_unused_params_error': _EXPECTS_THE_ERROR,
    'test_ddp_unused_params_rebuild_buckets_exception': _EXPECTS_THE_ERROR,
    'test_invalid_static_graph': 'It expects an error of DDP, which a verdict with names replaces.',
    'test_ddp_apply_optim_in_backward': _DIVERGES,
    'test_ddp_apply_optim_in_backward_grad_as_bucket_view_false': _DIVERGES,
}


def run(backend, folder, names=(), guarded=True, flags=()):
    """Return each test's outcome. Its output is in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = [sys.executable, '-m', 'mmddp_guard', 'run', *flags, '--'] if guarded else []
    command = [*prefix, sys.executable, '-m', 'tests.upstream.suite', backend, '.', *names]
    variables = stack.environment(GLOO_SOCKET_IFNAME='lo', PYTORCH_NVML_BASED_CUDA_CHECK='1')
    subprocess.run(command, cwd=folder, env=variables, check=True)
    return json.loads((folder / 'outcomes.json').read_text())


def compare(backend, folder, names=()):
    """Return each test's outcome, which is 'broken' if the guard makes it fail by mistake."""
    outcomes = run(backend, folder / 'guarded', names)
    failed = [name for name, outcome in outcomes.items() if outcome == 'failed']
    stock = run(backend, folder / 'stock', failed, guarded=False) if failed else {}
    for name, outcome in stock.items():
        if outcome != 'passed':
            outcomes[name] = 'failed in stock too'
        else:
            outcomes[name] = 'changed on purpose' if name in CHANGED else 'broken'
    return outcomes

"""CI's share of the tests that ship inside torch: those that have found a fault of the guard."""

import pytest

from tests.upstream import compare

pytest.importorskip('expecttest', reason="torch's tests need it")


def assert_all_pass(backend, folder, names, flags=()):
    outcomes = compare.run(backend, folder, names, flags=flags)
    for name in names:
        assert outcomes[name] == 'passed', (folder / f'{name}.log').read_text()


@pytest.mark.gloo_only('the ranks of these tests talk over gloo and RPC')
def test_ddp_under_distributed_autograd(tmp_path):
    names = ['test_ddp_comparison', 'test_ddp_dist_autograd_local_vs_remote']
    names += ['test_ddp_dist_autograd_sparse_grads', 'test_backward_ddp_inside']
    assert_all_pass('gloo', tmp_path, names)


@pytest.mark.nccl_only
def test_ddp_on_gpus(tmp_path):
    names = ['test_skip_all_reduce_unused_parameters', 'test_detect_ddp_is_actually_static']
    names += ['test_undefined_grad_parity_unused_parameters']
    names += ['test_ddp_apply_optim_in_backward_ignored_params']
    assert_all_pass('nccl', tmp_path, names)


@pytest.mark.slow
@pytest.mark.nccl_only
def test_an_optimizer_in_backward_whose_weights_diverge(tmp_path):
    names = ['test_ddp_apply_optim_in_backward']
    names += ['test_ddp_apply_optim_in_backward_grad_as_bucket_view_false']
    assert_all_pass('nccl', tmp_path, names, flags=['--on-bad-step', 'warn'])

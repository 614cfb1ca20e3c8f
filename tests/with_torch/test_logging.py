"""The update norm, for the kinds of tensors and steps that torch has."""

import pytest
import torch

import polyopt_torch


def measured(params, **settings):
    return polyopt_torch.Optimizer(params, "sgd", lr=1e-4, track_update_norm=True, **settings)


def test_it_is_the_change_of_the_master_weights():
    """The steps are too small to change the bfloat16 weights themselves."""
    param = torch.nn.Parameter(torch.ones(25, 4, dtype=torch.bfloat16))
    optimizer = measured([param], master_weights=True)
    param.grad = torch.ones_like(param)
    for step in range(3):
        if step == 2:  # Loading weights is no part of a step.
            param.data.fill_(-1.0)
        optimizer.step()
        assert optimizer.update_norm == pytest.approx(1e-3, rel=1e-3)
    assert (param == -1).all()


@pytest.mark.parametrize("kind", ["bfloat16", "complex64", "float64", "rows", "transposed"])
def test_it_is_the_change_of_the_weights(kind):
    torch.manual_seed(0)
    values = torch.randn(30, 7, dtype=getattr(torch, kind, torch.float32))
    param = torch.nn.Parameter(values.T if kind == "transposed" else values)
    grad = 100 * torch.randn_like(param)
    param.grad = grad.to_sparse(1) if kind == "rows" else grad
    optimizer, before = measured([param]), param.detach().to(torch.complex128, copy=True)
    optimizer.step()
    assert optimizer.update_norm == pytest.approx((param - before).norm().item(), rel=1e-6)


def test_steps_that_cannot_be_measured_are_refused():
    model = torch.nn.Linear(3, 2)
    with (
        pytest.raises(RuntimeError, match="track_update_norm measures one step"),
        polyopt_torch.step_in_backward(measured(model.parameters())),
    ):
        pass
    with pytest.raises(ValueError, match="has no track_update_norm"):
        polyopt_torch.SGD(model.parameters(), differentiable=True, track_update_norm=True)

    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = polyopt_torch.SparseAdam([model.weight, model.weight], track_update_norm=True)
    before = model.weight.clone()
    model.weight.grad = torch.ones(2, 3).to_sparse(1)
    with pytest.raises(RuntimeError, match="listed twice"):
        optimizer.step()
    assert torch.equal(model.weight, before)

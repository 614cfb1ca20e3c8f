"""`polyopt.functional` on torch's tensors."""

import pytest
import torch

import polyopt
import polyopt_torch
import problems
from polyopt import functional

SHAPES = [(70, 65), (8, 8)]


@pytest.mark.parametrize(
    ("rule", "dtype", "at_init", "at_update"),
    [
        (polyopt.AdamW(), torch.float32, {}, {"max_grad_norm": 0.5}),
        (polyopt.AdamW(), torch.float32, {"state_dtype": "int8"}, {"seed": 3}),
        (polyopt.Adafactor(), torch.bfloat16, {"master_weights": True}, {}),
        (polyopt.Lion(lr=0.01), torch.bfloat16, {}, {"rounding": "stochastic"}),
        (polyopt.Muon(), torch.float32, {}, {}),
        (polyopt.Prodigy(), torch.float64, {}, {}),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_it_gives_the_bits_of_the_eager_engine(rule, dtype, at_init, at_update):
    start = [torch.tensor(each).to(dtype) for each in problems.weights(SHAPES)]
    params = [torch.nn.Parameter(each.clone()) for each in start]
    expected = [torch.nn.Parameter(each.clone()) for each in start]
    optimizer = polyopt_torch.Optimizer(expected, rule, engine="eager", **at_init, **at_update)
    found, state = params, functional.init(rule, params, **at_init)
    for arrays in problems.gradients(3, SHAPES):
        grads = [torch.tensor(each).to(dtype) for each in arrays]
        found, state = functional.update(rule, found, grads, state, **at_update)
        for param, grad in zip(expected, grads, strict=True):
            param.grad = grad
        optimizer.step()
    assert all(map(torch.equal, found, expected))
    assert all(map(torch.equal, params, start))
    assert not any(each.requires_grad for each in found)

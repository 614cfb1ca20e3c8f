"""Where no kernel of ours runs, a step takes torch's fused operator if it has the same update."""

import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_runs import parameters

import polyopt
import polyopt_torch
import problems
from polyopt.runtime import buckets
from polyopt_torch import operators, private

CASES = [
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.8, 0.9), "eps": 1e-3}),
    ("Adam", {"weight_decay": 0.1}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
]


def without_kernels(optimizer):
    optimizer._stepper.engine_choice.engine = "foreach"
    return optimizer


def train(make, dtype=torch.float32, lays=(torch.clone, torch.clone)):
    params = [torch.nn.Parameter(lays[0](each.detach())) for each in parameters(dtype=dtype)]
    optimizer = make(params)
    for step, grads in enumerate(problems.gradients(6)):
        for at, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if (step, at) == (2, 1) else lays[1](torch.tensor(grad).to(dtype))
        optimizer.param_groups[0]["lr"] = 0.05 * problems.rate_factor(step)
        given = [param.grad if param.grad is None else param.grad.clone() for param in params]
        optimizer.step()
        torch.testing.assert_close([param.grad for param in params], given, rtol=0, atol=0)
    return optimizer, (params, optimizer.state_dict()["state"])


def assert_follows_the_kernels(make, engine, **how):
    optimizer, found = train(lambda params: without_kernels(make(params)), **how)
    assert optimizer.engines == (engine,)
    torch.testing.assert_close(found, train(make, **how)[1], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("name", "settings"), CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_drop_in_has_the_bits_of_the_native_fused_class(name, settings, dtype):
    ours, native = getattr(polyopt_torch, name), getattr(torch.optim, name)
    optimizer, found = train(lambda x: without_kernels(ours(x, **settings)), dtype)
    assert optimizer.engines == ("native",)
    expected = train(lambda x: native(x, fused=True, **settings), dtype)[1]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_it_has_in_half_precision(dtype):
    optimizer, found = train(lambda x: without_kernels(polyopt_torch.AdamW(x, eps=1e-3)), dtype)
    assert optimizer.engines == ("native",)
    expected = train(lambda x: torch.optim.AdamW(x, eps=1e-3, fused=True), dtype)[1]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_step_is_one_operator_for_all_tensors():
    seen = []

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    params = parameters([(3, 5)] * 50)
    optimizer = pickle.loads(pickle.dumps(polyopt_torch.AdamW(params)))
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    without_kernels(optimizer).step()
    with Operations():
        optimizer.step()
    assert seen.count("aten._fused_adamw_.default") == 1
    assert len(seen) < 10


@pytest.mark.parametrize("capturable", [False, True])
def test_clipping_scales_copies_of_the_gradients_in_buckets(monkeypatch, capturable):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 400)
    settings = {"max_grad_norm": 0.5, "capturable": capturable}
    assert_follows_the_kernels(
        lambda x: polyopt_torch.Optimizer(x, polyopt.AdamW(eps=0.01), **settings), "native"
    )


def reversed_axes(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def sliced(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize(
    ("lays", "engine"),
    [
        ((reversed_axes, reversed_axes), "native"),
        ((reversed_axes, torch.clone), "foreach"),
        ((sliced, sliced), "foreach"),
    ],
)
def test_an_operator_gets_only_tensors_whose_elements_line_up(lays, engine):
    assert_follows_the_kernels(polyopt_torch.AdamW, engine, lays=lays)


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (polyopt.AdamW(nesterov=True), {}),
        (polyopt.Adagrad(eps=0.1, eps_inside_root=True), {}),
        (polyopt.SGD(momentum=0.9, dampening=0.5), {"capturable": True}),
    ],
)
def test_another_update_takes_the_foreach_engine(rule, settings):
    assert_follows_the_kernels(lambda x: polyopt_torch.Optimizer(x, rule, **settings), "foreach")


def test_an_operator_with_another_formula_is_not_used(monkeypatch):
    def without_epsilon(name):
        operator = getattr(torch, f"_fused_{name}_")
        return lambda *tensors, **options: operator(*tensors, **options | {"eps": 0.0})

    monkeypatch.setattr(private, "fused_operator", without_epsilon)
    monkeypatch.setattr(operators, "_follows_rule", operators._follows_rule.__wrapped__)
    assert_follows_the_kernels(polyopt_torch.AdamW, "foreach")

"""`max_grad_norm`, against `clip_grad_norm_` and then the native step."""

import copy
import math
from collections import Counter

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode
from torch_runs import (
    assert_close_runs,
    assert_same,
    assert_same_runs,
    copies,
    drift,
    give_gradients,
    parameters,
    skeleton,
    state_columns,
)

import polyopt
import polyopt_torch
from clipped_runs import MAX_NORM, in_two_groups, under_numpy, uneven_gradients
from polyopt_torch import Optimizer
from problems import SHAPES

every_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
pytestmark = pytest.mark.filterwarnings("error::polyopt.FallbackWarning")
SETTINGS = {"SGD": {"lr": 0.05, "momentum": 0.9}, "AdamW": {"lr": 0.05}, "NAdam": {"lr": 0.05}}
STEPS = uneven_gradients()


def pair(name, params, natives=None, arrange=in_two_groups, max_grad_norm=MAX_NORM, **arguments):
    """Return ours with its parameters, and the native class with its own."""
    natives, rule = natives or copies(params), getattr(polyopt, name)(**SETTINGS[name])
    ours = Optimizer(arrange(params), rule, max_grad_norm=max_grad_norm, **arguments)
    return ours, params, getattr(torch.optim, name)(arrange(natives), **SETTINGS[name]), natives


def step_both(ours, params, native, natives):
    """Give the native side the same gradients, dense and in its own type."""
    given = [param.grad for param in params]
    before = copy.deepcopy(given)
    for twin, grad in zip(natives, given, strict=True):
        twin.grad = None if grad is None else grad.to_dense().to(twin.dtype).clone()
    norm = clip_grad_norm_(natives, ours.max_grad_norm)
    native.step()
    ours.step()
    assert ours.grad_norm == pytest.approx(float(norm), rel=1e-6, nan_ok=True)
    torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)


def train_both(sides, steps=STEPS, sparse=False):
    for number, grads in enumerate(steps):
        give_gradients(sides[1], grads, number, sparse)
        step_both(*sides)
    return sides[0], sides[2]


@pytest.mark.parametrize("capturable", [False, True])
@every_engine
@pytest.mark.parametrize("name", SETTINGS)
def test_it_follows_the_native_class(name, engine, capturable):
    sides = pair(name, parameters(), engine=engine, capturable=capturable)
    for number, grads in enumerate(STEPS):
        give_gradients(sides[1], grads)
        sides[1][number % 4].grad = None
        step_both(*sides)
    assert sides[0].engines == (engine,)
    assert_close_runs(sides[0], sides[2], parameters())


def test_the_bits_are_those_under_numpy():
    params, rule = parameters(), polyopt.AdamW(lr=0.05)
    optimizer = Optimizer(in_two_groups(params), rule, max_grad_norm=MAX_NORM)
    for grads in STEPS:
        give_gradients(params, grads)
        optimizer.step()
    expected, norm = under_numpy(rule, STEPS)
    assert_same(params, list(map(torch.tensor, expected)))
    assert optimizer.grad_norm == norm


@every_engine
@pytest.mark.parametrize("max_norm", [MAX_NORM, math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_spreads_as_in_torch(value, max_norm, engine):
    sides = pair("SGD", parameters(), max_grad_norm=max_norm, engine=engine)
    give_gradients(sides[1], STEPS[0])
    sides[1][0].grad[1, 2] = value
    step_both(*sides)
    torch.testing.assert_close(sides[1], sides[3], rtol=1e-6, atol=0, equal_nan=True)


@every_engine
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_master_weights_is_clipped_in_float32(dtype, engine):
    params = parameters(dtype=dtype)
    start = [param.detach().float() for param in params]
    ours, native = train_both(
        pair("SGD", params, copies(start), master_weights=True, engine=engine)
    )
    found, natives = state_columns(ours), [p for g in native.param_groups for p in g["params"]]
    assert drift(found["master_param"], natives, start) < 1e-5
    assert drift(found["momentum_buffer"], state_columns(native)["momentum_buffer"]) < 1e-5


@every_engine
def test_complex_mixed_and_strided_tensors(engine):
    def made(values):
        a, b, c, d = values
        last = d.contiguous(memory_format=torch.channels_last)
        return [a.T.contiguous().T, torch.complex(b, b.T / 2), c.double(), last]

    start = made([each.detach() for each in parameters()])
    sides = pair("AdamW", copies(start), engine=engine)
    for grads in STEPS:
        for param, grad in zip(sides[1], made(map(torch.tensor, grads)), strict=True):
            param.grad = grad
        step_both(*sides)
    assert_close_runs(sides[0], sides[2], start)


def repeating(grad, number):
    """Return a sparse gradient in which one row comes twice."""
    rows = torch.tensor([number % 3, 3, number % 3])
    return torch.sparse_coo_tensor(rows[None], 2 * grad[:3], grad.shape, check_invariants=True)


@every_engine
@pytest.mark.parametrize("momentum", [0.0, 0.9], ids=["rows alone", "made dense"])
@pytest.mark.parametrize("twice", [False, True], ids=["", "listed twice"])
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_sparse_and_tied_gradients_count_once(twice, momentum, engine):
    params, natives, settings = parameters(), parameters(), {"lr": 0.05, "momentum": momentum}
    ours = Optimizer(
        params + params[:1] * twice, polyopt.SGD(**settings), max_grad_norm=MAX_NORM, engine=engine
    )
    native = torch.optim.SGD(natives + natives[:1] * twice, **settings, foreach=False)
    if twice:  # torch starts the momentum anew at each listing of the first step.
        native.state[natives[0]]["momentum_buffer"] = torch.zeros_like(natives[0])
    for number, grads in enumerate(STEPS):
        give_gradients(params, grads)
        for param in params[:2]:
            param.grad = repeating(param.grad, number)
        step_both(ours, params, native, natives)
    assert ours.engines == (engine,)
    assert drift(params, natives, parameters()) < 1e-5


@every_engine
def test_lazy_rows_follow_sparse_adam(engine):
    params, natives = parameters(), parameters()
    native = torch.optim.SparseAdam(natives, lr=0.05)
    rule = polyopt_torch.SparseAdam(parameters(), lr=0.05).rule
    groups = [{"params": params, "sparse": "lazy"}]
    ours = Optimizer(groups, rule, max_grad_norm=MAX_NORM, engine=engine)
    for number, grads in enumerate(STEPS):
        for each in (params, natives):
            give_gradients(each, grads, number, sparse=True)
        norm = torch.nn.utils.get_total_norm([each.grad.to_dense() for each in natives])
        for each in natives:
            each.grad *= min(1.0, MAX_NORM / (float(norm) + 1e-6))
        ours.step()
        native.step()
    assert_close_runs(ours, native, parameters())


def test_under_a_scaler_the_norm_is_that_of_the_unscaled_gradients():
    sides, scaler = pair("AdamW", parameters()), torch.amp.GradScaler("cpu", init_scale=1024.0)
    ours, _ = train_both(pair("AdamW", parameters()))
    for grads in STEPS:
        sides[0].zero_grad()
        loss = sum((p * torch.tensor(g)).sum() for p, g in zip(sides[1], grads, strict=True))
        scaler.scale(loss).backward()
        scaler.step(sides[0])
        scaler.update()
    assert_same_runs(sides[0], ours)
    assert sides[0].grad_norm == ours.grad_norm


def test_a_model_that_is_cast_gets_the_factor_in_its_new_type():
    sides = pair("SGD", parameters())
    for dtype, grads in zip([torch.float32, torch.float64] * 3, STEPS, strict=True):
        for param in (*sides[1], *sides[3]):
            param.grad, param.data = None, param.data.to(dtype)
        for entry in sides[2].state.values():
            entry["momentum_buffer"] = entry["momentum_buffer"].to(dtype)
        give_gradients(sides[1], grads)
        step_both(*sides)
    assert_close_runs(sides[0], sides[2], parameters())


def test_copies_keep_the_setting_and_state_dicts_do_not_show_it():
    ours, _ = train_both(pair("AdamW", parameters()))
    twin, saved = copy.deepcopy(ours), ours.state_dict()
    assert (twin.max_grad_norm, twin.grad_norm) == (MAX_NORM, ours.grad_norm)
    twin.max_grad_norm = None
    assert skeleton(twin.state_dict()) == skeleton(saved)
    ours.load_state_dict(twin.state_dict())
    assert ours.max_grad_norm == MAX_NORM


@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_group_cannot_have_a_limit_of_its_own(limit):
    with pytest.raises(ValueError, match="one norm over all groups"):
        Optimizer(
            [{"params": parameters(), "max_grad_norm": 1.0}], polyopt.SGD(), max_grad_norm=limit
        )


def test_a_drop_in_takes_it_as_an_attribute_unless_the_step_is_torchs():
    _, params, native, natives = pair("AdamW", parameters())
    ours = polyopt_torch.AdamW(in_two_groups(params), **SETTINGS["AdamW"])
    ours.max_grad_norm = MAX_NORM
    assert_close_runs(*train_both((ours, params, native, natives)), parameters())
    with pytest.raises(ValueError, match="differentiable"):
        polyopt_torch.AdamW(params, differentiable=True).max_grad_norm = 1.0


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.counts[function.__name__] += 1
        return function(*arguments, **(keywords or {}))


def test_a_device_keeps_the_factor_and_takes_no_operation_for_each_tensor():
    def operations(repeats):
        """Reading a value on the meta device raises."""
        params = [
            torch.ones(shape, device="meta", requires_grad=True) for shape in SHAPES * repeats
        ]
        optimizer = Optimizer(params, polyopt.AdamW(), max_grad_norm=1.0)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        with Operations() as seen:
            optimizer.step()
        return seen.counts

    assert operations(1) == operations(5)
    assert operations(1)["_foreach_mul.Tensor"] == operations(1)["_foreach_norm.Scalar"] == 1

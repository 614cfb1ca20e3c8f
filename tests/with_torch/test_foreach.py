"""The foreach engine: its results on the CPU, and its operations on the meta device."""

import dataclasses
import functools
import operator
import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import polyopt
import polyopt_torch
import problems
from polyopt.rules import BUILT_IN
from polyopt.runtime import buckets

SHAPES = [(12, 7), (8, 8), (12, 7), (4, 3, 2, 5), (8, 8), (7, 12)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cautious(polyopt.Rule):
    """A user's elementwise rule, with operations that torch has no list form of."""

    lr: float = 0.01

    def init(self, xp, param):
        return {"average": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        average = 0.9 * state["average"] + 0.1 * grad
        return param - self.lr / step * xp.where(average * grad > 0, average, 0.0), {
            "average": average
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class EveryListOperation(polyopt.Rule):
    lr: float = 0.01

    def init(self, xp, param):
        return {key: xp.ones_like(param) for key in ("a", "last", "b", "fixed")}

    def update(self, xp, param, grad, state, step):
        a = xp.tanh(grad * state["a"] + 0.5 * param) - 2 / (1 + xp.exp(-grad))
        b = 0.5 * state["b"] - 0.25 * xp.minimum(xp.maximum(a, -0.5), xp.log(2 + grad * grad))
        change = (1 - a) * xp.sign(b) + 0.5 ** xp.abs(b) - (1 + b * b) ** 0.3 + state["last"]
        return param - self.lr * change / 3, {"a": a, "last": grad, "b": b, "fixed": state["fixed"]}


RULES = [cls() for cls in BUILT_IN] + [
    polyopt.SGD(momentum=0.9, dampening=0.3, nesterov=True, weight_decay=0.1, maximize=True),
    polyopt.Adam(amsgrad=True, nesterov=True, weight_decay=0.1, post_decay=0.01),
    polyopt.RMSprop(centered=True, momentum=0.5),
    polyopt.Adafactor(beta1=0.9, keep_rms=True, weight_decay=0.1),
    polyopt.SAG(batches=3),
    problems.RowNormalized(),
    Cautious(),
    EveryListOperation(),
]


def train(rule, engine, dtype=torch.float64, **settings):
    params = [torch.tensor(each, dtype=dtype) for each in problems.weights(SHAPES, "float64")]
    params[3] = params[3].contiguous(memory_format=torch.channels_last)
    groups = [{"params": params[:3]}, {"params": params[3:]}]
    optimizer = polyopt_torch.Optimizer(groups, rule, engine=engine, **settings)
    for step, grads in enumerate(problems.gradients(8, SHAPES, "float64")):
        for at, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if (step, at) in [(2, 0), (3, 4)] else torch.tensor(grad, dtype=dtype)
        optimizer.set(lr=rule.lr * problems.rate_factor(step))
        optimizer.set(lr=rule.lr * problems.rate_factor(step + 1), group=1)
        optimizer.step()
    assert optimizer.engines == (engine,)
    state = optimizer.state_dict()["state"]
    return params, [torch.as_tensor(x) for at in sorted(state) for x in state[at].values()]


def assert_follows_fused(rule, tolerance, dtype=torch.float64, **settings):
    (found, state), (expected, kept) = (
        train(rule, engine, dtype, **settings) for engine in ("foreach", "fused")
    )
    start = [
        torch.tensor(each, dtype=dtype).double() for each in problems.weights(SHAPES, "float64")
    ]
    origins = start + [0 * each for each in kept]
    for one, other, origin in zip(found + state, expected + kept, origins, strict=True):
        arrays = ([x.double().numpy()] for x in (one, other, origin))
        assert problems.drift(*arrays) < tolerance


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.parametrize("bucket_bytes", [buckets.BUCKET_BYTES, 6000, 200])
@pytest.mark.slow(keep=2)
def test_every_rule_follows_the_fused_engine(rule, bucket_bytes, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucket_bytes)
    assert_follows_fused(rule, 1e-10)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomSums(polyopt.Rule):
    """Sums of products, in which values are used again, dropped and handed from state to state."""

    lr: float = 0.5
    seed: int = 0

    def init(self, xp, param):
        return {"a": 2 * param, "b": 1 - param}

    def update(self, xp, param, grad, state, step):
        draw, values = random.Random(self.seed), [param, grad, *state.values()]

        def term():
            x, y, k = draw.choice(values[-3:]), draw.choice(values), draw.choice([0.25, 1 / step])
            return draw.choice(
                [x, y, k * x, x * y, k * (x * y), y * (1 - k), x / (2 + y * y), k - x]
            )

        for _ in range(draw.randrange(1, 5)):
            total = draw.choice([operator.add, operator.sub])(term(), term())
            values.append(draw.choice([total, total, xp.tanh(total)]))
        a, b, new = draw.choice(values), draw.choice(values), draw.choice(values[-2:])
        return xp.tanh(param - self.lr * new), {"a": draw.choice([a, xp.tanh(a)]), "b": xp.tanh(b)}


@pytest.mark.parametrize("seed", range(40))
def test_working_in_place_never_spoils_a_value_that_is_still_needed(seed):
    (found, state), (expected, kept) = (
        train(RandomSums(seed=seed), e) for e in ("foreach", "eager")
    )
    torch.testing.assert_close(found + state, expected + kept, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rule", [polyopt.AdamW(lr=0.05), polyopt.Lamb(lr=0.05)], ids=str)
@pytest.mark.parametrize("master_weights", [False, True])
def test_half_precision_is_computed_in_float32(rule, dtype, master_weights):
    assert_follows_fused(rule, 1e-5, dtype, master_weights=master_weights)


def test_a_nan_gradient_reaches_a_parameter_through_its_sign():
    param = torch.zeros(3)
    param.grad = torch.tensor([-torch.inf, torch.nan, 0.0])
    polyopt_torch.Optimizer([param], polyopt.Lion(lr=1.0), engine="foreach").step()
    torch.testing.assert_close(param, torch.tensor([1, torch.nan, 0]), equal_nan=True)


def test_a_parameter_may_be_its_own_gradient_or_complex():
    results = []
    for engine in ("foreach", "fused"):
        params = [torch.tensor([1.0, -2.0]), torch.tensor([1 + 2j, 3 - 1j])]
        params[0].grad, params[1].grad = params[0].detach(), torch.tensor([1j, -1 + 0j])
        optimizer = polyopt_torch.Optimizer(
            params, polyopt.AdamW(lr=0.1, weight_decay=1), engine=engine
        )
        optimizer.step()
        results.append([params, optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)


class Watch(TorchDispatchMode):
    """Counts the operations on lists or on the meta device, and the bytes that they allocate."""

    def __init__(self):
        super().__init__()
        self.calls, self.alive, self.peak = 0, 0, 0

    def _free(self, size):
        self.alive -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        given = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        self.calls += "foreach" in str(func) or any(each.is_meta for each in given + made)
        if not (func.is_view or func._schema.is_mutable):
            for each in made:
                self.alive += each.nbytes
                weakref.finalize(each, self._free, each.nbytes)
        self.peak = max(self.peak, self.alive)
        return result


def watched(make, count, shape=(8, 8), dtype=torch.float32, device="meta"):
    params = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(count)]
    optimizer = make(params)
    for _ in range(2):
        for param in params:
            param.grad = torch.ones_like(param)
        with Watch() as watch:
            optimizer.step()
    return watch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad")),
        *((name, {}) for name in ("Adadelta", "RMSprop", "Rprop", "ASGD")),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"amsgrad": True, "maximize": True}),
        ("RMSprop", {"momentum": 0.9, "centered": True, "weight_decay": 0.1}),
    ],
    ids=str,
)
@pytest.mark.slow(keep=3)
def test_a_drop_in_issues_about_as_few_operations_as_the_native_class(name, arguments, dtype):
    def calls(module, device="meta"):
        make = functools.partial(getattr(module, name), foreach=True, **arguments)
        return watched(make, 20, dtype=dtype, device=device).calls

    # The native ASGD reads its scalar state, which on the meta device has no value.
    assert 0 < calls(polyopt_torch) <= 1.5 * calls(torch.optim, "cpu" if name == "ASGD" else "meta")


@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "RAdam", "Adagrad"])
def test_counts_and_lrs_that_differ_take_no_more_operations_for_more_tensors(name):
    def uneven(params):
        groups = [{"params": [each], "lr": 0.1 / (1 + at)} for at, each in enumerate(params)]
        optimizer = getattr(polyopt_torch, name)(groups)
        for param in params:
            param.grad = torch.ones_like(param)
            optimizer.step()
        return optimizer

    # torch's list form of x + a * y takes one number, so a sum with several takes two calls.
    sums = {"SGD": 1, "NAdam": 1}.get(name, 0)
    even = watched(getattr(polyopt_torch, name), 9).calls
    assert watched(uneven, 9).calls == watched(uneven, 18).calls == even + sums


@pytest.mark.parametrize(
    ("rule", "device"),
    [
        *((rule, "meta") for rule in (Cautious(), polyopt.Lamb(), polyopt.Muon())),
        (EveryListOperation(), "cpu"),  # On meta, torch works out each list's shapes in Python.
    ],
)
@pytest.mark.slow(keep=2)
def test_more_tensors_take_no_more_operations(rule, device):
    def make(params):
        return polyopt_torch.Optimizer(params, rule, engine="foreach")

    few, many = (watched(make, count, device=device).calls for count in (10, 1000))
    assert 0 < many == few


@pytest.mark.parametrize(
    ("rule", "count", "shape"),
    [
        *((rule, 60, (2048, 2048)) for rule in (polyopt.AdamW(), Cautious(), polyopt.Lamb())),
        *((rule, 1, (3, 20000, 4000)) for rule in (polyopt.AdamW(), polyopt.Lion(), Cautious())),
        (polyopt.Muon(), 60, (2048, 2048)),
    ],
)
def test_temporary_memory_stays_within_a_bucket(rule, count, shape):
    peak = watched(lambda params: polyopt_torch.Optimizer(params, rule), count, shape).peak
    assert 0 < peak <= buckets.BUCKET_BYTES

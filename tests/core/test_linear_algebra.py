"""Rules with linear algebra beyond products, and the kernels between them."""

import numpy as np
import pytest

import polyopt
from galore import GaLore
from polyopt.compiler.graph import print_update
from polyopt.compiler.products import split_at_products
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.testing import check_rule
from problems import DECOMPOSING, Whitened, drift, gradients, weights
from random_rules import Polar, Solving

SHAPES = [(6, 6), (6, 6), (5, 4), (5, 4), (4, 5)]
RULES = [
    Whitened(),
    Polar(),
    Solving(),
    polyopt.SOAP(precondition_frequency=3),
    polyopt.Shampoo(lr=0.1, momentum=0.5, eps=0.1, precondition_frequency=2),
    polyopt.Shampoo(lr=0.1, eps=0.1, max_precondition_dim=4),
]


def train(rule, engine, shapes, lay=np.asarray):
    params = list(map(lay, weights(shapes, "float64")))
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    for step, grads in enumerate(gradients(8, shapes, "float64", smallest=0.5)):
        optimizer.set(lr=rule.lr / (1 + step))
        optimizer.step([None if (at, step) == (1, 2) else x for at, x in enumerate(grads)])
    assert optimizer.engines == (engine,)
    return params + [array for state in optimizer.state for array in state.values()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lay", [np.asarray, np.transpose], ids=["plain", "transposed"])
@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_every_engine_follows_the_rule_as_written(rule, engine, lay):
    shapes = SHAPES + [(3, 4, 5), (1, 6), (7,), (), (0, 3)] * isinstance(rule, DECOMPOSING)
    strided = lambda x: lay(np.array(lay(x), order="C"))  # noqa: E731
    found, expected = train(rule, engine, shapes, strided), train(rule, "eager", shapes)
    assert all(drift([x], [y]) < 1e-10 for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize("shape", [(8, 8), (8, 5)])
def test_adams_arithmetic_between_soaps_products_is_a_kernel(shape):
    rule, spec = polyopt.SOAP(), Spec(shape, "float32")
    traced = trace(Update(rule, 2), spec, "float32", state_layout(rule, spec).arrays)
    stages = split_at_products(traced.program, False)
    assert [each.uses({"sqrt"}) for each in stages.kernels] == [False, True, False]
    assert not stages.framework.uses({"sqrt", "divide"})


@pytest.mark.parametrize("cls", DECOMPOSING, ids=lambda cls: cls.name)
def test_a_gradient_that_is_not_finite_spoils_its_own_tensor_and_raises_nothing(cls):
    params = weights(SHAPES[:2])
    optimizer = polyopt.Optimizer(params, cls())
    for grads in gradients(2, SHAPES[:2]):
        grads[0][1, 1] = np.inf
        optimizer.step(grads)
    assert np.isnan(params[0]).all()
    assert np.isfinite(params[1]).all()


@pytest.mark.parametrize("rule", [polyopt.SOAP(lr=0.05), polyopt.Shampoo()], ids=lambda x: x.name)
def test_in_float32_a_preconditioner_beats_adam_on_a_turned_bowl(rule):
    """The matrix is far from square, so most of one basis is arbitrary."""
    random = np.random.default_rng(0)
    turn = np.linalg.qr(random.normal(size=(24, 24)))[0]
    curvature = (turn * np.logspace(-3, 1, 24) @ turn.T).astype(np.float32)

    def loss(rule):
        (param,) = weights([(24, 5)])
        optimizer = polyopt.Optimizer([param], rule)
        for step in range(150):
            optimizer.set(lr=rule.lr * (1 - step / 150))
            optimizer.step([curvature @ param])
        return np.sum(param * (curvature @ param))

    assert loss(rule) < 0.5 * min(loss(polyopt.Adam(lr=lr)) for lr in (0.01, 0.05, 0.2))


def test_soaps_bases_stay_float32_beside_compact_moments():
    optimizer = polyopt.Optimizer(weights([(64, 64)]), polyopt.SOAP(), state_dtype="bfloat16")
    optimizer.step(weights([(64, 64)]))
    compact = {key for key, x in optimizer.state[0].items() if x.dtype != np.float32}
    assert compact == {"first_moment", "second_moment"}


def test_a_graph_refuses_a_decomposition():
    spec = Spec((4, 4), "float32")
    with pytest.raises(TypeError, match=r"Whitened cannot run in a compiled graph.*eigh"):
        print_update(Whitened(), spec, state_layout(Whitened(), spec).arrays)


def test_a_graph_refuses_what_could_stop_it_or_would_be_wasted():
    spec, rule = Spec((4, 4), "float32"), GaLore(rank=2)
    with pytest.raises(TypeError, match=r"Solving cannot run in a compiled graph.*solve"):
        print_update(Solving(), spec, {})
    with pytest.raises(
        TypeError, match=r"GaLore cannot run in a compiled graph.*svd at every step"
    ):
        print_update(rule, spec, state_layout(rule, spec).arrays)


def test_check_rule_asks_no_graph_of_a_rule_that_sorts():
    class Ranked(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param - self.lr * xp.astype(xp.argsort(xp.argsort(grad)), param.dtype), {}

    check_rule(Ranked(lr=0.01), frameworks=(), steps=3)

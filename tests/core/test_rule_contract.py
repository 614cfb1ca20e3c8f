"""What a rule's author and its user are promised."""

import dataclasses
import functools
import inspect
import json
import math
import re
from typing import Annotated, Literal

import array_api_strict
import numpy as np
import pytest

import polyopt
from polyopt.model.layout import first_shared
from polyopt.model.shared_state import with_shared
from polyopt.options import Range
from polyopt.rule import from_record, to_record, with_options
from polyopt.rules import BUILT_IN

ENGINES = ["fused", "eager"]
each_rule = pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Custom(polyopt.Rule):
    lr: float = 0.1
    period: int = 3
    mode: Literal["fast", "slow"] = "fast"
    limit: Annotated[float | None, Range(0, 1)] = None
    weights: tuple[float, ...] = (1.0,)


@pytest.mark.parametrize(
    ("cls", "option", "value", "accepted"),
    [
        (polyopt.SGD, "lr", -0.1, "a number in [0, inf)"),
        (polyopt.SGD, "lr", math.nan, "a number in [0, inf)"),
        (polyopt.SGD, "lr", math.inf, "a number in [0, inf)"),
        (polyopt.SGD, "lr", "0.1", "a number in [0, inf)"),
        (polyopt.SGD, "lr", True, "a number in [0, inf)"),
        (polyopt.SGD, "lr", None, "a number in [0, inf)"),
        (polyopt.SGD, "dampening", 1.5, "a number in [0, 1]"),
        (polyopt.SGD, "nesterov", "yes", "True or False"),
        (polyopt.Adam, "betas", (0.9, 1), "(a number in [0, 1), a number in [0, 1))"),
        (polyopt.Adam, "betas", (math.nan, 0.9), "(a number in [0, 1), a number in [0, 1))"),
        (polyopt.Adam, "betas", 0.9, "(a number in [0, 1), a number in [0, 1))"),
        (polyopt.Adam, "betas", (0.9,), "(a number in [0, 1), a number in [0, 1))"),
        (Custom, "lr", -1, "a number in [0, inf)"),
        (Custom, "period", 2.5, "an integer"),
        (Custom, "mode", "quick", "one of 'fast', 'slow'"),
        (Custom, "limit", 2, "a number or None in [0, 1)"),
    ],
)
def test_a_bad_option_is_named_with_its_range(cls, option, value, accepted):
    message = re.escape(f"{cls.name}: {option} must be {accepted}, not {value!r}.")
    with pytest.raises(ValueError, match=message):
        cls(**{option: value})
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(cls(), **{option: value})
    with pytest.raises(ValueError, match=message):
        polyopt.Optimizer([np.ones(2)], cls()).set(**{option: value})
    with pytest.raises(ValueError, match=message):
        polyopt.Optimizer([{"params": [np.ones(2)], option: value}], cls())


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"'weight_decai'. Did you mean 'weight_decay', .*\[0, inf"):
        polyopt.AdamW(weight_decai=0.1)


@each_rule
def test_no_built_in_option_accepts_nan(cls):
    for field in dataclasses.fields(cls):
        with pytest.raises(ValueError, match=f"{field.name} must be"):
            cls(**{field.name: math.nan})


def test_options_become_plain_hashable_values():
    rule = polyopt.Adam(lr=np.float32(0.5), betas=[0, np.float64(0.25)])
    assert {rule} == {polyopt.Adam(lr=0.5, betas=(0.0, 0.25))}
    assert {type(value) for value in (rule.lr, *rule.betas)} == {float}


def test_a_rule_shows_its_options_in_its_signature():
    assert inspect.signature(polyopt.AdamW).parameters["weight_decay"].default == 0.01


def test_options_without_the_decorator_are_refused():
    class Undecorated(polyopt.Rule):
        beta: float = 0.9

    with pytest.raises(TypeError, match="not a dataclass"):
        Undecorated()


def test_a_new_lr_drops_what_was_cached_from_the_old():
    class Cached(polyopt.Rule):
        @functools.cached_property
        def doubled(self):
            return 2 * self.lr

    rule = Cached(lr=1)
    assert rule.doubled == 2
    assert with_options(rule, {"lr": 3.0}).doubled == 6


@pytest.mark.parametrize(
    "rule",
    [*(cls(lr=0.1 + 0.2) for cls in BUILT_IN), Custom(mode="slow", limit=0.5, weights=(1, 2))],
    ids=lambda rule: rule.name,
)
def test_a_rule_survives_json(rule):
    assert from_record(json.loads(json.dumps(to_record(rule))), [*BUILT_IN, Custom]) == rule


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Unknown"}, "'Unknown', which is not built in"),
        ({"version": 99}, "version 99"),
        ({"options": {"lr": -1}}, "lr must be"),
        ({"options": {"cls": 1}}, "no option 'cls'"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(change, message):
    with pytest.raises(polyopt.CheckpointError, match=message):
        from_record(to_record(polyopt.SGD()) | change, BUILT_IN)


def test_an_option_missing_from_a_record_takes_its_default():
    record = to_record(polyopt.SGD()) | {"options": {"lr": 0.5}}
    assert from_record(record, BUILT_IN) == polyopt.SGD(lr=0.5)


def subtract_in_place(xp, param, grad, state):
    param -= grad
    return param, state


def scale_gradient_in_place(xp, param, grad, state):
    grad *= 2
    return param - grad, state


def assign_to_state(xp, param, grad, state):
    state["m"][...] = grad
    return param, state


VIOLATIONS = {
    "no state": (lambda xp, p, g, s: p - g, TypeError, r"must return \(new parameter, state"),
    "missing key": (lambda xp, p, g, s: (p - g, {}), ValueError, "keys that init made.*'m'"),
    "extra key": (lambda xp, p, g, s: (p - g, s | {"v": g}), ValueError, "but returned.*'v'"),
    "state shape": (
        lambda xp, p, g, s: (p - g, s | {"m": xp.sum(g, axis=0)}),
        ValueError,
        r"state 'm' as float32 of shape \(2, 3\), but returned float32 of shape \(3,\)",
    ),
    "parameter shape": (
        lambda xp, p, g, s: (p.mT, s),
        ValueError,
        r"the parameter as float32 of shape \(2, 3\), but returned float32 of shape \(3, 2\)",
    ),
    "dtype": (
        lambda xp, p, g, s: (xp.astype(p - g, xp.float64), s),
        ValueError,
        "the parameter as float32 .* but returned float64",
    ),
    "number for an array": (lambda xp, p, g, s: (p - g, s | {"m": 0.0}), ValueError, "no array"),
    "array for a number": (
        lambda xp, p, g, s: (p - g, s | {"k": xp.sum(g)}),
        TypeError,
        "'k' began as a Python float",
    ),
    "outside the subset": (lambda xp, p, g, s: (xp.cos(p), s), AttributeError, "'cos' is outside"),
    "outside linalg": (
        lambda xp, p, g, s: (xp.linalg.pinv(p), s),
        AttributeError,
        "'pinv' is outside",
    ),
    "in-place parameter": (subtract_in_place, TypeError, "must not change .* in place"),
    "in-place gradient": (scale_gradient_in_place, TypeError, "must not change .* in place"),
    "in-place state": (assign_to_state, TypeError, "must not change .* in place"),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("failing_step", [1, 2])
@pytest.mark.parametrize("violation", VIOLATIONS)
def test_a_broken_contract_raises_and_changes_nothing(violation, failing_step, engine):
    update, error, message = VIOLATIONS[violation]

    class Broken(polyopt.Rule):
        def init(self, xp, param):
            return {"m": xp.zeros_like(param), "k": 1.0}

        def update(self, xp, param, grad, state, step):
            if step == failing_step:
                return update(xp, param, grad, state)
            return param - grad, {"m": grad, "k": 2.0}

    params = [np.ones((2, 3), np.float32) for _ in range(2)]
    grads = [np.full((2, 3), 0.5, np.float32) for _ in params]
    groups = [{"params": params[:1], "rule": polyopt.Adam()}, {"params": params[1:]}]
    optimizer = polyopt.Optimizer(groups, Broken(), engine=engine)
    for _ in range(failing_step - 1):
        optimizer.step(grads)
    before = repr((params, grads, optimizer.state, optimizer.steps))
    with pytest.raises(error, match=message):
        optimizer.step(grads)
    assert repr((params, grads, optimizer.state, optimizer.steps)) == before


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("first_state", "message"),
    [
        (lambda xp, param: [param], "must return a dict"),
        (lambda xp, param: {"mask": param > 0}, "'mask' must be a float32 or float64 array"),
    ],
)
def test_a_bad_first_state_is_refused(first_state, message, engine):
    class Broken(polyopt.SGD):
        def init(self, xp, param):
            return first_state(xp, param)

    with pytest.raises(TypeError, match=message):
        polyopt.Optimizer([np.ones(2)], Broken(), engine=engine).step([np.ones(2)])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rule_may_change_its_own_values_in_place(engine):
    class Accumulating(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            total = alias = xp.asarray(grad, copy=True)
            total += 1
            total *= 2
            return param - alias, {}

    param, grad = np.zeros(2), np.array([1.0, 2.0])
    polyopt.Optimizer([param], Accumulating(), engine=engine).step([grad])
    assert (param.tolist(), grad.tolist()) == ([-4, -6], [1, 2])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rule_may_return_views_of_its_inputs(engine):
    class Swap(polyopt.Rule):
        def init(self, xp, param):
            return {"other": xp.ones_like(param)}

        def update(self, xp, param, grad, state, step):
            return xp.reshape(state["other"], param.shape), {"other": param.T.T}

    param = np.zeros((2, 3))
    optimizer = polyopt.Optimizer([param], Swap(), engine=engine)
    optimizer.step([np.ones((2, 3))])
    assert (param == 1).all()
    assert (optimizer.state[0]["other"] == 0).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_scalar_functions_and_any_accept_reduced_arrays(engine):
    class Guarded(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return polyopt.scalar.where(xp.any(grad), polyopt.scalar.sqrt(param), param), {}

    param = np.full(2, 9.0)
    polyopt.Optimizer([param], Guarded(), engine=engine).step([np.array([0, 1e-300])])
    assert param.tolist() == [3, 3]


@each_rule
@pytest.mark.filterwarnings("ignore::polyopt.FallbackWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_built_in_rules_run_unchanged_on_the_strict_library(cls, dtype):
    xp, rule = array_api_strict, cls()
    start, *grads = np.random.default_rng(0).normal(size=(8, 5, 7)).astype(dtype)
    direct, stepped, plain = (
        xp.asarray(start, copy=True),
        xp.asarray(start, copy=True),
        start.copy(),
    )
    state = rule.init(xp, direct)
    shared = first_shared(rule)
    strict_optimizer = polyopt.Optimizer([stepped], rule, engine="eager")
    plain_optimizer = polyopt.Optimizer([plain], rule)
    for step, grad in enumerate(grads, 1):
        (state,) = with_shared(rule, xp, [direct], [xp.asarray(grad)], [state | shared], step)
        shared = {key: state[key] for key in shared}
        direct, state = rule.update(xp, direct, xp.asarray(grad), state, step)
        strict_optimizer.step([xp.asarray(grad)])
        plain_optimizer.step([grad])

    assert direct.dtype == getattr(xp, dtype)
    np.testing.assert_array_equal(np.from_dlpack(stepped), np.from_dlpack(direct))
    # Sums differ in their order alone, so the gap is rounding of the weights.
    rounding = 16 * np.finfo(dtype).eps
    assert np.abs(plain - start).max() > 10 * rounding
    np.testing.assert_allclose(plain, np.from_dlpack(direct), rtol=rounding, atol=rounding)


def test_scalar_state_advances_for_a_parameter_without_elements():
    params = [np.ones((0, 3)), np.ones((2, 3))]
    optimizer = polyopt.Optimizer(params, polyopt.NAdam())
    for _ in range(3):
        optimizer.step([np.ones_like(param) for param in params])
    empty, full = (state["momentum_product"] for state in optimizer.state)
    assert empty == full < 0.1


@each_rule
def test_create_finds_a_rule_however_its_name_is_written(cls):
    for name in (cls.name, cls.name.lower(), cls.name.upper().replace("FREE", "_free-")):
        assert polyopt.create(name, lr=0.5) == cls(lr=0.5)


def test_create_takes_a_configuration_files_lists_and_says_what_is_wrong():
    assert polyopt.create("adamw", betas=[0.5, 0.6]) == polyopt.AdamW(betas=(0.5, 0.6))
    with pytest.raises(ValueError, match="Did you mean 'Prodigy'"):
        polyopt.create("prodgy")
    with pytest.raises(ValueError, match="lr must be a number"):
        polyopt.create("sgd", lr="1e-3")


def test_state_may_be_a_view_into_the_parameter_that_the_step_overwrites():
    class KeepsLast(polyopt.Rule):
        def init(self, xp, param):
            return {"last": xp.zeros((), dtype=param.dtype)}

        def update(self, xp, param, grad, state, step):
            return param - grad, {"last": param[-1, ...]}

    optimizer = polyopt.Optimizer([np.array([1.0, 5.0])], KeepsLast(), engine="eager")
    optimizer.step([np.ones(2)])
    assert optimizer.state[0]["last"] == 5

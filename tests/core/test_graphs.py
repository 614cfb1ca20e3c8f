"""Printed updates, run on NumPy in place of a graph compiler."""

import dataclasses
import inspect
import math
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import polyopt
from polyopt.compiler.graph import MASTER, print_update
from polyopt.compiler.python import OPERATIONS
from polyopt.model.arrays import Spec
from polyopt.model.layout import NUMPY, first_state
from problems import IN_GRAPHS, RowNormalized, drift, gradients, rate_factor, weights

NUMPY_OPERATIONS = (
    {name: getattr(np, name, None) for name in OPERATIONS}
    | {
        f"reduce_{name}": lambda x, axes, keep, name=name: getattr(np, name)(x, axes, keepdims=keep)
        for name in ("sum", "mean", "max", "min")
    }
    | {"pow": np.power, "permute_dims": np.transpose, "astype": lambda x, dtype: x.astype(dtype)}
    | {"slice": lambda x, at, shape: x[tuple(map(slice, at, np.add(at, shape)))]}
    | {"concat": np.concatenate, "atan2": np.arctan2, "bitwise_right_shift": np.right_shift}
    | {"svd": np.linalg.svd, "pick": lambda parts, at: parts[at]}
    | {"boolean": np.bool_, "bfloat16": ml_dtypes.bfloat16}
)
RULES = [cls() for cls in IN_GRAPHS] + [
    polyopt.SGD(momentum=0.9, dampening=0.3, nesterov=True, weight_decay=0.1),
    polyopt.Adam(amsgrad=True, betas=(0.0, 0.99999)),
    polyopt.Adafactor(beta1=0.9, keep_rms=True, warmup_init=True, lr=1.0, weight_decay=0.1),
    polyopt.AdEMAMix(beta3_warmup=10, alpha_warmup=10),
    polyopt.ASGD(t0=5),
    polyopt.SAG(batches=3),
    polyopt.ScheduleFreeAdamW(warmup_steps=5, r=1.0),
    RowNormalized(),
]


def spec(array):
    return Spec(array.shape, array.dtype.name)


def run_printed(rule, param, grads, transposed=False):
    arrays, scalars = first_state(rule, NUMPY, param)
    state = {key: np.array(value, param.dtype) for key, value in (arrays | scalars).items()}

    def turn(array):
        return array.T if transposed and array.shape in (shape, shape[::-1]) else array

    shape = param.shape
    specs = {key: spec(turn(value)) for key, value in state.items()}
    graph = print_update(rule, spec(turn(param)), specs, transposed=transposed)
    update, numbers = graph.function(NUMPY_OPERATIONS), np.array(graph.numbers, graph.dtype)
    param, values = turn(param), [turn(value) for value in state.values()]
    for at, grad in enumerate(grads):
        step, lr = np.array([at + 1, rule.lr * rate_factor(at) if at else rule.lr], graph.dtype)
        with np.errstate(all="ignore"):
            param, *values = update(param, turn(grad), step, (lr,), numbers, values)
    assert [spec(np.asarray(value)) for value in values] == list(specs.values())
    return turn(param), dict(zip(state, map(turn, values), strict=True))


def run_fused(rule, param, grads):
    param = param.copy()
    optimizer = polyopt.Optimizer([param], rule, engine="fused")
    for at, grad in enumerate(grads):
        optimizer.set(lr=rule.lr * rate_factor(at) if at else rule.lr)
        optimizer.step([grad])
    return param, optimizer.state[0]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.parametrize(
    ("shape", "transposed"), [((12, 7), True), ((8, 8), True), ((4, 3, 2, 5), False), ((), False)]
)
def test_a_printed_rule_follows_the_fused_engine(rule, shape, transposed):
    shape = shape or ((1, 1) if "Muon" in rule.name else ())
    (start,) = weights([shape], "float64")
    grads = [grad for (grad,) in gradients(20, [shape], "float64")]
    found, state = run_printed(rule, start, grads, transposed)
    expected, expected_state = run_fused(rule, start, grads)
    assert drift([found], [expected], [start]) < 1e-10
    for key, value in expected_state.items():
        assert drift([state[key]], [value]) < 1e-10, key


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_float32_update_needs_no_float64(rule):
    param = np.ones((3, 4), np.float32)
    arrays, scalars = first_state(rule, NUMPY, param)
    state = {key: Spec(np.shape(value), "float32") for key, value in (arrays | scalars).items()}
    graph = print_update(rule, spec(param), state)
    assert graph.dtype == "float32"
    assert "float64" not in graph.source


def test_bias_correction_keeps_its_digits_in_float32():
    # Worked out plainly in float32, 1 - 0.99999 is wrong by a thousandth.
    rule, start = polyopt.Adam(betas=(0.9, 0.99999)), np.zeros((5, 3), np.float32)
    grads = [grad for (grad,) in gradients(3, [start.shape])]
    assert drift([run_printed(rule, start, grads)[0]], [run_fused(rule, start, grads)[0]]) < 1e-6


def test_other_option_values_need_only_new_numbers():
    param = Spec((3, 4), "float32")
    state = {"first_moment": param, "second_moment": param}
    one, other = (
        print_update(polyopt.AdamW(betas=(beta, 0.99), eps=beta, weight_decay=beta), param, state)
        for beta in (0.8, 0.9)
    )
    assert one.source == other.source
    assert one.numbers != other.numbers
    functions = [one.function(NUMPY_OPERATIONS, name) for name in ("prologue", "apply", "update")]
    assert "".join(map(inspect.getsource, functions)) == one.source


def test_any_option_can_arrive_as_a_tensor():
    (param,), ((grad,),) = weights([(5, 3)], "float64"), gradients(1, [(5, 3)], "float64")
    state = dict.fromkeys(["first_moment", "second_moment"], spec(param))
    changing = ("betas.1", "weight_decay")
    with pytest.raises(TypeError, match="weight_decay"):
        print_update(polyopt.AdamW(), spec(param), state, changing=changing)
    graph = print_update(polyopt.AdamW(), spec(param), state, changing=changing, nonzero=changing)
    found, _, second = graph.function(NUMPY_OPERATIONS)(
        param, grad, np.float64(1), np.array([0.5, 3.0]), np.array(graph.numbers), [0 * param] * 2
    )
    expected, kept = run_fused(polyopt.AdamW(betas=(0.9, 0.5), weight_decay=3.0), param, [grad])
    assert drift([found], [expected], [param]) < 1e-12
    assert drift([second], [kept["second_moment"]]) < 1e-12


def test_master_weights_keep_small_steps_and_follow_a_reloaded_parameter():
    param, master = np.array([1, 5], np.float16), np.array([1.0002, 1.0002], np.float32)
    graph = print_update(polyopt.SGD(), spec(param), {MASTER: spec(master)})
    one, numbers = np.ones(2, np.float32), np.array(graph.numbers, np.float32)
    param, master = graph.function(NUMPY_OPERATIONS)(
        param, one.astype(np.float16), one[0], one * np.float32(1e-4), numbers, [master]
    )
    np.testing.assert_allclose(master, [1.0001, 4.9999], rtol=2e-7)
    assert (param.dtype, param.tolist()) == (np.float16, [1, 5])


@pytest.mark.parametrize(
    "factor",
    [
        lambda step: 1.0 if step > 3 else 0.5,
        lambda step: 1 / math.sqrt(step),
        lambda step: min(step, 3),
        lambda step: [1.0, 0.5][step % 2],
    ],
)
def test_python_on_the_step_is_refused_with_its_line(factor):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Branching(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param - factor(step) * grad, state

    with pytest.raises(TypeError, match=rf"test_graphs.py, line {factor.__code__.co_firstlineno} "):
        print_update(Branching(), Spec((3,), "float32"), {})


def test_the_sources_that_a_killed_process_left_are_removed_by_the_next(tmp_path):
    code = "import os; from polyopt.compiler.graph import define; define('x = 1', {})"
    for ending, left in (("; os._exit(0)", 1), ("", 0)):
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", code + ending], env=environment, check=True)
        assert len(list(tmp_path.iterdir())) == left

"""`polyopt_optax.transform` under jit, inside optax's wrappers, and in less memory."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_runs import STEPS, assert_close, assert_same_state, lr_schedule, reference, run, stepper

import polyopt
import problems
from polyopt import functional, schedules
from polyopt.rules import BUILT_IN
from polyopt_optax import eval_params, transform

SHAPES = [(5, 4), (6, 6)]
START = problems.weights(SHAPES)
GRADS = problems.gradients(STEPS, SHAPES, smallest=0.1)
ADAMW = polyopt.AdamW(lr=0.05)
RULES = [*(cls() for cls in BUILT_IN), problems.RowNormalized(), problems.GloballyNormalized()]


def name_of(value):
    return getattr(value, "name", None)


def on_device(tree, dtype=None):
    return jax.tree.map(lambda x: jnp.array(x, dtype), tree)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


@pytest.mark.parametrize("rule", RULES, ids=name_of)
@pytest.mark.slow(keep=6)
def test_a_rule_compiles_once_and_takes_the_steps_of_the_optimizer(rule):
    rule = dataclasses.replace(rule, eps=0.1) if isinstance(rule, polyopt.Shampoo) else rule
    with jax.enable_x64():
        start, steps = (jax.tree.map(np.float64, each) for each in (START, GRADS))
        optimizer = transform(rule, lr_schedule(rule), max_grad_norm=2.0, layouts="torch")
        optimizer = optax.chain(optimizer)
        params = on_device(start)
        step, state = stepper(optimizer, donate_argnums=(0, 1)), optimizer.init(params)
        for grads in steps:
            params, state = step(params, state, on_device(grads))
        assert step._cache_size() == 1
    expected, states = reference(rule, start, steps, max_grad_norm=2.0)
    # The schedule's count is an int32, so it computes in float32.
    assert_close(params, expected, start, 1e-5)
    for at, expected_state in enumerate(states):
        assert_same_state(state[0].param_states[str(at)].values, dict(expected_state), 1e-5)


@pytest.mark.parametrize("rule", RULES, ids=name_of)
@pytest.mark.slow(keep=6)
def test_the_state_keeps_its_types_as_a_carry_must(rule):
    params = [jnp.ones((4, 3), jnp.bfloat16), jnp.ones((4, 3))]
    optimizer = transform(rule, lr_schedule(rule), 1.0, master_weights=True, layouts="flax")
    state = jax.eval_shape(optimizer.init, params)
    assert types(jax.eval_shape(optimizer.update, params, state, params)[1]) == types(state)


def test_adafactor_compiles_once():
    optimizer, params = transform(polyopt.Adafactor(), layouts="torch"), on_device(START[0])
    step, state = stepper(optimizer), optimizer.init(params)
    for grads in GRADS[:3]:
        params, state = step(params, state, on_device(grads[0]))
    assert step._cache_size() == 1


@pytest.mark.parametrize("period", [7, 41, 49])
def test_a_remainder_of_the_step_is_exact(period):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Periodic(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param + (step % period + 100 * (step // period)) * grad, {}

    def change(taken):
        state = functional.State(taken, {})
        return functional.update(Periodic(), jnp.zeros(()), jnp.ones(()), state)[0]

    steps = np.arange(1, 10_000)
    found = jax.jit(jax.vmap(change))(steps - 1)
    np.testing.assert_array_equal(found, steps % period + 100 * (steps // period))


def test_a_scan_carries_the_state():
    optimizer, params = transform(ADAMW, lr_schedule(ADAMW)), on_device(START)
    step, stacked = stepper(optimizer), [np.stack(each) for each in zip(*GRADS, strict=True)]
    carry = params, optimizer.init(params)
    (params, state), _ = jax.lax.scan(lambda carry, x: (step(*carry, x), None), carry, stacked)
    assert_close(params, reference(ADAMW, START, GRADS)[0], START)
    assert state.count == STEPS


def test_state_that_starts_as_one_array_can_be_donated():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Twice(polyopt.Adam):
        def init(self, xp, param):
            return dict.fromkeys(("first_moment", "second_moment"), xp.zeros_like(param))

    optimizer, params = transform(Twice()), on_device(START)
    stepper(optimizer, donate_argnums=(0, 1))(params, optimizer.init(params), GRADS[0])


@pytest.mark.parametrize("cls", [polyopt.Rprop, polyopt.ASGD])
def test_state_starts_from_the_first_learning_rate(cls):
    optimizer = transform(cls(lr=7.0), lambda count: 0.02 + 0 * count)
    expected, _ = reference(cls(lr=0.02), START, GRADS[:1], scheduled=False)
    params, _ = stepper(optimizer)(START, jax.jit(optimizer.init)(START), GRADS[0])
    assert_close(params, expected, START)


@pytest.mark.parametrize(
    ("learning_rate", "expected"),
    [
        (None, [2, 2, 2]),
        (0.5, [0.5, 0.5, 0.5]),
        (np.float32(0.5), [0.5, 0.5, 0.5]),
        (optax.linear_schedule(1, 0, 4), [1, 0.75, 0.5]),
        (schedules.Warmup(length=4), [0, 0.5, 1]),
    ],
)
def test_the_first_step_reads_position_zero(learning_rate, expected):
    optimizer, param = transform(polyopt.SGD(lr=2), learning_rate), jnp.zeros(())
    update, state = jax.jit(optimizer.update), optimizer.init(param)
    for lr in expected:
        change, state = update(jnp.ones(()), state, param)
        assert change == -lr


def test_a_partition_gives_each_rule_its_parameters():
    rules = {"matrix": polyopt.Muon(lr=0.05), "other": ADAMW}
    parts = {key: transform(x, lr_schedule(x), layouts={"0": "torch"}) for key, x in rules.items()}
    params, _ = run(optax.partition(parts, list(rules)), START, GRADS)
    for at, rule in enumerate(rules.values()):
        expected, _ = reference(rule, [START[at]], [[grads[at]] for grads in GRADS])
        assert_close([params[at]], expected, [START[at]])


def test_multi_steps_and_apply_if_finite_count_only_real_steps():
    inner = optax.MultiSteps(transform(ADAMW, lr_schedule(ADAMW)), 2).gradient_transformation()
    steps = []
    for grads in GRADS:
        steps += [[factor * each for each in grads] for factor in (0.5, np.nan, 1.5)]
    params, _ = run(optax.apply_if_finite(inner, 3), START, steps)
    assert_close(params, reference(ADAMW, START, GRADS)[0], START)


def test_inject_hyperparams_changes_the_learning_rate_and_the_clipping():
    optimizer = optax.inject_hyperparams(transform)(ADAMW, lr_schedule(ADAMW), max_grad_norm=9.0)
    params, step, state = START, stepper(optimizer), optimizer.init(START)
    state.hyperparams["max_grad_norm"] = jnp.float32(1e-7)  # Adam sees only such a small one.
    for grads in GRADS:
        params, state = step(params, state, grads)
    assert_close(params, reference(ADAMW, START, GRADS, max_grad_norm=1e-7)[0], START)


def test_a_gradient_of_none_skips_its_parameter():
    params, state = run(transform(ADAMW), START, [[GRADS[0][0], None]])
    np.testing.assert_array_equal(params[1], START[1])
    assert [each.step for each in state.param_states.values()] == [1, 0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "options", [{"master_weights": True}, {"rounding": "nearest"}, {"seed": 3}], ids=str
)
@pytest.mark.slow(keep=2)
def test_apply_updates_gives_the_half_precision_weights_of_the_step(dtype, options):
    # With so large a step, many weights change sign or lose most of their size.
    rule, shapes = polyopt.SGD(lr=0.25), [(64, 64)]
    start = on_device(problems.weights(shapes), dtype)
    steps = on_device(problems.gradients(3, shapes, smallest=0.01), dtype)
    params, _ = run(transform(rule, **options), start, steps)
    steps = jax.tree.map(np.array, steps)
    if "master_weights" in options:
        masters, _ = reference(rule, [np.float32(start[0])], jax.tree.map(np.float32, steps), False)
        expected = [masters[0].astype(dtype)]
    else:
        expected, _ = reference(rule, start, steps, False, **{"rounding": "stochastic"} | options)
    assert params[0].dtype == dtype
    np.testing.assert_array_equal(np.float32(params[0]), np.float32(expected[0]))


def test_float32_weights_are_exact_unless_a_step_is_as_large_as_the_weight():
    rule, shapes = polyopt.AdamW(lr=0.05, weight_decay=0.3), [(128, 128)]
    (old,), ((grad,),) = on_device(problems.weights(shapes)), problems.gradients(1, shapes)
    new, _ = functional.update(rule, old, jnp.array(grad), functional.init(rule, old))
    change, _ = transform(rule).update(grad, transform(rule).init(old), old)
    error = np.abs(optax.apply_updates(old, change) - new)
    assert not error[np.abs(change) <= np.abs(old) / 2].any()
    assert (error <= np.spacing(np.abs(change))).all()


def test_apply_if_finite_takes_half_precision_gradients_once_they_are_upcast():
    upcast = optax.stateless(lambda grads, _: optax.tree.cast(grads, jnp.float32))
    start, steps = on_device(START, jnp.bfloat16), on_device(GRADS[:2], jnp.bfloat16)
    guarded, _ = run(optax.chain(upcast, optax.apply_if_finite(transform(ADAMW), 3)), start, steps)
    assert jax.tree.all(
        jax.tree.map(np.array_equal, guarded, run(transform(ADAMW), start, steps)[0])
    )


@pytest.mark.parametrize(("state_dtype", "bytes_each"), [("bfloat16", 2), ("int8", 1.1)])
def test_compact_state_is_that_of_the_optimizer(state_dtype, bytes_each):
    shapes = [(64, 128)]
    start, steps = problems.weights(shapes), problems.gradients(3, shapes, smallest=0.1)
    optimizer = transform(ADAMW, lr_schedule(ADAMW), state_dtype=state_dtype, seed=5)
    params, state = run(optimizer, start, steps)
    for value in state.param_states["0"].values.values():
        assert value.nbytes <= bytes_each * start[0].size
    expected, _ = reference(ADAMW, start, steps, state_dtype=state_dtype, seed=5)
    other_bits, _ = reference(ADAMW, start, steps, state_dtype=state_dtype, seed=6)
    gap, noise = (problems.drift(each, expected, start) for each in (params, other_bits))
    assert gap < noise / 20


def test_eval_params_finds_the_state_and_leaves_masked_parameters_alone():
    rule = polyopt.ScheduleFreeAdamW(lr=0.05)
    optimizer = optax.chain(optax.identity(), optax.masked(transform(rule), [True, False]))
    params, state = run(optimizer, START, GRADS)
    expected = [START[0].copy()]
    twin = polyopt.Optimizer(expected, rule)
    for grads in GRADS:
        twin.step(grads[:1])
    twin.eval()
    found = jax.jit(eval_params, static_argnums=0)(rule, state, params)
    assert_close(found[:1], expected, START[:1])
    assert problems.drift(params[:1], expected, START[:1]) > 0.01
    np.testing.assert_array_equal(found[1], params[1])
    with pytest.raises(ValueError, match=r"holds 2\. Of a partition"):
        eval_params(rule, (state, state), params)


def primitives(jaxpr, in_cond=False):
    for equation in jaxpr.eqns:
        yield equation.primitive.name, in_cond
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from primitives(inner, in_cond or equation.primitive.name == "cond")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(polyopt.SOAP(), {"eigh", "qr"}), (polyopt.Shampoo(precondition_frequency=5), {"eigh"})],
    ids=name_of,
)
def test_decompositions_run_only_when_they_are_due(rule, expected):
    param = jnp.ones((5, 4))
    trace = jax.make_jaxpr(lambda state: functional.update(rule, param, param, state))
    found = set(primitives(trace(functional.init(rule, param)).jaxpr))
    assert {each for each in found if each[0] in ("eigh", "qr")} == {(x, True) for x in expected}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transform(polyopt.AdamW), "takes a rule such as"),
        (lambda: transform(ADAMW, -1.0), "lr must be"),
        (lambda: transform(ADAMW, max_grad_norm=0), "max_grad_norm must be a positive"),
        (lambda: transform(ADAMW, state_dtype="int4"), "state_dtype must be one of"),
        (lambda: transform(ADAMW, rounding="up"), "rounding must be one of"),
        (lambda: transform(ADAMW, schedules.Plateau()), "reduce_on_plateau"),
        (lambda: transform(ADAMW, schedules.Step(every=2, unit="epoch")), "counts epochs"),
        (lambda: transform(ADAMW, schedules.OneCycle(length=9, momentum=(0.8, 0.9))), "cycles"),
        (lambda: optax.inject_hyperparams(transform)(ADAMW, seed=1).init(START), "static_args"),
        (lambda: transform(ADAMW).update(START, None), r"update\(grads, state, params\)"),
        (lambda: run(transform(ADAMW), START, [START[:1]]), "lack '1'"),
        (lambda: run(transform(ADAMW), START, [START[::-1]]), r"'0' must have shape \(5, 4\)"),
        (lambda: transform(ADAMW).init({"a.b": 1.0, "a": {"b": 1.0}}), "Two parameters"),
        (lambda: transform(ADAMW).init({"n": jnp.arange(3)}), "'n' must be one of"),
        (lambda: transform(polyopt.Muon()).init({"bias": jnp.ones(3)}), "'bias'.*optax.partition"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_polyopt_loads_no_jax():
    code = "import sys, polyopt.cli.commands; assert not {'jax', 'optax'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


SHARDED = """
import jax, numpy as np, polyopt, polyopt_optax
mesh = jax.sharding.Mesh(np.array(jax.devices()), ["x"])
whole = jax.random.normal(jax.random.key(0), (4, 6))
sharded = jax.device_put(whole, jax.NamedSharding(mesh, jax.P(None, "x")))
optimizer = polyopt_optax.transform(polyopt.Adafactor(beta1=0.9), layouts="flax")
average = optimizer.init(sharded).param_states["params"].values["update_average"]
assert average.sharding.spec[0] == "x"
steps = [jax.jit(optimizer.update)(x, optimizer.init(x), x)[0] for x in (whole, sharded)]
np.testing.assert_allclose(*steps, rtol=1e-3)
"""


@pytest.mark.slow
def test_state_is_sharded_as_its_parameter_is():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", SHARDED], check=True, env=os.environ | devices)

"""A Flax model takes the steps of its torch twin, whose parameters have other axes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization, traverse_util
from jax_runs import STEPS, assert_close, assert_same_state, lr_schedule, reference, run

import polyopt
import problems
from polyopt_optax import transform

MUON = polyopt.Muon(lr=0.05)
ATTENTION = "MultiHeadDotProductAttention_0"


class Model(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Conv(5, (3, 2))(linen.Embed(9, 4)(tokens))
        x = linen.Dense(7)(linen.Dense(5)(linen.Conv(5, (3,))(x[0])))
        return linen.MultiHeadDotProductAttention(2, qkv_features=6)(x)


# How each of the model's parameters becomes that of a torch layer
TWINS = {
    "Embed_0.embedding": lambda x: x,
    "Conv_0.kernel": lambda x: np.einsum("hwio->oihw", x),
    "Conv_1.kernel": lambda x: np.einsum("wio->oiw", x),
    "Dense_0.kernel": lambda x: x.T,
    "Dense_1.kernel": lambda x: x.T,
    f"{ATTENTION}.query.kernel": lambda x: x.reshape(7, 6).T,
    f"{ATTENTION}.out.kernel": lambda x: x.reshape(6, 7).T,
    f"{ATTENTION}.query.bias": lambda x: x.reshape(6),
}


def shapes_of(model, *inputs):
    variables = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    flat = traverse_util.flatten_dict(variables["params"], sep=".")
    return {name: each.shape for name, each in flat.items()}


def nested(names, arrays):
    return traverse_util.unflatten_dict(dict(zip(names, arrays, strict=True)), sep=".")


def state_shapes(rule, shapes, key, **options):
    params = nested(shapes, map(np.ones, shapes.values()))
    states = jax.eval_shape(transform(rule, **options).init, params).param_states
    return {name: state.values[key].shape for name, state in states.items()}


@pytest.fixture(scope="module")
def shapes():
    return shapes_of(Model(), jnp.zeros((1, 4, 4), int))


@pytest.mark.parametrize(
    "rule",
    [
        MUON,
        pytest.param(polyopt.Adafactor(lr=0.05), marks=pytest.mark.slow),
        pytest.param(polyopt.MARS(lr=0.05), marks=pytest.mark.slow),
        pytest.param(polyopt.Shampoo(lr=0.1, eps=1.0), marks=pytest.mark.slow),
        pytest.param(problems.RowNormalized(lr=0.05), marks=pytest.mark.slow),
    ],
    ids=lambda rule: rule.name,
)
def test_a_linen_model_takes_the_steps_of_its_twin(shapes, rule):
    names = [name for name in TWINS if rule is not MUON or not name.endswith("bias")]
    start = problems.weights(shapes.values())
    steps = problems.gradients(STEPS, list(shapes.values()), smallest=0.1)
    mask = nested(shapes, [name in names for name in shapes])
    optimizer = optax.masked(transform(rule, lr_schedule(rule)), mask)
    params, state = run(optimizer, nested(shapes, start), [nested(shapes, x) for x in steps])

    def twins(arrays):
        by_name = dict(zip(shapes, arrays, strict=True))
        return [np.ascontiguousarray(TWINS[name](np.array(by_name[name]))) for name in names]

    expected, states = reference(rule, twins(start), map(twins, steps))
    flat = traverse_util.flatten_dict(params, sep=".")
    assert_close(twins(map(flat.get, shapes)), expected, twins(start))
    for name, wanted in zip(names, states, strict=True):
        found = state.inner_state.param_states[name].values
        if isinstance(rule, polyopt.MARS):  # It notices only that the bias is a vector.
            found = {key: TWINS[name](np.array(x)) for key, x in found.items()}
        assert_same_state(found, dict(wanted))


def test_the_wrong_orientation_would_be_seen():
    start, steps = problems.weights([(5, 7)]), problems.gradients(STEPS, [(5, 7)])
    right, wrong = (run(transform(MUON, layouts=x), start, steps)[0] for x in ("flax", "torch"))
    assert problems.drift(wrong, right, start) > 0.1


def test_an_nnx_optimizer_takes_the_steps_of_the_twin():
    rule, model = polyopt.Adafactor(lr=0.05), nnx.Linear(3, 5, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, transform(rule, lr_schedule(rule)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        grads = nnx.grad(lambda model: jnp.sum(jnp.cos(model(x) + 1)))(model)
        optimizer.update(model, grads)
        return grads

    def twin(layer):
        return [np.array(layer.kernel[...]).T.copy(), np.array(layer.bias[...])]

    start = twin(model)
    steps = [twin(step(model, optimizer, x)) for (x,) in problems.gradients(STEPS, [(4, 3)])]
    expected, states = reference(rule, start, steps)
    assert_close(twin(model), expected, start)
    found = nnx.as_pure(optimizer.opt_state).param_states["kernel"].values
    assert_same_state(found, dict(states[0]))


def test_flax_serializes_the_state():
    params = {"Dense_0": {"kernel": jnp.ones((3, 2))}}
    optimizer = transform(MUON)
    _, state = run(optimizer, params, [params])
    loaded = serialization.from_bytes(optimizer.init(params), serialization.to_bytes(state))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, state))


def test_no_axis_moves_for_a_rule_that_would_not_notice(shapes):
    shapes = shapes | {"unknown": (2, 3, 4)}
    assert state_shapes(polyopt.AdamW(), shapes, "first_moment") == shapes


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        def layer(module, x, _):
            return linen.Dense(4, use_bias=False)(x), None

        scan = linen.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return scan(self, x, None)[0]


@pytest.mark.parametrize(
    "unknown",
    [
        {"w": (3, 4)},
        {"ConvTranspose_0.kernel": (3, 3, 4, 5)},
        {"DenseGeneral_0.kernel": (3, 4, 5)},
        {"layers.0.kernel": (3, 3, 4, 5)},
        {"query.kernel": (4, 2, 3)},
        {f"{x}.kernel": (1, 4, 4) for x in ("query", "key", "value", "out")},  # convolutions
        {f"{x}.kernel": (2, 4, 2, 2) for x in ("query", "key", "value", "out")},  # scanned
    ],
    ids=lambda shapes: str(next(iter(shapes.items()))),
)
def test_a_layout_that_names_do_not_tell_is_refused(unknown):
    with pytest.raises(ValueError, match="does not tell which is which"):
        state_shapes(MUON, unknown, "gradient_average")


def test_scanned_layers_need_their_axes_stated():
    shapes, rule = shapes_of(Scanned(), jnp.ones(4)), polyopt.Muon(lr=0.05, stacked=True)
    with pytest.raises(ValueError, match=r"'Dense_0.kernel', of shape \(3, 4, 4\)"):
        state_shapes(rule, shapes, "gradient_average")
    start, steps = problems.weights([(3, 4, 6)]), problems.gradients(3, [(3, 4, 6)], smallest=0.1)
    (found,), _ = run(transform(rule, lr_schedule(rule), layouts={"*": (0, 2, 1)}), start, steps)
    first, *grads = ([layer.T.copy() for layer in stack] for (stack,) in (start, *steps))
    assert_close([layer.T for layer in found], reference(MUON, first, grads)[0], first)


def test_the_first_matching_pattern_overrides_the_names():
    shapes = {"a.kernel": (2, 3), "b.kernel": (2, 3), "c.w": (2, 3, 4), "d.w": (2, 3, 4)}
    layouts = {"a.*": "torch", "c.w": ((1, 2), 0), "*.w": "flax"}
    found = state_shapes(MUON, shapes, "gradient_average", layouts=layouts)
    assert list(found.values()) == [(2, 3), (3, 2), (12, 2), (4, 3, 2)]


@pytest.mark.parametrize(
    ("rule", "layouts", "message"),
    [
        (MUON, {"kernal": "flax"}, "'kernal' in layouts matches no parameter"),
        (MUON, "keras", "must be 'flax', 'torch' or a tuple"),
        (MUON, {"*": (0, 0)}, "each of its 2 axes once"),
        (polyopt.Muon(inputs_first=True), None, "inputs_first=True would undo"),
    ],
)
def test_a_wrong_layout_is_explained(rule, layouts, message):
    with pytest.raises(ValueError, match=message):
        state_shapes(rule, {"kernel": (2, 3)}, "gradient_average", layouts=layouts)

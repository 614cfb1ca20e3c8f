"""Every rule as a class, `Optimizer` by a rule's name, and the keywords of the drop-ins."""

import inspect

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn
from ms_runs import run, saved, values

import constructors
import polyopt
import polyopt_mindspore
from constructors import FORMS, Shifted, other_options

SHAPES = (96, 64), (96, 96)
RANDOM = [[np.random.default_rng([i, *x]).normal(size=x) for x in SHAPES] for i in range(6)]
RATES = [0.03, 0.02, 0.04, 0.01, 0.03]


def build_model(dtype="float32"):
    weights = [Tensor((0.1 * each).astype(dtype)) for each in RANDOM[-1]]
    kind = getattr(mindspore, dtype)
    layers = [nn.Dense(*x.shape[::-1], x, has_bias=False, dtype=kind) for x in weights]
    return nn.SequentialCell(layers)


def usual_arguments(cls):
    taken = inspect.signature(cls.__init__).parameters
    usual = {"learning_rate": 0.01, "momentum": 0.9, "relative_step": False}
    return {name: value for name, value in usual.items() if name in taken}


def train(model, step, steps):
    dtype = mindspore.dtype_to_nptype(model[0].weight.dtype)
    run(step, [[each.astype(dtype) for each in RANDOM[at]] for at in steps])
    return values(model.trainable_params())


@pytest.mark.parametrize("rule", constructors.rule_classes(polyopt_mindspore), ids=lambda x: x.name)
def test_a_class_and_a_name_are_the_rule(rule):
    cls, options, runs = getattr(polyopt_mindspore, rule.name), other_options(rule), []
    constructors.check_signature(cls, rule, ["params", "learning_rate"])
    general = polyopt_mindspore.Optimizer
    for build in (
        lambda params: general(params, rule(**options), learning_rate=RATES),
        lambda params: general(params, rule.name.lower(), learning_rate=RATES, **options),
        lambda params: cls(params, learning_rate=RATES, **options),
    ):
        model = build_model()
        optimizer = build(model.trainable_params())
        runs.append((train(model, optimizer, range(3)), saved(optimizer)))
    assert (runs[0][0][0] != values(build_model().trainable_params())[0]).any()
    np.testing.assert_equal(runs[1], runs[0])
    np.testing.assert_equal(runs[2], runs[0])


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda x: polyopt_mindspore.optimizer_class(Shifted)(x, seed=3), "float32"),
        (lambda x: polyopt_mindspore.Adam(x, 0.01, master_weights=True), "float16"),
        (lambda x: polyopt_mindspore.Momentum(x, 0.01, 0.9, state_dtype="float32"), "float32"),
        (lambda x: polyopt_mindspore.AdamWeightDecay(x, 0.01, max_grad_norm=1.0), "float32"),
    ],
    ids=["a user's rule", "masters", "float32 state", "clipping"],
)
def test_a_graph_takes_the_same_steps(build, dtype):
    model, other = build_model(dtype), build_model(dtype)
    optimizer, compiled = build(model.trainable_params()), build(other.trainable_params())
    expected = train(model, optimizer, range(3))

    @mindspore.jit
    def step(grads):
        return compiled(grads)

    found = train(other, step, range(3))
    assert np.abs(expected[0] - 0.1 * RANDOM[-1][0]).max() > 0.02
    np.testing.assert_allclose(found[0], expected[0], atol=3e-4 if dtype == "float16" else 3e-6)


def test_the_stub_is_current():
    constructors.check_stub_is_current("mindspore")


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cls", constructors.drop_ins(polyopt_mindspore), ids=lambda x: x.__name__)
def test_a_drop_in_with_keywords_is_the_optimizer_with_them(cls, form, tmp_path):
    keywords, dtype = FORMS[form]
    arguments = usual_arguments(cls)
    model, other = build_model(dtype), build_model(dtype)
    if cls is polyopt_mindspore.FTRL and "state_dtype" in keywords:
        with pytest.raises(ValueError, match=keywords["state_dtype"]):
            cls(model.trainable_params(), **keywords)
        return
    drop_in = cls(model.trainable_params(), **arguments, **keywords)
    general = polyopt_mindspore.Optimizer(other.trainable_params(), drop_in.rule, **keywords)
    np.testing.assert_equal(train(model, drop_in, range(3)), train(other, general, range(3)))
    ours, theirs = saved(drop_in), saved(general)
    if cls is polyopt_mindspore.Momentum:  # `Optimizer` keeps that state under SGD's keys.
        ours = {key.replace("moments.", "accum."): x for key, x in ours.items()}
        theirs = {key: x for key, x in theirs.items() if not key.startswith("stat.")}
    for key in ("polyopt", "momentum"):
        ours.pop(key, None), theirs.pop(key, None)
    np.testing.assert_equal(ours, theirs)

    # Every way of saving goes on bit for bit, even under another seed.
    file = str(tmp_path / "run.ckpt")
    mindspore.save_checkpoint(drop_in, file)
    exported = polyopt_mindspore.export(model, drop_in)
    expected, model = train(model, drop_in, [3, 4]), build_model(dtype)
    loaded = cls(model.trainable_params(), **arguments, **keywords | {"seed": 9})
    mindspore.load_param_into_net(loaded, mindspore.load_checkpoint(file), strict_load=True)
    np.testing.assert_equal(train(model, loaded, [3, 4]), expected)
    loaded.load_state_dict(mindspore.load_checkpoint(file))
    np.testing.assert_equal(train(model, loaded, [3, 4]), expected)
    polyopt_mindspore.restore(exported, model, loaded)
    np.testing.assert_equal(train(model, loaded, [3, 4]), expected)
    for checkpoint in (exported, polyopt.load(file)):
        resumed = polyopt_mindspore.resume(checkpoint, model)
        resumed.max_grad_norm = drop_in.max_grad_norm
        np.testing.assert_equal(train(model, resumed, [3, 4]), expected)


@pytest.mark.parametrize("cls", constructors.drop_ins(polyopt_mindspore), ids=lambda x: x.__name__)
def test_a_drop_in_with_keywords_takes_over_its_native_classs_checkpoint(cls):
    model, other = build_model(), build_model()
    plain = cls(model.trainable_params(), **usual_arguments(cls))
    train(model, plain, range(2))
    optimizer = cls(other.trainable_params(), **usual_arguments(cls), master_weights=True)
    optimizer.load_state_dict(plain.parameters_dict())
    np.testing.assert_equal(train(other, optimizer, [2, 3]), train(model, plain, [2, 3]))


def test_int8_adam_keeps_the_native_arguments_and_takes_over_native_state():
    model = build_model()
    model[1].weight.name = "1.gamma"
    native = nn.AdamWeightDecay(model.trainable_params(), weight_decay=0.3)
    train(model, native, range(3))
    optimizer = polyopt_mindspore.AdamWeightDecay(
        model.trainable_params(), weight_decay=0.3, state_dtype="int8"
    )
    optimizer.load_state_dict(native.state_dict())
    train(model, optimizer, [3])
    state = saved(optimizer)
    assert isinstance(optimizer, nn.AdamWeightDecay)
    assert [group.rule.weight_decay for group in optimizer.groups] == [0.3, 0]
    assert state["global_step"] == 4
    moments = [value for key, value in state.items() if key.startswith("adam_")]
    assert sum(each.nbytes for each in moments) == 2 * (64 + 96) * 96 * 68 / 64

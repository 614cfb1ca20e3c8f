"""Every rule as a class, `Optimizer` by a rule's name, and the keywords of the drop-ins."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle_runs import array, new_process, run, values, wave

import constructors
import polyopt
import polyopt_paddle
from constructors import FORMS, Shifted, other_options

SHAPES = (64, 96), (96, 96)
GRADS = [
    [np.random.default_rng([i, *x]).normal(size=x).astype("f") for x in SHAPES] for i in range(5)
]


def build_model(dtype="float32"):
    paddle.seed(0)
    with new_process():
        model = nn.Sequential(*(nn.Linear(*shape, bias_attr=False) for shape in SHAPES))
    return model.to(dtype=dtype)


def train(model, optimizer, steps):
    return run(optimizer, model.parameters(), [GRADS[step] for step in steps])


def state_of(optimizer):
    return {k: array(x) for k, x in optimizer.state_dict().items() if isinstance(x, paddle.Tensor)}


@pytest.mark.parametrize("rule", constructors.rule_classes(polyopt_paddle), ids=lambda x: x.name)
def test_a_class_and_a_name_are_the_rule_and_need_no_model(rule):
    cls, options, runs = getattr(polyopt_paddle, rule.name), other_options(rule), []
    constructors.check_signature(cls, rule, ["learning_rate", "parameters"])
    general = polyopt_paddle.Optimizer
    for build in (
        lambda x: general(x.parameters(), rule(**options), learning_rate=wave(), model=x),
        lambda x: general(x.parameters(), rule.name.lower(), learning_rate=wave(), **options),
        lambda x: cls(learning_rate=wave(), parameters=x.parameters(), **options),
    ):
        model = build_model()
        optimizer = build(model)
        runs.append((train(model, optimizer, range(3)), state_of(optimizer)))
    assert (runs[0][0][0] != values(build_model().parameters())[0]).any()
    np.testing.assert_equal(runs[1], runs[0])
    np.testing.assert_equal(runs[2], runs[0])
    assert type(copy.deepcopy(optimizer)) is cls


def test_the_layers_say_how_a_matrix_is_stored_whatever_its_name():
    """Muon's original scale is 2 for 4 times as many outputs as inputs, and else 1."""
    linear = nn.Linear(8, 32, weight_attr=paddle.ParamAttr(name="table"), bias_attr=False)
    embedding = nn.Embedding(8, 32, weight_attr=paddle.ParamAttr(name="linear_999.w_0"))
    params = [linear.weight, embedding.weight, paddle.create_parameter([8, 32], "float32")]
    before = values(params)
    optimizer = polyopt_paddle.Muon(0.1, params, weight_decay=0.0)
    after = run(optimizer, params, [[GRADS[0][0][:8, :32]] * 3])
    moved = [np.linalg.norm(new - old) for new, old in zip(after, before, strict=True)]
    np.testing.assert_allclose(moved / moved[1], [2, 1, 1], rtol=1e-4)


def test_a_list_that_also_holds_a_linears_weight_does_not_hide_its_layout():
    moved = []
    for lists_before, lists_after in ((0, 0), (1, 0), (0, 1)):
        lists = [nn.ParameterList() for _ in range(lists_before)]
        linear = nn.Linear(8, 32, nn.initializer.Constant(0), bias_attr=False)
        for each in (lists := lists + [nn.ParameterList() for _ in range(lists_after)]):
            each.append(linear.weight)
        optimizer = polyopt_paddle.Muon(0.1, linear.parameters())
        moved += run(optimizer, linear.parameters(), [[GRADS[0][0][:8, :32]]])
    np.testing.assert_equal(moved[1:], moved[:1] * 2)


def test_paddles_usual_arguments():
    model, other = build_model("float16"), build_model("float16")
    first, second = other.parameters()
    optimizer = polyopt_paddle.Lion(
        0.01,
        model.parameters(),
        weight_decay=2.0,
        apply_decay_param_fun=lambda name: name == first.name,
        multi_precision=True,
    )
    groups = [{"params": [first]}, {"params": [second], "weight_decay": 0.0}]
    rule = polyopt.Lion(lr=0.01, weight_decay=2.0)
    general = polyopt_paddle.Optimizer(groups, rule, master_weights=True)
    np.testing.assert_equal(train(model, optimizer, range(3)), train(other, general, range(3)))
    assert len(optimizer.state_dict()["master_weights"]) == 2


def test_a_users_rule_becomes_a_class():
    cls, model = polyopt_paddle.optimizer_class(Shifted), build_model()
    constructors.check_signature(cls, Shifted, ["learning_rate", "parameters"])
    expected = array(model[0].weight) - 0.25 * (GRADS[0][0] + 3)
    after = train(model, cls(parameters=model.parameters(), seed=3), [0])
    np.testing.assert_allclose(after[0], expected, atol=1e-6)


def test_mistakes_are_named():
    params = build_model().parameters()
    with pytest.raises(TypeError, match="Pass only learning_rate"):
        polyopt_paddle.Lion(0.1, params, lr=0.2)
    with pytest.raises(TypeError, match="no option 'beta1'"):
        polyopt_paddle.Lion(0.1, params, beta1=0.9)
    with pytest.raises(ValueError, match="int8"):
        polyopt_paddle.RMSProp(0.1, parameters=params, centered=True, state_dtype="int8")


def test_the_stub_is_current():
    constructors.check_stub_is_current("paddle")


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cls", constructors.drop_ins(polyopt_paddle), ids=lambda x: x.__name__)
def test_a_drop_in_with_keywords_is_the_optimizer_with_them(cls, form, tmp_path):
    keywords, dtype = FORMS[form]
    model, other = build_model(dtype), build_model(dtype)
    if cls is polyopt_paddle.ASGD and "state_dtype" in keywords:
        with pytest.raises(ValueError, match=keywords["state_dtype"]):
            cls(0.01, parameters=model.parameters(), **keywords)
        return
    drop_in = cls(0.01, parameters=model.parameters(), **keywords)
    general = polyopt_paddle.Optimizer(other.parameters(), drop_in.rule, model=other, **keywords)
    np.testing.assert_equal(train(model, drop_in, range(3)), train(other, general, range(3)))
    np.testing.assert_equal(state_of(drop_in), state_of(general))

    # Every way of saving goes on bit for bit, even under another seed.
    files = str(tmp_path / "run.pdparams"), str(tmp_path / "run.pdopt")
    paddle.save(model.state_dict(), files[0])
    paddle.save(drop_in.state_dict(), files[1])
    exported, copied = polyopt_paddle.export(model, drop_in), copy.deepcopy((model, drop_in))
    expected, model = train(model, drop_in, [3, 4]), build_model(dtype)
    loaded = cls(0.01, parameters=model.parameters(), **keywords | {"seed": 9})
    model.set_state_dict(paddle.load(files[0]))
    loaded.set_state_dict(paddle.load(files[1]))
    np.testing.assert_equal(train(model, loaded, [3, 4]), expected)
    np.testing.assert_equal(train(*copied, [3, 4]), expected)
    polyopt_paddle.restore(exported, model, loaded)
    np.testing.assert_equal(train(model, loaded, [3, 4]), expected)
    for checkpoint in (exported, polyopt.load(*files, set={"learning_rate": 0.01})):
        resumed = polyopt_paddle.resume(checkpoint, model)
        resumed.max_grad_norm = drop_in.max_grad_norm
        np.testing.assert_equal(train(model, resumed, [3, 4]), expected)


def test_int8_adamw_keeps_the_native_arguments_and_takes_over_native_state():
    model = build_model()
    arguments = {"parameters": model.parameters(), "weight_decay": 0.3}
    arguments["apply_decay_param_fun"] = lambda name: name == model[0].weight.name
    with new_process():
        native = paddle.optimizer.AdamW(**arguments)
        train(model, native, range(3))
    optimizer = polyopt_paddle.AdamW(**arguments, state_dtype="int8")
    optimizer.set_state_dict(native.state_dict())
    train(model, optimizer, [3])
    assert isinstance(optimizer, paddle.optimizer.AdamW)
    assert [group.rule.weight_decay for group in optimizer.groups] == [0.3, 0]
    assert state_of(optimizer)["linear_0.w_0_moment1_0"].nbytes == 64 * 96 * 68 / 64
    np.testing.assert_allclose(state_of(optimizer)["linear_0.w_0_beta1_pow_acc_0"], 0.9**5, 1e-6)


def test_a_static_graph_refuses_the_keywords():
    paddle.enable_static()
    try:
        with pytest.raises(ValueError, match="In a static graph a drop-in is the native class"):
            polyopt_paddle.AdamW(max_grad_norm=1.0)
    finally:
        paddle.disable_static()

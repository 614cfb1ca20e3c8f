"""How arguments, groups and saved state reach the drop-ins. conformance/ checks the updates."""

import numpy as np
import paddle
import pytest
from paddle.nn import ClipGradByGlobalNorm, ClipGradByValue
from paddle.regularizer import L1Decay, L2Decay
from paddle_runs import (
    GRADS,
    START,
    assert_follows,
    assert_identical,
    assert_same_state,
    give,
    new_process,
    parameters,
    run,
    tensors_of,
    through_file,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from conformance.drop_in_cases import DECAY, paddle_setting, resolved
from conformance.drop_in_cases import PADDLE as CASES
from conformance.drop_in_cases import PADDLE_BETAS as BETAS
from constructors import native_arguments
from polyopt.frameworks.paddle.optimizers import DIALECTS
from problems import drift

# L1 decay makes weights hop around zero, where a rounding error decides their sign.
BEFORE_ZERO = 20
every_case = pytest.mark.parametrize(
    ("name", "options"), CASES, ids=["-".join([name, *options]) for name, options in CASES]
)
every_class = pytest.mark.parametrize("name", DIALECTS)


def build(module, name, params, /, **options):
    setting = paddle_setting(name, {})
    lr = setting.arguments["learning_rate"]
    common = {"learning_rate": wave(lr) if setting.scheduled else lr, "parameters": params}
    return getattr(module, name)(**setting.arguments | common | resolved(options))


def outcome(module, name, options, arrange=list, steps=100):
    with new_process():
        params = parameters()
        optimizer = build(module, name, arrange(params), **options)
        return run(optimizer, params, GRADS[:steps]), optimizer.state_dict()


def assert_like_native(name, options, **how):
    found, state = outcome(polyopt_paddle, name, options, **how)
    expected, expected_state = outcome(paddle.optimizer, name, options, **how)
    assert_follows(found, expected)
    assert_same_state(state, expected_state)


@every_case
@pytest.mark.parametrize(
    ("first", "second"),
    [(paddle.optimizer, polyopt_paddle), (polyopt_paddle, paddle.optimizer)],
    ids=["from native", "to native"],
)
@pytest.mark.slow(keep=3)
def test_each_resumes_from_the_other(name, options, first, second):
    with new_process():
        params = parameters()
        optimizer = build(first, name, params, **options)
        middle = run(optimizer, params, GRADS[:50])
        saved = through_file(optimizer.state_dict())
        expected = run(optimizer, params, GRADS[50:])
    params = parameters(middle)
    resumed = build(second, name, params, **options)
    resumed.set_state_dict(saved)
    assert_follows(run(resumed, params, GRADS[50:]), expected, middle)
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


@every_class
def test_resuming_from_its_own_state_is_exact(name):
    params = parameters()
    optimizer = build(polyopt_paddle, name, params)
    copies = parameters(run(optimizer, params, GRADS[:10]))
    resumed = build(polyopt_paddle, name, copies)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_identical(run(resumed, copies, GRADS[10:20]), run(optimizer, params, GRADS[10:20]))
    assert_identical(tensors_of(resumed.state_dict()), tensors_of(optimizer.state_dict()))


GROUP_OPTIONS = {
    "Momentum": {"momentum": 0.5, "use_nesterov": True},
    "Adagrad": {"epsilon": 1e-2, "initial_accumulator_value": 0.3},
    "Adadelta": {"rho": 0.7, "epsilon": 1e-3},
    "Adam": BETAS,
    "AdamW": BETAS,
    "Adamax": BETAS,
    "RMSProp": {"rho": 0.7, "momentum": 0.5, "centered": True},
    "Lamb": {"lamb_weight_decay": 0.2, **BETAS},
    "NAdam": {"momentum_decay": 0.1, **BETAS},
    "RAdam": BETAS,
}


@every_class
def test_groups(name):
    def arrange(params):
        multiplier = {} if name == "Rprop" else {"learning_rate": 0.5}
        return [
            {"params": params[:1], "weight_decay": 0.2, **multiplier},
            {"params": params[1:3], **GROUP_OPTIONS.get(name, {})},
            {"params": params[3], "grad_clip": ClipGradByValue(0.1)},
        ]

    decay = {} if name in ("Lamb", "Rprop") else DECAY
    assert_like_native(name, {"grad_clip": ClipGradByGlobalNorm(2.0), **decay}, arrange=arrange)


@pytest.mark.parametrize("name", ["Momentum", "Adam"])
def test_a_group_with_another_kind_of_regularizer(name):
    def arrange(params):
        return [{"params": params[:2], "weight_decay": L2Decay(0.2)}, {"params": params[2:]}]

    assert_like_native(name, {"weight_decay": L1Decay(0.05)}, arrange=arrange, steps=BEFORE_ZERO)


@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "Rprop"])
def test_parameter_attributes(name):
    def arrange(params):
        params[0].optimize_attr["learning_rate"] = 0.5
        params[1].regularizer = L2Decay(0.2)
        params[2].regularizer = L1Decay(0.02)
        params[3].need_clip = False
        return params

    decay = {} if name == "Lamb" else DECAY
    assert_like_native(
        name, {"grad_clip": ClipGradByGlobalNorm(2.0), **decay}, arrange=arrange, steps=BEFORE_ZERO
    )


def test_edits_between_steps_take_effect():
    results = []
    for module in (polyopt_paddle, paddle.optimizer):
        params = parameters()
        optimizer = module.AdamW(0.01, parameters=[{"params": params[:2]}])
        run(optimizer, params, GRADS[:5])
        optimizer._add_param_group({"params": params[2:], "learning_rate": 2.0, "beta1": 0.5})
        optimizer._param_groups[0] |= {"weight_decay": 0.5, "grad_clip": ClipGradByValue(0.1)}
        params[1].optimize_attr["learning_rate"] = 3.0
        optimizer.set_lr(0.02)
        run(optimizer, params, GRADS[5:10])
        optimizer.set_lr_scheduler(wave())
        results.append(run(optimizer, params, GRADS[10:20]))
    assert_follows(*results)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_tensor_betas_and_epsilon(name):
    """The native class starts its powers at 0.9 and 0.999, so it is right only with those."""
    plain = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-3}
    tensors = {key: paddle.to_tensor([value]) for key, value in plain.items()}
    found, state = outcome(polyopt_paddle, name, tensors)
    assert_follows(found, outcome(paddle.optimizer, name, tensors)[0])
    assert_identical(tensors_of(state), tensors_of(outcome(polyopt_paddle, name, plain)[1]))


def test_a_tensor_option_is_read_at_each_step():
    results = []
    for module in (polyopt_paddle, paddle.optimizer):
        params, epsilon = parameters(), paddle.to_tensor([1e-8])
        optimizer = module.Adam(0.01, epsilon=epsilon, parameters=params)
        run(optimizer, params, GRADS[:5])
        epsilon.set_value(np.array([0.1], np.float32))
        results.append(run(optimizer, params, GRADS[5:10]))
    assert_follows(*results)


def test_lr_ratio_multiplies_the_lr(monkeypatch):
    params, others = parameters(), parameters()
    with monkeypatch.context() as patch:  # The inherited constructor refuses it in a CPU build.
        patch.setattr(paddle.base.core, "is_compiled_with_xpu", lambda: True)
        optimizer = polyopt_paddle.AdamW(0.01, parameters=params, lr_ratio=lambda param: 0.25)
    native = paddle.optimizer.AdamW(0.0025, parameters=others)
    assert_follows(run(optimizer, params, GRADS[:10]), run(native, others, GRADS[:10]))


@every_class
def test_signature_and_ancestry(name):
    ours, native = getattr(polyopt_paddle, name), getattr(paddle.optimizer, name)
    assert native_arguments(ours) == native_arguments(native)
    assert issubclass(ours, native)
    assert ours(0.01, parameters=parameters()).state_dict() == {}


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("SGD", {"learning_rate": 1}, TypeError),
        ("SGD", {"parameters": None}, AttributeError),
        ("Momentum", {"momentum": None}, ValueError),
        ("Adam", {"beta1": 1.0}, ValueError),
        ("Adam", {"grad_clip": 1.0}, TypeError),
        ("AdamW", {"weight_decay": L2Decay(0.1)}, TypeError),
        ("AdamW", {"lr_ratio": lambda param: 1.0}, NotImplementedError),
        ("Adamax", {"epsilon": -1.0}, ValueError),
        ("RMSProp", {"rho": -0.1}, ValueError),
        ("NAdam", {"momentum_decay": -1.0}, ValueError),
        ("RAdam", {"beta2": 1.5}, ValueError),
        ("ASGD", {"batch_num": 0}, ValueError),
        ("Rprop", {"etas": (1.5, 2.0)}, ValueError),
    ],
)
def test_it_refuses_what_the_native_class_does(name, options, error):
    for module in (paddle.optimizer, polyopt_paddle):
        with pytest.raises(error):
            build(module, name, parameters(), **options)


def test_what_cannot_be_honoured_is_refused_at_once():
    class Custom(L2Decay):
        pass

    params = parameters()
    with pytest.raises(TypeError, match="must be L1Decay or L2Decay, not Custom"):
        polyopt_paddle.SGD(parameters=params, weight_decay=Custom(0.1))
    with pytest.raises(ValueError, match="'p0' is listed twice"):
        polyopt_paddle.SGD(parameters=[*params, params[0]])
    with pytest.raises(ValueError, match="lr must be"):
        polyopt_paddle.SGD(-0.1, parameters=params)
    with pytest.warns(UserWarning, match="does not read 'amsgrad', 'lr' from a group"):
        polyopt_paddle.Adam(parameters=[{"params": params, "lr": 0.1, "amsgrad": True}])


@pytest.mark.parametrize("name", ["Momentum", "Adam", "NAdam", "ASGD"])
def test_frozen_thawed_and_unused_parameters(name):
    results = []
    for module in (polyopt_paddle, paddle.optimizer):
        with new_process():
            params = parameters()
            optimizer = build(module, name, params)
            for step, grads in enumerate(GRADS[:20]):
                give(params, [grads[0], grads[1] if step % 3 else None, grads[2], None])
                params[2].stop_gradient = step < 8 or step > 15
                optimizer.step()
                params[2].stop_gradient = False
            results.append((values(params), optimizer.state_dict()))
    (found, state), (expected, expected_state) = results
    assert_follows(found, expected)
    assert_same_state(state, expected_state)


def test_groups_rule_and_set():
    params = parameters()
    optimizer = polyopt_paddle.AdamW(
        0.01, parameters=params, apply_decay_param_fun=lambda name: name != "p2"
    )
    decays = {group.rule.weight_decay: len(group.parameters) for group in optimizer.groups}
    assert decays == {0.01: 3, 0.0: 1}
    with pytest.raises(ValueError, match="weight_decay"):
        _ = optimizer.rule
    optimizer.set(weight_decay=0.0, eps=1e-3, lr=0.02)
    assert optimizer.rule == polyopt.AdamW(lr=0.02, eps=1e-3, weight_decay=0.0)
    with pytest.raises(ValueError, match="no arguments for this value of 'nesterov'"):
        optimizer.set(nesterov=True)

    arrays = [each.copy() for each in START]
    portable = polyopt.Optimizer(arrays, optimizer.rule)
    for grads in GRADS[:10]:
        portable.step(grads)
    assert_identical(run(optimizer, params, GRADS[:10]), arrays)
    assert drift(arrays, START) > 0.1


def test_a_changed_option_does_not_ask_again_which_parameters_decay():
    model, asked = paddle.nn.Linear(4, 3), []
    optimizer = polyopt_paddle.AdamW(
        parameters=model.parameters(), apply_decay_param_fun=lambda name: asked.append(name) or True
    )
    model(paddle.ones([1, 4])).sum().backward()
    for decay in (0.25, 0.5):
        optimizer.set(weight_decay=decay)
        optimizer.step()
    assert asked == [model.weight.name, model.bias.name]

"""Each drop-in against its native class, and against a float64 transcription."""

import inspect
import re
from collections import defaultdict

import mindspore
import numpy as np
import pytest
from mindspore import nn
from ms_runs import assert_same, jitted, parameters, rates, run, saved, through_file
from ms_transcriptions import UPDATES, defaults, transcribe

import polyopt_mindspore
import problems

STEPS, TOLERANCE = 100, 1e-5
WEIGHTS, GRADIENTS = problems.weights(), problems.gradients(STEPS)
LIST = {"learning_rate": rates(0.05, STEPS)}
DECAY = LIST | {"weight_decay": 0.05}
SCALED = DECAY | {"loss_scale": 3.0}
MANUAL = {"relative_step": False}

NATIVE_IS_RIGHT = [
    ("SGD", LIST),
    ("SGD", SCALED | {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", DECAY | {"momentum": 0.8, "nesterov": True}),
    ("Momentum", SCALED | {"momentum": 0.9}),
    ("Adagrad", LIST | {"accum": 0.0}),
    ("Adagrad", SCALED),
    ("Adadelta", SCALED | {"learning_rate": rates(2.0, STEPS), "rho": 0.8, "epsilon": 1e-4}),
    ("Adam", LIST),
    ("Adam", SCALED | {"beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "use_amsgrad": True}),
    ("Adam", DECAY | {"use_nesterov": True, "use_lazy": True}),
    ("Adam", DECAY | {"use_offload": True}),
    ("LazyAdam", SCALED | {"use_nesterov": True}),
    ("AdamWeightDecay", DECAY),
    ("AdaMax", SCALED | {"eps": 1e-3}),
    ("RMSProp", SCALED | {"centered": True, "momentum": 0.5, "epsilon": 1e-3}),
    ("AdaFactor", {"weight_decay": 0.05}),
    ("AdaFactor", DECAY | MANUAL | {"scale_parameter": False, "beta1": None, "decay_rate": 0.5}),
    ("AdaFactor", MANUAL | {"learning_rate": 0.05, "eps": (1e-8, 0.5), "clip_threshold": 0.7}),
    ("FTRL", SCALED | {"learning_rate": 0.05, "l2": 0.1}),
    ("FTRL", {"learning_rate": 0.05, "lr_power": -0.7, "initial_accum": 0.3}),
    ("ASGD", DECAY | {"t0": 20.0, "lambd": 0.01}),
    ("Rprop", DECAY | {"step_sizes": (1e-3, 0.1)}),
    ("ProximalAdagrad", SCALED | {"l1": 0.001, "l2": 0.1}),
]
NATIVE_IS_WRONG = [
    ("Momentum", DECAY | {"momentum": 0.9, "use_nesterov": True}),
    ("RMSProp", LIST | {"momentum": 0.5, "epsilon": 1e-3}),
    ("FTRL", {"learning_rate": 0.05, "l1": 0.1}),
    ("Adam", LIST | {"use_nesterov": True, "use_amsgrad": True}),
    ("AdaFactor", {"loss_scale": 1024.0, "eps": (1e-8, 1e-3)}),
]
NO_KERNEL = [("Lamb", DECAY), ("Lamb", LIST | {"beta2": 0.9, "eps": 1e-3})]


def cases(table):
    return pytest.mark.parametrize(("name", "arguments"), table, ids=[name for name, _ in table])


def build(module, name, arguments):
    return getattr(module, name)(parameters(), **arguments)


def trained(module, name, arguments, gradients=GRADIENTS):
    optimizer = build(module, name, arguments)
    run(optimizer, gradients)
    return optimizer


def drifts(found, expected):
    """Return the drift of the weights, and that of each kind of state."""
    kinds = defaultdict(list)
    for key in expected:
        kinds[re.sub(r"w\d$", "", key)].append(key)
    return {
        kind: problems.drift(
            [found[key] for key in keys], [expected[key] for key in keys], None if kind else WEIGHTS
        )
        for kind, keys in kinds.items()
    }


def assert_within(found, limits):
    assert {k: gap for k, gap in found.items() if not gap <= max(TOLERANCE, limits.get(k, 0))} == {}


def layout(optimizer):
    named = {key: (each.shape, each.dtype) for key, each in optimizer.parameters_dict().items()}
    return named, {key: (each.shape, each.dtype) for key, each in optimizer.state_dict().items()}


@cases(NATIVE_IS_RIGHT)
def test_follows_the_native_class_and_resumes_both_ways(name, arguments, tmp_path):
    exact, half = transcribe(name, arguments, WEIGHTS, GRADIENTS), STEPS // 2
    ours, native = build(polyopt_mindspore, name, arguments), build(nn, name, arguments)
    assert_same(saved(ours), saved(native))
    files = []
    for at, optimizer in enumerate((ours, native)):
        run(optimizer, GRADIENTS[:half])
        files.append(through_file(optimizer, tmp_path, f"{at}.ckpt"))
        run(optimizer, GRADIENTS[half:])
    assert layout(ours) == layout(native)

    expected = saved(native)
    own_errors = drifts(expected, exact)
    assert max(own_errors.values()) < 1e-4  # The transcription is of this class.
    limits = {kind: 1.5 * error for kind, error in own_errors.items()}
    assert_within(drifts(saved(ours), expected), limits)
    assert_within(drifts(saved(ours), exact), limits)

    for module, file in zip((nn, polyopt_mindspore), files, strict=True):
        optimizer = build(module, name, arguments)
        assert mindspore.load_param_into_net(optimizer, file, strict_load=True) == ([], [])
        run(optimizer, GRADIENTS[half:])
        assert_within(drifts(saved(optimizer), expected), limits)


@cases(NATIVE_IS_WRONG + NO_KERNEL)
def test_follows_the_transcription_and_resumes(name, arguments, tmp_path):
    ours = trained(polyopt_mindspore, name, arguments, GRADIENTS[:50])
    native, again = build(nn, name, arguments), build(polyopt_mindspore, name, arguments)
    assert layout(ours) == layout(native)
    for at, (source, target) in enumerate([(ours, native), (native, again)]):
        file = through_file(source, tmp_path, f"{at}.ckpt")
        assert mindspore.load_param_into_net(target, file, strict_load=True) == ([], [])
    for optimizer in (ours, again):
        run(optimizer, GRADIENTS[50:])
    assert_same(saved(again), saved(ours))
    assert_within(drifts(saved(ours), transcribe(name, arguments, WEIGHTS, GRADIENTS)), {})


@cases(NATIVE_IS_WRONG)
def test_the_native_class_is_still_wrong(name, arguments):
    exact = transcribe(name, arguments, WEIGHTS, GRADIENTS)
    assert drifts(saved(trained(nn, name, arguments)), exact)[""] > 1e-3


def test_the_native_lamb_still_has_no_kernel():
    with pytest.raises(RuntimeError, match=r"Unsupported op \[Lamb\]"):
        trained(nn, *NO_KERNEL[0])


def test_update_slots_is_refused_since_the_native_kernel_ignores_it():
    assert (saved(trained(nn, "Adagrad", {"update_slots": False}))["accum.w0"] > 1).any()
    with pytest.raises(ValueError, match="update_slots=False"):
        build(polyopt_mindspore, "Adagrad", {"update_slots": False})


@cases(list(dict(NO_KERNEL + NATIVE_IS_RIGHT[::-1]).items()) + NATIVE_IS_RIGHT[1:2])
def test_a_graph_keeps_all_state_as_the_engines_do(name, arguments):
    optimizer = build(polyopt_mindspore, name, arguments)
    step = jitted(optimizer)
    run(step, GRADIENTS[:10])
    run(optimizer, GRADIENTS[10:20])
    run(step, GRADIENTS[20:30])
    expected = saved(trained(polyopt_mindspore, name, arguments, GRADIENTS[:30]))
    assert_within(drifts(saved(optimizer), expected), {})


@cases(
    [
        ("AdaFactor", {"weight_decay": 0.5}),
        ("AdaFactor", {"grad_centralization": True}),
        ("AdamWeightDecay", {"grad_centralization": True}),
        ("Adam", {"grad_centralization": True}),
    ]
)
def test_group_settings_that_the_native_class_still_ignores(name, arguments):
    start, gradients = problems.weights([(3, 16)]), problems.gradients(5, [(3, 16)], smallest=0.1)
    common = {"use_offload": True} if name == "Adam" else {}
    plain = transcribe(name, common, start, gradients)
    honoured = transcribe(name, arguments, start, gradients, "grad_centralization" in arguments)
    for module, expected in ((nn, plain), (polyopt_mindspore, honoured)):
        optimizer = getattr(module, name)([{"params": parameters(start), **arguments}], **common)
        run(optimizer, gradients)
        assert problems.drift([saved(optimizer)["w0"]], [expected["w0"]], start) < 1e-4
    assert problems.drift([plain["w0"]], [honoured["w0"]], start) > 0.01


def test_adafactor_refuses_a_group_rate_that_it_would_not_use():
    with pytest.raises(ValueError, match="relative_step=True computes the rate"):
        polyopt_mindspore.AdaFactor([{"params": parameters(), "lr": 0.1}])


def test_adafactor_warms_up():
    arguments, start = {"warmup_init": True}, [np.zeros_like(each) for each in WEIGHTS]
    ours, native = (
        each.AdaFactor(parameters(start), **arguments) for each in (polyopt_mindspore, nn)
    )
    run(ours, GRADIENTS)
    run(native, GRADIENTS)
    keys = [f"w{at}" for at in range(len(start))]
    assert problems.drift(*([saved(each)[k] for k in keys] for each in (ours, native))) < TOLERANCE


def test_adafactor_compression_keeps_half_precision_state():
    ours = trained(polyopt_mindspore, "AdaFactor", {"compression": True}, [WEIGHTS] * 3)
    assert layout(ours) == layout(build(nn, "AdaFactor", {"compression": True}))
    np.testing.assert_allclose(saved(ours)["exp_avg_sq_w2"], WEIGHTS[2] ** 2, 2e-3, 1e-7)


@pytest.mark.parametrize("name", UPDATES)
def test_has_the_native_signature(name):
    ours = getattr(polyopt_mindspore, name)
    assert issubclass(ours, getattr(nn, name))
    found = inspect.signature(ours.__init__).parameters
    assert [(key, each.default) for key, each in found.items()] == list(defaults(name).items())
    assert all(each.annotation is not each.empty for each in list(found.values())[1:])


@cases(
    [
        ("SGD", {"nesterov": True}),
        ("Momentum", {"learning_rate": 0.1, "momentum": 1}),
        ("Adagrad", {"accum": -1.0}),
        ("Adadelta", {"rho": 2.0}),
        ("Adam", {"use_lazy": True, "use_amsgrad": True}),
        ("Adam", {"unknown": 1}),
        ("LazyAdam", {"eps": 0.0}),
        ("AdamWeightDecay", {"beta1": 1.0}),
        ("AdaMax", {"learning_rate": -1.0}),
        ("RMSProp", {"centered": 1}),
        ("Lamb", {"learning_rate": 0.1, "weight_decay": "0.1"}),
        ("AdaFactor", {"learning_rate": 0.1}),
        ("FTRL", LIST),
        ("ASGD", {"t0": 1}),
        ("Rprop", {"etas": (0.5, 0.9)}),
        ("ProximalAdagrad", {"loss_scale": 0.0}),
    ]
)
def test_refuses_what_the_native_class_refuses(name, arguments):
    with pytest.raises((KeyError, TypeError, ValueError)) as native:
        build(nn, name, arguments)
    with pytest.raises(native.type) as ours:
        build(polyopt_mindspore, name, arguments)
    assert ours.value.args == native.value.args

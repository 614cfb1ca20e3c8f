"""What a drop-in shares with its native class besides the update, which conformance/ has."""

import inspect
import re
from collections import defaultdict

import mindspore
import numpy as np
import pytest
from mindspore import nn
from ms_runs import assert_same, parameters, run, saved, through_file

import polyopt_mindspore
import problems
from conformance.drop_in_cases import SETTINGS, with_rate_list
from conformance.natives import defaults
from conformance.references.mindspore_transcriptions import UPDATES, transcribe
from constructors import native_arguments
from polyopt.frameworks.catalogue import CLASSES

STEPS, TOLERANCE = 40, 1e-5
WEIGHTS, GRADIENTS = problems.weights(), problems.gradients(STEPS)
NATIVE_IS_RIGHT, NATIVE_IS_NO_REFERENCE = (
    [
        (each.native.dialect.name, with_rate_list(each, each.problem))
        for each in SETTINGS["mindspore"]
        if bool(each.fault) == faulty
    ]
    for faulty in (False, True)
)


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
@pytest.mark.slow(keep=5)
def test_it_resumes_from_the_native_class_and_the_reverse(name, arguments, tmp_path):
    exact, half = transcribe(name, arguments, WEIGHTS, GRADIENTS), STEPS // 2
    ours, native = build(polyopt_mindspore, name, arguments), build(nn, name, arguments)
    assert_same(saved(ours), saved(native))
    files = []
    for at, optimizer in enumerate((ours, native)):
        run(optimizer, GRADIENTS[:half])
        files.append(through_file(optimizer, tmp_path, f"{at}.ckpt"))
    assert layout(ours) == layout(native)
    run(native, GRADIENTS[half:])

    expected = saved(native)
    limits = {kind: 1.5 * error for kind, error in drifts(expected, exact).items()}
    for module, file in zip((nn, polyopt_mindspore), files, strict=True):
        optimizer = build(module, name, arguments)
        assert mindspore.load_param_into_net(optimizer, file, strict_load=True) == ([], [])
        run(optimizer, GRADIENTS[half:])
        assert_within(drifts(saved(optimizer), expected), limits)


@cases(NATIVE_IS_NO_REFERENCE)
def test_its_state_passes_through_a_native_class_that_cannot_step_it(name, arguments, tmp_path):
    ours = trained(polyopt_mindspore, name, arguments, GRADIENTS[:10])
    native, again = build(nn, name, arguments), build(polyopt_mindspore, name, arguments)
    assert layout(ours) == layout(native)
    for at, (source, target) in enumerate([(ours, native), (native, again)]):
        file = through_file(source, tmp_path, f"{at}.ckpt")
        assert mindspore.load_param_into_net(target, file, strict_load=True) == ([], [])
    for optimizer in (ours, again):
        run(optimizer, GRADIENTS[10:20])
    assert_same(saved(again), saved(ours))


def test_adafactor_refuses_a_group_lr_that_it_would_not_use():
    with pytest.raises(ValueError, match="relative_step=True computes the learning rate"):
        polyopt_mindspore.AdaFactor([{"params": parameters(), "lr": 0.1}])


def test_adafactor_compression_keeps_half_precision_state():
    ours = trained(polyopt_mindspore, "AdaFactor", {"compression": True}, [WEIGHTS] * 3)
    assert layout(ours) == layout(build(nn, "AdaFactor", {"compression": True}))
    np.testing.assert_allclose(saved(ours)["exp_avg_sq_w2"], WEIGHTS[2] ** 2, 2e-3, 1e-7)


@pytest.mark.parametrize("name", UPDATES)
def test_has_the_native_signature(name):
    ours = getattr(polyopt_mindspore, name)
    assert issubclass(ours, getattr(nn, name))
    assert [(key, default) for key, _, default in native_arguments(ours.__init__)] == list(
        defaults(CLASSES[f"mindspore.{name}"]).items()
    )
    parameters = inspect.signature(ours).parameters.values()
    assert all(each.annotation is not each.empty for each in parameters)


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
        ("FTRL", {"learning_rate": [0.1, 0.2]}),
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

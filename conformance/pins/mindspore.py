"""The bugs of MindSpore's optimizers."""

import functools

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn
from mindspore.common.sparse_tensor import RowTensorInner
from mindspore.experimental import optim as experimental

import polyopt
import polyopt_mindspore
from conformance.cases import operator
from conformance.drop_in_cases import SETTINGS
from conformance.measure import gaps
from conformance.natives.mindspore import run
from conformance.problem import PARAMETER
from conformance.references import fused_adafactor, mindspore_transcriptions
from conformance.references.mindspore_transcriptions import transcribe
from polyopt.adapter.driver import NoKernelError
from polyopt_mindspore.driver import MindSporeDriver
from problems import drift, gradients, weights

DRIVER, SHAPES = MindSporeDriver(), [(3, 16)]
START, GRADS = weights(SHAPES), gradients(5, SHAPES, smallest=0.1)


def _parameters():
    return [DRIVER.parameter("w0", *START)]


def _trained(optimizer):
    for grads in GRADS:
        DRIVER.step(optimizer, optimizer.parameters, grads)
    return [DRIVER.backend.read(each) for each in optimizer.parameters]


def _strays_from_the_transcription(key):
    """The drop-in follows the transcription with these very settings, in `test_drop_ins`."""
    (setting,) = (each for each in SETTINGS["mindspore"] if each.fault == key)
    problem = setting.problem.but(extremes=False)
    found, exact = run(setting, problem, "float32"), mindspore_transcriptions.run(setting, problem)
    errors = gaps({each: found[each] for each in exact}, exact, problem)
    assert errors[PARAMETER, 0][-1] > 1e-3


nesterov, two_epsilons, negative_l1, nesterov_with_amsgrad, loss_scale = (
    functools.partial(_strays_from_the_transcription, key)
    for key in ("nesterov", "two_epsilons", "negative_l1", "nesterov_with_amsgrad", "loss_scale")
)


def _ignores_in_a_group(name, settings, **common):
    plain = [transcribe(name, common, START, GRADS)["w0"]]
    honoured = [transcribe(name, settings, START, GRADS, "grad_centralization" in settings)["w0"]]
    for module, expected in ((nn, plain), (polyopt_mindspore, honoured)):
        optimizer = getattr(module, name)([{"params": _parameters(), **settings}], **common)
        assert drift(_trained(optimizer), expected, START) < 1e-4, (module, name)
    assert drift(plain, honoured, START) > 0.01


def group_decay():
    _ignores_in_a_group("AdaFactor", {"weight_decay": 0.5})


def centralization():
    _ignores_in_a_group("AdaFactor", {"grad_centralization": True})
    _ignores_in_a_group("AdamWeightDecay", {"grad_centralization": True})
    _ignores_in_a_group("Adam", {"grad_centralization": True}, use_offload=True)


def update_slots():
    native = nn.Adagrad(_parameters(), update_slots=False)
    _trained(native)
    assert (native.accum[0].asnumpy() > 1).any()
    with pytest.raises(ValueError, match="update_slots=False"):
        polyopt_mindspore.Adagrad(_parameters(), update_slots=False)


def half_state():
    """With gradients near 1e-6. The rule follows the float32 operator there, in `test_rules`."""
    case = operator((), False, False, True, eps=(1e-30, 1e-3))
    problem = case.problem.but(grid="float16", steps=5, restarts=True)
    half, wide = (fused_adafactor.run(case.rule, (), problem, x) for x in ("float16", "float32"))
    errors, tiny = gaps(half, wide, problem), len(problem.shapes)
    assert errors[PARAMETER, 0].max() < 3e-3
    assert errors[PARAMETER, tiny].max() > 0.1


def repeated_rows():
    def after(module, target=None):
        optimizer = module.LazyAdam(_parameters(), 0.1, beta2=0.9)
        if target:
            optimizer.target = target

        @mindspore.jit
        def step(rows, values):
            return optimizer((RowTensorInner(rows, values, (3, 16)),))

        for grads in GRADS:
            step(Tensor([0, 2, 2], mindspore.int32), Tensor(*grads))
        return [DRIVER.backend.read(*optimizer.parameters)]

    summed = after(nn, "CPU")
    assert drift(after(nn), summed, START) > 0.1
    assert drift(after(polyopt_mindspore), summed, START) < 1e-5


def amsgrad():
    model = nn.Dense(16, 3, has_bias=False)
    native = experimental.Adam(model.trainable_params(), amsgrad=True)
    _trained(native)
    assert not np.any(native.max_exp_avg_sq[0].asnumpy())
    with pytest.warns(polyopt.MigrationWarning, match="amsgrad"):
        polyopt_mindspore.export(model, native)


def unsaved_scalars():
    # Only the experimental ASGD has `maximize`, so the rule takes that class's keys.
    for name, options in (("NAdam", {}), ("ASGD", {"maximize": True})):
        native = getattr(experimental, name)(_parameters(), lr=0.05, **options)
        _trained(native)
        mindspore.save_checkpoint(native, f"{name}.ckpt")
        rule = getattr(polyopt, name)(lr=0.05, **options)
        ours = polyopt_mindspore.Optimizer(_parameters(), rule)
        with pytest.raises(polyopt.CheckpointError, match=r"lacks .*'mu_"):
            ours.load_state_dict(mindspore.load_checkpoint(f"{name}.ckpt"), strict=False)


def no_kernel(name):
    with pytest.raises(NoKernelError, match=rf"Unsupported op \[{name}\]"):
        _trained(getattr(nn, name)(_parameters(), 0.01))

"""MindSpore's training cells, `Model`, loss scales, filters and centralization."""

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, amp, dataset, nn, ops, train
from ms_runs import (
    Net,
    assert_same,
    batches,
    jitted,
    parameters,
    rates,
    run,
    saved,
    tensors,
    value,
    values,
)

import polyopt
import polyopt_mindspore
import problems
from conformance.references.mindspore_transcriptions import transcribe

START, BATCHES = values(Net().trainable_params()), batches(8)


@pytest.fixture(params=["pynative", "graph"])
def mode(request):
    if request.param == "graph":
        request.getfixturevalue("graph_mode")


def adam(module, model, **arguments):
    params = model.trainable_params()
    groups = [{"params": params[3:], "weight_decay": 0.1}, {"params": params[:3], "lr": 0.02}]
    return module.Adam(groups, rates(0.03, 8), beta2=0.9, eps=1e-3, **arguments)


def gap(model, reference):
    return problems.drift(*(values(each.trainable_params()) for each in (model, reference)), START)


@pytest.mark.slow(keep=2)
def test_train_one_step_cell_with_a_loss_scale(mode):
    models = Net(), Net()
    for module, model in zip((polyopt_mindspore, nn), models, strict=True):
        optimizer = adam(module, model, loss_scale=128.0)
        cell = nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), optimizer, sens=128.0)
        for batch in BATCHES:
            cell.set_train()(*tensors(batch))
    assert gap(*models) < 1e-5


def fit(model, optimizer, data, *callbacks):
    rows = dataset.NumpySlicesDataset(
        tuple(map(np.stack, zip(*data, strict=True))), ["x", "y"], shuffle=False
    )
    train.Model(model, nn.MSELoss(), optimizer).train(1, rows, list(callbacks))


@pytest.mark.slow(keep=2)
def test_model_train_resumes_from_model_checkpoint(mode, tmp_path):
    native, ours, resumed = Net(), Net(), Net(seed=1)
    fit(native, adam(nn, native), BATCHES)
    saver = train.ModelCheckpoint("run", str(tmp_path), train.CheckpointConfig(4))
    fit(ours, adam(polyopt_mindspore, ours), BATCHES, saver)
    assert gap(ours, native) < 1e-5

    file = mindspore.load_checkpoint(str(tmp_path / "run-1_4.ckpt"))
    optimizer = adam(polyopt_mindspore, resumed)
    for target in (resumed, optimizer):
        assert mindspore.load_param_into_net(target, file, strict_load=True)[0] == []
    fit(resumed, optimizer, BATCHES[4:])
    assert_same(values(resumed.get_parameters()), values(ours.get_parameters()))


class LossScaleCell(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's cell, with a test for overflow that has a CPU kernel."""

    def get_overflow_status(self, status, compute_output):
        return ops.logical_not(amp.all_finite(compute_output))


def loss_scale_cell(cls, model, optimizer):
    manager = nn.DynamicLossScaleUpdateCell(1024.0, 2, 1000)
    return cls(nn.WithLossCell(model, nn.MSELoss()), optimizer, manager).set_train()


@pytest.mark.slow(keep=2)
def test_a_step_skipped_for_overflow_changes_nothing(mode):
    models = Net(), Net()
    for module, model in zip((polyopt_mindspore, nn), models, strict=True):
        optimizer = adam(module, model)
        cell = loss_scale_cell(LossScaleCell, model, optimizer)
        for at, (x, y) in enumerate(BATCHES):
            before, overflows = saved(optimizer), at in (0, 4)
            assert bool(cell(Tensor(x), Tensor(y * np.inf if overflows else y))[1]) == overflows
            if overflows:
                assert_same(saved(optimizer), before)
        assert value(optimizer.global_step) == 6
    assert gap(*models) < 1e-5


def test_the_stock_loss_scale_cell_still_has_no_cpu_kernel():
    model = Net()
    cell = loss_scale_cell(nn.TrainOneStepWithLossScaleCell, model, adam(nn, model))
    with pytest.raises(RuntimeError, match="NPUGetFloatStatusV2"):
        value(cell(*tensors(BATCHES[0]))[0])


def test_a_functional_step_with_a_dynamic_scaler():
    models = Net(), Net()
    for module, model in zip((polyopt_mindspore, nn), models, strict=True):
        optimizer, scaler = adam(module, model), amp.DynamicLossScaler(1024.0, 2, 3)

        def loss(x, y, model=model, scaler=scaler):
            return scaler.scale(ops.mse_loss(model(x), y))

        for at, (x, y) in enumerate(BATCHES):
            inputs = Tensor(x), Tensor(y * np.inf if at == 2 else y)
            grads = scaler.unscale(mindspore.grad(loss, None, optimizer.parameters)(*inputs))
            if finite := amp.all_finite(grads):
                optimizer(grads)
            scaler.adjust(finite)
    assert gap(*models) < 1e-5


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["SGD", "AdamWeightDecay", "FTRL", "AdaFactor"])
def test_names_exempt_parameters_from_decay_as_they_do_natively(name, grouped):
    arguments = {"learning_rate": 0.05} if name != "AdaFactor" else {}
    results = []
    for module in (polyopt_mindspore, nn):
        params = parameters(names=["my_beta_head.weight", "weight", "gamma", "bias"])
        given = [{"params": params}] if grouped else params
        run(getattr(module, name)(given, weight_decay=0.5, **arguments), problems.gradients(10))
        results.append(values(params))
    assert problems.drift(*results, problems.weights()) < 1e-5


def test_a_schedule_of_decay_and_set_on_a_drop_in():
    ours, native = (
        module.AdamWeightDecay(parameters(), 0.05, weight_decay=nn.ExponentialDecayLR(0.5, 0.5, 2))
        for module in (polyopt_mindspore, nn)
    )
    for optimizer in (ours, native):
        run(optimizer, problems.gradients(4))
    assert (
        problems.drift(*(values(o.parameters) for o in (ours, native)), problems.weights()) < 1e-5
    )
    ours.set(eps=0.5, weight_decay=0.25)
    assert ours.rule == polyopt.AdamW(lr=0.05, eps=0.5, weight_decay=0.25, bias_correction=False)
    with pytest.raises(ValueError, match="no arguments for this value of 'amsgrad'"):
        ours.set(amsgrad=True)


def test_a_drop_in_refuses_an_lr_that_its_checkpoint_cannot_hold():
    a, b, c, _ = parameters()
    optimizer = polyopt_mindspore.SGD(
        [{"params": [a]}, {"params": [b]}, {"params": [c], "lr": 1.0}]
    )
    with pytest.raises(ValueError, match="Group 1 shares its learning rate"):
        optimizer.set(group=1, lr=0.5)
    optimizer.set(group=2, lr=0.5)
    assert [value(each) for each in optimizer.get_lr()] == [np.float32(0.1)] * 2 + [0.5]


@pytest.mark.parametrize("mode", [lambda each: each, jitted], ids=["fused", "jit"])
@pytest.mark.parametrize("name", ["SGD", "AdamWeightDecay", "Optimizer"])
def test_centralization(name, mode):
    shapes = [(5, 16), (3, 32, 2), (4, 7), (16,)]  # Only a second axis of 16n qualifies.
    start, gradients = problems.weights(shapes), problems.gradients(10, shapes, smallest=0.1)
    params, arguments = parameters(start), {"learning_rate": 0.05, "weight_decay": 0.5}
    groups = [{"params": params, "grad_centralization": True}]
    if name == "Optimizer":
        name = "SGD"
        optimizer = polyopt_mindspore.Optimizer(groups, polyopt.SGD(lr=0.05, weight_decay=0.5))
    else:
        optimizer = getattr(polyopt_mindspore, name)(groups, **arguments)
    run(mode(optimizer), gradients)
    expected = transcribe(name, arguments, start, gradients, centralize=True)
    assert problems.drift(values(params), [expected[each.name] for each in params], start) < 1e-5


def test_native_centralization_still_has_no_cpu_kernel():
    params = parameters(problems.weights([(2, 16)]))
    with pytest.raises(RuntimeError, match="Centralization"):
        nn.SGD([{"params": params, "grad_centralization": True}])((ops.ones((2, 16)),))

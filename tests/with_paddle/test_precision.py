"""Half precision, master weights and Paddle's AMP tools.

A CPU build turns those tools off, although it has the kernels that they need. The `accelerator`
fixture answers their question about the device, and the rest of their code is the real one.
"""

import importlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle_runs import (
    GRADS,
    START,
    Net,
    assert_follows,
    assert_identical,
    give,
    layout,
    loss_of,
    new_process,
    parameters,
    run,
    tensors_of,
    through_file,
    train,
    values,
)

import polyopt
import polyopt_paddle
from conformance.references.paddle_transcriptions import transcribed
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt_paddle import Optimizer, export, resume
from problems import RowNormalized

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
both_halves = pytest.mark.parametrize("half", HALVES.values(), ids=HALVES)


@pytest.fixture
def accelerator(monkeypatch):
    class Tracer:
        _expected_place = SimpleNamespace(
            is_gpu_place=lambda: False, is_xpu_place=lambda: False, is_custom_place=lambda: True
        )

        def __getattr__(self, name):
            return getattr(paddle.base.framework._dygraph_tracer(), name)

        def __setattr__(self, name, value):
            setattr(paddle.base.framework._dygraph_tracer(), name, value)

    casting = importlib.import_module("paddle.amp.auto_cast")
    monkeypatch.setattr(casting, "_dygraph_tracer", Tracer)
    monkeypatch.setattr(paddle.amp.grad_scaler, "_dygraph_tracer", Tracer)
    monkeypatch.setattr(casting, "_is_custom_device_bfloat16_supported", lambda: False)
    monkeypatch.setattr(casting.amp_global_state(), "amp_dtype", "float16")


def with_masters(module, name, params, masters=True):
    optimizer = getattr(module, name)(0.01, parameters=params)
    optimizer._multi_precision = masters  # Only `amp.decorate` can set it on some classes.
    return optimizer


@both_halves
@pytest.mark.parametrize("name", DIALECTS)
def test_master_weights_follow_a_float64_transcription_across_a_reload(name, half):
    start = [each.astype(half) for each in START]
    steps = [[grad.astype(half) for grad in grads] for grads in GRADS[:40]]
    params = parameters(start)
    optimizer = with_masters(polyopt_paddle, name, params)
    copies = parameters(run(optimizer, params, steps[:20]))
    resumed = with_masters(polyopt_paddle, name, copies)
    resumed.set_state_dict(through_file(optimizer.state_dict()))
    found = run(resumed, copies, steps[20:])
    run(optimizer, params, steps[20:])
    assert_identical(tensors_of(resumed.state_dict()), tensors_of(optimizer.state_dict()))

    masters = values(resumed.state_dict()["master_weights"].values())
    assert_identical(found, [master.astype(half) for master in masters])
    expected = transcribed(name, start, steps, [0.01] * 40)
    limit = 1e-3 if name == "Adadelta" else 2e-5  # At this lr Adadelta barely moves.
    assert_follows(masters, expected, [each.astype(np.float64) for each in start], limit)


@pytest.mark.filterwarnings("ignore:Accumulating with FP16")
@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize("name", DIALECTS)
def test_half_precision_state_has_the_native_layout_and_loads_there(name, masters):
    """The native classes have no CPU kernel for this, but they can make their state."""
    params = parameters(dtype=np.float16)
    optimizer = with_masters(polyopt_paddle, name, params, masters)
    run(optimizer, params, GRADS[:1])
    block = paddle.static.default_main_program().global_block()
    with new_process():
        native = with_masters(paddle.optimizer, name, params, masters)
        native._create_accumulators(block, params)
    found, expected = layout(optimizer.state_dict()), layout(native.state_dict())
    upcast = {key for key in expected if found[key] != expected[key]}
    # Half precision would lose the step count, or what the master weights are there to keep.
    if name == "Adamax" and not masters:
        assert upcast == {f"p{at}_beta1_pow_acc_0" for at in range(4)}
    elif name in ("ASGD", "Rprop") and masters:
        assert {found[key][1] for key in upcast} == {np.dtype("float32")}
    else:
        assert found == expected
        with new_process():
            native = with_masters(paddle.optimizer, name, params, masters)
            native.set_state_dict(through_file(optimizer.state_dict()))
            native._create_accumulators(block, params)
        assert_identical(tensors_of(native.state_dict()), tensors_of(optimizer.state_dict()))


def test_use_lowprecision_moment():
    params = parameters(dtype=ml_dtypes.bfloat16)
    optimizer = polyopt_paddle.AdamW(parameters=params, use_lowprecision_moment=True)
    run(optimizer, params, GRADS[:1])
    assert optimizer.state_dict()["p0_moment2_0"].dtype == paddle.bfloat16


@both_halves
@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_a_rule_with_master_weights_is_the_float32_run(half, engine):
    truncates = paddle.full([], 1 - 2**-13).astype("float16").astype("float32").item() < 1
    if truncates and half is np.float16 and engine != "fused":
        pytest.skip("this Paddle's CPU cast to float16 cannot round to nearest")

    def started(arrays):
        params = parameters(arrays)
        groups = [{"params": params, "transposed": True}]
        return Optimizer(groups, RowNormalized(), master_weights=True, engine=engine), params

    start = [each.astype(half) for each in START]
    steps = [[grad.astype(half) for grad in grads] for grads in GRADS[:10]]
    wide = [[grad.astype(np.float32) for grad in grads] for grads in (start, *steps)]
    expected = run(*started(wide[0]), wide[1:])
    assert_identical(run(*started(start), steps), [each.astype(half) for each in expected])


@both_halves
def test_master_weights_move_with_the_run(half):
    models = [Net(), Net(seed=1)]
    for model in models:
        model.to(dtype=np.dtype(half).name)
    steps = [[np.cos(at + each) for each in models[0].first_weights()] for at in range(6)]
    optimizer = polyopt_paddle.AdamW(parameters=models[0].parameters(), multi_precision=True)
    run(optimizer, models[0].parameters(), steps[:3])
    resumed = resume(export(models[0], optimizer), models[1])
    run(resumed, models[1].parameters(), steps[3:])
    run(optimizer, models[0].parameters(), steps[3:])
    masters = [
        values(each.state_dict()["master_weights"].values()) for each in (resumed, optimizer)
    ]
    assert_identical(*masters)


def test_master_weights_follow_a_reloaded_model():
    params = parameters([np.ones(3, np.float16)])
    optimizer = polyopt_paddle.SGD(0.25, parameters=params, multi_precision=True)
    run(optimizer, params, [[np.ones(3)]])
    params[0].set_value(np.full(3, 8, np.float16))
    assert_identical(run(optimizer, params, [[np.ones(3)]]), [np.full(3, 7.75, np.float16)])


def test_a_model_cast_after_its_first_steps_keeps_its_state():
    model, other = Net(), Net()
    steps = [[np.cos(at + each) for each in model.first_weights()] for at in range(10)]
    optimizer = polyopt_paddle.Adam(0.01, parameters=model.parameters())
    run(optimizer, model.parameters(), steps[:5])
    model.to(dtype="float64")
    found = run(optimizer, model.parameters(), steps[5:])
    expected = run(
        polyopt_paddle.Adam(0.01, parameters=other.parameters()), other.parameters(), steps
    )
    assert {each.dtype.name for each in tensors_of(optimizer.state_dict()).values()} == {"float64"}
    assert_follows(found, expected, model.first_weights())


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("call", ["step", "minimize"])
def test_grad_scaler_skips_an_overflow_as_with_the_native_class(call):
    def scaled(module, steps):
        model = Net()
        optimizer = module.NAdam(0.01, epsilon=1e-4, parameters=model.parameters())
        scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=2)
        for step in steps:
            loss = scaler.scale(loss_of(model, step or 0) * (np.inf if step is None else 1.0))
            loss.backward()
            if call == "step":
                scaler.step(optimizer)
                scaler.update()
            else:
                scaler.minimize(optimizer, loss)
            assert scaler.state_dict()["decr_count"] == (step is None)
            optimizer.clear_grad(False)
        return values(model.parameters()), list(tensors_of(optimizer.state_dict()).values())

    found, state = scaled(polyopt_paddle, [None, 1, 2, None, 3, 4])
    unskipped, unskipped_state = scaled(polyopt_paddle, [1, 2, 3, 4])
    assert_identical(found + state, unskipped + unskipped_state)
    expected, _ = scaled(paddle.optimizer, [None, 1, 2, None, 3, 4])
    assert_follows(found, expected, Net().first_weights(), 1e-4)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("master_grad", [False, True])
def test_decorate_turns_master_weights_on(master_grad):
    layer = paddle.nn.Linear(2, 2, bias_attr=False)
    layer.weight.set_value(np.ones((2, 2), np.float32))
    optimizer = Optimizer(layer.parameters(), polyopt.SGD(lr=2**-14))
    layer, optimizer = paddle.amp.decorate(layer, optimizer, level="O2")
    for _ in range(16):  # Each step alone would be lost in float16.
        give(layer.parameters(), [np.ones((2, 2))])
        if master_grad:
            paddle.base.core.eager.set_master_grads(layer.parameters())
            assert layer.weight.grad.dtype == paddle.float32
        optimizer.step()
    assert_identical(values(layer.parameters()), [np.full((2, 2), 1 - 2**-10, np.float16)])


@pytest.mark.usefixtures("accelerator")
def test_a_step_under_auto_cast_is_the_same():
    levels, tracer = [], paddle.base.framework._dygraph_tracer()

    class Watched(RowNormalized):
        def update(self, xp, param, grad, state, step):
            levels.append(tracer._amp_level)
            return super().update(xp, param, grad, state, step)

    def started():
        model = Net()
        return model, Optimizer(model.parameters(), Watched(), model=model, engine="eager")

    expected = train(*started(), [0])
    model, optimizer = started()
    levels.clear()
    loss_of(model, 0).backward()
    with paddle.amp.auto_cast(level="O2"):
        optimizer.step()
        assert tracer._amp_level == paddle.base.core.AmpLevel.O2
    assert set(levels) == {paddle.base.core.AmpLevel.O0}
    assert_identical(values(model.parameters()), expected)

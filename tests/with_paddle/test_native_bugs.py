"""Native bugs that the drop-ins leave out. Each test fails once Paddle mends its bug."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle_runs import GRADS, START, give, new_process, parameters, run, tensor, values
from transcriptions import nadam, transcribed

import polyopt_paddle
from problems import drift


def after(module, name, steps=5, **options):
    params = parameters()
    return run(getattr(module, name)(0.01, parameters=params, **options), params, GRADS[:steps])


def rescale_grad(module):
    expected, _ = transcribed("Momentum", START, GRADS[:5], [0.01] * 5, rescale_grad=0.25)
    return drift(after(module, "Momentum", rescale_grad=0.25), expected, START)


def tensor_betas(module):
    betas = {"beta1": 0.5, "beta2": 0.6}
    expected, _ = transcribed("Adam", START, GRADS[:5], [0.01] * 5, **betas)
    tensors = {key: paddle.to_tensor([value]) for key, value in betas.items()}
    return drift(after(module, "Adam", **tensors), expected, START)


def sparse_adam_is_a_step_ahead(module):
    layer = paddle.nn.Embedding(3, 2, sparse=True)
    start = values(layer.parameters())
    layer(tensor([0, 1, 2])).sum().backward()
    module.Adam(0.1, parameters=layer.parameters()).step()
    return drift(values(layer.parameters()), [start[0] - 0.1], start)


def nadam_schedule_freezes(module):
    steps, params = 3000, parameters([np.zeros(2, np.float32)])
    state = {"moment1": 0.0, "moment2": 1.0, "mu_product": 0.0, "beta2_pow": 0.999**steps}
    state["momentum_decay_pow"] = np.cumprod(np.full(steps, 0.96, np.float32))[-1]
    optimizer = module.NAdam(0.1, parameters=params)
    optimizer.set_state_dict({f"p0_{k}_0": np.full(2, v, np.float32) for k, v in state.items()})
    expected = nadam(state, np.zeros(2), np.ones(2), steps + 1, 0.1)
    return drift(run(optimizer, params, [[np.ones(2)]]), [expected])


def adamax_counts_a_skipped_step(module):
    params = parameters()
    optimizer = module.Adamax(0.01, parameters=params)
    for grads, skipped in ((GRADS[9], True), (GRADS[0], False)):
        give(params, grads)
        optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([skipped]))
        optimizer.step()
    return drift(values(params), transcribed("Adamax", START, GRADS[:1], [0.01])[0], START)


def bfloat16_masters_stand_still(name):
    def error(module):
        params = parameters([np.ones((2, 2), ml_dtypes.bfloat16)])
        optimizer = getattr(module, name)(0.25, parameters=params, multi_precision=True)
        run(optimizer, params, [[np.ones((2, 2))]])
        return drift(
            values(optimizer.state_dict()["master_weights"].values()), [np.full((2, 2), 0.75)]
        )

    return error


def rprop_ignores_a_multiplier(module):
    params = parameters()
    optimizer = module.Rprop(0.01, parameters=[{"params": params, "learning_rate": 2.0}])
    expected, _ = transcribed("Rprop", START, GRADS[:3], [0.02] * 3)
    return drift(run(optimizer, params, GRADS[:3]), expected, START)


def minimize_ignores_no_grad_set(module):
    params = parameters()
    give(params, GRADS[0])
    module.SGD(1.0, parameters=params).minimize(params[0].sum(), no_grad_set={"p1"})
    return drift(values(params[1:2]), START[1:2])


WRONG_NUMBERS = {
    "Momentum ignores rescale_grad": rescale_grad,
    "Tensor betas start from the defaults": tensor_betas,
    "sparse Adam is a step ahead": sparse_adam_is_a_step_ahead,
    "NAdam's schedule freezes": nadam_schedule_freezes,
    "Adamax counts a skipped step": adamax_counts_a_skipped_step,
    "SGD's bfloat16 masters stand still": bfloat16_masters_stand_still("SGD"),
    "Rprop's bfloat16 masters stand still": bfloat16_masters_stand_still("Rprop"),
    "Rprop ignores a multiplier": rprop_ignores_a_multiplier,
    "minimize ignores no_grad_set": minimize_ignores_no_grad_set,
}


@pytest.mark.parametrize("error", WRONG_NUMBERS.values(), ids=WRONG_NUMBERS)
def test_only_the_native_class_is_wrong(error):
    assert error(polyopt_paddle) < 1e-5
    with new_process():
        assert error(paddle.optimizer) > 0.01


@pytest.mark.parametrize(
    ("name", "start"),
    [("Adam", [START[0], START[1].astype(np.float64)]), ("Rprop", [np.array(0.5, np.float32)])],
    ids=["Adam on mixed types", "Rprop on a lone 0-d parameter"],
)
def test_only_the_native_class_fails(name, start):
    steps = [[np.ones_like(each) for each in start]]
    params = parameters(start)
    found = run(getattr(polyopt_paddle, name)(0.01, parameters=params), params, steps)
    assert drift(found, transcribed(name, start, steps, [0.01])[0], start) < 1e-5
    with pytest.raises((ValueError, IndexError)):
        run(getattr(paddle.optimizer, name)(0.01, parameters=params), params, steps)


def test_only_the_native_class_fails_to_clip_a_sparse_gradient_by_value():
    layer, clip = paddle.nn.Embedding(3, 2, sparse=True), paddle.nn.ClipGradByValue(0.5)
    (start,) = values(layer.parameters())
    layer(tensor([0, 1, 2, 2])).sum().backward()
    polyopt_paddle.SGD(1.0, parameters=layer.parameters(), grad_clip=clip).step()
    np.testing.assert_array_equal(layer.weight.numpy(), start - 0.5)
    # The native kernel misreads memory, so it may fail in any way: it gets a process of its own.
    script = """if True:
        import paddle
        layer, clip = paddle.nn.Embedding(3, 2, sparse=True), paddle.nn.ClipGradByValue(0.5)
        layer(paddle.to_tensor([0, 1, 2, 2])).sum().backward()
        expected = layer.weight.numpy() - 0.5
        print("ready", flush=True)
        paddle.optimizer.SGD(1.0, parameters=layer.parameters(), grad_clip=clip).step()
        assert (layer.weight.numpy() == expected).all()
    """
    native = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ready" in native.stdout
    assert native.returncode

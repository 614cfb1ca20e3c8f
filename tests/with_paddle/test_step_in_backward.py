"""Stepping during the backward pass gives the ordinary step's bits, or is refused."""

import numpy as np
import paddle
import pytest
from paddle import nn

import polyopt
import polyopt_paddle
from polyopt.adapter import backward
from polyopt_paddle import step_in_backward

TOKENS = paddle.arange(24).reshape([2, 12])


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.table, self.shared, self.rare = (
            nn.Embedding(80, 64),
            nn.Linear(64, 64),
            nn.Linear(64, 64),
        )
        self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
        self.layers[1].bias.stop_gradient = True

    def forward(self, tokens, rare=False):
        x = self.shared(self.layers(self.shared(self.table(tokens)).tanh()))
        return (
            paddle.matmul(self.rare(x) if rare else x, self.table.weight, transpose_y=True)
            .square()
            .mean()
        )


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 8192)


def assert_same(one, other):
    for found, expected in zip(one.parameters(), other.parameters(), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


@pytest.mark.parametrize(
    "make",
    [
        lambda x: polyopt_paddle.AdamW(parameters=x, grad_clip=nn.ClipGradByNorm(1e-3)),
        lambda x: polyopt_paddle.Optimizer(x, polyopt.Lamb()),
        lambda x: polyopt_paddle.Optimizer(x, polyopt.AdamW(), state_dtype="int8"),
    ],
    ids=["drop-in", "Lamb", "int8"],
)
def test_tied_weights_and_accumulation_give_the_ordinary_bits(make):
    models = [Tied() for _ in range(2)]
    ordinary, early = (make(each.parameters()) for each in models)
    for step in range(4):
        for model in models if step % 2 else ():
            model(TOKENS + 30, rare=True).backward()
        models[0](TOKENS + step).backward()
        ordinary.step()
        ordinary.clear_grad(set_to_zero=False)
        with step_in_backward(early):
            models[1](TOKENS + step).backward()
        assert all(each.grad is None for each in models[1].parameters())
    assert_same(*models)
    assert not np.array_equal(models[1].rare.weight.numpy(), Tied().rare.weight.numpy())


def test_gradients_are_freed_while_the_pass_goes_on():
    model, held = Tied(), []
    model.layers[0].weight.register_hook(
        lambda _: held.extend(x.grad for x in model.layers[1:].parameters() if x.ndim == 2)
    )
    with step_in_backward(polyopt_paddle.AdamW(parameters=model.parameters())):
        model(TOKENS).backward()
    assert held == [None] * 3
    model(TOKENS).backward()  # Outside, nothing is stepped or freed.
    assert model.layers[3].weight.grad is not None


def test_clipping_and_scalers_are_refused_before_any_write():
    model, scaler = Tied(), paddle.amp.GradScaler()
    scaler._enable = True  # Paddle turns it off on the CPU.
    params, clip = model.parameters(), nn.ClipGradByGlobalNorm(1.0)
    for optimizer, scale, why in [
        (polyopt_paddle.Optimizer(params, polyopt.AdamW(), max_grad_norm=1.0), abs, "global norm"),
        (polyopt_paddle.AdamW(parameters=params, grad_clip=clip), abs, "global norm"),
        (polyopt_paddle.AdamW(parameters=params), lambda x: scaler.scale(x), "loss scaler"),
        (paddle.optimizer.AdamW(parameters=params), abs, "drop-in"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=why), step_in_backward(optimizer):
            scale(model(TOKENS)).backward()
    assert_same(model, Tied())


def test_a_second_gradient_is_refused():
    model = Tied()

    def twice():
        for _ in range(2):
            model(TOKENS).backward()

    with (
        pytest.warns(RuntimeWarning, match="cut short"),
        pytest.raises(RuntimeError, match="second gradient"),
        step_in_backward(polyopt_paddle.AdamW(parameters=model.parameters())),
    ):
        twice()


def test_a_weight_that_the_pass_still_needs_raises():
    weight, x = paddle.create_parameter([64, 64], "float32"), paddle.ones([64, 64])
    x.stop_gradient = False
    bias = paddle.create_parameter([64], "float32")
    loss = (x @ weight.detach() @ weight + bias).sum()
    with (
        pytest.warns(RuntimeWarning, match="cut short"),
        pytest.raises(Exception, match="inplace"),
        step_in_backward(polyopt_paddle.AdamW(parameters=[weight, bias])),
    ):
        loss.backward()


def test_clipping_after_the_pass_raises():
    model = Tied()

    def loop():
        model(TOKENS).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)

    with (
        pytest.warns(RuntimeWarning, match="cut short"),
        pytest.raises(RuntimeError, match="clip_grad_norm_"),
        step_in_backward(polyopt_paddle.AdamW(parameters=model.parameters())),
    ):
        loop()


@pytest.mark.parametrize("how", ["step", "minimize"])
def test_a_step_inside_takes_the_rest_once(how):
    models = [Tied() for _ in range(2)]
    ordinary, early = (polyopt_paddle.AdamW(parameters=each.parameters()) for each in models)
    for step in range(2):
        models[0](TOKENS + step).backward()
        ordinary.step()
        ordinary.clear_grad(set_to_zero=False)
        with step_in_backward(early):
            loss = models[1](TOKENS + step)
            loss.backward()
            early.step() if how == "step" else early.minimize(loss)
    assert_same(*models)
    states = (each.state_dict().values() for each in (ordinary, early))
    for found, expected in zip(*states, strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


def _assign(param):
    param.grad = param.grad.clip(-1e9, 1e9)


@pytest.mark.parametrize(
    "clip",
    [
        lambda param: param.grad.data.detach().clip_(-1e9, 1e9),
        lambda param: param.grad.set_value(param.grad.clip(-1e9, 1e9)),
        lambda param: param.grad.data.copy_(param.grad.clip(-1e9, 1e9), False),
        _assign,
    ],
    ids=["data", "set_value", "copy_", "assignment"],
)
def test_clipping_by_any_kind_of_write_raises(clip):
    model = Tied()

    def loop():
        model(TOKENS).backward()
        for param in model.parameters():
            if param.grad is not None:
                clip(param)

    with (
        pytest.warns(RuntimeWarning, match="cut short"),
        pytest.raises(RuntimeError, match="changed after the pass"),
        step_in_backward(polyopt_paddle.AdamW(parameters=model.parameters())),
    ):
        loop()


def test_clipping_and_stepping_afterwards_raise_until_there_are_new_gradients():
    model = Tied()
    optimizer = polyopt_paddle.AdamW(parameters=model.parameters())

    def take_step():
        with step_in_backward(optimizer):
            model(TOKENS, rare=True).backward()

    take_step()
    with pytest.raises(RuntimeError, match="clipped afterwards"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="already taken this step"):
        optimizer.step()
    take_step()
    model(TOKENS).backward()  # One layer gets no gradient from this.
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0
    optimizer.step()

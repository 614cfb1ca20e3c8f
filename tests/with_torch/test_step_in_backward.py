"""Stepping during the backward pass gives the ordinary step's bits, or is refused."""

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

import polyopt
import polyopt_torch
from polyopt.adapter import backward
from polyopt_torch import step_in_backward

TOKENS = torch.arange(24).reshape(2, 12)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.shared, self.rare = (
            nn.Embedding(80, 64),
            nn.Linear(64, 64),
            nn.Linear(64, 64),
        )
        self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
        self.layers[1].bias.requires_grad_(False)

    def forward(self, tokens, rare=False):
        x = self.shared(self.layers(self.shared(self.table(tokens)).tanh()))
        return ((self.rare(x) if rare else x) @ self.table.weight.T).float().square().mean()


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 8192)


class OwnStep(polyopt_torch.AdamW):
    def step(self):
        super().step()


def general(rule, **settings):
    return lambda params: polyopt_torch.Optimizer(params, rule, **settings)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (polyopt_torch.AdamW, torch.float32),
        (general(polyopt.Lamb()), torch.float32),
        (general(polyopt.AdamW(), engine="foreach"), torch.float32),
        (general(polyopt.AdamW(), state_dtype="int8", rounding="stochastic"), torch.bfloat16),
    ],
    ids=["drop-in", "Lamb", "foreach", "int8"],
)
def test_tied_weights_and_accumulation_give_the_ordinary_bits(make, dtype):
    models = [Tied().to(dtype) for _ in range(2)]
    ordinary, early = optimizers = [make(each.parameters()) for each in models]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    for step in range(4):
        for model in models if step % 2 else ():
            model(TOKENS + 30, rare=True).backward()
        models[0](TOKENS + step).backward()
        ordinary.step()
        ordinary.zero_grad()
        with step_in_backward(early):
            models[1](TOKENS + step).backward()
        assert all(each.grad is None for each in models[1].parameters())
        for each in schedules:
            each.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        early.state_dict()["state"], ordinary.state_dict()["state"], rtol=0, atol=0
    )


def test_gradients_are_freed_while_the_pass_goes_on():
    model, held = Tied(), []
    for each in model.layers.parameters():
        if each.requires_grad:
            each.register_post_accumulate_grad_hook(
                lambda _: held.append(
                    sum(x.grad.nbytes for x in model.parameters() if x.grad is not None)
                )
            )
    with step_in_backward(polyopt_torch.AdamW(model.parameters())):
        model(TOKENS).backward()
    assert 16384 <= max(held) < 16384 + 8192
    model(TOKENS).backward()  # Outside, nothing is stepped or freed.
    assert model.layers[0].weight.grad is not None


def test_clipping_scalers_hooks_and_other_classes_are_refused_before_any_write():
    model = Tied()
    hooked, scaler = polyopt_torch.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    hooked.register_step_pre_hook(lambda *arguments: None)
    for optimizer, scale, why in [
        (general(polyopt.AdamW(), max_grad_norm=1.0)(model.parameters()), abs, "global norm"),
        (polyopt_torch.AdamW(model.parameters()), lambda x: scaler.scale(x), "loss scaler"),
        (hooked, abs, "hook"),
        (OwnStep(model.parameters()), abs, "of its own"),
        (torch.optim.AdamW(model.parameters()), abs, "drop-in"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=why), step_in_backward(optimizer):
            scale(model(TOKENS)).backward()
    torch.testing.assert_close(model.state_dict(), Tied().state_dict(), rtol=0, atol=0)
    assert scaler.scale(torch.ones(())) == 65536


def test_a_scaler_that_is_off_is_no_obstacle():
    model, scaler = Tied(), torch.amp.GradScaler("cpu", enabled=False)
    with step_in_backward(polyopt_torch.AdamW(model.parameters())):
        scaler.scale(model(TOKENS)).backward()
    assert not torch.equal(model.table.weight, Tied().table.weight)


def test_a_second_gradient_is_refused():
    model = Tied()
    x = torch.ones(2, 64, requires_grad=True)
    for _ in range(2):
        x = checkpoint(model.shared, x, use_reentrant=True)
    with (
        pytest.warns(RuntimeWarning, match="cut short"),
        pytest.raises(RuntimeError, match=r"second gradient.*use_reentrant=False"),
        step_in_backward(polyopt_torch.AdamW(model.parameters())),
    ):
        x.sum().backward()


def test_a_weight_that_the_pass_still_needs_raises():
    weight, x = nn.Parameter(torch.ones(64, 64)), torch.ones(64, 64, requires_grad=True)
    bias = nn.Parameter(torch.ones(64))
    loss = (x @ weight.detach() @ weight + bias).sum()
    with (
        pytest.warns(RuntimeWarning, match="cut short"),
        pytest.raises(RuntimeError, match="inplace"),
        step_in_backward(polyopt_torch.AdamW([weight, bias])),
    ):
        loss.backward()


@pytest.mark.filterwarnings("ignore:The step was cut short")
@pytest.mark.parametrize("bucket", [1, 2**30])
def test_clipping_after_the_pass_raises_whatever_the_size_of_the_model(bucket, monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", bucket)
    model = Tied()

    def loop():
        model(TOKENS).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)

    with (
        pytest.raises(RuntimeError, match="clip_grad_norm_"),
        step_in_backward(polyopt_torch.AdamW(model.parameters())),
    ):
        loop()


def ordinary_step():
    model = Tied()
    optimizer = polyopt_torch.AdamW(model.parameters())
    model(TOKENS).backward()
    optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("how", ["a step inside", "a closure", "compiled"])
def test_each_parameter_steps_once(how):
    model = Tied()
    optimizer = polyopt_torch.AdamW(model.parameters())

    def step():
        with step_in_backward(optimizer):
            if how == "a closure":
                optimizer.step(lambda: model(TOKENS).backward())
            else:
                model(TOKENS).backward()
            if how == "a step inside":
                optimizer.step()
                optimizer.zero_grad()

    try:
        (torch.compile(step, backend="eager") if how == "compiled" else step)()
    finally:
        torch.compiler.reset()
    torch.testing.assert_close(model.state_dict(), ordinary_step(), rtol=0, atol=0)


@pytest.mark.parametrize("again", ["step", "backward"])
def test_a_second_step_inside_is_refused(again):
    model = Tied()
    optimizer = polyopt_torch.AdamW(model.parameters())
    with step_in_backward(optimizer):
        model(TOKENS).backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="inside one step_in_backward"):
            optimizer.step() if again == "step" else model(TOKENS).backward()
    torch.testing.assert_close(model.state_dict(), ordinary_step(), rtol=0, atol=0)


def test_clipping_or_stepping_afterwards_is_refused():
    model = Tied()
    optimizer = polyopt_torch.AdamW(model.parameters())
    with step_in_backward(optimizer):
        model(TOKENS).backward()
    other = nn.Parameter(torch.ones(3))
    other.grad = torch.ones(3)
    for clip in (nn.utils.clip_grad_norm_, Accelerator(cpu=True).clip_grad_norm_):
        for params in (model.parameters(), [other, *model.parameters()], []):
            with pytest.raises(RuntimeError, match="clipped afterwards"):
                clip(params, 1.0)
    assert nn.utils.clip_grad_norm_(Tied().parameters(), 1.0) == 0
    with pytest.raises(RuntimeError, match="already taken this step"):
        optimizer.step()

    with step_in_backward(optimizer):
        model(TOKENS).backward()
    model(TOKENS).backward()  # An ordinary step may follow.
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0
    optimizer.step()
    assert optimizer.state[model.table.weight]["step"] == 3


def test_clipping_through_data_is_refused():
    model = Tied()

    def step():
        with step_in_backward(polyopt_torch.SGD(model.parameters())):
            model(TOKENS).backward()
            for grad in (each.grad for each in model.parameters() if each.grad is not None):
                grad.data.clamp_(-1e9, 1e9)

    with pytest.warns(RuntimeWarning, match="cut short"), pytest.raises(RuntimeError, match="data"):
        step()
    assert {type(each.grad) for each in model.parameters()} == {torch.Tensor, type(None)}


def test_a_learning_rate_that_changes_within_the_step_is_refused():
    model = Tied()
    optimizer = polyopt_torch.SGD(model.parameters())

    def step():
        with step_in_backward(optimizer):
            model(TOKENS).backward()
            optimizer.param_groups[0]["lr"] = 0.5

    with pytest.warns(RuntimeWarning, match="cut short"), pytest.raises(RuntimeError, match="rate"):
        step()

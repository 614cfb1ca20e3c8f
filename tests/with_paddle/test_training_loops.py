"""Paddle's ways of running a training loop."""

import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle_runs import (
    GRADS,
    Net,
    assert_follows,
    assert_identical,
    batch,
    give,
    loss_of,
    parameters,
    run,
    tensor,
    train,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from polyopt.runtime.backend import View
from polyopt_paddle import Optimizer
from problems import IN_GRAPHS, drift, gradients, weights

every_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
# A large epsilon keeps rounding errors in tiny gradients from deciding a step.
BUILDERS = {
    "native": lambda p, **k: paddle.optimizer.AdamW(wave(), epsilon=1e-3, parameters=p, **k),
    "drop-in": lambda p, **k: polyopt_paddle.AdamW(wave(), epsilon=1e-3, parameters=p, **k),
    "rule": lambda p: Optimizer(p, polyopt.AdamW(eps=1e-3), learning_rate=wave()),
}
ours = pytest.mark.parametrize("kind", ["drop-in", "rule"])


def assert_like_native(kind, loop):
    results = []
    for each in (kind, "native"):
        model = Net()
        loop(model, BUILDERS[each](model.parameters()))
        results.append(values(model.parameters()))
    assert_follows(*results, model.first_weights(), 5e-5)


@ours
def test_minimize(kind):
    def loop(model, optimizer):
        for step in range(8):
            loss = loss_of(model, step)
            loss.backward()
            chosen = model.parameters()[: 3 if step % 2 else 7]
            _, pairs = optimizer.minimize(loss, parameters=chosen if step % 2 else None)
            assert [param.name for param, _ in pairs] == [param.name for param in chosen]
            optimizer.clear_grad()

    assert_like_native(kind, loop)


def test_minimize_with_groups_a_no_grad_set_and_a_stranger():
    params = parameters()
    before = values(params)
    optimizer = polyopt_paddle.SGD(parameters=[{"params": params[:1]}, {"params": params[1:3]}])
    give(params, GRADS[0])
    with pytest.raises(ValueError, match="'p3' is not among"):
        optimizer.minimize(params[0].sum(), parameters=params)
    optimizer.minimize(params[0].sum(), no_grad_set={"p1"})
    moved = [bool((now != then).any()) for now, then in zip(values(params), before, strict=True)]
    assert moved == [True, False, True, False]


@ours
def test_accumulated_and_tied_gradients(kind):
    def loop(model, optimizer):
        for step in range(6):
            hidden = model.table(tensor(batch(step)[0]))
            (loss_of(model, step) + (hidden @ model.table.weight.T).mean()).backward()
            if step % 2:
                optimizer.step()
                optimizer.clear_grad(set_to_zero=step == 1)

    assert_like_native(kind, loop)


@ours
def test_as_the_inner_optimizer_of_look_ahead(kind):
    def loop(model, optimizer):
        train(model, paddle.incubate.LookAhead(optimizer, k=2), range(6))

    assert_like_native(kind, loop)


def test_main_grad_takes_the_place_of_the_gradient():
    params = parameters([np.zeros(2, np.float32)])
    params[0].main_grad = paddle.to_tensor([1.0, 2.0])
    polyopt_paddle.SGD(1.0, parameters=params).step()
    assert params[0].tolist() == [-1.0, -2.0]


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, at):
        return tuple(each[at] for each in batch(0, 24))


def fit(network, optimizer, load=None, **options):
    model = paddle.Model(network)
    model.prepare(optimizer, nn.MSELoss())
    if load:
        model.load(load)
    model.fit(Samples(), batch_size=4, shuffle=False, verbose=0, **options)
    return model


@ours
def test_model_fit(kind):
    assert_like_native(kind, fit)


@pytest.mark.parametrize(
    "build",
    [
        BUILDERS["rule"],
        BUILDERS["drop-in"],
        lambda p: BUILDERS["drop-in"](p, name="mine"),
        lambda p: polyopt_paddle.Adadelta(1.0, parameters=p),
        lambda p: Optimizer(p, polyopt.Adan()),
    ],
)
def test_model_save_and_load_resume_exactly(build, tmp_path):
    first, second, path = Net(), Net(seed=1), str(tmp_path / "run")
    optimizer = build(first.parameters())
    fit(first, optimizer).save(path)
    fit(first, optimizer)
    fit(second, build(second.parameters()), load=path)
    assert_identical(values(second.parameters()), values(first.parameters()))


@ours
@pytest.mark.parametrize("full_graph", [True, False])
def test_a_model_under_to_static(kind, full_graph):
    def loop(model, optimizer):
        train(paddle.jit.to_static(model, full_graph=full_graph), optimizer, range(4))

    assert_like_native(kind, loop)


def whole_step(model, optimizer, tokens, targets):
    loss = nn.functional.mse_loss(model(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


@ours
@pytest.mark.slow(keep=2)
def test_a_whole_step_under_to_static(kind):
    def loop(model, optimizer):
        step = paddle.jit.to_static(whole_step, full_graph=False)
        for at in range(4):
            step(model, optimizer, *map(tensor, batch(at)))
            optimizer._learning_rate.step()

    assert_like_native(kind, loop)


@ours
def test_a_step_inside_a_full_graph_is_refused(kind):
    model = Net()
    optimizer = BUILDERS[kind](model.parameters())

    def step():
        optimizer.step()

    with pytest.raises(RuntimeError, match="leave the step outside"):
        paddle.jit.to_static(step, full_graph=True)()


@every_engine
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("recording", [True, False])
def test_a_step_leaves_the_tracer_as_it_was(engine, training, recording, monkeypatch):
    model, tracer = Net(sparse=True), paddle.base.framework._dygraph_tracer()
    clip = nn.ClipGradByGlobalNorm(0.1)
    optimizer = Optimizer(model.parameters(), polyopt.Lamb(), grad_clip=clip, engine=engine)
    loss_of(model, 0).backward()
    monkeypatch.setattr(tracer, "_train_mode", training)
    monkeypatch.setattr(type(tracer), "trace_op", lambda *a, **k: pytest.fail("An op was traced."))
    with paddle.set_grad_enabled(recording):
        optimizer.step()
        assert (tracer._train_mode, paddle.is_grad_enabled()) == (training, recording)
    for param in model.parameters():
        assert (param.is_leaf, param.stop_gradient, param.inplace_version) == (True, False, 0)
    for state in optimizer.state_dict().values():
        assert (state.is_leaf, state.stop_gradient) == (True, True)


@pytest.mark.parametrize("cls", IN_GRAPHS, ids=lambda cls: cls.name)
def test_an_eager_step_reads_nothing_back_to_the_host(cls, monkeypatch):
    params = parameters()[:2]
    optimizer = Optimizer([{"params": params, "transposed": True}], cls(lr=0.1), engine="eager")
    before = run(optimizer, params, [GRADS[0][:2]])
    with monkeypatch.context() as patch:
        for name in ("numpy", "item", "tolist", "__bool__", "__float__", "__array__"):
            patch.setattr(paddle.Tensor, name, lambda *_, name=name: pytest.fail(name))
        patch.setattr(View, "numpy", lambda *_: pytest.fail("It borrowed host memory."))
        optimizer.step()
    assert drift(values(params), before) > 0


LARGE = [(400, 400), (300, 500)]  # enough for several threads


def large_run(seed):
    params = parameters(weights(LARGE, seed=seed))
    optimizer = Optimizer(params, polyopt.Lamb(), threads=2)
    return run(optimizer, params, gradients(5, LARGE, seed=seed))


def test_two_optimizers_on_two_threads():
    found = {}
    threads = [
        threading.Thread(target=lambda seed=seed: found.update({seed: large_run(seed)}))
        for seed in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_identical(found[0] + found[1], large_run(0) + large_run(1))


class Trains(paddle.io.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, at):
        return large_run(at)[0]


def test_forked_loader_workers_can_step_too():
    expected = [large_run(seed)[0] for seed in range(2)]  # This starts our threads first.
    loader = paddle.io.DataLoader(Trains(), num_workers=2, timeout=60, use_shared_memory=False)
    assert_identical([each.numpy()[0] for each in loader], expected)
    assert_identical(large_run(0)[:1], expected[:1])

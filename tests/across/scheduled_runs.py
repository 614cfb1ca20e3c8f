"""Runs with groups, schedules and half precision, saved as each framework's users save them."""

import numpy as np
from sides import GRADIENTS, MATRICES, SHAPES, START, side_of

import polyopt
from polyopt.adapter.driver import driver_for
from polyopt.model.arrays import numpy_dtype
from problems import rate_factor

RATE, STEPS = 0.5, 20


def _begin(framework):
    side = side_of(framework)
    model = side.model()
    for name, value in START.items():
        side.write(side.tensor(model, name), side.to_native(name, value))
    params = {name: side.tensor(model, name) for name in SHAPES}
    matrices = [params[name] for name in MATRICES]
    return (
        side,
        model,
        list(params.values()),
        matrices,
        [params[x] for x in SHAPES if x not in MATRICES],
    )


def _train(side, model, optimizer, params, scheduler, save):
    for step in range(STEPS):
        if step == STEPS // 2:
            save()
        side.step(optimizer, params, [side.to_native(*each) for each in GRADIENTS[step].items()])
        if scheduler:
            scheduler.step()
    return {name: side.from_native(name, side.read(side.tensor(model, name))) for name in START}


def restarting(step):
    return step % (STEPS // 2) / STEPS


def in_torch(folder, name="Adadelta", factor=rate_factor):
    side, model, params, matrices, rest = _begin("torch")
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "lr": RATE / 2}]
    optimizer = getattr(side.torch.optim, name)(groups, lr=RATE)
    scheduler = side.torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def save():
        side.torch.save({key: each.state_dict() for key, each in parts.items()}, folder / "run.pt")

    return _train(side, model, optimizer, params, scheduler, save)


def in_paddle(folder):
    side, model, params, matrices, rest = _begin("paddle")
    scheduler = side.paddle.optimizer.lr.LambdaDecay(RATE, rate_factor)
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "learning_rate": 0.5}]
    optimizer = side.paddle.optimizer.Adadelta(scheduler, rho=0.9, parameters=groups, name="mine")

    def save():
        whole = {"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 1}
        side.paddle.save(whole, str(folder / "run.pdparams"))

    return _train(side, model, optimizer, params, scheduler, save)


def in_mindspore(folder):
    side, model, params, matrices, rest = _begin("mindspore")
    rates = [RATE * rate_factor(step) for step in range(STEPS)]
    groups = [
        {"params": matrices, "weight_decay": 0.1},
        {"params": rest, "lr": [x / 2 for x in rates]},
    ]
    optimizer = side.mindspore.nn.Adadelta(groups, learning_rate=rates)
    cell = side.mindspore.nn.TrainOneStepCell(model, optimizer)

    def save():
        side.mindspore.save_checkpoint(
            cell,
            str(folder / "run.ckpt"),
            append_dict={"epoch_num": 1, "note": "x"},
            crc_check=True,
        )

    return _train(side, model, optimizer, params, None, save)


def with_masters(framework, steps, folder=None, code=None):
    """Step a bfloat16 Linear whose updates are too small for it."""
    side = side_of(framework)
    if framework == "paddle":
        side.paddle.utils.unique_name.switch()
        model = side.paddle.nn.Linear(4, 4)
        model.to(dtype="bfloat16")
    else:
        model = side.torch.nn.Linear(4, 4).bfloat16()
    scope, params = {"model": model}, list(model.parameters())
    if code:
        exec(code, scope)
    else:
        for param in params:
            side.adapter.backend.BACKEND.write(param, 1.0)
        scope["optimizer"] = side.adapter.Optimizer(
            params, polyopt.AdamW(lr=1e-4), master_weights=True
        )
    grad = np.arange(1, 17).reshape(4, 4) * (-1) ** np.arange(4)
    for step in steps:
        grads = [(grad.T if framework == "paddle" else grad) + step, grad[0]]
        driver_for(framework).step(
            scope["optimizer"], params, [x.astype(numpy_dtype("bfloat16")) for x in grads]
        )
    if folder:
        folder.mkdir()
        side.save(folder, model, scope["optimizer"])

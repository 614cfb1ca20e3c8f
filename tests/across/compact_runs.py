"""A model wide enough for compact state, in each framework. Arrays have torch's layout."""

import warnings

import numpy as np
from sides import side_of

import polyopt
from polyopt.model.arrays import numpy_dtype
from problems import gradients, rate_factor, weights

SHAPES = {
    "table.weight": (72, 64),
    "batch.weight": (64,),
    "batch.bias": (64,),
    "square.weight": (64, 64),
    "square.bias": (64,),
    "head.weight": (100, 70),
    "head.bias": (100,),
}
START = dict(zip(SHAPES, weights(SHAPES.values()), strict=True))
GRADIENTS = gradients(8, SHAPES.values(), smallest=1e-3)
RATE = 0.01
RULE = polyopt.AdamW(lr=RATE)


def opened(path):
    """Paddle's files do not hold a constant learning rate."""
    unsaved = any(path.glob("*.pdopt")) if path.is_dir() else False
    return polyopt.load(path, **{"set": {"learning_rate": RATE}} if unsaved else {})


def _model(framework, side, dtype):
    if framework == "torch":
        nn = side.torch.nn
        layers = {"table": nn.Embedding(72, 64), "batch": nn.BatchNorm1d(64)}
        return nn.ModuleDict(layers | {"square": nn.Linear(64, 64), "head": nn.Linear(70, 100)}).to(
            getattr(side.torch, dtype)
        )
    if framework == "paddle":
        nn = side.paddle.nn
        side.paddle.utils.unique_name.switch()
        layers = {"table": nn.Embedding(72, 64), "batch": nn.BatchNorm1D(64)}
        model = nn.LayerDict(layers | {"square": nn.Linear(64, 64), "head": nn.Linear(70, 100)})
        return model.to(dtype=dtype)
    nn, model = side.mindspore.nn, side.mindspore.nn.Cell()
    model.table, model.batch = nn.Embedding(72, 64), nn.BatchNorm1d(64)
    model.square, model.head = nn.Dense(64, 64), nn.Dense(70, 100)
    for param in model.get_parameters():
        param.assign_value(side.mindspore.ops.cast(param, getattr(side.mindspore, dtype)))
    return model


def train(framework, steps, dtype, *, source=None, code=None, load=None, save=None, **settings):
    """Return the weights. The run starts afresh, from a checkpoint, by code, or from own files."""
    side = side_of(framework)
    model, backend = _model(framework, side, dtype), side.adapter.backend.BACKEND
    params = {name: side.tensor(model, name) for name in SHAPES}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only torch counts a BatchNorm's batches")
        if source:
            optimizer = side.adapter.resume(opened(source), model, **settings)
        elif code:
            exec(code, scope := {"model": model})
            optimizer = scope["optimizer"]
        else:
            everything = (
                model.trainable_params() if framework == "mindspore" else model.parameters()
            )
            settings |= {"model": model} if settings.pop("with_model", False) else {}
            optimizer = side.adapter.Optimizer(everything, **{"rule": RULE} | settings)
            for name, value in START.items():
                backend.write(params[name], side.to_native(name, value))
    if load:
        _load(framework, side, load, model, optimizer)
    for step in steps:
        given = [
            side.to_native(name, x).astype(numpy_dtype(dtype))
            for name, x in zip(SHAPES, GRADIENTS[step], strict=True)
        ]
        if hasattr(optimizer, "set"):
            optimizer.set(lr=RATE * rate_factor(step))
        _step(
            framework,
            optimizer,
            list(params.values()),
            [backend.upload(x, params["head.bias"]) for x in given],
        )
    if save:
        (save / "files").mkdir(parents=True)
        side.save(save / "files", model, optimizer)
        side.adapter.export(model, optimizer).save(save / "run.safetensors")
    return {
        name: side.from_native(name, backend.read(x)).astype(np.float32)
        for name, x in params.items()
    }


def _step(framework, optimizer, params, grads):
    if framework == "mindspore":
        given = dict(zip(map(id, params), grads, strict=True))
        optimizer(tuple(given[id(each)] for each in optimizer.parameters))
        return
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()


def _load(framework, side, folder, model, optimizer):
    first, second = sorted(map(str, (folder / "files").iterdir()))
    if framework == "mindspore":
        side.mindspore.load_param_into_net(model, side.mindspore.load_checkpoint(first))
        optimizer.load_state_dict(side.mindspore.load_checkpoint(second))
    else:
        load = getattr(side, framework).load
        model.load_state_dict(load(first))
        optimizer.load_state_dict(load(second))

"""Move a run from torch to tinyframe and back, and print how far it ends from an unbroken one."""

import sys
from pathlib import Path

import numpy as np
import tinyframe
import torch

import polyopt
import polyopt_torch
import problems
from polyopt.testing.verification import verify

RULES = {
    "native": polyopt.Adam(lr=0.02, eps=1e-6, eps_before_correction=True),
    "own": polyopt.Adafactor(beta1=0.9),
}
SHAPES = {"0.weight": (6, 4), "0.bias": (6,), "1.weight": (6, 6), "1.bias": (6,)}
START, GRADIENTS = problems.weights(SHAPES.values()), problems.gradients(15, SHAPES.values())


def network():
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 6))
    model.load_state_dict(dict(zip(SHAPES, map(torch.tensor, START), strict=True)))
    return model


def train(model, optimizer, steps):
    for grads in steps:
        for param, grad in zip(model.parameters(), grads, strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
    return [each.detach().numpy().copy() for each in model.parameters()]


def main(rule):
    model = network()
    optimizer = polyopt_torch.Optimizer(model.parameters(), rule)
    train(model, optimizer, GRADIENTS[:5])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    expected = train(model, optimizer, GRADIENTS[5:])

    report = polyopt.convert(polyopt.load("run.pt", layer={"1": "linear"}), "tinyframe", "there")
    names = [name.replace("weight", "kernel") for name in SHAPES]
    tiny = {name: tinyframe.tensor(name, 0 * x.T) for name, x in zip(names, START, strict=True)}
    exec(report["code"], scope := {"model": tiny})
    for grads in GRADIENTS[5:10]:
        scope["optimizer"].step([np.ascontiguousarray(each.T) for each in grads])
    tinyframe.save(tiny, "later.tiny")
    tinyframe.save(scope["optimizer"].state_dict(), "state.tiny")

    options = {"set": {"lr": rule.lr}}
    if isinstance(scope["optimizer"], tinyframe.Adam):
        options = {"optimizer": "tinyframe.Adam", "set": {"lr": rule.lr, "decays": rule.betas}}
    back = polyopt.convert(polyopt.load("later.tiny", "state.tiny", **options), "torch", "back")
    exec(back["code"], scope := {"model": (model := network())})
    drift = problems.drift(train(model, scope["optimizer"], GRADIENTS[10:]), expected, START)
    print(report["target"]["optimizer"], verify(Path("there"))["verdict"], drift)


if __name__ == "__main__":
    main(RULES[sys.argv[1]])

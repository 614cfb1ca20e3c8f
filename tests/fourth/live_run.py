"""Export a live tinyframe run, restore it into another, and assert that both go on alike."""

import numpy as np
import polyopt_tinyframe
import tinyframe

import polyopt
import problems

SHAPES = {"0.kernel": (4, 6), "0.bias": (6,), "1.kernel": (6, 6)}
GRADIENTS = problems.gradients(8, SHAPES.values())


def build(arrays, rule):
    model = {name: tinyframe.tensor(name, x) for name, x in zip(SHAPES, arrays, strict=True)}
    return model, polyopt_tinyframe.Optimizer(list(model.values()), rule)


for rule in (polyopt.Adam(lr=0.02), polyopt.Adafactor(beta1=0.9)):
    model, optimizer = build(problems.weights(SHAPES.values()), rule)
    optimizer.set(lr=0.005)
    for grads in GRADIENTS[:4]:
        optimizer.step(grads)
    polyopt_tinyframe.export(model, optimizer).save("run.safetensors")

    checkpoint = polyopt.load("run.safetensors")
    np.testing.assert_array_equal(checkpoint.weights["0.weight"], model["0.kernel"].T)
    other, resumed = build(map(np.zeros_like, model.values()), rule)
    polyopt_tinyframe.restore(checkpoint, other, resumed)
    for grads in GRADIENTS[4:]:
        optimizer.step(grads)
        resumed.step(grads)
    np.testing.assert_equal(other, model)
    print(rule.name)

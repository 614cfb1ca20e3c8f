"""The Triton source of typical steps, for tests that compile it without a device."""

import polyopt
from kernel_runs import EveryOperation, Run
from polyopt.model.arrays import numpy_dtype
from polyopt.model.precision import Precision
from problems import STRIDED, gradients, weights
from random_rules import Drawing

STEPS = {
    "AdamW": {},
    "bfloat16": {"dtype": "bfloat16", "precision": Precision("bfloat16", "stochastic")},
    "int8": {"dtype": "bfloat16", "precision": Precision("int8", "stochastic")},
    "master weights": {"dtype": "float16", "master_weights": True},
    "counted and clipped": {"counts_on_device": True, "max_grad_norm": 1.0},
    "Lamb": {"rule": polyopt.Lamb()},
    "Adafactor": {"rule": polyopt.Adafactor()},
}
# Ascend has neither float64 nor a quick way to follow strides.
GPU_STEPS = STEPS | {
    "strided": {"layout": "transposed"},
    "every operation": {"rule": EveryOperation()},
    "random numbers": {"rule": Drawing()},
    "float64": {"dtype": "float64"},
}


def sources(monkeypatch, rule=None, dtype="float32", layout=None, counts_on_device=False, **others):
    """Return the source of each sweep of one step, whose launches do nothing."""
    from polyopt.runtime.executors.triton import device

    found, kind, shapes = {}, numpy_dtype(dtype), [(64, 64)]

    def load(source, name):
        found[source] = None
        return lambda programs: lambda *arguments: None

    monkeypatch.setattr(device, "obstacle", lambda name: None)
    monkeypatch.setattr(device, "current_stream", lambda: 0)
    monkeypatch.setattr(device, "load", load)
    params = [STRIDED[layout](each) if layout else each for each in weights(shapes, kind)]
    run = Run(rule or polyopt.AdamW(), params, engine="triton", **others)
    run.step(gradients(1, shapes, kind)[0], counts_on_device=counts_on_device)
    assert run.stepper.engines == ("triton",)
    return [each for each in found if not each.startswith("def upload")]
